"""A whole model through Transformers, with attn_implementation "truetile" and "sdpa"."""

import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import truetile as tt
from truetile.testing.machine import Machine

IMPLEMENTATIONS = ("truetile", "sdpa")
LOSS_TOLERANCE = 2e-3
# A random model's loss is nearly blind to its attention. Its gradients are not.
GRADIENT_TOLERANCE = 0.2


@dataclass(frozen=True)
class Workload:
    name: str
    config: dict[str, int]
    training_tokens: int
    prompt_tokens: int
    new_tokens: int
    padded_batch: int
    rounds: int


def _llama(layers: int, width: int, mlp: int, heads: int, words: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "vocab_size": words,
    }


ON_GPU = Workload("Llama-3.2-1B", _llama(16, 2048, 8192, 32, 128256), 8192, 4096, 24, 8, 3)
ON_CPU = Workload("a tiny Llama", _llama(2, 64, 128, 4, 256), 128, 32, 3, 2, 1)


def _random_model(workload: Workload, device: str) -> Any:
    try:
        torch, transformers = map(importlib.import_module, ("torch", "transformers"))
        importlib.import_module("truetile.integrations.transformers")
    except ImportError as error:
        raise tt.Unsupported(
            f"the transformers suite needs torch and Transformers 5: {error}"
        ) from error
    config = transformers.LlamaConfig(
        **workload.config,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
        eos_token_id=None,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _compare(model: Any, rounds: int, measure: Callable[[], dict[str, float]]) -> dict[str, Any]:
    """Medians by figure and implementation. They take turns, after a round that warms them up."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in IMPLEMENTATIONS}
    for _ in range(1 + rounds):
        for name in IMPLEMENTATIONS:
            model.set_attn_implementation(name)
            runs[name].append(measure())
    return {
        figure: {name: statistics.median(run[figure] for run in runs[name][1:]) for name in runs}
        for figure in runs["truetile"][0]
    }


def _training_step(
    machine: Machine, model: Any, tokens: Any, gradients: dict[str, Any]
) -> dict[str, float]:
    """Leaves one gradient of the first layer in `gradients`."""
    import torch

    machine.wait()
    if machine.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    machine.wait()
    figures = {"training step, ms": (time.perf_counter() - start) * 1e3, "loss": loss.item()}
    if machine.on_gpu:
        figures["peak memory, MiB"] = torch.cuda.max_memory_allocated() / 2**20
    weight = model.model.layers[0].self_attn.v_proj.weight
    gradients[model.config._attn_implementation] = weight.grad.cpu().float()
    model.zero_grad()
    return figures


def _require_agreement(losses: dict[str, float], gradients: dict[str, Any]) -> None:
    ours, theirs = losses["truetile"], losses["sdpa"]
    apart = float((gradients["truetile"] - gradients["sdpa"]).norm() / gradients["sdpa"].norm())
    if not (abs(ours - theirs) <= LOSS_TOLERANCE * theirs and apart <= GRADIENT_TOLERANCE):
        raise tt.Error(
            f"truetile and sdpa disagree: the losses are {ours:.5f} and {theirs:.5f}, "
            f"and the first layer's gradients are {apart:.1%} apart"
        )


def _generation(
    machine: Machine, model: Any, prompts: Any, real: Any, new_tokens: int
) -> dict[str, float]:
    """The whole call, and apart from that the steps after the first token."""
    first_token_at: list[float] = []

    def note_first_token(_: Any, scores: Any) -> Any:
        if not first_token_at:
            machine.wait()
            first_token_at.append(time.perf_counter())
        return scores

    machine.wait()
    start = time.perf_counter()
    model.generate(
        prompts,
        attention_mask=real,
        max_new_tokens=new_tokens,
        do_sample=False,
        logits_processor=[note_first_token],
    )
    machine.wait()
    end, rows = time.perf_counter(), len(prompts)
    batch = "batch of 1" if rows == 1 else f"left-padded batch of {rows}"
    return {
        f"{batch}, generate, tokens/s": rows * new_tokens / (end - start),
        f"{batch}, first token, ms": (first_token_at[0] - start) * 1e3,
        f"{batch}, later tokens/s": rows * (new_tokens - 1) / (end - first_token_at[0]),
    }


def measure_transformers(machine: Machine) -> dict[str, Any]:
    workload = ON_GPU if machine.on_gpu else ON_CPU
    model = _random_model(workload, machine.device)
    import torch

    def random_tokens(*shape: int) -> Any:
        return torch.randint(1, model.config.vocab_size, shape, device=machine.device)

    gradients: dict[str, Any] = {}
    tokens = random_tokens(1, workload.training_tokens)
    step = partial(_training_step, machine, model, tokens, gradients)
    figures = _compare(model.train(), workload.rounds, step)
    _require_agreement(figures["loss"], gradients)

    longest = workload.prompt_tokens
    for rows in (1, workload.padded_batch):
        padding = torch.arange(rows)[:, None] * longest // (2 * rows)  # up to half of a row
        real = (torch.arange(longest) >= padding).long().to(machine.device)
        prompts = random_tokens(rows, longest) * real
        generate = partial(_generation, machine, model, prompts, real, workload.new_tokens)
        figures |= _compare(model.eval(), workload.rounds, generate)
    return {
        "model": f"the shape of {workload.name}, with random bfloat16 weights, "
        f"on Transformers {importlib.import_module('transformers').__version__}",
        "tokens": f"{workload.training_tokens} in training; {workload.new_tokens} generated "
        f"after prompts of up to {longest}",
        "figures": figures,
    }


def as_facts(report: dict[str, Any]) -> dict[str, str]:
    return {"model": report["model"], "tokens": report["tokens"]} | {
        figure: "  ".join(f"{name} {value:<9.6g}" for name, value in values.items()).rstrip()
        for figure, values in report["figures"].items()
    }
