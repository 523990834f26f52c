"""Block-scaled operands, and what the tests of their interface compare."""

import ml_dtypes
import numpy as np
import torch

import truetile as tt

OWN_DTYPES = {
    "mxfp8": (torch.float8_e4m3fn, torch.float8_e8m0fnu),
    "mxfp8_e5m2": (torch.float8_e5m2, torch.float8_e8m0fnu),
    "mxfp4": (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu),
    "nvfp4": (torch.float4_e2m1fn_x2, torch.float8_e4m3fn),
}
FORMATS = list(OWN_DTYPES)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_quantized(device, shape, format="mxfp8", swizzled=False):
    """Neighbouring blocks have different scales, so that a misplaced one shows."""
    spread = torch.randint(-3, 4, (*shape[:-1], shape[-1] // 16 + 1)).float().exp2()
    values = torch.randn(shape) * spread.repeat_interleave(16, -1)[..., : shape[-1]]
    return tt.quantize(values.to(device), format, swizzled=swizzled)


def with_parts(tensor, **parts):
    names = ("data", "scales", "format", "swizzled", "global_scale")
    return tt.BlockScaled(**{name: getattr(tensor, name) for name in names} | parts)


def bytes_of(tensor):
    return tensor.view(torch.uint8)


def values_of(tensor):
    return tt.dequantize(tensor, torch.float32) if isinstance(tensor, tt.BlockScaled) else tensor


def as_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    if name in ("float16", "float32"):
        return tensor.numpy()
    bits = tensor.view(torch.uint16 if name == "bfloat16" else torch.uint8).numpy()
    return bits.view(getattr(ml_dtypes, name, np.uint8))


def unpack_e2m1(data):
    codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)
    return E2M1.to(data.device)[codes.long()]


def swizzle(scales, padding=0):
    """Bytes of (rows, blocks) in tiles of 128 x 4, whose rows are interleaved in fours."""
    rows, blocks = scales.shape
    padded = torch.nn.functional.pad(scales, (0, -blocks % 4, 0, -rows % 128), value=padding)
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(padded.shape)


def check_product(out, a, b, alpha=1, bias=0):
    """Within float32's summing error of float64, beyond the rounding of the output."""
    exact = alpha * (values_of(a).double() @ values_of(b).double().T) + bias
    rounding = 0 if out.dtype == torch.float32 else torch.finfo(out.dtype).eps / 2
    assert out.shape == exact.shape
    assert (out.double() - exact).norm() <= (1e-5 + rounding) * exact.norm()
