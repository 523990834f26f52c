"""The block-scaled products of nvFuser's `nvfuser_direct.nvf_cutlass`, without Blackwell.

They accept and refuse what nvFuser's do, but for three things. Tensors may be on the CPU. Where
K % 128 is 16, nvFuser's MXFP8 scales lack the last block's column, so the full shape is required.
And a wanted gradient is refused, not dropped.
"""

import torch

import truetile as tt
from truetile._formats import OWN_DTYPES, PACKING, scales_shape

__all__ = ["ArgumentError", "mxfp8_scaled_mm", "nvfp4_scaled_mm"]


class ArgumentError(tt.InvalidArgument, RuntimeError):
    """A wrong argument, which nvFuser reports as a RuntimeError."""


_Operand = tuple[torch.Tensor, torch.Tensor]  # data and scales


def mxfp8_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    alpha: torch.Tensor,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """Compute alpha * a b^T, of shape (M, N). Every tensor is contiguous.

    Args:
        a: (M, K), float8_e4m3fn. K is a multiple of 16.
        b: (N, K), float8_e4m3fn. N is a multiple of 16.
        scales_a: float8_e8m0fnu, swizzled: (M, K / 32), rounded up to multiples of (128, 4).
        scales_b: The same for b.
        alpha: float32, of which the first element is read on the device.
        out_dtype: torch.float16 or torch.bfloat16.
    """
    return _multiply("mxfp8", (a, scales_a), (b, scales_b), alpha, out_dtype)


def nvfp4_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    alpha: torch.Tensor,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """Compute alpha * a b^T, of shape (M, N). Every tensor is contiguous.

    Args:
        a: (M, K / 2), float4_e2m1fn_x2. K is a multiple of 32.
        b: (N, K / 2), float4_e2m1fn_x2. N is a multiple of 32.
        scales_a: float8_e4m3fn, swizzled: (M, K / 16), rounded up to multiples of (128, 4).
        scales_b: The same for b.
        alpha: float32, of which the first element is read on the device. It holds the product of
            the global scales.
        out_dtype: torch.float16 or torch.bfloat16.
    """
    return _multiply("nvfp4", (a, scales_a), (b, scales_b), alpha, out_dtype)


def _multiply(
    format: str, a: _Operand, b: _Operand, alpha: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor:
    # As in what `tt.quantize` returns, bytes stand for the dtypes that torch gains in 2.7 and 2.8.
    data_dtype, scales_dtype = [getattr(torch, own, torch.uint8) for own in OWN_DTYPES[format]]
    for name, (data, scales) in (("a", a), ("b", b)):
        _require_tensor(name, data, data_dtype, a[0])
        _require_tensor(f"scales_{name}", scales, scales_dtype, a[0])
    _require_tensor("alpha", alpha, torch.float32, a[0])
    if alpha.numel() == 0:
        raise ArgumentError(f"alpha has shape {tuple(alpha.shape)}; one element is accepted")
    if out_dtype not in (torch.float16, torch.bfloat16):
        raise ArgumentError(
            f"out_dtype is {out_dtype!r}; torch.float16 and torch.bfloat16 are accepted"
        )
    _require_sizes(format, a[0], b[0])
    first = alpha if alpha.numel() == 1 else alpha.view(-1)[0]
    try:
        operands = _wrap(format, "a", *a), _wrap(format, "b", *b)
        return tt.scaled_mm(*operands, alpha=first, out_dtype=out_dtype)
    except tt.InvalidArgument as error:
        raise ArgumentError(*error.args) from None


def _require_tensor(name: str, tensor: object, dtype: torch.dtype, a: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"{name} has type {type(tensor).__name__}; a torch.Tensor is accepted")
    if tensor.dtype != dtype:
        raise ArgumentError(f"{name} has dtype {tensor.dtype}; {dtype} is accepted")
    if tensor.device != a.device:
        raise ArgumentError(f"{name} is on {tensor.device}; it must be on {a.device}, like a")
    if not tensor.is_contiguous():
        raise ArgumentError(
            f"{name} has strides {tensor.stride()}; only a contiguous tensor is accepted"
        )


def _require_sizes(format: str, a: torch.Tensor, b: torch.Tensor) -> None:
    per_byte, _ = PACKING[format]
    columns, multiple = ("K", 16) if per_byte == 1 else ("K / 2", 32)
    for name, rows, data in (("a", "M", a), ("b", "N", b)):
        if data.ndim != 2:
            raise ArgumentError(
                f"{name} has shape {tuple(data.shape)}; ({rows}, {columns}) is accepted"
            )
    if b.shape[1] != a.shape[1]:
        raise ArgumentError(
            f"b has shape {tuple(b.shape)}; (N, {columns}) = {(b.shape[0], a.shape[1])} is "
            f"accepted, since a has shape {tuple(a.shape)}"
        )
    for axis, size in (("K", b.shape[1] * per_byte), ("N", b.shape[0])):
        if size % multiple != 0:
            raise ArgumentError(
                f"b has shape {tuple(b.shape)}, so {axis} is {size}; "
                f"a multiple of {multiple} is accepted"
            )


def _wrap(format: str, name: str, data: torch.Tensor, scales: torch.Tensor) -> tt.BlockScaled:
    per_byte, block = PACKING[format]
    rows, k = data.shape[0], data.shape[1] * per_byte
    expected = scales_shape((rows, k), format, swizzled=True)
    if scales.shape != expected:
        raise ArgumentError(
            f"scales_{name} has shape {tuple(scales.shape)}; {expected} is accepted, which is "
            f"({rows}, {k} / {block}) rounded up to multiples of (128, 4)"
        )
    return tt.BlockScaled(data, scales, format, swizzled=True)
