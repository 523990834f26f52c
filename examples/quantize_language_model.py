"""Quantise the linear layers of a Hugging Face language model, and compare its perplexity.

Each format is tried on the weights alone, and then on the activations as well. The embeddings and
the output layer, which often share their weights, are left as they are.
"""

import argparse
import copy
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import truetile as tt

FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4")
DEFAULT_TOPICS = ("execmodel", "objects", "import", "comparisons")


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

    def quantized(
        format: str, activations: str | None
    ) -> tuple[PreTrainedModel, list[tt.BlockScaled]]:
        changed = tt.nn.quantize_(copy.deepcopy(model), format, activation_format=activations)
        return changed, [
            each.weight for each in changed.modules() if isinstance(each, tt.nn.Linear)
        ]

    _, weights = quantized(options.formats[0], None)
    print(f"{options.model}: {len(weights)} linear layers, {len(tokens) - 1} tokens")
    print(f"{'weights':12}{'activations':12}{'bytes of weights':>16}{'perplexity':>12}")
    size = 2 * sum(math.prod(weight.shape) for weight in weights)
    report("16-bit", str(dtype).removeprefix("torch."), model, size)
    for format in options.formats:
        for activations in (None, format):
            changed, weights = quantized(format, activations)
            size = sum(weight[:].data.nbytes + weight.scales.nbytes for weight in weights)
            report(format, activations or "bfloat16", changed, size)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    main()
