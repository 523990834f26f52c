import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch

from truetile._ops.quantize import quantize
from truetile._values import to_flag
from truetile.errors import InvalidArgument
from truetile.nn._grouped_linear import GroupedLinear
from truetile.nn._layer import FLOATS, check_formats, depth_unit
from truetile.nn._linear import Linear, is_plain, turn_into_linear, weight_of


def quantize_(
    model: torch.nn.Module,
    format: str,
    *,
    activation_format: str | None = None,
    fast: bool = False,
    skip: Iterable[str] | str = (),
) -> torch.nn.Module:
    """Turn the model's linear layers into truetile.nn.Linear, in place, and return the model.

    The weights of a Transformers model's experts become truetile.nn.GroupedLinear.

    Subclasses of torch.nn.Linear stay as they are. So do layers that share their weight, those
    whose K scaled_mm does not take, PEFT's adapters, and a Transformers model's heads and routers.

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
    unit = depth_unit(format, activation_format)
    left |= set(_delicate(model))
    layers = dict(_convertible(model, left, unit))
    experts = _convertible_experts(model, left, unit) if _transformers_models(model) else []
    if not layers and not experts:
        raise InvalidArgument(
            f"model has no layer to quantise; plain torch.nn.Linear layers are accepted, whose "
            f"in_features are a multiple of {unit}"
        )
    for name, layer in layers.items():
        for part in ("weight", "bias"):
            _check_parameter(f"{name}.{part}", getattr(layer, part))
    if experts and activation_format == "fp8_128x128":
        raise InvalidArgument(
            "activation_format is 'fp8_128x128', and the model has experts; the other formats "
            "are accepted"
        )
    for path, module, name in experts:
        _check_parameter(f"{path}.{name}", getattr(module, name))
    if pretrained := _transformers_models(model):
        from truetile.integrations import _experts
        from truetile.integrations.quantizer import mark_as_quantized

        for each in pretrained:
            mark_as_quantized(each)
        for _, module, name in experts:
            weight = _experts.weight_of(module, name).detach()
            _experts.hold(
                module, name, GroupedLinear(quantize(weight, format), **options), weight.dtype
            )
    for layer in layers.values():
        quantized = Linear(quantize(weight_of(layer), format), layer.bias, **options)
        turn_into_linear(layer, quantized, layer.weight.dtype)
    return model


def _check_parameter(name: str, tensor: torch.Tensor | None) -> None:
    if tensor is None:
        return
    if type(tensor) is not torch.nn.Parameter or tensor.dtype not in FLOATS or tensor.is_meta:
        raise InvalidArgument(
            f"model's {name} is a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}; "
            "plain float16, bfloat16 and float32 parameters in memory are accepted"
        )


def _transformers_models(model: torch.nn.Module) -> list[Any]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def _skipped(model: torch.nn.Module, patterns: Iterable[str]) -> set[torch.nn.Module]:
    left: set[torch.nn.Module] = set()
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


def _delicate(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """What is still to be trained, needs its precision, or has its weight read by its owner."""
    for module in model.modules():
        for name in (*getattr(module, "adapter_layer_names", ()), "modules_to_save"):
            if isinstance(adapters := getattr(module, name, None), torch.nn.Module):
                yield from adapters.modules()
    for pretrained in _transformers_models(model):
        yield pretrained.get_output_embeddings()
        yield from set(pretrained.modules()) - set(pretrained.base_model.modules())
        names = [
            *("gate", "router", "pooler", "dt_proj"),
            *(pretrained._keep_in_fp32_modules or ()),
            *(pretrained._keep_in_fp32_modules_strict or ()),
        ]
        for path, module in pretrained.named_modules():
            if any(f".{name}." in f".{path}." for name in names):
                yield module


def _convertible(
    model: torch.nn.Module, left: set[torch.nn.Module], unit: int
) -> Iterator[tuple[str, torch.nn.Module]]:
    owners: dict[int, int] = defaultdict(int)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)] += 1
    for name, layer in model.named_modules():
        is_patched = "forward" in vars(layer) and not hasattr(layer, "_old_forward")
        if (
            is_plain(layer)
            and not is_patched
            and layer not in left
            and owners[id(layer.weight)] == 1
            and weight_of(layer).shape[1] % unit == 0
        ):
            yield name, layer


def _convertible_experts(
    model: torch.nn.Module, left: set[torch.nn.Module], unit: int
) -> list[tuple[str, Any, str]]:
    """Each projection's module, with its path and its name there. Both or neither are taken."""
    from truetile.integrations import _experts

    found = []
    for path, module in model.named_modules():
        if _experts.is_experts(module) and module not in left:
            names = _experts.projections_of(module)
            if all(
                name in module._parameters and _experts.weight_of(module, name).shape[2] % unit == 0
                for name in names
            ):
                found += [(path, module, name) for name in names]
    return found
