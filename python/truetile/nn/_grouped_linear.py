import torch
from torch import Tensor

from truetile._block_scaled import BlockScaled
from truetile._ops.experts import grouped_mm
from truetile._ops.quantize import dequantize, quantize
from truetile.nn._layer import Layer


class GroupedLinear(Layer):
    """`grouped_mm` with a frozen block-scaled weight of shape (E, N, K).

    It takes the arguments of `Linear`, and its bias is (E, N). Its `weight` suits `moe` too.
    """

    __module__ = "truetile.nn"
    _AXES = ("E", "N", "K")

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """`x` is (rows, K), sorted by expert. Gradients pass through its rounding unchanged."""
        weight, x = self.settled_weight(), self._checked(x)
        a: Tensor | BlockScaled = x.bfloat16() if x.is_cuda and x.dtype == torch.float32 else x
        if self.activation_format is not None:
            codes = quantize(x.detach(), self.activation_format, global_scale=self.input_scale)
            trains = x.requires_grad and torch.is_grad_enabled()
            a = a - a.detach() + dequantize(codes, a.dtype) if trains else codes  # type: ignore[union-attr]
        return grouped_mm(a, weight, offsets, bias=self.bias, out_dtype=x.dtype, fast=self.fast)

    def extra_repr(self) -> str:
        return f"{self.weight.shape}, bias={self.bias is not None}, {self._options()}"
