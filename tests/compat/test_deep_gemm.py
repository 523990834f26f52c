"""The stand-in for DeepGEMM's GEMMs."""

import inspect
import re

import pytest
import torch

import truetile as tt
from truetile.compat import deep_gemm

pytestmark = pytest.mark.usefixtures("dirty_memory")

M, N, K = 70, 200, 400
CASTS = {1: deep_gemm.per_token_cast_to_fp8, 128: deep_gemm.per_block_cast_to_fp8}


def operand(device, rows, block_rows, k=K):
    """The pair, and its values."""
    x = torch.randn(rows, k) * (4 * torch.rand(rows, 1) - 2).exp2() * torch.linspace(0.3, 3, k)
    values, scales = CASTS[block_rows](x.to(device, torch.bfloat16), use_ue8m0=False)
    spread = scales.repeat_interleave(block_rows, 0).repeat_interleave(128, 1)[:rows, :k]
    return (values, scales), values.double() * spread


def assert_near(d, exact):
    summing = 5e-4 if d.is_cuda else 1e-5  # FP8 tensor cores keep 13 bits
    rounding = 2**-8 if d.dtype == torch.bfloat16 else 0
    assert (d - exact).norm() <= (summing + rounding) * exact.norm()


def nans(device, dtype=torch.bfloat16):
    return torch.full((M, N), torch.nan, dtype=dtype, device=device)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("k_major", [True, False])
def test_each_layout(device, k_major, layout):
    (a, left), (b, right) = operand(device, M, 1), operand(device, N, 128)

    def arranged(pair, transposed):
        pair = [each if k_major else each.T.contiguous().T for each in pair]
        return tuple(each.T if transposed else each for each in pair)

    gemm, d = getattr(deep_gemm, f"fp8_gemm_{layout}"), nans(device)
    assert gemm(arranged(a, layout[0] == "t"), arranged(b, layout[1] == "n"), d) is None
    assert_near(d, left @ right.T)
    assert getattr(deep_gemm, f"fp8_fp4_gemm_{layout}") is gemm


def test_the_parameters_are_deep_gemms():
    parameters = inspect.signature(deep_gemm.fp8_gemm_nt).parameters
    assert " ".join(parameters) == (
        "a b d c recipe recipe_a recipe_b compiled_dims disable_ue8m0_cast alpha"
    )
    assert parameters["compiled_dims"].default == "nk"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "recipes", [{"recipe": (1, 1, 128)}, {"recipe_a": (1, 128), "recipe_b": [1, 128]}], ids=str
)
def test_accumulating(device, recipes, in_place, dtype):
    (a, left), (b, right) = operand(device, M, 1), operand(device, N, 1)
    c = (30 * torch.randn(M, N, device=device)).to(dtype)
    exact, d = c + 0.5 * left @ right.T, c if in_place else nans(device, dtype)
    deep_gemm.fp8_gemm_nt(a, b, d, c, **recipes, alpha=0.5)
    assert_near(d, exact)


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_c_may_overlap_d(device, shift):
    (a, left), (b, right) = operand(device, M, 1), operand(device, N, 128)
    memory = 30 * torch.randn(M + 2, 256, device=device)
    c, d = memory[1 + shift :][:M, :N], memory[1:][:M, :N]
    exact = c + left @ right.T
    deep_gemm.fp8_gemm_nt(a, b, d, c)
    assert_near(d, exact)


def test_a_weights_gradient_from_casts_by_channel(device):
    x, dy = torch.randn(256, N, device=device), torch.randn(256, M, device=device)
    a, b = (deep_gemm.utils.per_channel_cast_to_fp8(each, False) for each in (dy, x))
    assert torch.equal(b[1].cpu(), x.cpu().view(2, 128, N).abs().amax(1) / 448)
    left, right = (values.double() * scales.repeat_interleave(128, 0) for values, scales in (a, b))
    assert (right - x).norm() < 2**-5 * x.norm()
    d = nans(device, torch.float32)
    deep_gemm.fp8_gemm_tn(a, b, d, recipe=(1, 1, 128))
    assert_near(d, left.T @ right)


def test_no_columns_give_c_or_zeros(device):
    (a, _), (b, _), d = operand(device, M, 1, k=0), operand(device, N, 128, k=0), nans(device)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert not d.any()
    c = torch.randn_like(d)
    deep_gemm.fp8_gemm_nt(a, b, d, c)
    assert torch.equal(d, c)


def test_the_casts_have_deep_gemms_bits(device):
    """It multiplies by the reciprocal of amax / 448."""
    x = torch.randn(256, 384).bfloat16()
    for rows, cast in CASTS.items():
        blocks = x.float().view(256 // rows, rows, 3, 128)
        expected = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks * expected.reciprocal()).to(torch.float8_e4m3fn).view(x.shape)
        values, scales = cast(torch.nn.Parameter(x.to(device)), False)
        assert torch.equal(scales.cpu(), expected[:, 0, :, 0])
        assert torch.equal(values.cpu().view(torch.uint8), codes.view(torch.uint8))


def test_the_layout_helpers(device):
    (a, left), (b, right), d = operand(device, M, 1), operand(device, N, 128), nans(device)
    padded = a[1].new_full((4, deep_gemm.get_tma_aligned_size(M, 4)), torch.nan)
    assert (padded.shape[1], deep_gemm.align(129, 128), deep_gemm.ceil_div(K, 128)) == (72, 256, 4)
    transform = deep_gemm.transform_sf_into_required_layout
    a_scales = deep_gemm.get_mn_major_tma_aligned_tensor(padded.T[:M].copy_(a[1]))
    a_scales = transform(a_scales, M, K, (1, 128, 128), is_sfa=True)
    b_scales = transform(b[1][None], N, K, (128, 128), num_groups=1)[0]
    deep_gemm.fp8_gemm_nt((a[0], a_scales), (b[0], b_scales), d)
    assert_near(d, left @ right.T)
    with pytest.raises(tt.InvalidArgument, match=re.escape("sf has shape (70, 4); (1, 4) is")):
        transform(a[1], M, K, (1, 128, 128), is_sfa=False)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("accumulates", [False, True])
def test_it_compiles_to_one_graph(device, accumulates):
    def layer(x, weight):
        d = x.new_ones(len(x), N)
        a = deep_gemm.per_token_cast_to_fp8(x, False)
        deep_gemm.fp8_gemm_nt(a, weight, d, d if accumulates else None)
        return d

    x, (weight, _) = torch.randn(M, K, device=device).bfloat16(), operand(device, N, 128)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, weight), layer(x, weight))


# The message, and how to spoil the arguments a, b and d.
INVALID = {
    "a has type Tensor; a pair": lambda a, b, d: {"a": a[0]},
    "a[0] has shape (400,); (M, K) is": lambda a, b, d: {"a": (a[0][0], a[1])},
    "b[0] has dtype torch.float32; torch.float8": lambda a, b, d: {"b": (b[0].float(), b[1])},
    "a[1] has dtype torch.float16; torch.float32": lambda a, b, d: {"a": (a[0], a[1].half())},
    "b[1] has shape (2, 4); (200, 4) is": lambda a, b, d: {"recipe": (1, 1, 128)},
    "a has shape (70, 384); (M, K) = (70, 400)": lambda a, b, d: {
        "a": (a[0][:, :384], a[1][:, :3])
    },
    "d has shape (200, 70); (70, 200) is": lambda a, b, d: {"d": d.T},
    "d has strides (1, 70); only a last stride of 1": lambda a, b, d: {"d": d.T.contiguous().T},
    "d has strides (0, 1); only": lambda a, b, d: {"d": d[:1].expand(M, N), "c": d.clone()},
    "d is torch.float16 on": lambda a, b, d: {"d": d.half()},
    "c is torch.float32 on": lambda a, b, d: {"c": d.float()},
    "recipe is (1, 128); three": lambda a, b, d: {"recipe": (1, 128)},
    "recipe_b is None; a pair": lambda a, b, d: {"recipe_a": (1, 128)},
    "recipe is given beside": lambda a, b, d: {"recipe": (1, 1, 128), "recipe_b": (1, 128)},
}
UNSUPPORTED = {
    "b[0] has dtype torch.int8": lambda a, b, d: {"b": (b[0].view(torch.int8), b[1])},
    "a[1] has dtype torch.int32": lambda a, b, d: {"a": (a[0], a[1].int())},
    "recipe asks for blocks of 1x32": lambda a, b, d: {"recipe": (1, 1, 32)},
    "c requires grad": lambda a, b, d: {"c": d.clone().requires_grad_()},
}


@pytest.mark.parametrize("message", INVALID | UNSUPPORTED)
def test_refusals(device, message):
    given = {"a": operand(device, M, 1)[0], "b": operand(device, N, 128)[0], "d": nans(device)}
    error = tt.InvalidArgument if message in INVALID else tt.Unsupported
    with pytest.raises(error, match="^" + re.escape(message)):
        deep_gemm.fp8_gemm_nt(**given | (INVALID | UNSUPPORTED)[message](**given))
    assert given["d"].isnan().all()


@pytest.mark.parametrize(
    "option", [{"use_ue8m0": True}, {"gran_k": 32}, {"use_packed_ue8m0": True}]
)
def test_the_casts_for_blackwell_are_refused(option):
    with pytest.raises(tt.Unsupported, match=f"^{next(iter(option))} is"):
        deep_gemm.per_token_cast_to_fp8(torch.ones(2, 128), **{"use_ue8m0": False} | option)


COUNTS = [130, 0, 7]


def grouped_operands(device, kind, rows):
    """The two operands of the function for `kind`, and their product for every expert."""
    a, left = operand(device, rows, 1)
    pairs, right = zip(*(operand(device, N, 128) for _ in COUNTS), strict=True)
    b, right = tuple(map(torch.stack, zip(*pairs, strict=True))), torch.stack(right)
    if kind == "bf16":
        a, b = left.bfloat16(), right.bfloat16()
        left, right = a.double(), b.double()
    return a, b, left @ right.mT


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("use_psum_layout", [False, True])
@pytest.mark.parametrize("alignment", [128, 48])
def test_contiguous_experts(device, kind, use_psum_layout, alignment, monkeypatch):
    monkeypatch.setattr(deep_gemm, "_layout", {})
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    ids, ends = [], []
    for expert, count in enumerate(COUNTS):
        ends.append(len(ids) + count)
        ids += [expert] * count + [-1] * (-count % alignment)
    a, b, exact = grouped_operands(device, kind, len(ids))
    d = torch.full((len(ids), N), torch.nan, dtype=torch.bfloat16, device=device)
    layout = torch.tensor(ends if use_psum_layout else ids, dtype=torch.int32, device=device)
    gemm = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")
    gemm(a, b, d, layout, use_psum_layout=use_psum_layout)
    for expert in (0, 2):
        rows = slice(ends[expert] - COUNTS[expert], ends[expert])
        assert_near(d[rows], exact[expert, rows])


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("expected_m", [1, 2000])
def test_masked_experts_leave_the_other_rows(device, kind, expected_m):
    groups, capacity = len(COUNTS), 136
    a, b, exact = grouped_operands(device, kind, groups * capacity)
    if kind == "fp8":  # with scales column by column, as DeepEP gives them
        a = a[0].view(groups, capacity, K), a[1].view(groups, capacity, -1).mT.contiguous().mT
    else:
        a = a.view(groups, capacity, K)
    d = torch.full((groups, capacity, N), 5.0, dtype=torch.bfloat16, device=device)
    counts = torch.tensor(COUNTS, dtype=torch.int32, device=device)
    getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_masked")(a, b, d, counts, expected_m)
    for expert, count in enumerate(COUNTS):
        assert_near(d[expert, :count], exact[expert, expert * capacity :][:count])
        assert (d[expert, count:] == 5).all()


def test_a_bad_table_of_experts_is_named():
    a, b, _ = grouped_operands("cpu", "bf16", 6)
    d = torch.zeros(6, N, dtype=torch.bfloat16)
    with pytest.raises(tt.InvalidArgument, match=r"masked_m\[1\] is 3; 0 to 2"):
        deep_gemm.m_grouped_bf16_gemm_nt_masked(
            a.view(3, 2, K), b, d.view(3, 2, N), torch.tensor([2, 3, 0]), 1
        )
    for ids, complaint in ([3] * 6, r"\[0\] is 3; -1 to 2"), ([0, 0, 1, 1, 1, 1], r"\[2\] is 1"):
        with pytest.raises(tt.InvalidArgument, match=f"grouped_layout{complaint}"):
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, torch.tensor(ids))
    assert not d.any()
