"""nvFuser's shapes, ways of quantising and tolerances, and each refusal's message."""

import re

import pytest
import torch

import truetile as tt
from operands import E2M1, bytes_of, swizzle, unpack_e2m1
from truetile.compat import nvf_cutlass

SHAPES = [(128, 128, 128), (128, 128, 256), (256, 128, 128), (128, 256, 256)]
NAN = 255  # in both dtypes of scales: nvFuser leaves their padding uninitialised


def blocks_of(x, size):
    return torch.nn.functional.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size))


def swizzled(scales):
    return swizzle(bytes_of(scales[..., 0]), padding=NAN).view(scales.dtype)


def to_mxfp8(x):
    """Data, scales, the values they stand for, and the factor that alpha must undo."""
    blocks = blocks_of(x, 32)
    unrounded = blocks.abs().amax(-1, keepdim=True) / 448
    scales = unrounded.to(torch.float8_e8m0fnu)
    data = (blocks / unrounded).round().clamp(-448, 448).to(torch.float8_e4m3fn)
    values = (data.float() * scales.float()).flatten(1)[:, : x.shape[1]]
    return data.flatten(1)[:, : x.shape[1]].contiguous(), swizzled(scales), values, 1


def to_nvfp4(x):
    factor = 2688 / x.max().item()
    blocks = blocks_of(x, 16)
    unrounded = (factor * blocks.abs().amax(-1, keepdim=True) / 6).clamp(2**-6, 448)
    scales = unrounded.to(torch.float8_e4m3fn)
    codes = ((blocks * factor / unrounded)[..., None] - E2M1).abs().argmin(-1).to(torch.uint8)
    data = codes[..., ::2] | codes[..., 1::2] << 4
    values = (unpack_e2m1(data) * scales.float()).flatten(1) / factor
    return data.flatten(1).view(torch.float4_e2m1fn_x2), swizzled(scales), values, factor


QUANTISERS = {"mxfp8": to_mxfp8, "nvfp4": to_nvfp4}
TOLERANCES = {
    ("mxfp8", torch.float16): {"atol": 1e-5, "rtol": 1e-3},
    ("mxfp8", torch.bfloat16): {"atol": 1e-5, "rtol": 1.6e-2},
    ("nvfp4", torch.float16): {"atol": 0.1, "rtol": 0.1},
    ("nvfp4", torch.bfloat16): {"atol": 0.1, "rtol": 0.1},
}


def problem(device, format, shape, dtype=torch.bfloat16):
    """The arguments, in order, and the float32 product of the values."""
    m, n, k = shape
    a, scales_a, values_a, factor_a = QUANTISERS[format](torch.randn(m, k).to(dtype).float())
    b, scales_b, values_b, factor_b = QUANTISERS[format](torch.randn(n, k).to(dtype).float())
    alpha = torch.tensor(1 / (factor_a * factor_b))
    tensors = {"a": a, "b": b, "scales_a": scales_a, "scales_b": scales_b, "alpha": alpha}
    arguments = {name: tensor.to(device) for name, tensor in tensors.items()}
    return arguments | {"out_dtype": dtype}, (values_a @ values_b.T).to(device)


def multiply(format, arguments):
    return getattr(nvf_cutlass, f"{format}_scaled_mm")(*arguments.values())


@pytest.mark.parametrize("shape", [*SHAPES, (1, 32, 96), (130, 160, 160)])
@pytest.mark.parametrize(("format", "dtype"), TOLERANCES)
def test_within_nvfusers_tolerances(device, format, dtype, shape):
    arguments, expected = problem(device, format, shape, dtype)
    out = multiply(format, arguments)
    torch.testing.assert_close(out, expected.to(dtype), **TOLERANCES[format, dtype])


@pytest.mark.parametrize("k", [16, 48, 144, 464])
def test_a_partial_last_block_has_its_scale(device, k):
    arguments, expected = problem(device, "mxfp8", (1, 16, k))
    out = multiply("mxfp8", arguments)
    torch.testing.assert_close(out, expected.bfloat16(), **TOLERANCES["mxfp8", torch.bfloat16])


def test_scales_that_lack_the_last_column_are_refused(device):
    arguments, _ = problem(device, "mxfp8", (1, 16, 144))
    floored = arguments["scales_a"][:, :4].contiguous()  # what nvFuser asks for
    message = "scales_a has shape (128, 4); (128, 8) is accepted, which is (1, 144 / 32) rounded up"
    with pytest.raises(RuntimeError, match=re.escape(message)):
        multiply("mxfp8", arguments | {"scales_a": floored})


def test_only_the_first_element_of_alpha_is_read(device):
    arguments, _ = problem(device, "mxfp8", SHAPES[0])
    alpha = torch.tensor([[2.0, 5.0]], device=device)
    doubled = multiply("mxfp8", arguments | {"alpha": alpha})
    assert torch.equal(doubled, 2 * multiply("mxfp8", arguments))


def cut(rows=None, columns=None):
    return lambda t: bytes_of(t)[:rows, :columns].contiguous().view(t.dtype)


# The format, the message, and how to spoil the arguments it names, for (M, N, K) = (130, 64, 160).
REFUSALS = [
    ("mxfp8", "a has type NoneType; a torch.Tensor is", {"a": lambda t: None}),
    ("mxfp8", "alpha has type float; a torch.Tensor is", {"alpha": float}),
    ("mxfp8", "a has dtype torch.uint8; torch.float8_e4m3fn is", {"a": bytes_of}),
    ("mxfp8", "b has dtype torch.uint8; torch.float8_e4m3fn is", {"b": bytes_of}),
    ("nvfp4", "a has dtype torch.uint8; torch.float4_e2m1fn_x2 is", {"a": bytes_of}),
    ("nvfp4", "b has dtype torch.uint8; torch.float4_e2m1fn_x2 is", {"b": bytes_of}),
    ("mxfp8", "scales_a has dtype torch.uint8; torch.float8_e8m0fnu is", {"scales_a": bytes_of}),
    ("mxfp8", "scales_b has dtype torch.uint8; torch.float8_e8m0fnu is", {"scales_b": bytes_of}),
    ("nvfp4", "scales_a has dtype torch.uint8; torch.float8_e4m3fn is", {"scales_a": bytes_of}),
    ("nvfp4", "scales_b has dtype torch.uint8; torch.float8_e4m3fn is", {"scales_b": bytes_of}),
    ("nvfp4", "alpha has dtype torch.float16; torch.float32 is", {"alpha": torch.Tensor.half}),
    ("nvfp4", "alpha has shape (0,); one element is", {"alpha": lambda t: t.new_ones(0)}),
    ("mxfp8", "scales_b is on meta; it must be on", {"scales_b": lambda t: t.to("meta")}),
    ("mxfp8", "b has strides (320, 1); only a contiguous tensor", {"b": lambda t: t[::2]}),
    ("mxfp8", "scales_a has strides (1, 8); only a contiguous", {"scales_a": torch.t}),
    (
        "mxfp8",
        "out_dtype is torch.float32; torch.float16 and torch.bfloat16 are",
        {"out_dtype": lambda _: torch.float32},
    ),
    ("mxfp8", "a has shape (1, 130, 160); (M, K) is", {"a": lambda t: t[None]}),
    ("nvfp4", "b has shape (80,); (N, K / 2) is", {"b": lambda t: t[0]}),
    ("nvfp4", "b has shape (64, 64); (N, K / 2) = (64, 80) is", {"b": cut(columns=64)}),
    ("mxfp8", "b has shape (40, 160), so N is 40; a multiple of 16 is", {"b": cut(40)}),
    ("nvfp4", "b has shape (48, 80), so N is 48; a multiple of 32 is", {"b": cut(48)}),
    (
        "mxfp8",
        "b has shape (64, 152), so K is 152; a multiple of 16 is",
        {"a": cut(columns=152), "b": cut(columns=152)},
    ),
    (
        "nvfp4",
        "b has shape (64, 72), so K is 144; a multiple of 32 is",
        {"a": cut(columns=72), "b": cut(columns=72)},
    ),
    ("mxfp8", "scales_a has shape (130, 5); (256, 8) is", {"scales_a": cut(130, 5)}),
    ("nvfp4", "scales_b has shape (1536,); (128, 12) is", {"scales_b": torch.flatten}),
    ("mxfp8", "data is a lazily negated view", {"a": torch._neg_view}),
]


@pytest.mark.parametrize(("format", "message", "spoilers"), REFUSALS)
def test_refusals_name_what_is_expected(device, format, message, spoilers):
    arguments, _ = problem(device, format, (130, 64, 160))
    arguments |= {name: spoil(arguments[name]) for name, spoil in spoilers.items()}
    with pytest.raises(RuntimeError, match="^" + re.escape(message)) as raised:
        multiply(format, arguments)
    assert isinstance(raised.value, tt.InvalidArgument)
