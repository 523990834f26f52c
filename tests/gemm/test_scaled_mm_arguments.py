"""The forms in which scaled_mm takes its arguments."""

import math

import pytest
import torch

import truetile as tt
from operands import bytes_of, check_product, random_quantized, with_parts
from support import inside
from truetile import _core
from truetile._ops.gemm import operands

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def in_buffer(matrix, padding, first):
    """The matrix as some columns of a wider one, whose other bytes are NaN."""
    rows, columns = matrix.shape
    wide = matrix.new_full((rows, columns + padding), 255 if matrix.itemsize == 1 else math.nan)
    return wide[:, first : first + columns].copy_(matrix)


LAYOUTS = {
    "wide rows": lambda t: in_buffer(t, 32, 16),
    "misaligned": lambda t: in_buffer(t, 3, 1),
    "transposed": lambda t: t.T.contiguous().T,
    "expanded": lambda t: t[:1].expand_as(t),
}


def laid_out(tensor, layout):
    if not isinstance(tensor, tt.BlockScaled):
        return layout(tensor)
    return with_parts(
        tensor, data=layout(bytes_of(tensor.data)), scales=layout(bytes_of(tensor.scales))
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [3, 260])
@pytest.mark.parametrize(
    ("left", "right", "swizzled"),
    [("mxfp8", "mxfp4", False), ("nvfp4", "nvfp4", False), (None, "mxfp8", True)],
)
def test_operands_may_have_any_strides(device, left, right, swizzled, m, layout):
    a = random_quantized(device, (m, 352), left) if left else torch.randn(m, 352).to(device).half()
    b = random_quantized(device, (256, 352), right, swizzled)
    a, b = (laid_out(operand, LAYOUTS[layout]) for operand in (a, b))
    contiguous = (laid_out(operand, torch.Tensor.contiguous) for operand in (a, b))
    check_product(tt.scaled_mm(a, b, out_dtype=torch.float32), *contiguous)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("m", [5, 300])
def test_out_is_written_in_place_and_nothing_beside_it(device, m, first, dtype):
    a, b = random_quantized(device, (m, 64)), random_quantized(device, (261, 64))
    buffer = torch.full((m + 1, 272 + first), 7.0, dtype=dtype, device=device)
    out = buffer[:m, first : first + 261]
    version = out._version
    assert tt.scaled_mm(a, b, out=out) is out
    assert out._version > version
    check_product(out, a, b)
    out.fill_(7)
    assert (buffer == 7).all()


def test_axes_of_size_one_may_have_any_stride(device):
    a = random_quantized(device, (1, 64))
    out = torch.zeros(1, device=device).as_strided((1, 1), (0, 5))
    check_product(tt.scaled_mm(a, a, out=out), a, a)


@pytest.mark.parametrize("dtype", FLOATS)
def test_alpha_bias_and_output_dtype(device, dtype):
    a, b = (random_quantized(device, (rows, 64), "nvfp4") for rows in (5, 300))
    bias = inside(100 * torch.randn(300, device=device).to(dtype), (601,), slice(1, None, 2))
    assert tt.scaled_mm(a, b).dtype == torch.bfloat16
    for alpha in (-0.25, torch.tensor(-0.25, device=device), torch.tensor([-0.25], device=device)):
        out = tt.scaled_mm(a, b, alpha=alpha, bias=bias, out_dtype=dtype)
        assert out.dtype == dtype
        check_product(out, a, b, -0.25, bias)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (8, 0, 32), (3, 8, 0), (300, 8, 0)])
def test_empty_products(device, m, n, k, swizzled):
    a, b = (random_quantized(device, (rows, k), "mxfp4", swizzled) for rows in (m, n))
    bias = torch.randn(n, device=device).bfloat16()
    assert torch.equal(tt.scaled_mm(a, b), bias.new_zeros(m, n))
    assert torch.equal(tt.scaled_mm(bias.new_zeros(m, k), b, bias=bias), bias.expand(m, n))


def test_the_cpu_sums_a_long_positive_row_accurately():
    a, b = (tt.quantize(torch.rand(rows, 2**17) + 1, "mxfp8") for rows in (2, 3))
    out = tt.scaled_mm(a, b, out_dtype=torch.float32)
    check_product(out, a, b)
    assert torch.equal(tt.scaled_mm(a, b, out_dtype=torch.float32, fast=True), out)


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads(monkeypatch):
    a, b = random_quantized("cpu", (321, 528)), random_quantized("cpu", (515, 528))
    outs = []
    for threads in ("1", "3"):
        monkeypatch.setenv("TRUETILE_CPU_THREADS", threads)
        outs.append(tt.scaled_mm(a, b, out_dtype=torch.float32))
    assert torch.equal(*outs)
    check_product(outs[0], a, b)


def test_parameters_are_taken_under_no_grad_and_refused_with_it(device):
    x, bias = torch.randn(4, 64, device=device).bfloat16(), torch.zeros(8, device=device)
    b = random_quantized(device, (8, 64))
    parameter = torch.nn.Parameter
    trained = with_parts(b, data=parameter(b.data), scales=parameter(b.scales))
    calls = [
        lambda: tt.scaled_mm(parameter(x), b),
        lambda: tt.scaled_mm(x, trained),
        lambda: tt.scaled_mm(x, trained.to_swizzled().to(device)),
        lambda: tt.scaled_mm(x, with_parts(b, global_scale=parameter(bias.new_ones(())))),
        lambda: tt.scaled_mm(x, b, bias=parameter(bias)),
        lambda: tt.scaled_mm(x, b, alpha=parameter(bias.new_ones(()))),
        lambda: tt.scaled_mm(x, b, out=parameter(x.new_zeros(4, 8))),
        lambda: tt.scaled_mm(x, tt.quantize(parameter(tt.dequantize(b, "float32")), "mxfp8")),
        lambda: x.float() @ tt.dequantize(trained, torch.float32).T,
    ]
    for call in calls:
        with pytest.raises(tt.Unsupported, match=r"requires grad.*torch\.no_grad\(\).*detach\(\)"):
            call()
        with torch.no_grad():
            check_product(call(), x, b)


def test_explain_describes_the_product():
    a, b = torch.zeros(5, 64).half(), random_quantized("cpu", (8, 64), "mxfp4", swizzled=True)
    plan = tt.explain(tt.scaled_mm, a, b, bias=torch.zeros(8), fast=True)
    assert plan.problem == "scaled_mm, float16 by swizzled mxfp4, M 5, N 8, K 64, bias, fast"
    assert (plan.target, plan.kernel) == ("cpu", _core.cpu_kernel())
    assert tt.explain("scaled_mm", b=b, a=b, arch="sm_90").target.startswith("sm_90")


def test_cost_counts_packed_bytes_without_padding():
    a, b = torch.zeros(5, 64).half(), random_quantized("cpu", (8, 64), "nvfp4", swizzled=True)
    backend, left, right = operands(a, b)
    cost = backend.direct.scaled_mm_cost(a=left, b=right, out_dtype=torch.float32)
    assert (cost.flops, cost.bytes) == (2 * 5 * 8 * 64, 5 * 64 * 2 + 8 * (32 + 4) + 5 * 8 * 4)
