"""The tensor cores truncate as they add, so K is summed in parts."""

import pytest
import torch

import truetile as tt
from products import OUT_DTYPES, PART_DEPTHS, check_product, operand, random_operands

pytestmark = pytest.mark.usefixtures("dirty_memory")


@pytest.fixture(
    params=[
        ("cpu", "auto"),
        pytest.param(("cuda", "auto"), marks=pytest.mark.gpu),
        pytest.param(("cuda", "portable"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def device(request):
    with tt.config(kernels=request.param[1]):
        yield request.param[0]


def error_of_equal_rows(a_row, b_row, m, kind, dtype):
    """Relative, and beyond one rounding of the result."""
    a, b = operand(a_row.expand(m, -1), kind), operand(b_row.expand(8, -1), "mxfp8")
    out = tt.scaled_mm(a, b, alpha=1 / len(a_row), out_dtype=dtype)
    a = tt.dequantize(a, torch.float32) if kind == "mxfp8" else a
    exact = (a[0].double() * tt.dequantize(b, torch.float32)[0]).mean()
    return (out.double() / exact - 1).abs().max() - torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("dtype", OUT_DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["mxfp8", "bfloat16", "float16"])
@pytest.mark.parametrize("m", [3, 40])
def test_terms_of_one_sign(device, m, kind, dtype):
    rows = 1 + torch.rand(2, 2**23 if device == "cuda" else 2**16, device=device)
    limit = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps / 4
    assert error_of_equal_rows(*rows, m, kind, dtype) < limit


@pytest.mark.parametrize("dtype", OUT_DTYPES, ids=str)
@pytest.mark.parametrize("small", [2.0**-24, 2.0**-25])
@pytest.mark.parametrize("m", [3, 40])
def test_terms_just_under_the_adders_last_bit_keep_within_the_bound(device, m, small, dtype):
    row = torch.full((2**18,), 0.99 * small, device=device)
    row[:: PART_DEPTHS[dtype]] = 1
    error = error_of_equal_rows(row * 2**15, torch.ones_like(row), m, "bfloat16", dtype)
    assert error < 1e-7 * PART_DEPTHS[dtype]


@pytest.mark.parametrize("k", [2048, 2080, 4096, 6176])
@pytest.mark.parametrize("pair", [("mxfp8", "mxfp8"), ("float16", "mxfp4"), ("nvfp4", "nvfp4")])
def test_every_tile_of_a_block_starts_its_own_parts(device, pair, k):
    m, n = (4100, 3000) if device == "cuda" else (5, 300)
    check_product(*random_operands(device, m, n, k, *pair))


@pytest.mark.gpu
def test_every_pass_over_few_tokens_starts_its_own_parts():
    check_product(*random_operands("cuda", 5, 8500, 32768 + 160, "bfloat16", "mxfp4"))


@pytest.mark.parametrize("m", [3, 300])
def test_infinity_outlasts_the_parts(device, m):
    a = torch.ones(m, 2**17, dtype=torch.bfloat16, device=device)
    b = tt.quantize(a[:3], "mxfp8")
    a[1, 5] = torch.inf
    out = tt.scaled_mm(a, b, out_dtype=torch.float32)
    assert out[:3, 0].tolist() == [2**17, torch.inf, 2**17]
