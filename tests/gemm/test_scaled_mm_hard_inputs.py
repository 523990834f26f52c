"""Values, sizes and layouts on which block-scaled products tend to go wrong."""

import math

import numpy as np
import pytest
import torch

import truetile as tt
from products import (
    FEW_AND_MANY_TOKENS,
    OUT_DTYPES,
    assert_accurate,
    check_product,
    random_operands,
    with_changed_bytes,
)
from truetile.testing.formats import (
    FLOAT_SCALED_FORMATS,
    FORMATS,
    MX_FORMATS,
    SPECIFICATIONS,
    decode,
    nearest_codes,
    swizzle,
)
from truetile.testing.gemm import FAST_TOLERANCE

pytestmark = pytest.mark.usefixtures("dirty_memory")

NAN_BYTE = 255  # in E8M0, E4M3 and E5M2 alike


def among_nans(matrix, padded_shape, index):
    filler = math.nan if matrix.is_floating_point() else NAN_BYTE
    return matrix.new_full(padded_shape, filler)[index].copy_(matrix)


def shifted(matrix):
    return among_nans(matrix.flatten(), (matrix.numel() + 1,), np.s_[1:]).view(matrix.shape)


MATRIX_LAYOUTS = {
    "wider rows": lambda t: among_nans(t, (len(t) + 9, t.shape[1] + 32), np.s_[:-9, 16:-16]),
    "odd rows": lambda t: among_nans(t, (len(t), t.shape[1] + 3), np.s_[:, :-3]),
    "every other row": lambda t: among_nans(t, (2 * len(t), t.shape[1]), np.s_[::2]),
    "misaligned": shifted,
    "columns apart": lambda t: t.T.contiguous().T,
}


def lay_out(operand, layout):
    is_quantised = isinstance(operand, tt.BlockScaled)
    return with_changed_bytes(operand, layout, layout) if is_quantised else layout(operand)


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        ("mxfp8", (1, 200, 464)),
        ("mxfp8", (1, 128, 400)),
        ("mxfp8_e5m2", (300, 130, 464)),
        ("mxfp4", (40, 130, 416)),
        ("nvfp4", (1, 130, 480)),
        ("nvfp4", (300, 130, 480)),
    ],
)
def test_nan_in_swizzled_padding_is_never_read(device, format, shape):
    def spoil_padding(tensor):
        padding = torch.from_numpy(swizzle(np.ones(tensor.scales.shape, np.uint8)) == 0).to(device)
        return with_changed_bytes(
            tensor.to_swizzled(), change_scales=lambda scales: scales.masked_fill(padding, NAN_BYTE)
        )

    a, b = random_operands(device, *shape, format, format)
    assert torch.equal(check_product(spoil_padding(a), spoil_padding(b)), check_product(a, b))


def small_elements(device, rows, k, format, scale_byte):
    """Elements that every format holds, and that bfloat16 holds under any scale."""
    values = np.random.default_rng(rows).choice([-1.5, -1, -0.5, 0.5, 1, 1.5], (rows, k))
    codes = nearest_codes(SPECIFICATIONS[format].elements, values)
    data = codes[:, ::2] | codes[:, 1::2] << 4 if SPECIFICATIONS[format].packed else codes
    scales = torch.full((rows, k // 32), scale_byte, dtype=torch.uint8, device=device)
    return tt.BlockScaled(torch.from_numpy(data).to(device), scales, format)


@pytest.mark.parametrize("m", FEW_AND_MANY_TOKENS)
@pytest.mark.parametrize("format", MX_FORMATS)
def test_scale_bytes_0_and_254_are_powers_of_two(device, format, m):
    for a_byte, b_byte in ((0, 254), (254, 0), (0, 200), (200, 0), (254, 60), (60, 254)):
        a = small_elements(device, m, 160, format, a_byte)
        b = small_elements(device, 70, 160, format, b_byte)
        out = tt.scaled_mm(a, b, out_dtype=torch.float32)
        assert torch.equal(out.double(), decode(a) @ decode(b).T), (a_byte, b_byte)


@pytest.mark.parametrize("m", FEW_AND_MANY_TOKENS)
@pytest.mark.parametrize(
    ("format", "part", "byte"),
    [
        *((format, "scales", NAN_BYTE) for format in FORMATS),
        ("nvfp4", "scales", 0x7F),
        ("mxfp8", "data", 0x7F),
        ("mxfp8", "data", 0xFF),
        ("mxfp8_e5m2", "data", 0x7D),
        ("mxfp8_e5m2", "data", 0xFE),
        ("mxfp8_e5m2", "data", 0x7C),  # infinity
    ],
)
def test_a_code_that_is_no_number_spoils_its_own_row_or_column(device, format, part, byte, m):
    a, b = random_operands(device, m, 140, 1056, format, format)
    expected = tt.scaled_mm(a, b, out_dtype=torch.float32)
    getattr(a, part).view(torch.uint8)[3, -1] = getattr(b, part).view(torch.uint8)[129, 6] = byte
    exact = (decode(a) @ decode(b).T).float()
    expected[3], expected[:, 129] = exact[3], exact[:, 129]
    assert (~expected.isfinite()).sum() == m + 140 - 1
    out = tt.scaled_mm(a, b, out_dtype=torch.float32)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", MX_FORMATS)
def test_a_nan_scale_spoils_even_a_block_of_zeros(device, format):
    a, b = (tt.quantize(torch.zeros(rows, 64, device=device), format) for rows in (2, 3))
    a.scales.view(torch.uint8)[0, 1] = b.scales.view(torch.uint8)[2, 0] = NAN_BYTE
    assert tt.scaled_mm(a, b).isnan().tolist() == [[True, True, True], [False, False, True]]


@pytest.mark.parametrize("m", FEW_AND_MANY_TOKENS)
@pytest.mark.parametrize("format", FORMATS)
def test_quantised_zeros_give_exactly_zero(device, format, m):
    a, b = random_operands(device, m, 70, 96, format, format)
    zero_a, zero_b = (tt.quantize(torch.zeros(rows, 96, device=device), format) for rows in (m, 70))
    for operands in ((zero_a, b), (a, zero_b), (zero_a, zero_b)):
        assert not tt.scaled_mm(*operands, out_dtype=torch.float32).any()


@pytest.mark.parametrize("size", [2.0**-55, 2.0**55])
def test_global_scales_far_from_one(device, size):
    x, w = (torch.randn(rows, 256, device=device) for rows in (9, 70))
    check_product(tt.quantize(x * size, "nvfp4"), tt.quantize(w / size, "nvfp4"))
    check_product(x.bfloat16(), tt.quantize(w * size, "nvfp4"), alpha=1 / size)


@pytest.mark.parametrize("m", [9, 70, 300])
def test_factors_whose_product_is_outside_float32(device, m):
    a, b = (
        tt.quantize(torch.randn(rows, 4096, device=device) * 2**-62, "nvfp4") for rows in (m, 70)
    )
    tiny = tt.scaled_mm(a, b, out_dtype=torch.float32).double()
    a, b = (tt.dequantize(each, torch.float32).double() for each in (a, b))
    assert ((tiny - a @ b.T).norm() / (a @ b.T).norm()).item() < 1e-5


def worst_row_error(out, a, b, alpha=1):
    exact = decode(a) @ decode(b).T * alpha
    return ((out - exact).norm(dim=1) / exact.norm(dim=1)).max()


@pytest.mark.parametrize("m", [5, 13, 70, 300])
@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", *FLOAT_SCALED_FORMATS])
def test_huge_activations_on_small_weights_do_not_overflow(device, format, kernels, m):
    """Every other row is tiny, and must not suffer for it."""
    sizes = torch.tensor([2.0**124, 2.0**-100], device=device).repeat(m)[:m, None]
    x = (torch.randn(m, 2080, device=device) * sizes).bfloat16()
    w = tt.quantize(torch.randn(300, 2080, device=device) * 2.0**-10, format)
    with tt.config(kernels=kernels):
        for weights in (w, w.prepare()):
            assert worst_row_error(tt.scaled_mm(x, weights, out_dtype=torch.float32), x, w) < 1e-5


@pytest.mark.parametrize("m", [5, 13, 70, 1100])
@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("format", FLOAT_SCALED_FORMATS)
@pytest.mark.parametrize("powers", [(124, -110), (-110, 124), (60, 58), (-60, -58)])
def test_two_float_scales_serve_the_whole_range(device, powers, format, kernels, m):
    a = tt.quantize(torch.randn(m, 1056, device=device) * 2.0 ** powers[0], "fp8_1x128")
    b = tt.quantize(torch.randn(1000, 1056, device=device) * 2.0 ** powers[1], format)
    with tt.config(kernels=kernels):
        assert worst_row_error(tt.scaled_mm(a, b, out_dtype=torch.float32), a, b) < FAST_TOLERANCE


@pytest.mark.parametrize("k", [256, 16384 + 32])
@pytest.mark.parametrize(("format", "alpha"), [("mxfp4", 2.0**-30), ("fp8_128x128", -(2.0**-30))])
def test_on_the_cpu_a_small_factor_brings_a_huge_sum_back_into_range(format, alpha, k):
    """Every other row is too small to survive having that factor applied first."""
    sizes = torch.tensor([2.0**124, 2.0**-115]).repeat(35)[:, None]
    x = (torch.randn(70, k) * sizes).bfloat16()
    w = tt.quantize(torch.randn(300, k) * 2.0**20, format)
    out = tt.scaled_mm(x, w, alpha=alpha, out_dtype=torch.float32)
    assert worst_row_error(out, x, w, alpha) < 1e-5
    assert torch.equal(out[1::2], tt.scaled_mm(x[1::2], w, alpha=alpha, out_dtype=torch.float32))


@pytest.mark.parametrize("pair", [("mxfp8", "mxfp4"), ("nvfp4", "nvfp4"), ("float16", "mxfp8")])
@pytest.mark.parametrize("swizzled", ["", "ab"])
@pytest.mark.parametrize(("m", "n"), [(0, 70), (5, 0), (0, 0)])
def test_no_rows(device, m, n, swizzled, pair):
    a, b = random_operands(device, m, n, 64, *pair, swizzled)
    for fast in (False, True):
        assert tt.scaled_mm(a, b, bias=torch.ones(n, device=device), fast=fast).shape == (m, n)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_partial_tiles(device, format):
    m, n = (8352, 1536) if device == "cuda" else (160, 192)
    a, b = random_operands(device, m, n, 2880, "mxfp8", format)
    a, b = (lay_out(each, MATRIX_LAYOUTS["wider rows"]) for each in (a, b))
    check_product(a, b)
    check_product(a, b, torch.bfloat16, fast=True)


@pytest.mark.parametrize("m", FEW_AND_MANY_TOKENS)
@pytest.mark.parametrize(
    ("a", "b", "k", "swizzled"),
    [
        ("mxfp8", "mxfp8", 464, ""),
        ("mxfp4", "mxfp8_e5m2", 480, "ab"),
        ("nvfp4", "nvfp4", 480, ""),
        ("bfloat16", "mxfp4", 512, ""),
        ("float16", "mxfp8", 464, "b"),
    ],
)
def test_any_layout_gives_the_same_bits(device, a, b, k, swizzled, m):
    a, b = random_operands(device, m, 140, k, a, b, swizzled)
    bias = torch.randn(140, device=device).bfloat16()
    expected = check_product(a, b, bias=bias)
    for name, layout in MATRIX_LAYOUTS.items():
        moved = lay_out(a, layout), lay_out(b, layout)
        out = tt.scaled_mm(*moved, bias=layout(bias[:, None])[:, 0], out_dtype=torch.float32)
        assert torch.equal(out, expected), name


@pytest.mark.parametrize("a", ["mxfp8", "bfloat16"])
def test_rows_that_share_their_memory(device, a):
    a, b = (
        lay_out(each, lambda part: part.expand(150, -1))
        for each in random_operands(device, 1, 1, 256, a)
    )
    check_product(a, b, bias=torch.ones(1, device=device).expand(150))


@pytest.mark.parametrize("dtype", OUT_DTYPES, ids=str)
@pytest.mark.parametrize(("m", "k"), [(1, 64), (21, 4096), (300, 64)])
def test_out_is_written_in_place_and_nothing_around_it(device, m, k, dtype):
    for n, before, after in ((136, 8, 16), (131, 8, 5), (131, 1, 1), (128, 3, 5), (131, 0, 0)):
        a, b = random_operands(device, m, n, k)
        whole = torch.full((m + 300, before + n + after), 7, dtype=dtype, device=device)
        out = whole[1 : m + 1, before : before + n]
        assert tt.scaled_mm(a, b, out=out) is out
        assert torch.equal(out, tt.scaled_mm(a, b, out_dtype=dtype))
        out.fill_(7)
        assert (whole == 7).all()


@pytest.mark.parametrize("m", [3, 131])
def test_rows_that_span_more_than_2_to_the_32_bytes(device, m):
    a, b = random_operands(device, m, 131, 512)
    memory = torch.empty(131, 2**25, dtype=torch.uint8, device=device)  # mostly never touched
    shelves = iter(memory[:, : 4 * 512].split(512, dim=1))

    def spread(part):
        return next(shelves)[: len(part), : part.shape[1]].copy_(part)

    expected = check_product(a, b)
    assert torch.equal(check_product(lay_out(a, spread), lay_out(b, spread)), expected)
    assert torch.equal(tt.scaled_mm(a, b, out=memory.view(torch.float32)[:m, :131]), expected)


@pytest.mark.gpu
def test_weights_of_more_than_2_to_the_32_bytes():
    _, last = random_operands("cuda", 1, 1152, 16384)

    def at_the_end(part):
        whole = part.new_zeros(2**18 + len(part), part.shape[1])
        whole[2**18 :] = part
        return whole

    b = lay_out(last, at_the_end)
    for m, fast in ((3, False), (2048, False), (2048, True)):
        a, _ = random_operands("cuda", m, 1, 16384)
        out = tt.scaled_mm(a, b, fast=fast)
        assert_accurate(out[:, 2**18 :], a, last, fast=fast)
        assert not out[:, : 2**18].any()


@pytest.mark.parametrize(
    ("m", "n", "k"), [(7, 300, 8192), (100, 300, 4096), (600, 700, 512), (64, 20_000, 416)]
)
def test_bits_repeat(device, m, n, k):
    a, b = random_operands(device, m, n, k, "bfloat16")
    runs = 50 if device == "cuda" else 3
    first, *others = (tt.scaled_mm(a, b, out_dtype=torch.float32) for _ in range(runs))
    assert all(torch.equal(first, other) for other in others)
