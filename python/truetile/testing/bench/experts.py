"""The expert layers of three open models."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from truetile.testing.experts import GroupedCase, MoeCase, route


class Model(NamedTuple):
    name: str
    experts: int  # on this GPU
    all_experts: int
    choices: int
    width: int
    inner: int
    a: str
    b: str
    tokens: tuple[int, ...] = (16, 256, 8192)


GPT_OSS = Model("gpt-oss-120b", 128, 128, 4, 2880, 2880, "bfloat16", "mxfp4")
MODELS = (
    GPT_OSS,
    Model(
        "DeepSeek-V3", 32, 256, 8, 7168, 2048, "fp8_1x128", "fp8_128x128", (16, 256, 8192, 65536)
    ),
    Model("Qwen3-30B-A3B", 128, 128, 8, 2048, 768, "fp8_1x128", "fp8_128x128"),
    Model("Qwen3-30B-A3B", 128, 128, 8, 2048, 768, "bfloat16", "bfloat16"),
)


def experts(on_gpu: bool) -> Iterator[GroupedCase | MoeCase]:
    """Both products at each batch size, one whose rows are half on one expert, and whole layers."""
    models = (
        MODELS if on_gpu else [each._replace(width=64, inner=32, tokens=(16,)) for each in MODELS]
    )
    for model in models:
        layout = "prepared" if model.b == "mxfp4" else ""
        up, down = (2 * model.inner, model.width), (model.width, model.inner)
        for tokens in model.tokens:
            ids = route(tokens, model.all_experts, model.choices)
            counts = np.bincount(ids.ravel(), minlength=model.all_experts)[: model.experts]
            products = {"up": (counts, up), "down": (counts, down)}
            if tokens == 8192:
                skewed = counts // 2
                skewed[0] += counts.sum() - skewed.sum()
                products["up, skewed"] = skewed, up
            for product, (rows, shape) in products.items():
                name = f"{model.name} {product}, {tokens} tokens:"
                case = GroupedCase(
                    tuple(rows.tolist()), *shape, model.a, model.b, layout, name=name
                )
                yield case
                if model.b == "mxfp4" and tokens == 8192 and rows is counts:
                    yield replace(case, a="mxfp8", fast=True)
    model = models[0]
    for tokens in model.tokens:
        sizes = tokens, model.experts, model.choices, model.width, model.inner
        yield MoeCase(*sizes, model.b, "prepared", "gpt_oss", biased=True, name=f"{model.name}:")
