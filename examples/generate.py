"""Generate text by continuous batching, and compare it with the model's own greedy output.

Requests arrive one a step and leave when they are done. A step is one pass of a Hugging Face model
over one ragged batch: a token for each request that is decoding, and chunks of the new prompts.
"""

import argparse
import os
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import truetile as tt

PROMPTS = (
    "The capital of France is",
    "Long before there were telescopes, sailors found their way across the open sea by watching "
    "the stars, the swell and the flight of birds. The most useful star was",
    "def fibonacci(n):",
    "Water boils at a lower temperature on a mountain, because",
    "Once upon a time",
)
# Rounding q, k and v can swap two tokens whose logits are this close.
TIES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.4}


@dataclass
class Request:
    prompt: list[int]
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens whose keys and values are in the pages

    @property
    def uncached(self) -> list[int]:
        return (self.prompt + self.answer)[self.cached :]


@dataclass
class Step:
    """What every layer needs to know of the batch."""

    caches: Tensor  # (layers, 2, pages, page size, KV heads, head dim)
    slots: Tensor
    page_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor


def attend(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, step: Step, **options: Any
) -> tuple[Tensor, None]:
    """The model's attention function. The batch is one sequence: (1, heads, tokens, dim)."""
    k_cache, v_cache = step.caches[layer.layer_idx]
    queries, keys, values = (x[0].transpose(0, 1).to(k_cache.dtype) for x in (q, k, v))
    window = options.get("sliding_window")
    tt.append_kv(keys, values, k_cache, v_cache, step.slots)
    out = tt.paged_attention(
        *(queries, k_cache, v_cache, step.page_table, step.kv_lens),
        cu_seqlens_q=step.cu_seqlens_q,
        window=(window - 1 if window else None, None),
        scale=options.get("scaling"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    return out[None].to(q.dtype), None


class Engine:
    def __init__(self, model: PreTrainedModel, options: argparse.Namespace) -> None:
        self.model, self.options = model, options
        config = model.config
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        shape = (config.num_hidden_layers, 2, options.pages, options.page_size, kv_heads, dim)
        self.caches = torch.empty(shape, dtype=getattr(torch, options.dtype), device=model.device)
        self.free_pages = list(range(options.pages))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        ends = model.generation_config.eos_token_id
        self.end_tokens = ends if isinstance(ends, list) else [ends]

    def pages_for(self, request: Request) -> int:
        """Enough for the longest answer, so that no request has to be evicted."""
        return -(-(len(request.prompt) + self.options.new_tokens) // self.options.page_size)

    def submit(self, request: Request) -> None:
        if not request.prompt:
            raise SystemExit("a prompt has no tokens")
        if (pages := self.pages_for(request)) > self.options.pages:
            raise SystemExit(f"a request needs {pages} pages, and --pages is {self.options.pages}")
        self.waiting.append(request)

    def schedule(self) -> list[tuple[Request, list[int]]]:
        """The tokens of each request in this step. Older requests, which are decoding, go first."""
        while self.waiting and self.pages_for(self.waiting[0]) <= len(self.free_pages):
            request = self.waiting.popleft()
            request.pages = [self.free_pages.pop() for _ in range(self.pages_for(request))]
            self.running.append(request)
        batch, room = [], self.options.step_tokens
        for request in self.running:
            if chunk := request.uncached[:room]:
                batch.append((request, chunk))
                room -= len(chunk)
        return batch

    def predict(self, batch: list[tuple[Request, list[int]]]) -> list[int]:
        """The likeliest token after each chunk."""

        def tensor(values: list[Any]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.model.device)

        size, width = self.options.page_size, max(len(request.pages) for request, _ in batch)
        places = [(request, request.cached + i) for request, new in batch for i in range(len(new))]
        step = Step(
            self.caches,
            slots=tensor([request.pages[at // size] * size + at % size for request, at in places]),
            page_table=tensor([(request.pages + [-1] * width)[:width] for request, _ in batch]),
            kv_lens=tensor([request.cached + len(new) for request, new in batch]),
            cu_seqlens_q=tensor([0, *accumulate(len(new) for _, new in batch)]),
        )
        output = self.model(
            tensor([[token for _, new in batch for token in new]]),
            position_ids=tensor([[at for _, at in places]]),
            logits_to_keep=step.cu_seqlens_q[1:] - 1,
            use_cache=False,
            step=step,
        )
        return output.logits[0].argmax(-1).tolist()

    def step(self) -> list[int]:
        """Returns how many tokens each request had in it."""
        batch = self.schedule()
        for (request, chunk), token in zip(batch, self.predict(batch), strict=True):
            request.cached += len(chunk)
            if request.uncached:
                continue
            request.answer.append(token)
            if token in self.end_tokens or len(request.answer) == self.options.new_tokens:
                self.free_pages += request.pages
                self.running.remove(request)
        return [len(chunk) for _, chunk in batch]


def serve(model: PreTrainedModel, requests: list[Request], options: argparse.Namespace) -> None:
    AttentionInterface.register("truetile_paged", attend)
    model.set_attn_implementation("truetile_paged")
    engine, arriving, steps = Engine(model, options), deque(requests), []
    while arriving or engine.waiting or engine.running:
        if arriving:
            engine.submit(arriving.popleft())
        steps.append(engine.step())
    mixed = sum(min(chunks) == 1 < max(chunks) for chunks in steps)
    print(f"{len(steps)} steps, {mixed} of them with both prefill and decode")


def compare(model: PreTrainedModel, request: Request, options: argparse.Namespace) -> str:
    """With what the model generates by itself, one request at a time."""
    model.set_attn_implementation("eager")
    prompt = torch.tensor([request.prompt], device=model.device)
    own = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=options.new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_logits=True,
    )
    for index, (token, (logits,)) in enumerate(zip(request.answer, own.logits, strict=True)):
        if token != logits.argmax():
            gap = float(logits.max() - logits[token])
            verdict = "tied" if gap <= TIES[options.dtype] else "wrong"
            return f"{verdict} at token {index}, {gap:.2g} below the model's choice"
    return "same"


def as_utf8(argument: str) -> str:
    return os.fsencode(argument).decode("utf-8")


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", type=as_utf8, default=PROMPTS)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: a GPU if there is one")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument(
        "--dtype", choices=TIES, help="of attention; default float16, or float32 on the CPU"
    )
    sizes = {"new-tokens": 24, "step-tokens": 16, "pages": 12, "page-size": 16}
    for flag, default in sizes.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default {default}")
    options = parser.parse_args(argv)
    if min(options.new_tokens, options.step_tokens, options.pages, options.page_size) < 1:
        parser.error(f"--{', --'.join(sizes)} are positive")
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    options.dtype = options.dtype or ("float16" if options.device == "cuda" else "float32")
    return options


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # In float32, so that any difference comes from attention.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    requests = [Request(tokenizer(prompt)["input_ids"]) for prompt in options.prompts]
    serve(model.to(options.device), requests, options)
    verdicts = [compare(model, request, options) for request in requests]
    for prompt, request, verdict in zip(options.prompts, requests, verdicts, strict=True):
        print(f"{verdict}: {prompt!r} -> {tokenizer.decode(request.answer)!r}")
    if any(verdict.startswith("wrong") for verdict in verdicts):
        raise SystemExit("an answer is not the model's own")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    main()
