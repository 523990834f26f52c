import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch

from truetile._ops.quantize import quantize
from truetile._values import to_flag
from truetile.errors import InvalidArgument
from truetile.nn._linear import FLOATS, Linear, check_formats, depth_unit, turn_into_linear


def quantize_(
    model: torch.nn.Module,
    format: str,
    *,
    activation_format: str | None = None,
    fast: bool = False,
    skip: Iterable[str] | str = (),
) -> torch.nn.Module:
    """Turn the model's linear layers into truetile.nn.Linear, in place, and return the model.

    These stay as they are: subclasses of torch.nn.Linear, layers that share their weight, those
    whose K scaled_mm does not take, and the output layer of a Transformers model.

    Args:
        format: Of the weights, as in `quantize`.
        activation_format, fast: As in `Linear`.
        skip: Names of further modules to leave, with all that they hold. `*` matches any text.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(
            f"model has type {type(model).__name__}; a torch.nn.Module is accepted"
        )
    check_formats(format, activation_format)
    options: dict[str, Any] = {
        "activation_format": activation_format,
        "fast": to_flag("fast", fast),
    }
    left = _skipped(model, [skip] if isinstance(skip, str) else skip)
    layers = dict(_convertible(model, left, depth_unit(format, activation_format)))
    if not layers:
        raise InvalidArgument("model has no linear layer that can be quantised")
    for name, layer in layers.items():
        _check_weight(name, layer.weight)
    if pretrained := _transformers_models(model):
        from truetile.integrations.quantizer import mark_as_quantized

        mark_as_quantized(pretrained, **options)
    for layer in layers.values():
        quantized = Linear(quantize(_weight_of(layer), format), layer.bias, **options)
        turn_into_linear(layer, quantized, layer.weight.dtype)
    return model


def _check_weight(name: str, weight: torch.Tensor) -> None:
    if type(weight) is not torch.nn.Parameter or weight.dtype not in FLOATS or weight.is_meta:
        raise InvalidArgument(
            f"model's layer {name!r} has a {type(weight).__name__} of {weight.dtype} on "
            f"{weight.device}; a plain float16, bfloat16 or float32 weight in memory is accepted"
        )


def _transformers_models(model: torch.nn.Module) -> list[Any]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def _is_conv1d(layer: torch.nn.Module) -> bool:
    return type(layer) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _weight_of(layer: torch.nn.Module) -> torch.Tensor:
    """As (N, K), which GPT-2's Conv1D stores the other way round."""
    return layer.weight.detach().T if _is_conv1d(layer) else layer.weight.detach()


def _skipped(model: torch.nn.Module, patterns: Iterable[str]) -> set[torch.nn.Module]:
    left = {each.get_output_embeddings() for each in _transformers_models(model)}
    named = [*model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        found = [
            each for name, each in named if isinstance(pattern, str) and fnmatchcase(name, pattern)
        ]
        if not found:
            raise InvalidArgument(
                f"skip has {pattern!r}; names of the model's modules are accepted"
            )
        left.update(inner for module in found for inner in module.modules())
    return left


def _convertible(
    model: torch.nn.Module, left: set[torch.nn.Module], unit: int
) -> Iterator[tuple[str, torch.nn.Module]]:
    owners: dict[int, int] = defaultdict(int)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)] += 1
    for name, layer in model.named_modules():
        is_plain = type(layer) is torch.nn.Linear or _is_conv1d(layer)
        is_patched = "forward" in vars(layer) and not hasattr(layer, "_old_forward")
        if (
            is_plain
            and not is_patched
            and layer not in left
            and owners[id(layer.weight)] == 1
            and _weight_of(layer).shape[1] % unit == 0
        ):
            yield name, layer
