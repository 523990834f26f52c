"""scaled_mm on the FP8 formats with float32 scales."""

import math
import re

import pytest
import torch

import truetile as tt
from operands import with_parts
from truetile._ops import gemm
from truetile.testing.formats import FLOAT_SCALED_FORMATS, decode

pytestmark = pytest.mark.usefixtures("dirty_memory")

ACTIVATIONS = ["bfloat16", "float16", *FLOAT_SCALED_FORMATS]

every_weight = pytest.mark.parametrize("b", FLOAT_SCALED_FORMATS)
every_activation = pytest.mark.parametrize("a", ACTIVATIONS)


def operand(device, rows, k, kind):
    """Rows and blocks differ in size, so that a scale from the wrong one shows."""
    sizes = 2 ** (4 * torch.rand(rows // 128 + 1, k // 128 + 1) - 2)
    sizes = sizes.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :k]
    values = (torch.randn(rows, k) * sizes * (0.5 + torch.rand(rows, 1))).to(device)
    return tt.quantize(values, kind) if "fp8" in kind else values.to(getattr(torch, kind))


def check(a, b, out_dtype=torch.float32, alpha=1, bias=None):
    """On a GPU two FP8 operands have the error of the fast route, and all else is exact."""
    out = tt.scaled_mm(a, b, alpha=alpha, bias=bias, out_dtype=out_dtype)
    left, right = decode(a), decode(b)
    exact = alpha * left @ right.T + (0 if bias is None else bias.double())
    rounding = 0 if out_dtype == torch.float32 else torch.finfo(out_dtype).eps / 2
    on_fp8_cores = out.is_cuda and isinstance(a, tt.BlockScaled)
    typical, worst = (5e-4, 2e-2) if on_fp8_cores else (1e-5, 1e-7 * a.shape[1])
    norms = abs(alpha) * torch.outer(left.norm(dim=1), right.norm(dim=1))
    error = (out.double() - exact).abs()
    assert (out.shape, out.dtype) == (exact.shape, out_dtype)
    assert error.norm() <= (typical + rounding) * exact.norm()
    assert (error <= worst * norms + (rounding + 2**-23) * exact.abs()).all()
    return out


@every_weight
@every_activation
@pytest.mark.parametrize(
    "shape", [(1, 8, 16), (5, 259, 400), (128, 128, 128), (300, 136, 656), (70, 520, 4224)], ids=str
)
def test_whole_and_partial_blocks(device, shape, a, b):
    m, n, k = shape
    check(operand(device, m, k, a), operand(device, n, k, b))


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("a", ["bfloat16", "fp8_1x128"])
@pytest.mark.parametrize("m", [3, 200])
def test_alpha_and_bias(device, m, a, out_dtype):
    operands = operand(device, m, 384, a), operand(device, 200, 384, "fp8_128x128")
    check(*operands, out_dtype, alpha=-0.25, bias=torch.randn(200, device=device).bfloat16())


@every_weight
@pytest.mark.parametrize("m", [5, 300, 2100])
def test_the_strides_of_scales_do_not_matter(device, m, b):
    """DeepGEMM's callers keep the scales of activations column by column."""
    operands = operand(device, m, 1024, "fp8_1x128"), operand(device, 520, 1024, b)
    expected = check(*operands)
    for arrange in (
        lambda s: s.T.contiguous().T,
        lambda s: s.repeat_interleave(3, 1)[:, 1::3],
        lambda s: torch.nn.functional.pad(s, (0, 2))[:, :-2],
        lambda s: torch.nn.functional.pad(s, (1, 3))[:, 1:-3],
    ):
        moved = [with_parts(each, scales=arrange(each.scales)) for each in operands]
        assert torch.equal(tt.scaled_mm(*moved, out_dtype=torch.float32), expected)


@pytest.mark.parametrize("a", ["bfloat16", "fp8_rowwise"])
@pytest.mark.parametrize("m", [5, 300])
def test_one_scale_for_a_whole_weight(device, m, a):
    b = operand(device, 200, 272, "fp8_rowwise")
    check(operand(device, m, 272, a), with_parts(b, scales=b.scales[:1].expand(200, 1)))


@every_weight
@pytest.mark.parametrize("a", ["bfloat16", "fp8_1x128"])
def test_slices_along_n_and_k(device, a, b):
    left, right = operand(device, 40, 528, a), operand(device, 300, 528, b)
    check(left[:, 128:], right[128:, 128:])


@pytest.mark.parametrize("a", ["bfloat16", "fp8_1x128"])
@pytest.mark.parametrize("m", [5, 300])
def test_a_nan_scale_spoils_only_the_columns_of_its_block(device, m, a):
    left, right = operand(device, m, 384, a), operand(device, 300, 384, "fp8_128x128")
    expected = tt.scaled_mm(left, right)
    right.scales[1, 2] = expected[:, 128:256] = math.nan
    torch.testing.assert_close(tt.scaled_mm(left, right), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("a", ["bfloat16", "fp8_1x128"])
@pytest.mark.parametrize("m", [5, 300])
def test_blocks_of_zeros_add_nothing(device, m, a):
    x, w = torch.randn(m, 512, device=device), torch.randn(256, 512, device=device)
    x[:, :128] = x[1] = w[:128, 256:384] = w[128:, :128] = 0
    out = check(tt.quantize(x, a) if "fp8" in a else x.bfloat16(), tt.quantize(w, "fp8_128x128"))
    assert not out[1].any()


@every_weight
@pytest.mark.parametrize("shape", [(0, 8, 16), (3, 0, 16), (3, 8, 0)], ids=str)
def test_empty_products_give_the_bias(device, shape, b):
    m, n, k = shape
    bias = torch.randn(n, device=device)
    operands = operand(device, m, k, "fp8_rowwise"), operand(device, n, k, b)
    out = tt.scaled_mm(*operands, bias=bias, out_dtype=torch.float32)
    assert torch.equal(out, bias.expand(m, n))


@pytest.mark.parametrize(
    ("a", "b", "k", "message"),
    [
        ("mxfp8", "fp8_1x128", 32, "b has fp8_1x128; fp8_1x128, fp8_128x128, fp8_rowwise, float16"),
        ("fp8_rowwise", "mxfp8", 32, "a has format fp8_rowwise and b has mxfp8; mxfp8, "),
        ("fp8_1x128", "nvfp4", 32, "a has format fp8_1x128 and b has nvfp4; nvfp4, "),
        ("fp8_1x128", "fp8_128x128", 136, "a and b have K = 136; a multiple of 16 is accepted"),
    ],
)
def test_refusals(device, a, b, k, message):
    x = torch.ones(4, k, device=device)
    with pytest.raises(tt.InvalidArgument, match=re.escape(message)):
        tt.scaled_mm(tt.quantize(x, a), tt.quantize(x, b))


@pytest.mark.parametrize(
    ("b", "scales"), [("fp8_1x128", 200 * 3), ("fp8_128x128", 2 * 3), ("fp8_rowwise", 200)]
)
def test_the_cost_counts_four_bytes_a_scale(b, scales):
    backend, a, b = gemm.operands(operand("cpu", 5, 272, "bfloat16"), operand("cpu", 200, 272, b))
    cost = backend.direct.scaled_mm_cost(a=a, b=b)
    assert cost.flops == 2 * 5 * 200 * 272
    assert cost.bytes == 2 * 5 * 272 + 200 * 272 + 4 * scales + 2 * 5 * 200
