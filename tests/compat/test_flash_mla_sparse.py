"""The stand-ins for FlashMLA's sparse prefill and decode."""

import math

import pytest
import torch

import truetile as tt
from serving import on_each_device, same_bits
from support import check_refusal, largest_error
from truetile.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

FP8 = torch.float8_e4m3fn
HEADS, TOP_K = 5, 24
SINKS = [-math.inf, 0.0, 3.0, 60.0, math.inf]


def formula(q, keys, seen, scale, sink, dtype):
    """Each query has its own `keys`. Matrices are rounded to `dtype`."""

    def rounded(matrix):
        return matrix.to(dtype).double()

    scores = rounded(rounded(q.double() @ keys.double().mT) * scale)
    scores = scores.masked_fill(~seen[..., None, :], -math.inf)
    lse = scores.logsumexp(-1)
    total = lse if sink is None else lse.logaddexp(sink.double())
    weights = (scores - total[..., None]).exp().nan_to_num(0)
    out = rounded(rounded(weights) @ keys[..., :512].double())
    return out, scores.amax(-1), lse.masked_fill(lse == -math.inf, math.inf)


def check(found, *problem):
    """`found` has the output, the largest logits or None, and the LSE."""
    exact, plain = formula(*problem, torch.float64), formula(*problem, torch.bfloat16)
    assert found[0].shape == exact[0].shape
    assert largest_error(found[0], exact[0]) <= 2 * largest_error(plain[0], exact[0])
    for ours, expected in zip(found[1:], exact[1:], strict=True):
        if ours is not None:
            torch.testing.assert_close(ours, expected.float(), atol=1e-4, rtol=1e-4)


def listed(pool, indices, lengths):
    seen = (indices >= 0) & (indices < len(pool))
    if lengths is not None:
        seen &= torch.arange(TOP_K, device=pool.device) < lengths
    return pool[indices.clamp(0, len(pool) - 1)], seen


def prefill_arguments(device, dim=576):
    indices = torch.randint(-2, 44, (7, 1, TOP_K), dtype=torch.int32)
    indices[1], indices[2] = -1, 40
    tensors = {"q": torch.randn(7, HEADS, dim), "kv": torch.randn(40, 1, dim)}
    tensors = {name: each.to(device, torch.bfloat16) for name, each in tensors.items()}
    return tensors | {"indices": indices.to(device), "sm_scale": 0.1}


@on_each_device
@pytest.mark.parametrize(("dim", "options"), [(576, False), (512, True)])
def test_prefill(device, dim, options):
    call, sink, lengths = prefill_arguments(device, dim), None, None
    if options:
        sink = torch.tensor(SINKS, device=device)
        lengths = torch.tensor([TOP_K, 5, 5, 0, 1, 9, 20], dtype=torch.int32, device=device)
        call |= {"attn_sink": sink, "topk_length": lengths, "out": torch.empty_like(call["q"])}
    found = flash_mla_sparse_fwd(**call)
    assert found[0] is call.get("out", found[0])
    assert all(each.is_contiguous() for each in found)
    keys = listed(call["kv"][:, 0], call["indices"][:, 0], lengths[:, None] if options else None)
    check(found, call["q"], *keys, 0.1, sink)


def cache_of(width, pages, page_size):
    """Random bytes in a layout of FlashMLA's, and the keys that they stand for."""
    slots = pages * page_size
    rope = torch.randn(slots, 64).bfloat16()
    if width == 576:
        keys = torch.randn(slots, 576).bfloat16()
        return keys.view(pages, page_size, 1, 576), keys
    group = 128 if width == 656 else 64
    codes = torch.randn(slots, 512 if width == 656 else 448).to(FP8)
    exponents = torch.randint(-2, 2, (slots, codes.shape[1] // group))
    keys = torch.cat([codes.float() * (2.0**exponents).repeat_interleave(group, 1), rope], 1)
    codes, rope = codes.view(torch.uint8), rope.view(torch.uint8)
    if width == 656:
        stored = torch.cat([codes, (2.0**exponents).view(torch.uint8), rope], 1)
    else:
        scales = torch.nn.functional.pad(exponents + 127, (0, 1)).byte()
        parts = torch.cat([codes, rope], 1), scales
        stored = torch.cat([part.view(pages, -1) for part in parts], 1)
    return stored.view(pages, page_size, 1, width), keys.bfloat16()


def decode_arguments(device, width, queries=2):
    cache, pool = cache_of(width, 3, 16)
    indices = torch.randint(-1, 48, (3, queries, TOP_K), dtype=torch.int32)
    indices[1, 0] = -1
    call = {"q": torch.randn(3, queries, HEADS, pool.shape[1]).bfloat16(), "k_cache": cache}
    call = {name: each.to(device) for name, each in (call | {"indices": indices}).items()}
    call |= {"block_table": None, "cache_seqlens": None, "head_dim_v": 512}
    call |= {"tile_scheduler_metadata": get_mla_metadata()[0], "is_fp8_kvcache": width != 576}
    return call, pool.to(device)


@on_each_device
@pytest.mark.parametrize(
    ("width", "dtype", "queries"),
    [(656, FP8, 2), (656, torch.int8, 1), (584, torch.uint8, 2), (576, torch.bfloat16, 2)],
)
def test_decode(device, width, dtype, queries):
    call, pool = decode_arguments(device, width, queries)
    out, lse = flash_mla_with_kvcache(**call | {"k_cache": call["k_cache"].view(dtype)})
    assert lse.is_contiguous()
    keys = listed(pool, call["indices"], None)
    check((out, None, lse.mT), call["q"], *keys, pool.shape[1] ** -0.5, None)


@on_each_device
@pytest.mark.parametrize("width", [656, 584])
def test_one_softmax_covers_both_caches_and_the_sink(device, width):
    call, pool = decode_arguments(device, width)
    cache, extra_pool = (each.to(device) for each in cache_of(width, 10, 2))
    indices = torch.randint(-1, 20, (3, 2, TOP_K), dtype=torch.int32, device=device)
    lengths = torch.tensor([[7, 20, 0], [TOP_K, 0, 3]], dtype=torch.int32, device=device)
    sink, given = torch.tensor(SINKS, device=device), call["q"].new_empty(3, 2, HEADS, 512)
    call |= {"extra_k_cache": cache, "extra_indices_in_kvcache": indices, "attn_sink": sink}
    call |= {"topk_length": lengths[0], "extra_topk_length": lengths[1], "softmax_scale": 0.1}
    out, lse = flash_mla_with_kvcache(**call, out=given)
    assert out is given
    main = listed(pool, call["indices"], lengths[0, :, None, None])
    extra = listed(extra_pool, indices, lengths[1, :, None, None])
    keys = (torch.cat(pair, 2) for pair in zip(main, extra, strict=True))
    check((out, None, lse.mT), call["q"], *keys, 0.1, sink)


@on_each_device
@pytest.mark.parametrize("rows", [2, 3])
def test_out_may_have_gaps_between_requests(device, rows):
    call, _ = decode_arguments(device, 656)
    given = call["q"].new_zeros(3, rows, HEADS, 512)[:, :2]
    found = flash_mla_with_kvcache(**call, out=given)
    assert found[0] is given
    assert same_bits(found, flash_mla_with_kvcache(**call))


def test_both_compile():
    calls = prefill_arguments("cpu"), decode_arguments("cpu", 656)[0]
    for function, call in zip((flash_mla_sparse_fwd, flash_mla_with_kvcache), calls, strict=True):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        assert same_bits(compiled(**call), function(**call))


@pytest.mark.parametrize(("width", "name"), [(528, "V4.1's FP8"), (288, "FP4"), (352, "NVFP4")])
def test_other_formats_are_refused_by_name(width, name):
    call, _ = decode_arguments("cpu", 584)
    with pytest.raises(tt.Unsupported, match=f"^k_cache has {width} bytes a token, .*{name}"):
        flash_mla_with_kvcache(**call | {"k_cache": torch.zeros(3, 16, 1, width).byte()})


BAD_DECODES = {
    "q has dim 512; with a cache in the format 'deepseek_v3.2'": lambda q: q[..., :512],
    "k_cache has 600 bytes a token": lambda cache: cache[..., :600],
    "k_cache has dtype torch.bfloat16, and is_fp8_kvcache is True": lambda x: x.bfloat16(),
    "indices has shape (2, 2, 24); (3, 2, top_k)": lambda indices: indices[:2],
    "topk_length has shape (6,); (3,)": lambda _: torch.ones(6).int(),
    "attn_sink has shape (1,); (5,)": lambda _: torch.ones(1),
    "extra_k_cache has shape (3,)": lambda _: torch.ones(3),
    "causal is True; beside indices": lambda _: True,
    "out is torch.float32": lambda _: torch.empty(3, 2, HEADS, 512),
}
BAD_PREFILLS = {
    "kv has shape (40, 576); (keys, 1, 576)": lambda kv: kv[:, 0],
    "kv has dtype float32": lambda kv: kv.float(),
    "indices has shape (7, 24); (7, 1, top_k)": lambda indices: indices[:, 0],
    "topk_length[0] is 25": lambda _: torch.full((7,), 25),
    "d_v is 576": lambda _: 576,
    "sm_scale is nan": lambda _: math.nan,
}


@pytest.mark.parametrize("message", BAD_DECODES)
def test_a_bad_argument_of_a_decode_is_named(message):
    call, _ = decode_arguments("cpu", 656)
    check_refusal(flash_mla_with_kvcache, call, message, BAD_DECODES[message])


@pytest.mark.parametrize("message", BAD_PREFILLS)
def test_a_bad_argument_of_a_prefill_is_named(message):
    check_refusal(flash_mla_sparse_fwd, prefill_arguments("cpu"), message, BAD_PREFILLS[message])
