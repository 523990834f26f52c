"""Lets Transformers' `from_pretrained` open quantised checkpoints into truetile.nn.Linear.

Importing this module is enough for those that truetile saved. `open_checkpoints_of` adds others.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from truetile._block_scaled import BlockScaled
from truetile._checkpoints import WEIGHT_KEYS
from truetile.errors import InvalidArgument, Unsupported
from truetile.integrations._models import NAME
from truetile.nn._linear import (
    STORED,
    Linear,
    is_plain,
    stored_options,
    turn_into_linear,
    weight_of,
)

OTHER_METHODS = ("compressed-tensors", "modelopt")

# Calibrations for quantising activations and caches, which a layer does without.
_UNUSED = ("input_scale", "input_global_scale", "output_scale", "k_scale", "v_scale")
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@auto.register_quantization_config(NAME)
class TruetileConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Options for the layers of another library's checkpoint, as in truetile.nn.Linear."""

    def __init__(self, activation_format: str | None = None, fast: bool = False) -> None:
        self.quant_method, self.activation_format, self.fast = NAME, activation_format, fast

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any]) -> "TruetileConfig":
        if config_dict.get("transform_config"):
            raise Unsupported(
                "quantization_config has a transform_config, which truetile does not apply"
            )
        return cls(config_dict.get("activation_format"), config_dict.get("fast", False))


class _Landing(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a layer, with a buffer for each of its tensors in the checkpoint."""

    def __init__(self, layer: Any, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.like = weight_of(layer)
        self.register_parameter("bias", layer.bias)
        self.quantized = torch.nn.Module()
        for key, tensor in tensors.items():
            owner = self.quantized if key.startswith(STORED) else self
            owner.register_buffer(key.removeprefix(STORED), tensor)

    def become_linear(self, name: str, config: TruetileConfig) -> None:
        tensors = {f"{name}.{key}": tensor for key, tensor in self.named_buffers()}
        if f"{name}.{STORED}version" in tensors:
            weight = BlockScaled.from_state_dict(tensors, f"{name}.{STORED}")
            options = stored_options(tensors, f"{name}.")
        else:
            options = {"activation_format": config.activation_format, "fast": config.fast}
            weight = BlockScaled.from_checkpoint(tensors, f"{name}.")
        if weight.shape != self.like.shape:
            raise InvalidArgument(
                f"the checkpoint has {weight!r} for {name!r}, where the model needs the shape "
                f"{tuple(self.like.shape)}"
            )
        dtype = self.like.dtype
        self._buffers.clear()
        del self.quantized, self.like
        turn_into_linear(self, Linear(weight, self.bias, **options), dtype)


def _quantized_layers(files: Sequence[str]) -> dict[str, dict[str, torch.Tensor]]:
    """Each one's tensors, on the meta device, but for the bias."""
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    quantized = set()
    for file in files:
        for key, tensor in load_state_dict(file, map_location="meta").items():
            name, _, leaf = key.rpartition(".")
            if f"{name}.".endswith(f".{STORED}"):
                name, leaf = name.rpartition(".")[0], STORED + leaf
            if leaf != "bias":
                layers[name][leaf] = tensor
            is_narrow = leaf == "weight" and tensor.dtype not in _PLAIN_DTYPES
            if (
                is_narrow
                or leaf.startswith(STORED)
                or any(mark in leaf for mark in ("weight_scale", "weight_packed"))
            ):
                quantized.add(name)
    return {name: layers[name] for name in sorted(quantized)}


@auto.register_quantizer(NAME)
class TruetileQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        layers = _quantized_layers(checkpoint_files or ())
        if not layers and not self.pre_quantized:
            raise InvalidArgument(
                "the checkpoint's files have no quantised weight; load it without a "
                "quantization_config, and call truetile.nn.quantize_"
            )
        modules, base = dict(model.named_modules()), model.base_model_prefix
        for name, tensors in layers.items():
            names = (name, f"{base}.{name}", name.removeprefix(f"{base}."))
            own = next((each for each in names if each in modules), "")
            if not is_plain(modules[own]):
                raise Unsupported(
                    f"the checkpoint quantises {name!r}, and {type(model).__name__} has no plain "
                    "linear layer of that name; experts, embeddings, and layers that the model "
                    "renames or lacks are not accepted"
                )
            known = (*WEIGHT_KEYS, *_UNUSED)
            if unknown := [
                key for key in tensors if key not in known and not key.startswith(STORED)
            ]:
                raise Unsupported(
                    f"the checkpoint has {unknown} for {name!r}, which truetile does not apply"
                )
            model.set_submodule(own, _Landing(modules[own], tensors))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, module in [*model.named_modules()]:
            if isinstance(module, _Landing):
                if any(tensor.is_meta for tensor in module.buffers()):
                    raise Unsupported(
                        f"device_map offloads {name!r}; quantised layers must stay on their device"
                    )
                module.become_linear(name, self.quantization_config)
        mark_as_quantized(model)
        return model


def open_checkpoints_of(*methods: str) -> None:
    """From now on, truetile opens the checkpoints whose `quant_method` is one of these."""
    if not methods or not all(method in OTHER_METHODS for method in methods):
        raise InvalidArgument(
            f"methods is {methods!r}; {' and '.join(map(repr, OTHER_METHODS))} are accepted"
        )
    for method in methods:
        auto.AUTO_QUANTIZATION_CONFIG_MAPPING[method] = TruetileConfig


def mark_as_quantized(model: Any) -> None:
    """So that `save_pretrained` records how to open it."""
    model.config.quantization_config = config = TruetileConfig()
    model.hf_quantizer, model.is_quantized = TruetileQuantizer(config), True
    model.quantization_method = NAME
    model._weight_conversions = []  # or its layers would be saved under their former names
