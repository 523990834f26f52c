from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truetile import _checkpoints
from truetile._block_scaled import BlockScaled, unchecked
from truetile._formats import block_rows
from truetile._ops.gemm import scaled_mm
from truetile._ops.quantize import dequantize, quantize
from truetile.errors import InvalidArgument
from truetile.nn._layer import Layer, weight_parts


class Linear(Layer, torch.nn.Linear):  # type: ignore[misc]
    """x @ weight.T + bias, with a frozen block-scaled weight.

    Gradients reach `x` and the bias. They pass through the rounding of `x` unchanged.

    Args:
        weight: (out_features, in_features). The layer holds a copy, prepared where that helps.
        bias: (out_features,), float16, bfloat16 or float32.
        activation_format: Quantise `x` to this format. By default `x` is multiplied as it is, or
            rounded to bfloat16 if it is float32.
        fast: As in `scaled_mm`.
        input_scale: A calibrated global scale for NVFP4 activations: a float, or a tensor of one.
            By default each input gets its own.
    """

    __module__ = "truetile.nn"
    _AXES = ("N", "K")

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        prefix: str,
        *,
        activation_format: str | None = None,
        fast: bool = False,
    ) -> Linear:
        """The weight that `BlockScaled.from_checkpoint` finds, with its bias if it has one.

        NVFP4 activations get the global scale that the checkpoint has calibrated, if it has one.
        """
        weight, bias = BlockScaled.from_checkpoint(tensors, prefix), tensors.get(prefix + "bias")
        scale = _checkpoints.input_scale(tensors, prefix) if activation_format == "nvfp4" else None
        return cls(weight, bias, activation_format=activation_format, fast=fast, input_scale=scale)

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        self._follow_buffers()
        rows, bias = x.reshape(math.prod(x.shape[:-1]), self.in_features), self.bias
        trains = rows.requires_grad or (bias is not None and bias.requires_grad)
        options = self.activation_format, self.input_scale, self.fast
        if trains and torch.is_grad_enabled():
            out = _Product.apply(rows, bias, *self._parts(), *options)
        else:
            out = _multiply(rows, bias, *self._parts(), *options)
        return out.reshape(*x.shape[:-1], self.out_features)

    def shard(self, rank: int, ranks: int, *, along: str) -> Linear:
        """A copy of one of `ranks` equal parts, for tensor parallelism.

        Along "N", the parts' outputs lie side by side. Along "K", each takes its part of the
        input's last axis, and their outputs add up: only the first has the bias.
        """
        if along not in ("N", "K"):
            raise InvalidArgument(f"along is {along!r}; 'N' and 'K' are accepted")
        if along == "N":
            size, unit = self.out_features, block_rows(self.format)
        else:
            size, unit = self.in_features, 128 if "128" in self.format else 32
        if not isinstance(ranks, int) or ranks < 1 or (ranks > 1 and size % (ranks * unit)):
            raise InvalidArgument(
                f"ranks is {ranks!r}; a number that divides {along} = {size} into multiples of "
                f"{unit} is accepted"
            )
        if not isinstance(rank, int) or not 0 <= rank < ranks:
            raise InvalidArgument(f"rank is {rank!r}; 0 to {ranks - 1} are accepted")

        def part(tensor: Tensor, axis: int = "NK".index(along)) -> Tensor:
            chosen = tensor.detach().tensor_split(ranks, axis)[rank]
            return chosen.clone(memory_format=torch.contiguous_format)

        bias = None
        if self.bias is not None and (along == "N" or rank == 0):
            bias = part(self.bias) if along == "N" else self.bias.detach().clone()
            bias.requires_grad_(self.bias.requires_grad)
        codes, scales, format, _, global_scale = self.weight._plain_parts()
        codes = codes.view(torch.uint8)
        scales = scales.clone() if (along, format) == ("K", "fp8_rowwise") else part(scales)
        weight = BlockScaled(part(codes), scales, format, False, global_scale)
        layer = Linear(
            weight,
            bias,
            activation_format=self.activation_format,
            fast=self.fast,
            input_scale=self.input_scale,
        )
        layer.like_inputs = self.like_inputs
        return layer

    def reset_parameters(self) -> None:
        raise InvalidArgument("a truetile.nn.Linear has no random state to go back to")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._options()}"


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
    for name in (
        "in_features",
        "out_features",
        "format",
        "activation_format",
        "fast",
        "_settled_on",
    ):
        setattr(layer, name, getattr(quantized, name))
    for name, buffer in quantized._buffers.items():
        layer.register_buffer(name, buffer)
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
    input_scale: Tensor | None,
    fast: bool,
) -> Tensor:
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():  # as torch 2.5 leaves it
        x, bias = x.detach(), None if bias is None else bias.detach()
    weight = unchecked(weight_parts(codes, scale_codes, global_scale, format), True)
    if activation_format is not None:
        a = quantize(x, activation_format, global_scale=input_scale)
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
            parts = weight_parts(codes, scale_codes, global_scale, context.format)
            dx = gradient @ dequantize(unchecked(parts, True), gradient.dtype)
        if context.needs_input_grad[1]:
            dbias = gradient.sum(0, dtype=torch.float32)
        return dx, dbias, None, None, None, None, None, None, None
