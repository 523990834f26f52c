from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from truetile._block_scaled import BlockScaled, require_block_scaled, unchecked
from truetile._formats import PACKING, Parts
from truetile._ops.gemm import scaled_mm
from truetile._ops.quantize import dequantize, quantize
from truetile._values import to_flag
from truetile.errors import InvalidArgument, Unsupported

STORED = "quantized."  # the prefix of the weight's stored form in a layer's state dict
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def depth_unit(format: str, activation_format: str | None) -> int:
    """Of which scaled_mm needs K to be a multiple."""
    return 16 * max(PACKING[format][0], PACKING[activation_format or format][0])


def check_formats(format: object, activation_format: object) -> None:
    if not isinstance(format, str) or format not in PACKING:
        raise InvalidArgument(f"format is {format!r}; {', '.join(PACKING)} are accepted")
    partners = [each for each in PACKING if (each == "nvfp4") == (format == "nvfp4")]
    if activation_format not in (None, *partners):
        raise InvalidArgument(
            f"activation_format is {activation_format!r}; with {format} weights, "
            f"{', '.join(partners)} and None are accepted"
        )


def stored_options(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Any]:
    """A layer's activation_format and fast, which its state dict holds as JSON."""
    key = f"{prefix}{STORED}options"
    try:
        options = json.loads(bytes(tensors[key].tolist()))
        return {name: options[name] for name in ("activation_format", "fast")}
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{key!r} is missing or damaged ({error!r})") from None


_NO_TENSOR = (
    "the weight of a truetile.nn.Linear is a BlockScaled, not a tensor; if a module uses its "
    "layer's weight directly, name that layer in the `skip` of quantize_"
)


class Weight(BlockScaled):
    """Model code and LoRA libraries ask a layer's weight for the dtype of the layer's inputs."""

    __slots__ = ("dtype",)
    dtype: torch.dtype
    requires_grad = False

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {_NO_TENSOR}")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(_NO_TENSOR)

    __matmul__ = __torch_function__

    def __reduce__(self) -> tuple[Any, ...]:
        *parts, scale = self._parts  # torch cannot save the layer's bits and a float view of them
        return BlockScaled, (*parts, None if scale is None else scale.clone())


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """x @ weight.T + bias, with a frozen block-scaled weight.

    Gradients reach `x` and the bias. They pass through the rounding of `x` unchanged.

    Args:
        weight: (out_features, in_features). Its data is shared, not copied.
        bias: (out_features,), float16, bfloat16 or float32.
        activation_format: Quantise `x` to this format. By default `x` is multiplied as it is, or
            rounded to bfloat16 if it is float32.
        fast: As in `scaled_mm`.
    """

    __module__ = "truetile.nn"

    def __init__(
        self,
        weight: BlockScaled,
        bias: Tensor | None = None,
        *,
        activation_format: str | None = None,
        fast: bool = False,
    ) -> None:
        torch.nn.Module.__init__(self)
        require_block_scaled("weight", weight)
        self.activation_format, self.fast = activation_format, to_flag("fast", fast)
        # These are integers or empty, so that a change of the model's dtype rounds none of them.
        for name in ("codes", "scale_codes", "global_scale_bits", "like_inputs"):
            self.register_buffer(name, None, persistent=False)
        self._hold(weight)
        if bias is not None:
            self._check_bias(bias)
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias, bias.requires_grad)
        self.register_parameter("bias", bias)
        self.like_inputs = self.codes.new_empty(0, dtype=getattr(bias, "dtype", torch.bfloat16))

    def _hold(self, weight: BlockScaled) -> None:
        check_formats(weight.format, self.activation_format)
        unit = depth_unit(weight.format, self.activation_format)
        if not isinstance(weight.data, Tensor) or len(weight.shape) != 2 or weight.shape[1] % unit:
            raise InvalidArgument(
                f"weight is {weight!r}; torch tensors of shape (N, K) are accepted, where K is a "
                f"multiple of {unit}"
            )
        weight, scale = weight.to_linear(), weight.global_scale
        self.format = weight.format
        self.out_features, self.in_features = weight.shape
        self.codes = weight.data.view(torch.uint8).flatten(1)
        self.scale_codes = weight.scales.view(torch.uint8)
        # A copy, since the experts of one tensor share it.
        self.global_scale_bits = None if scale is None else scale.detach().clone().view(torch.int32)

    def _check_bias(self, bias: Any) -> None:
        if not isinstance(bias, Tensor):
            raise InvalidArgument(
                f"bias has type {type(bias).__name__}; a torch.Tensor is accepted"
            )
        if (bias.shape, bias.device) != ((self.out_features,), self.codes.device) or (
            bias.dtype not in FLOATS
        ):
            raise InvalidArgument(
                f"bias is {bias.dtype} of shape {tuple(bias.shape)} on {bias.device}; float16, "
                f"bfloat16 or float32 of shape ({self.out_features},) on {self.codes.device} "
                "is accepted"
            )

    def _global_scale(self) -> Tensor | None:
        bits = self.global_scale_bits
        return None if bits is None else bits.view(torch.float32)

    @property
    def weight(self) -> Weight:
        weight = object.__new__(Weight)
        weight._parts = Parts(
            self.codes, self.scale_codes, self.format, False, self._global_scale()
        )
        weight._held_as_bytes, weight.dtype = True, self.like_inputs.dtype
        return weight

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise InvalidArgument(f"x has type {type(x).__name__}; a torch.Tensor is accepted")
        if x.shape[-1:] != (self.in_features,) or x.dtype not in FLOATS:
            raise InvalidArgument(
                f"x is {x.dtype} of shape {tuple(x.shape)}; float16, bfloat16 or float32 with a "
                f"last axis of {self.in_features} is accepted"
            )
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rows, bias = x.reshape(math.prod(x.shape[:-1]), self.in_features), self.bias
        trains = rows.requires_grad or (bias is not None and bias.requires_grad)
        weight = self.codes, self.scale_codes, self._global_scale(), self.format
        if trains and torch.is_grad_enabled():
            out = _Product.apply(rows, bias, *weight, self.activation_format, self.fast)
        else:
            out = _multiply(rows, bias, *weight, self.activation_format, self.fast)
        return out.reshape(*x.shape[:-1], self.out_features)

    def shard(self, rank: int, ranks: int, *, along: str) -> Linear:
        """A copy of one of `ranks` equal parts, for tensor parallelism.

        Along "N", the parts' outputs lie side by side. Along "K", each takes its part of the
        input's last axis, and their outputs add up: only the first has the bias.
        """
        if along not in ("N", "K"):
            raise InvalidArgument(f"along is {along!r}; 'N' and 'K' are accepted")
        size, unit = (self.out_features, 1) if along == "N" else (self.in_features, 32)
        if not isinstance(ranks, int) or ranks < 1 or size % (ranks * unit):
            raise InvalidArgument(
                f"ranks is {ranks!r}; a number that divides {along} = {size} into multiples of "
                f"{unit} is accepted"
            )
        if not isinstance(rank, int) or not 0 <= rank < ranks:
            raise InvalidArgument(f"rank is {rank!r}; 0 to {ranks - 1} are accepted")

        def part(tensor: Tensor, axis: int = "NK".index(along)) -> Tensor:
            chosen = tensor.detach().tensor_split(ranks, axis)[rank]
            return chosen.clone(memory_format=torch.contiguous_format)

        scale, bias = self._global_scale(), None
        if self.bias is not None and (along == "N" or rank == 0):
            bias = part(self.bias) if along == "N" else self.bias.detach().clone()
            bias.requires_grad_(self.bias.requires_grad)
        weight = BlockScaled(part(self.codes), part(self.scale_codes), self.format, False, scale)
        layer = Linear(weight, bias, activation_format=self.activation_format, fast=self.fast)
        layer.like_inputs = self.like_inputs
        return layer

    def reset_parameters(self) -> None:
        raise InvalidArgument("a truetile.nn.Linear has no random state to go back to")

    def extra_repr(self) -> str:
        options = f"activation_format={self.activation_format!r}, fast={self.fast}"
        return f"{super().extra_repr()}, format={self.format!r}, {options}"

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.update(self.weight.state_dict(prefix + STORED))
        options = json.dumps({"activation_format": self.activation_format, "fast": self.fast})
        state[f"{prefix}{STORED}options"] = torch.tensor(
            [*options.encode()], dtype=torch.uint8, device="cpu"
        )
        # Loaders refuse a weight of the wrong shape, but some make up one that is missing.
        state[prefix + "weight"] = torch.tensor(math.nan, dtype=self.like_inputs.dtype)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        stored = {key: state.pop(key) for key in [*state] if key.startswith(prefix + STORED)}
        unquantized = state.pop(prefix + "weight", None)
        if stored:
            try:
                weight = BlockScaled.from_state_dict(stored, prefix + STORED)
                loaded = Linear(weight, **stored_options(stored, prefix))
                self._load(loaded, metadata.get("assign_to_params_buffers", False))
            except InvalidArgument as error:
                errors.append(f"{prefix}weight: {error}")
        elif unquantized is not None:
            errors.append(f"{prefix}weight is not quantised; load it before quantising the layer")
        else:
            missing.append(prefix + "weight")
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def _load(self, loaded: Linear, assign: bool) -> None:
        own, weight = self.weight, loaded.weight
        if (weight.shape, weight.format) != (own.shape, own.format):
            raise InvalidArgument(f"it is {weight!r}, where the layer has {own!r}")
        self.activation_format, self.fast = loaded.activation_format, loaded.fast
        if assign:
            self._hold(weight)
            self.like_inputs = self.codes.new_empty(0, dtype=own.dtype)
            return
        # In place, as CUDA graphs expect.
        self.codes.copy_(loaded.codes)
        self.scale_codes.copy_(loaded.scale_codes)
        if own.global_scale is not None:
            own.global_scale[...] = 1 if weight.global_scale is None else weight.global_scale
        elif loaded.global_scale_bits is not None:
            self.global_scale_bits = loaded.global_scale_bits.to(own.device)


def is_plain(layer: torch.nn.Module) -> bool:
    """Whether it is a torch.nn.Linear or GPT-2's Conv1D, and no subclass."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return type(layer) in (torch.nn.Linear, conv1d)


def weight_of(plain: torch.nn.Module) -> Tensor:
    """As (N, K), which Conv1D stores the other way round."""
    return plain.weight.detach() if type(plain) is torch.nn.Linear else plain.weight.detach().T


def turn_into_linear(layer: torch.nn.Module, quantized: Linear, dtype: torch.dtype) -> None:
    """In place, so that the layer keeps its hooks, and all modules that share it see the change."""
    layer._parameters.pop("weight", None)
    layer.__class__ = Linear
    for name in ("in_features", "out_features", "format", "activation_format", "fast"):
        setattr(layer, name, getattr(quantized, name))
    for name, buffer in quantized._buffers.items():
        layer.register_buffer(name, buffer, persistent=False)
    layer.like_inputs = layer.like_inputs.to(dtype)
    if hasattr(layer, "_old_forward"):  # Accelerate's wrapper, which moves inputs between devices
        layer._old_forward = Linear.forward.__get__(layer)


def _multiply(
    x: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    scale_codes: Tensor,
    global_scale: Tensor | None,
    format: str,
    activation_format: str | None,
    fast: bool,
) -> Tensor:
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():  # as torch 2.5 leaves it
        x, bias = x.detach(), None if bias is None else bias.detach()
    weight = unchecked(Parts(codes, scale_codes, format, False, global_scale), True)
    if activation_format is not None:
        a = quantize(x, activation_format)
    else:
        a = x.bfloat16() if x.dtype == torch.float32 else x
    return scaled_mm(a, weight, bias=bias, out_dtype=x.dtype, fast=fast)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True
    forward = staticmethod(_multiply)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.save_for_backward(*inputs[2:5])
        context.format = inputs[5]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dx = dbias = None
        if context.needs_input_grad[0]:
            # This product sums over N, across the blocks, so the weight has to be widened first.
            codes, scale_codes, global_scale = context.saved_tensors
            weight = unchecked(Parts(codes, scale_codes, context.format, False, global_scale), True)
            dx = gradient @ dequantize(weight, gradient.dtype)
        if context.needs_input_grad[1]:
            dbias = gradient.sum(0, dtype=torch.float32)
        return dx, dbias, None, None, None, None, None, None
