"""fast=True keeps within its bound on any input, by folding or by declining to."""

from functools import partial

import pytest
import torch

import truetile as tt
from products import (
    FAST_SHAPE,
    OUT_DTYPES,
    check_product,
    normal_values,
    opposed,
    random_operands,
    with_changed_bytes,
)
from truetile.testing.formats import MX_FORMATS, decode
from truetile.testing.machine import Machine

pytestmark = pytest.mark.usefixtures("dirty_memory")

BOUND = 2e-2  # of the product of the norms of an element's two rows


def shape_on(device):
    return FAST_SHAPE if device == "cuda" else (40, 50, 512)


def quantized(values, format="mxfp8"):
    return [tt.quantize(each, format) for each in values]


def both(change):
    return lambda x, w: (change(x), change(w))


def with_outliers(x, share=1e-3):
    return torch.where(torch.rand_like(x) < share, 1000 * x, x)


def with_outlier_channels(x, columns=slice(5, None, 397)):
    x[:, columns] *= 1000
    return x


def massive_in_a_dead_channel(x, w, columns, size):
    """In one row, which then holds most of the result."""
    x[18, columns], w[:, columns] = size, 0
    x[18] *= 100
    return x, w


def one_positive_row(x, w):
    x[18], w = 1 + x[18].abs() / 10, 1.5 + w.abs() / 10
    x[18, ::128], w[:, ::128] = 128, 128
    return x, w


def gram_matrix(x, _):
    x = x * (1 + 99 * (torch.rand_like(x) < 1e-3))
    return x, x


def a_few_equal_outliers(x, _):
    x[5::1024, 7] = 128
    return x, x


def just_under_the_adders_last_bit(x, _, signs=1):
    """One product of 2^16 in each 128, after which the FP8 adder drops all those below 8."""
    x.fill_(2.75)[:, ::128] = 256
    return x * signs, x * signs


# Products that the FP8 adder truncates all in one direction, or that are tiny beside the norms.
HARD_INPUTS = {
    "opposed channels 10": partial(opposed, exponent=10, run=1),
    "one positive row": one_positive_row,
    "a matrix with outliers, by itself": gram_matrix,
    "a few equal outliers": a_few_equal_outliers,
    "the worst": just_under_the_adders_last_bit,
    "the worst, with signs": lambda x, w: just_under_the_adders_last_bit(x, w, w[0].sign()),
    "all positive": both(torch.abs),
    "uniform": both(torch.rand_like),
    "nearly constant": both(lambda x: 1 + x / 16),
    "log-normal": both(torch.exp),
    "wide log-normal": both(lambda x: (3 * x).exp()),
    "all-positive outliers": both(lambda x: with_outliers(x.abs())),
    "all-positive outlier channels": lambda x, w: (with_outlier_channels(x.abs()), w.abs()),
    "an outlier first in both": both(lambda x: with_outlier_channels(x.abs(), 0)),
}

INPUTS = {
    "one massive value": partial(massive_in_a_dead_channel, columns=5, size=2e4),
    "massive in each block": partial(
        massive_in_a_dead_channel, columns=slice(5, None, 32), size=1e7
    ),
    "normal": lambda x, w: (x, w),
    "ReLU": lambda x, w: (x.relu(), w),
    "outliers": both(with_outliers),
    "outlier channels": lambda x, w: (with_outlier_channels(x), w),
    "rows of all sizes": both(lambda x: x * (60 * torch.rand_like(x[:, :1]) - 30).exp2()),
    "sparse": both(lambda x: x * (torch.rand_like(x) < 0.02)),
    **{f"opposed blocks {e}": partial(opposed, exponent=e) for e in (3, 4, 5, 6, 8, 12, 20)},
    **{f"opposed stretches {e}": partial(opposed, exponent=e, run=256) for e in (4, 6, 20)},
    **{f"opposed channels {e}": partial(opposed, exponent=e, run=1) for e in (2, 4, 6)},
}


@pytest.mark.parametrize("format", MX_FORMATS)
@pytest.mark.parametrize("inputs", INPUTS)
def test_products_of_mixed_signs_are_about_as_accurate_as_bfloat16(device, inputs, format):
    values = INPUTS[inputs](*normal_values(device, *shape_on(device)))
    check_product(*quantized(values, format), torch.bfloat16, fast=True)


def worst_error(a, b):
    out = tt.scaled_mm(a, b, out_dtype=torch.float32, fast=True)
    a, b = decode(a), decode(b)
    return ((out - a @ b.T).abs() / a.norm(dim=1).outer(b.norm(dim=1))).max()


@pytest.mark.parametrize("format", MX_FORMATS)
@pytest.mark.parametrize("inputs", HARD_INPUTS)
def test_hard_inputs_keep_within_the_bound(device, inputs, format):
    values = HARD_INPUTS[inputs](*normal_values(device, *shape_on(device)))
    assert worst_error(*quantized(values, format)) < BOUND


@pytest.mark.gpu
@pytest.mark.sm90
def test_the_worst_rows_come_near_the_bound():
    values = just_under_the_adders_last_bit(*normal_values("cuda", *FAST_SHAPE))
    assert BOUND / 2 < worst_error(*quantized(values)) < BOUND


def test_long_sums(device):
    values = normal_values(device, *((2048, 2048, 32768) if device == "cuda" else (8, 8, 32768)))
    check_product(*quantized(values), torch.bfloat16, fast=True)
    assert worst_error(*quantized(just_under_the_adders_last_bit(*values))) < BOUND


@pytest.mark.parametrize("a", MX_FORMATS)
@pytest.mark.parametrize("b", MX_FORMATS)
def test_every_pair_with_partial_tiles_and_options(device, a, b):
    m, n, k = shape_on(device)
    k -= 32 if "mxfp4" in (a, b) else 16
    operands = random_operands(device, m + 3, n - 5, k, a, b, swizzled="ab" if a == b else "")
    options = {
        "alpha": torch.tensor(-0.3, device=device),
        "bias": torch.randn(n - 5, device=device),
    }
    check_product(*operands, OUT_DTYPES[MX_FORMATS.index(a)], fast=True, **options)


def can_fold(device):
    return "sm90" in Machine(device).families


def routes_agree(a, b):
    fast, exact = (tt.scaled_mm(a, b, out_dtype=torch.float32, fast=flag) for flag in (True, False))
    return torch.equal(fast.view(torch.int32), exact.view(torch.int32))


def test_a_gpu_folds_normal_data_and_repeats_its_bits(device):
    a, b = quantized(normal_values(device, *shape_on(device)))
    assert routes_agree(a, b) != can_fold(device)
    assert torch.equal(tt.scaled_mm(a, b, fast=True), tt.scaled_mm(a, b, fast=True))


def test_zero_blocks_and_rows_do_not_stop_folding(device):
    x, w = normal_values(device, *shape_on(device))
    x[:, 64:128] = x[7] = w[-1] = 0
    a, b = quantized((x, w))
    out = check_product(a, b, torch.bfloat16, fast=True)
    assert not out[7].any()
    assert not out[:, -1].any()
    assert routes_agree(a, b) != can_fold(device)


def test_opposed_scales_take_the_exact_route(device):
    assert routes_agree(*quantized(opposed(*normal_values(device, *shape_on(device)), 12)))


def test_a_row_far_below_its_largest_scale_takes_the_exact_route(device):
    """No block is too deep, but none is large enough for folding to keep the row's norm."""
    a, b = quantized(normal_values(device, *shape_on(device)))
    scales = a.scales.view(torch.uint8)
    a.data.view(torch.uint8)[3, :32], scales[3, 0] = 0, scales[3].max() + 7
    assert routes_agree(a, b)


def test_one_pair_of_opposed_rows_is_noticed(device):
    """Folding would lose their whole product."""
    x, w = normal_values(device, *shape_on(device))
    x[17:18], w[33:34] = opposed(x[17:18], w[33:34], 12)
    x[:17] = x[18:] = w[:33] = w[34:] = 0
    check_product(*quantized((x, w)), fast=True)


# The product folds the rows of its later tiles as it runs: here features, tokens, and both.
LATE_SHAPES = [(1100, 20001, 8192), (30001, 1500, 4096), (6000, 7000, 2080)]


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("shape", LATE_SHAPES, ids=str)
def test_no_tile_starts_before_its_rows_are_folded(shape):
    """Each call finds the other operands' rows and factors in its scratch."""
    problems = [
        quantized(INPUTS["rows of all sizes"](*normal_values("cuda", *shape))) for _ in range(2)
    ]
    expected = [check_product(a, b, torch.bfloat16, fast=True) for a, b in problems]
    for (a, b), right in 10 * list(zip(problems, expected, strict=True)):
        assert torch.equal(tt.scaled_mm(a, b, fast=True), right)
    assert not routes_agree(*problems[0])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LATE_SHAPES, ids=str)
@pytest.mark.parametrize("side", [0, 1], ids=["a", "b"])
def test_rows_folded_under_the_product_count_in_the_verdict(shape, side):
    values = normal_values("cuda", *shape)
    values[side][-1, :32] *= 2.0**20
    assert routes_agree(*quantized(values))


@pytest.mark.parametrize("side", [0, 1], ids=["a", "b"])
@pytest.mark.parametrize(
    ("format", "part", "byte"),
    [("mxfp8", "scales", 255), ("mxfp8", "data", 0x7F), ("mxfp8_e5m2", "data", 0x7C)],
)
def test_values_that_are_not_finite_take_the_exact_route(device, format, part, byte, side):
    operands = quantized(normal_values(device, *shape_on(device)), format)
    getattr(operands[side], part).view(torch.uint8)[-3, -2] = byte
    assert not tt.scaled_mm(*operands, fast=True).isfinite().all()
    assert routes_agree(*operands)


@pytest.mark.parametrize("shift", [-110, 110])
def test_scales_near_the_ends_of_their_range(device, shift):
    def shifted(tensor, by):
        return with_changed_bytes(tensor, change_scales=lambda scales: (scales.int() + by).byte())

    a, b = quantized(normal_values(device, *shape_on(device)))
    check_product(shifted(a, shift), shifted(b, -shift), torch.bfloat16, fast=True)


@pytest.mark.parametrize("pair", [("nvfp4", "nvfp4"), ("bfloat16", "mxfp8")])
def test_where_folding_cannot_help_it_is_the_exact_route(device, pair):
    assert routes_agree(*random_operands(device, *shape_on(device), *pair))


def test_nothing_is_written_around_out(device):
    m, n, k = shape_on(device)
    a, b = quantized(normal_values(device, m - 3, n - 5, k))
    for before in (8, 1):
        whole = torch.full((m + 300, n + 16), 7, dtype=torch.bfloat16, device=device)
        out = whole[1 : m - 2, before : before + n - 5]
        tt.scaled_mm(a, b, fast=True, out=out)
        assert torch.equal(out, tt.scaled_mm(a, b, fast=True))
        out.fill_(7)
        assert (whole == 7).all()
