"""Train a small byte-level transformer on the source of Python's standard library.

The same model is trained four times from one seed: on truetile and on torch's SDPA, with each row
of the batch as one sequence (dense) and with attention kept inside each document (packed).
"""

import argparse
import sysconfig
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import truetile as tt

HEAD_DIM = 64
BYTE_VALUES = 256
DOCUMENT_START = 0  # a byte that no source file holds

# q, k and v are (batch, length, heads, HEAD_DIM).
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def dense(tokens: Tensor) -> Attention:
    return partial(tt.attention, causal=True)


def packed(tokens: Tensor) -> Attention:
    starts = document_starts(tokens).flatten()
    offsets = torch.cat([starts, starts.new_ones(1)]).nonzero()[:, 0].int()

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (tensor.flatten(0, 1) for tensor in qkv)
        return tt.varlen_attention(q, k, v, offsets, offsets, causal=True).view_as(qkv[0])

    return attend


def dense_sdpa(tokens: Tensor) -> Attention:
    return partial(sdpa, mask=None)


def packed_sdpa(tokens: Tensor) -> Attention:
    document = document_starts(tokens).cumsum(1)
    return partial(sdpa, mask=(document[:, None, :, None] == document[:, None, None, :]).tril())


def sdpa(*qkv: Tensor, mask: Tensor | None) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
    return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2)


def document_starts(tokens: Tensor) -> Tensor:
    starts = tokens == DOCUMENT_START
    starts[:, 0] = True
    return starts


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attend: Attention) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, -1, HEAD_DIM)).unbind(2)
        x = x + self.mix(attend(q, k, v).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Parameter(torch.randn(length, width) / 4)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))

    def forward(self, tokens: Tensor, attend: Attention) -> Tensor:
        x = self.embedding(tokens) + self.positions
        for block in self.blocks:
            x = block(x, attend)
        return self.head(x)


def read_corpus() -> Tensor:
    """A document is what lies between blank lines."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"\n\n".join(file.read_bytes() for file in files)
    text = text.replace(b"\n\n", bytes([DOCUMENT_START]))
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def train(
    attention_for: Callable[[Tensor], Attention], corpus: Tensor, options: argparse.Namespace
) -> list[float]:
    """The loss at each step."""
    torch.manual_seed(0)
    model = LanguageModel(options.width, options.layers, options.length).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.2 / options.width)
    excerpts = corpus.unfold(0, options.length + 1, 1)
    losses = []
    for chosen in torch.randint(len(excerpts), (options.steps, options.batch)):
        batch = excerpts[chosen].to(options.device).long()
        tokens, targets = batch[:, :-1], batch[:, 1:]
        with torch.autocast(options.device, torch.bfloat16, enabled=options.device == "cuda"):
            logits = model(tokens, attention_for(tokens))
            loss = cross_entropy(logits.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=device)
    sizes = {"steps": 200, "batch": 8, "length": 256, "width": 128, "layers": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    options = parser.parse_args(argv)
    if min(getattr(options, name) for name in sizes) < 1 or options.width % HEAD_DIM:
        parser.error(f"sizes are positive, and --width is a multiple of {HEAD_DIM}")

    corpus = read_corpus()
    runs = {"dense": dense, "dense-sdpa": dense_sdpa, "packed": packed, "packed-sdpa": packed_sdpa}
    curves = [train(attention_for, corpus, options) for attention_for in runs.values()]
    print("step", *(f"{name:>12}" for name in runs))
    for step in sorted({*range(0, options.steps, max(options.steps // 10, 1)), options.steps - 1}):
        print(f"{step:4}", *(f"{curve[step]:12.4f}" for curve in curves))


if __name__ == "__main__":
    main()
