"""Lets Transformers' `from_pretrained` open quantised checkpoints into truetile.nn's layers.

Importing this module is enough for those that truetile saved. `open_checkpoints_of` adds others.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from transformers import initialization
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from truetile._block_scaled import BlockScaled
from truetile._checkpoints import WEIGHT_KEYS
from truetile._formats import PACKING
from truetile._values import to_flag
from truetile.errors import InvalidArgument, Unsupported
from truetile.integrations._experts import is_experts, projections_of
from truetile.integrations._models import NAME
from truetile.integrations._stored_experts import StoredExperts
from truetile.nn._layer import STORED, stored_options
from truetile.nn._linear import Linear, is_plain, turn_into_linear, weight_of

OTHER_METHODS = ("compressed-tensors", "fp8", "modelopt", "mxfp4")

# For quantising activations and caches. A layer uses only those of NVFP4 activations.
_CALIBRATIONS = (
    *("input_scale", "input_global_scale", "activation_scale"),
    *("output_scale", "k_scale", "v_scale"),
)
_options: dict[str, dict[str, Any]] = {}  # that open_checkpoints_of was given, by method
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Fused experts are no modules, so their keys end in a projection's name instead of in "weight".
_ELEMENTS = re.compile(r"q?weight|.*_proj")
_STACKING = [("MergeModulelist", 0), ("Concatenate", 1)]  # of experts, and of a gate and its up
_MARKS = re.compile(r"weight_scale|weight_packed|scale_inv|_proj_(scales?|blocks)$")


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
        for block in _fp8_blocks(config_dict):
            if block not in ([1, 32], [1, 128], [128, 128]):
                raise Unsupported(
                    f"quantization_config has FP8 blocks of {block}; 1x128, 128x128 and those of "
                    "MXFP8 are accepted"
                )
        options = _options.get(config_dict.get("quant_method", NAME), config_dict)
        return cls(options.get("activation_format"), options.get("fast", False))


def _fp8_blocks(config: dict[str, Any]) -> list[list[int]]:
    """The shape of its scales cannot tell a small weight's blocks from those of a similar size."""
    blocks = [config.get("weight_block_size")]
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights") if isinstance(group, dict) else None
        if weights and (weights.get("type"), weights.get("num_bits")) == ("float", 8):
            columns = weights.get("group_size") or 0
            blocks += [weights.get("block_structure"), [1, columns] if columns > 0 else None]
    return [
        [*map(int, block.split("x") if isinstance(block, str) else block)]
        for block in blocks
        if block
    ]


class _Landing(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a layer, with a buffer for each of its tensors in the checkpoint."""

    def __init__(self, layer: Any, tensors: dict[str, torch.Tensor], bias: Any) -> None:
        super().__init__()
        self.like = weight_of(layer)
        self.register_parameter("bias", layer.bias)
        self.lacks_bias = layer.bias is not None and layer.bias.shape != getattr(bias, "shape", ())
        self.quantized = torch.nn.Module()
        for key, tensor in tensors.items():
            owner = self.quantized if key.startswith(STORED) else self
            owner.register_buffer(key.removeprefix(STORED), tensor)

    def become_linear(self, name: str, config: TruetileConfig) -> None:
        tensors = {f"{name}.{key}": tensor for key, tensor in self.named_buffers()}
        if f"{name}.{STORED}version" in tensors:
            weight = BlockScaled.from_state_dict(tensors, f"{name}.{STORED}")
            layer = Linear(weight, **stored_options(tensors, f"{name}."))
        else:
            layer = Linear.from_checkpoint(
                tensors, f"{name}.", activation_format=config.activation_format, fast=config.fast
            )
        if layer.weight.shape != self.like.shape:
            raise InvalidArgument(
                f"the checkpoint has {layer.weight!r} for {name!r}, where the model needs the "
                f"shape {tuple(self.like.shape)}"
            )
        if self.lacks_bias:  # Transformers initialises it only in the classes that it knows
            initialization.zeros_(self.bias)
        dtype = self.like.dtype
        self._buffers.clear()
        del self.quantized, self.like, self.lacks_bias
        turn_into_linear(self, layer, dtype)


def _mapped(files: Sequence[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """This only maps the files. Loading straight to the meta device fails on E8M0."""
    for file in files:
        yield from load_state_dict(file).items()


def _quantized_layers(files: Sequence[str]) -> dict[str, dict[str, torch.Tensor]]:
    """Each one's tensors, on the meta device."""
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    quantized = set()
    for key, tensor in _mapped(files):
        name, _, leaf = key.rpartition(".")
        if f"{name}.".endswith(f".{STORED}"):
            name, leaf = name.rpartition(".")[0], STORED + leaf
        layers[name][leaf] = tensor.to("meta")
        is_narrow = tensor.dtype not in _PLAIN_DTYPES and (
            tensor.is_floating_point() or _ELEMENTS.fullmatch(leaf)
        )
        if is_narrow or leaf.startswith(STORED) or _MARKS.search(leaf):
            quantized.add(name)
    return {name: layers[name] for name in sorted(quantized)}


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}


class _Names:
    """Where Transformers' loader will put a checkpoint's tensors."""

    def __init__(self, model: Any) -> None:
        self.modules, self._base = dict(model.named_modules()), model.base_model_prefix
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._ignored = model._keys_to_ignore_on_load_unexpected or ()

    def is_left_out(self, name: str, leaves: Iterable[str]) -> bool:
        """Whether the model lacks this layer on purpose, as with multi-token prediction."""
        keys = [self._renamed(name, leaf)[0] for leaf in leaves]
        return not self._module(name) and all(
            any(re.search(pattern, key) for pattern in self._ignored)
            and not self._module(key.rpartition(".")[0])
            for key in keys
        )

    def layer_of(self, name: str, leaves: Iterable[str]) -> str:
        """The name of the module that receives all these tensors as they are, or else ""."""
        homes = {leaf: self._home(name, leaf) for leaf in leaves}
        if len({*homes.values()}) > 1:
            raise Unsupported(
                f"the checkpoint quantises {name!r}, and Transformers renames only some of its "
                f"tensors on loading, which go to {homes}; layers that stay whole are accepted"
            )
        return homes.popitem()[1]

    def experts_of(self, name: str) -> tuple[str, str, tuple[int, int] | None] | None:
        """The module of experts that gets this layer's weight, and its projection there. For the
        weight of a single expert, also that expert, and its place among those that are joined."""
        key, source = self._renamed(name, "weight")
        path, _, projection = key.removesuffix(".weight").rpartition(".")
        module = self.modules[path := self._module(path)]
        if not is_experts(module) or projection not in projections_of(module):
            return None
        if source is None:
            return path, projection, None
        rule = next(each for each in self._converters if source in each.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
        if module.is_transposed or steps != _STACKING[: len(rule.source_patterns)]:
            return None
        return path, projection, (int(name.split(".")[-2]), rule.source_patterns.index(source))

    def fused_experts(self, name: str) -> str:
        """The module of experts that has this name in the checkpoint, or else ""."""
        path = self._module(self._renamed(name, "blocks")[0].removesuffix(".blocks"))
        return path if is_experts(self.modules[path]) else ""

    def _renamed(self, name: str, leaf: str) -> Any:
        """The new key, and the converter that it goes through, if any."""
        return rename_source_key(f"{name}.{leaf}", self._renamings, self._converters)

    def _home(self, name: str, leaf: str) -> str:
        key, converter = self._renamed(name, leaf)
        home = self._module(key.removesuffix(f".{leaf}"))
        # The loader undoes a renaming that leads nowhere.
        if not home and (unchanged := self._module(name)):
            return unchanged
        if converter is not None:
            raise Unsupported(
                f"the checkpoint quantises {name!r}, which Transformers merges, splits or reorders "
                f"into {key!r} on loading; layers that it at most renames are accepted"
            )
        return home

    def _module(self, name: str) -> str:
        names = (name.removeprefix(f"{self._base}."), f"{self._base}.{name}", name)
        return next((each for each in names if each in self.modules), "")


def _require_known(name: str, keys: Iterable[str]) -> None:
    known = (*WEIGHT_KEYS, *_CALIBRATIONS)
    if unknown := [key for key in keys if key not in known and not key.startswith(STORED)]:
        raise Unsupported(
            f"the checkpoint has {unknown} for {name!r}, which truetile does not apply"
        )


def _take_experts(layers: dict[str, dict[str, torch.Tensor]], names: _Names) -> list[StoredExperts]:
    """Removes them from the `layers`."""
    found: dict[str, StoredExperts] = {}

    def at(path: str) -> StoredExperts:
        return found.setdefault(path, StoredExperts(path, names.modules[path]))

    for name, tensors in [*layers.items()]:
        if home := names.experts_of(name):
            path, projection, place = home
            _require_known(name, layers.pop(name))
            at(path).add(projection, f"{name}.", tensors, place)
        elif (path := names.fused_experts(name)) and "down_proj_blocks" in tensors:  # gpt-oss
            for projection in projections_of(names.modules[path]):
                keys = [f"{projection}_{leaf}" for leaf in ("blocks", "scales")]
                own = {key: tensors.pop(key) for key in keys if key in tensors}
                at(path).add(projection, f"{name}.{projection}_", own)
            _require_known(name, [key for key in layers.pop(name) if not key.endswith("_bias")])
    return [*found.values()]


@auto.register_quantizer(NAME)
class TruetileQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        if not checkpoint_files:  # Transformers does not show a quantiser the state_dict
            raise Unsupported(
                "state_dict is given for a quantised model; its name or folder is accepted"
            )
        layers = _quantized_layers(checkpoint_files)
        if not layers and not self.pre_quantized:
            raise InvalidArgument(
                "the checkpoint's files have no quantised weight; load it without a "
                "quantization_config, and call truetile.nn.quantize_"
            )
        names = _Names(model)
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        self._files, self._experts = checkpoint_files, _take_experts(layers, names)
        for each in self._experts:
            each.make_room(model)
        for name, tensors in layers.items():
            bias = tensors.pop("bias", None)
            if names.is_left_out(name, tensors):
                continue
            own = names.layer_of(name, tensors)
            if not is_plain(names.modules[own]):
                raise Unsupported(
                    f"the checkpoint quantises {name!r}, and {type(model).__name__} has no plain "
                    "linear layer of that name; embeddings, layers that the model lacks, and "
                    "experts in other layouts are not accepted"
                )
            if f"{own}.weight" in tied:
                raise Unsupported(
                    f"the checkpoint quantises {name!r}, whose weight the model ties to another; "
                    "if it has both, pass tie_word_embeddings=False"
                )
            _require_known(name, tensors)
            model.set_submodule(own, _Landing(names.modules[own], tensors, bias))
        self._needed_shapes = _shapes(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # Transformers 5.4 checks no shape when there is a quantiser.
        for key, shape in _shapes(model).items():
            if shape != (needed := self._needed_shapes.get(key, shape)):
                raise InvalidArgument(
                    f"the checkpoint has the shape {shape} for {key!r}, where the model needs "
                    f"{needed}"
                )
        # A list of all modules would keep the checkpoint's tensors beside the prepared ones.
        landings = [each for each in model.named_modules() if isinstance(each[1], _Landing)]
        for name, module in landings:
            if any(tensor.is_meta for tensor in module.buffers()):
                raise Unsupported(
                    f"device_map offloads {name!r}; quantised layers must stay on their device"
                )
            module.become_linear(name, self.quantization_config)
        config = self.quantization_config
        tensors = dict(_mapped(self._files if self._experts else ()))
        for each in self._experts:
            each.open(tensors, activation_format=config.activation_format, fast=config.fast)
        mark_as_quantized(model)
        return model


def open_checkpoints_of(
    *methods: str, activation_format: str | None = None, fast: bool = False
) -> None:
    """From now on, truetile opens the checkpoints whose `quant_method` is one of these.

    Their layers get these options, as in truetile.nn.Linear.
    """
    if not methods or not all(method in OTHER_METHODS for method in methods):
        raise InvalidArgument(
            f"methods is {methods!r}; {', '.join(map(repr, OTHER_METHODS))} are accepted"
        )
    if activation_format not in (None, *PACKING):
        raise InvalidArgument(
            f"activation_format is {activation_format!r}; {', '.join(PACKING)} and None "
            "are accepted"
        )
    options = {"activation_format": activation_format, "fast": to_flag("fast", fast)}
    for method in methods:
        auto.AUTO_QUANTIZATION_CONFIG_MAPPING[method] = TruetileConfig
        _options[method] = options


def mark_as_quantized(model: Any) -> None:
    """So that `save_pretrained` records how to open it."""
    model.config.quantization_config = config = TruetileConfig()
    model.hf_quantizer, model.is_quantized = TruetileQuantizer(config), True
    model.quantization_method = NAME
    model._weight_conversions = []  # or its layers would be saved under their former names
