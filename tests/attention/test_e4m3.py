"""Attention on e4m3 queries, keys and values, in every form of batch."""

import math
from functools import partial

import pytest
import torch

import truetile as tt
from support import LAYOUTS, MASKS, check_refusal, has_sm90, plain_attention, random_qkv
from truetile.compat import flash_attn as fa2
from truetile.compat import flash_attn_interface as fa3
from truetile.compat import sdpa
from truetile.compat.flex_attention import flex_attention

E4M3 = torch.float8_e4m3fn
HOPPER = {"arch": "sm_90", "compiler": "13.0"}
# Two roundings to bfloat16, and on Hopper the bits that sums of e4m3 products lose.
TOLERANCE = 0.004

pytestmark = pytest.mark.usefixtures("dirty_memory")


def quantized(q, k, v):
    """With a scale for each sequence and KV head, which brings its largest value to 448."""
    codes, scales = [], {}
    for name, x in zip("qkv", (q, k, v), strict=True):
        grouped = x.float().unflatten(2, (k.shape[2], -1))
        scales[f"{name}_scale"] = scale = grouped.abs().amax((1, 3, 4)) / 448
        codes.append((grouped / scale[:, None, :, None, None]).flatten(2, 3).to(E4M3))
    return codes, scales


def reference(codes, scales, **options):
    def values(x, scale):
        return (
            x.double() * scale.repeat_interleave(x.shape[2] // scale.shape[1], 1)[:, None, :, None]
        )

    return plain_attention(*map(values, codes, scales.values()), **options)


def error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


def check(results, expected, tolerance=TOLERANCE):
    assert error(results[0], expected[0]) < tolerance
    torch.testing.assert_close(results[1], expected[1].float(), rtol=2**-10, atol=2**-8)


def problem(device, queries=400, keys=450, **sizes):
    return quantized(*random_qkv(device, queries, keys, **{"heads": (8, 2)} | sizes))


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_band(device, dim, mask):
    codes, scales = problem(device, dims=(dim, dim))
    options = MASKS[mask] | {"sinks": torch.randn(8, device=device)}
    results = tt.attention(*codes, **scales, **options, return_lse=True)
    assert results[0].dtype == torch.bfloat16
    check(results, reference(codes, scales, **options))


@pytest.mark.parametrize("rows", [128, 192])
@pytest.mark.parametrize("dim", [64, 128])
class TestEachTile:
    """With bfloat16 output, Hopper looks for a row's maximum only once a P is too large."""

    @pytest.fixture
    def inputs(self, device, dim, rows):
        return problem(device, 2 * rows - 3, 9000 if device == "cuda" else 500, dims=(dim, dim))

    @pytest.fixture
    def attend(self, device, rows, inputs):
        # The SMs then have no say in the tile, and the call stays off the paged kernels.
        with tt.config(batch_invariant=True, two_cta="on"):
            if has_sm90(device):
                assert f"_{rows}x" in tt.explain(tt.attention, *inputs[0]).kernel
            yield partial(tt.attention, return_lse=True)

    @pytest.mark.parametrize("band", [{"causal": True}, {"window": (2000, 77)}], ids=str)
    def test_bands(self, attend, inputs, band):
        codes, scales = inputs
        check(attend(*codes, **scales, **band), reference(codes, scales, **band))

    @pytest.mark.parametrize("steepness", [0.01, 0.3, 10, 1e4])
    def test_logits_that_climb_or_fall(self, attend, inputs, steepness):
        (q, k, v), scales = inputs
        slopes = torch.zeros_like(q, dtype=torch.float32)
        slopes[..., 0] = q[..., 0].float() / 100  # one product a score, so that sums are exact
        ramp = k.float()
        ramp[..., 0] = torch.linspace(-448, 448, k.shape[1], device=k.device)[:, None]
        codes = slopes.to(E4M3), ramp.to(E4M3), v
        scales |= {name: torch.ones_like(scales[name]) for name in ("q_scale", "k_scale")}
        check(attend(*codes, **scales, scale=steepness), reference(codes, scales, scale=steepness))

    @pytest.mark.parametrize("power", [-100, 45, 47, 110])
    def test_a_power_of_two_in_v_scale_changes_only_exponents(self, attend, inputs, power):
        codes, scales = inputs
        outs = [attend(*codes, **scales | {"v_scale": 2.0**n})[0] for n in (0, power)]
        assert torch.equal(outs[0] * 2.0**power, outs[1])

    def test_a_key_of_nan_in_a_late_block(self, attend, inputs):
        (q, k, v), scales = inputs
        k.view(torch.uint8)[1, 5, 0, 3] = 0x7F
        expected = torch.zeros_like(q, dtype=torch.bool)
        expected[1, :, :4] = True
        assert torch.equal(attend(q, k, v, **scales)[0].isnan(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("queries", [2, 400])
def test_the_output_has_the_dtype_of_out(device, queries, dtype):
    codes, scales = problem(device, queries, 1200)
    out = torch.empty(2, queries, 8, 64, dtype=dtype, device=device)
    check(tt.attention(*codes, **scales, out=out, return_lse=True), reference(codes, scales), 0.002)


@pytest.mark.parametrize("options", [{"softcap": 2.0}, {"scale": -0.1}, {"scale": 0.0}], ids=str)
def test_scores(device, options):
    codes, scales = problem(device, dims=(128, 128))
    results = tt.attention(*codes, **scales, **options, return_lse=True)
    check(results, reference(codes, scales, **options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_give_the_same_bits(device, layout):
    codes, scales = problem(device)
    moved = map(LAYOUTS[layout], codes)
    assert torch.equal(tt.attention(*moved, **scales), tt.attention(*codes, **scales))


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("queries", [4, 1024])
def test_long_rows_stay_right(device, queries, dim, mean):
    """Sums on the FP8 tensor cores would lose 18% of a mean in 16,384 keys."""
    keys, queries = (131072, queries) if device == "cuda" else (16384, 4)
    q, k, v = random_qkv(device, queries, keys, batch=1, heads=(2, 1), dims=(dim, dim))
    codes, scales = quantized(q, k, v + mean)
    out, lse = tt.attention(*codes, **scales, return_lse=True)
    check((out[:, -4:], lse[..., -4:]), reference([codes[0][:, -4:], *codes[1:]], scales))


def test_peaked_logits_and_outlier_channels(device):
    q, k, v = random_qkv(device, 400, 3000, heads=(8, 2), dims=(128, 128))
    k[..., 5] = k[..., 5] * 4 + 8
    codes, scales = quantized(3 * q, k, v + 1)
    check(tt.attention(*codes, **scales, return_lse=True), reference(codes, scales))


def test_heads_that_are_widened_late_give_the_same_bits(device):
    """Hopper widens most heads of V inside the attention kernel."""
    batch = 40 if device == "cuda" else 2
    codes, scales = problem(device, 1100, 1100, batch=batch, heads=(4, 4), dims=(128, 128))
    with tt.config(batch_invariant=True):
        last = tt.attention(*(x[-1:] for x in codes), **{n: s[-1:] for n, s in scales.items()})
        outs = [tt.attention(*codes, **scales) for _ in range(batch // 2)]
    assert all(torch.equal(out, outs[0]) for out in outs)
    assert torch.equal(outs[0][-1:], last)
    if has_sm90(device):
        assert "forward_bf16_e4m3qk" in tt.explain(tt.attention, *codes, **scales).kernel


@pytest.mark.parametrize("queries", [2, 600])
@pytest.mark.parametrize("shared", ["sequences", "heads", "both"])
def test_broadcast_inputs_give_the_same_bits(device, queries, shared):
    codes, scales = problem(device, queries, 600, batch=20 if device == "cuda" else 2)
    part = (
        slice(None if shared == "heads" else 1),
        slice(None),
        slice(None if shared == "sequences" else 1),
    )
    views = [x[part].expand_as(x) for x in codes]
    copies = [x.contiguous() for x in views]
    assert torch.equal(tt.attention(*views, **scales), tt.attention(*copies, **scales))


@pytest.mark.parametrize(("dtype", "fast"), [(E4M3, False), (torch.bfloat16, True)])
def test_a_shared_context_is_copied_once(dtype, fast):
    q = torch.empty(1, 2048, 8, 128, dtype=dtype).expand(64, -1, -1, -1)
    k = torch.empty(1, 65536, 2, 128, dtype=dtype).expand(64, -1, -1, -1)
    plan = tt.explain(tt.attention, q, k, k, fast=fast, **HOPPER)
    assert "attention_forward" in plan.kernel
    assert 0 < plan.scratch_bytes < 2 * q.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_packed_sequence_is_batch_invariant(device, dtype):
    codes = [x[0] for x in problem(device, 2100, 2100, dims=(128, 128))[0]]
    offsets = torch.tensor([0, 100, 2100], dtype=torch.int32, device=device)

    def first_of(count):
        ends, total = offsets[: count + 1], int(offsets[count])
        out = torch.empty(total, 8, 128, dtype=dtype, device=device)
        return tt.varlen_attention(*(x[:total] for x in codes), ends, ends, scale=1e-5, out=out)[
            :100
        ]

    with tt.config(batch_invariant=True):
        assert torch.equal(first_of(1), first_of(2))


@pytest.mark.parametrize(("dtype", "dim"), [(E4M3, 64), (E4M3, 128), (torch.bfloat16, 64)])
def test_the_batch_has_no_say_in_an_invariant_tile(dtype, dim):
    """At some lengths two tiles cost the same."""
    x = torch.empty(1, 1, 8, dim, dtype=dtype)
    with tt.config(batch_invariant=True):
        for length in range(64, 6000, 64):
            batches = (x.expand(batch, length, -1, -1) for batch in range(1, 8))
            assert len({tt.explain(tt.attention, q, q, q, **HOPPER).kernel for q in batches}) == 1


def test_a_narrow_window_stays_on_the_dense_kernel():
    q = torch.empty(4, 8192, 16, 128, dtype=E4M3)
    assert (
        "attention_forward" in tt.explain(tt.attention, q, q, q, window=(160, 0), **HOPPER).kernel
    )


def test_scales_that_cancel_do_not_overflow(device):
    q, k, v = (x.to(E4M3) for x in random_qkv(device, 9, 40))
    out = tt.attention(q, k, v, q_scale=2.0**-100, k_scale=2.0**100, scale=2.0**30)
    assert torch.equal(out, tt.attention(q, k, v, scale=2.0**30))
    assert out.isfinite().all()


def test_interfaces_without_scales_refuse_it():
    q = torch.ones(1, 4, 4, 16).to(E4M3)
    for attend in (
        fa2.flash_attn_func,
        fa2.flash_attn_with_kvcache,
        sdpa.scaled_dot_product_attention,
        flex_attention,
    ):
        with pytest.raises(tt.Unsupported, match=r"^q(uery)? is float8_e4m3fn, but"):
            attend(q, q, q)


def test_nan_reaches_only_those_who_see_it(device):
    (q, k, v), scales = problem(device)
    for x, place in ((q, (0, 7, 1)), (k, (1, -1, 0)), (v, (0, 0, 1))):
        x.view(torch.uint8)[(*place, 3)] = 0x7F
    expected = torch.zeros(2, 400, 8, 64, dtype=torch.bool, device=device)
    expected[0, 7, 1] = expected[1, -1, :4] = expected[0, :, 4:, 3] = True
    assert torch.equal(tt.attention(q, k, v, **scales, causal=True).isnan(), expected)


def test_no_keys(device):
    (q, k, v), scales = problem(device, 5, 9)
    out, lse = tt.attention(q, k[:, :0], v[:, :0], **scales, return_lse=True)
    assert not out.any()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("queries", [1, 400])
def test_packed_paged_and_cached_batches(device, queries):
    (q, k, v), scales = problem(device, queries, 448, batch=3, dims=(128, 128))
    exact = reference((q, k, v), scales, causal=True)
    steps = torch.arange(4, device=device)
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    out, lse = tt.varlen_attention(
        *packed, steps * queries, steps * 448, **scales, causal=True, return_lse=True
    )
    check((out.unflatten(0, (3, -1)), lse.unflatten(1, (3, -1)).transpose(0, 1)), exact)

    pages = [x.view(-1, 16, 2, 128) for x in (k, v)]
    table, lengths = torch.arange(84, device=device).view(3, -1), steps[:3] * 0 + 448
    check(tt.paged_attention(q, *pages, table, lengths, **scales, return_lse=True), exact)

    caches = [x.clone() for x in (k, v)]
    for cache in caches:
        cache.view(torch.uint8)[:, -queries:] = 0x7F
    new = k[:, -queries:], LAYOUTS["misaligned"](v[:, -queries:])
    check(
        tt.kvcache_attention(
            q, *caches, *new, cache_seqlens=448 - queries, **scales, return_lse=True
        ),
        exact,
    )
    for cache, whole in zip(caches, (k, v), strict=True):
        assert torch.equal(cache.view(torch.uint8), whole.view(torch.uint8))


def test_descales_of_flash_attention_3(device):
    (q, k, v), scales = problem(device, 40, 64, batch=3)
    options = {name.replace("_", "_de"): scale for name, scale in scales.items()} | {"causal": True}
    exact, _ = reference((q, k, v), scales, causal=True)
    assert error(fa3.flash_attn_func(q, k, v, **options), exact) < TOLERANCE
    assert error(fa3.flash_attn_with_kvcache(q, k, v, **options), exact) < TOLERANCE
    steps = torch.arange(4, dtype=torch.int32, device=device)
    packed = *(x.flatten(0, 1) for x in (q, k, v)), steps * 40, steps * 64, 40, 64
    assert error(fa3.flash_attn_varlen_func(*packed, **options), exact.flatten(0, 1)) < TOLERANCE
    fewer, _ = reference((q, k[:, :50], v[:, :50]), scales, causal=True)
    out = fa3.flash_attn_varlen_func(*packed, seqused_k=steps[:3] * 0 + 50, **options)
    assert error(out, fewer.flatten(0, 1)) < TOLERANCE


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        ("k has dtype bfloat16; it must be float8_e4m3fn", lambda k: k.bfloat16()),
        ("q_scale has shape (8,)", lambda _: torch.ones(8)),
        ("k_scale has shape (3, 2)", lambda _: torch.ones(3, 2)),
        ("v_scale is 0", lambda _: 0.0),
        ("q_scale[0, 0] is -", lambda scale: -scale),
        ("out has dtype torch.float8_e4m3fn", lambda _: torch.empty(2, 5, 8, 64, dtype=E4M3)),
    ],
)
def test_bad_arguments(message, spoil):
    codes, scales = problem("cpu", 5, 9)
    check_refusal(tt.attention, dict(zip("qkv", codes, strict=True)) | scales, message, spoil)


def test_scales_need_e4m3_inputs():
    q, k, v = random_qkv("cpu", 5, 9)
    with pytest.raises(tt.InvalidArgument, match=r"^k_scale is given, and q has dtype bfloat16"):
        tt.attention(q, k, v, k_scale=2.0)
    with pytest.raises(tt.InvalidArgument, match=r"^q_scale is given, and q has dtype bfloat16"):
        tt.kvcache_attention(q, k.to(E4M3), v.to(E4M3), q_scale=2.0)
    with pytest.raises(tt.InvalidArgument, match=r"^k_cache has dtype bfloat16; it must be float8"):
        tt.kvcache_attention(q.to(E4M3), k, v)


def test_what_e4m3_lacks_is_refused():
    (q, k, v), _ = problem("cpu", 5, 9)
    for name, value in {
        "mask": torch.ones(5, 9).bool(),
        "bias": torch.ones(9),
        "dropout_p": 0.1,
    }.items():
        with pytest.raises(tt.Unsupported, match=f"^{name} is given, and q has dtype float8"):
            tt.attention(q, k, v, **{name: value})
    rotary = {"rotary_cos": torch.ones(9, 8), "rotary_sin": torch.ones(9, 8), "cache_seqlens": 0}
    with pytest.raises(tt.Unsupported, match=r"^rotary_cos is given"):
        tt.kvcache_attention(q, k, v, k[:, :1].clone(), v[:, :1].clone(), **rotary)
    with pytest.raises(tt.Unsupported, match=r"^q has head dim 8; on a GPU, multiples of 16"):
        tt.explain(tt.attention, q[..., :8], k[..., :8], v, **HOPPER)
    with pytest.raises(tt.Unsupported, match="8 bits has no derivative"):
        tt.explain("attention_backward", q, k, v)
    with pytest.raises(tt.Unsupported, match="8 bits has no derivative"):
        tt.attention(q, k, v, v_scale=torch.ones(1, requires_grad=True))
