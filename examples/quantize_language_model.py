"""Quantise the linear layers of a Hugging Face language model, and compare its perplexity.

Each format is tried on the weights alone, and then on the activations as well. The embeddings and
the output layer, which often share their weights, are left as they are.

A model from `quantize_model` moves with `to` and is saved by `save_pretrained`. `load_quantized`
opens it again.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import load_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

import truetile as tt

FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4")
DEFAULT_TOPICS = ("execmodel", "objects", "import", "comparisons")


class QuantizedLinear(nn.Module):
    """The weight is no buffer, since a change of the model's dtype would round its scales."""

    def __init__(self, layer: nn.Linear | Conv1D, format: str, quantize_inputs: bool) -> None:
        super().__init__()
        self.weight = tt.quantize(weight_of(layer).detach(), format)
        self.bias = layer.bias
        self.quantize_inputs = quantize_inputs

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        a = tt.quantize(rows, self.weight.format) if self.quantize_inputs else rows.bfloat16()
        out = tt.scaled_mm(a, self.weight, bias=self.bias, out_dtype=x.dtype)
        return out.unflatten(0, x.shape[:-1])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        self.weight = self.weight.to(fn(torch.empty(0, device=self.weight.device)).device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.update(self.weight.state_dict(f"{prefix}weight."))
        # from_pretrained refuses a weight of the wrong shape, but makes up one that is missing.
        state[f"{prefix}weight"] = torch.tensor(math.nan)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        stored = {key: state.pop(key) for key in list(state) if key.startswith(f"{prefix}weight")}
        weight = tt.BlockScaled.from_state_dict(stored, f"{prefix}weight.")
        if weight.shape != self.weight.shape:
            raise ValueError(f"{prefix}weight has shape {weight.shape}, not {self.weight.shape}")
        self.weight = copy.deepcopy(weight).to(self.weight.device)
        super()._load_from_state_dict(state, prefix, *others)


def weight_of(layer: nn.Linear | Conv1D) -> Tensor:
    """As (outputs, inputs), which GPT-2's Conv1D stores the other way round."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def linear_layers(model: PreTrainedModel) -> Iterator[tuple[str, nn.Linear | Conv1D]]:
    """Those whose inputs fill whole blocks."""
    for name, layer in model.named_modules():
        is_inner = (
            isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
        )
        if is_inner and weight_of(layer).shape[1] % 32 == 0:
            yield name, layer


def quantize_model(
    model: PreTrainedModel, format: str, quantize_inputs: bool
) -> tuple[PreTrainedModel, int]:
    """A copy of the model, and the bytes of its quantised weights."""
    quantized, size = copy.deepcopy(model), 0
    quantized.config.block_scaling = {"format": format, "quantize_inputs": quantize_inputs}
    for name, layer in list(linear_layers(quantized)):
        replacement = QuantizedLinear(layer, format, quantize_inputs)
        quantized.set_submodule(name, replacement)
        size += replacement.weight.data.nbytes + replacement.weight.scales.nbytes
    return quantized, size


def load_quantized(folder: str | Path) -> PreTrainedModel:
    """What `save_pretrained` wrote of a model from `quantize_model`, on the CPU."""
    config = AutoConfig.from_pretrained(folder)
    if not hasattr(config, "block_scaling"):
        raise ValueError(f"{folder} holds no model from quantize_model")
    blank = AutoModelForCausalLM.from_config(config, dtype=config.dtype)
    model, _ = quantize_model(blank, **config.block_scaling)
    load_model(model, Path(folder, "model.safetensors"))
    if Path(folder, "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.eval()


def perplexity(model: PreTrainedModel, tokens: Tensor, context: int) -> float:
    """Every token but the first is predicted once, from those before it in its window."""
    loss = 0.0
    for inputs, targets in zip(tokens[:-1].split(context), tokens[1:].split(context), strict=True):
        logits = model(inputs[None], use_cache=False).logits[0]
        loss += cross_entropy(logits.float(), targets, reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=device)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="default: pages of Python's language reference")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", type=int, default=4096, help="the most to score; default 4096")
    parser.add_argument("--context", type=int, default=512, help="default 512")
    options = parser.parse_args(argv)
    if min(options.tokens, options.context) < 1:
        parser.error("--tokens and --context are positive")
    if options.text and not options.text.is_file():
        parser.error(f"--text is {options.text}, which is not a file")
    return options


def read_text(path: Path | None) -> str:
    if path is None:
        return " ".join(word for topic in DEFAULT_TOPICS for word in topics[topic].split())
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SystemExit(f"--text is {path}, which is not UTF-8 ({error})") from error


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(read_text(options.text), truncation=True, max_length=options.tokens + 1)
    tokens = torch.tensor(ids["input_ids"], device=options.device)
    if len(tokens) < 2:
        raise SystemExit("the text has fewer than two tokens, so there is nothing to predict")
    # Few processors multiply bfloat16 quickly.
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)

    def report(weights: str, activations: str, model: PreTrainedModel, size: int) -> None:
        score = perplexity(model, tokens, options.context)
        print(f"{weights:12}{activations:12}{size:16,}{score:12.3f}", flush=True)

    sizes = [layer.weight.numel() for _, layer in linear_layers(model)]
    print(f"{options.model}: {len(sizes)} linear layers, {len(tokens) - 1} tokens")
    print(f"{'weights':12}{'activations':12}{'bytes of weights':>16}{'perplexity':>12}")
    report("16-bit", str(dtype).removeprefix("torch."), model, 2 * sum(sizes))
    for format in options.formats:
        report(format, "bfloat16", *quantize_model(model, format, quantize_inputs=False))
        report(format, format, *quantize_model(model, format, quantize_inputs=True))


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    main()
