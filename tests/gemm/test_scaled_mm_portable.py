"""The portable kernels of scaled_mm: where they are planned, and each tile at its edges."""

import pytest
import torch

import truetile as tt
from planning import unfilled
from products import FAST_SHAPE, OUT_DTYPES, check_product, random_operands
from truetile.testing.formats import FORMATS

# A shape for each tile, on an H100.
TILES = {16: (7, 77), 64: (61, 16_001), 128: (2000, 8200)}


@pytest.fixture
def portable():
    with tt.config(kernels="portable"):
        yield


def plan_of(m, n, k, a="mxfp8", b="mxfp8", arch="sm_90", **options):
    return tt.explain(tt.scaled_mm, unfilled((m, k), a), unfilled((n, k), b), arch=arch, **options)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89"])
@pytest.mark.parametrize("fast", [False, True])
def test_they_serve_where_there_is_nothing_else(arch, fast):
    plan = plan_of(*FAST_SHAPE, arch=arch, fast=fast)
    assert (plan.kernel, list(plan.helpers)) == ("sm80_gemm_mxfp8_m128", ["widen"])


def test_they_stand_behind_the_kernels_of_hopper():
    plan = plan_of(*FAST_SHAPE)
    assert plan.kernel.startswith("sm90_gemm_wide")
    assert "sm80_gemm_mxfp8_m128" in plan.passed_over


@pytest.mark.usefixtures("portable")
def test_few_tokens_get_the_smallest_tile():
    for n in (8, 4096, 128_256):
        assert plan_of(16, n, 4096, "bfloat16", "mxfp4").kernel == "sm80_gemm_mxfp4_m16"


@pytest.mark.usefixtures("portable")
@pytest.mark.parametrize("tokens", TILES)
def test_the_shapes_below_reach_their_tiles(tokens):
    m, n = TILES[tokens]
    for plan in (plan_of(m, n, 2208), plan_of(m // 2, n, 2208, "float16")):
        assert plan.kernel == f"sm80_gemm_mxfp8_m{tokens}"


@pytest.mark.gpu
@pytest.mark.usefixtures("portable", "dirty_memory")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", TILES)
def test_each_tile_with_ragged_edges(tokens, format):
    m, n = TILES[tokens]
    bias = torch.randn(n, device="cuda")
    for a, swizzled, out_dtype in zip(
        (format, "bfloat16", "float16"), ("ab", "", "b"), OUT_DTYPES, strict=True
    ):
        rows = m // 2 if a == "float16" else m
        operands = random_operands("cuda", rows, n, 2208, a, format, swizzled)
        check_product(*operands, out_dtype, alpha=0.3, bias=bias)
        plan = tt.explain(tt.scaled_mm, *operands)
        assert not [reason for reason in plan.passed_over.values() if "self-check" in reason]


@pytest.mark.gpu
@pytest.mark.usefixtures("portable")
def test_fast_gets_the_exact_result():
    a, b = random_operands("cuda", *FAST_SHAPE)
    assert torch.equal(check_product(a, b, fast=True), check_product(a, b))
