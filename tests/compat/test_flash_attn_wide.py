"""Dims of 512 in the stand-ins, and FlashAttention-3's `qv`."""

from functools import partial

import pytest
import torch

import truetile as tt
from flash import (
    check,
    indices,
    paged,
    plain_batch,
    plain_sequence,
    prefixes,
    shuffled_table,
    spans,
)
from serving import on_each_device
from support import random_qkv
from truetile.compat import flash_attn as fa2
from truetile.compat import flash_attn_cute as fa4
from truetile.compat import flash_attn_interface as fa3
from truetile.compat.flex_attention import flex_attention
from truetile.compat.sdpa import scaled_dot_product_attention

with_and_without_a_mask = pytest.mark.parametrize("causal", [True, False])


@on_each_device
@pytest.mark.parametrize(
    ("attend", "dims"),
    [
        (partial(fa2.flash_attn_func, return_attn_probs=True), (300, 300)),
        (partial(fa3.flash_attn_func, return_attn_probs=True), (64, 512)),
        (partial(fa4.flash_attn_func, return_lse=True), (512, 512)),
    ],
    ids=["2", "3", "4"],
)
def test_dims_above_256(device, attend, dims):
    reference = partial(plain_batch, plain_sequence, causal=True)
    check(partial(attend, causal=True), reference, *random_qkv(device, 9, 20, dims=dims))


@on_each_device
@pytest.mark.parametrize("attend", [scaled_dot_product_attention, flex_attention])
def test_dim_512_with_heads_first(device, attend):
    qkv = random_qkv(device, 9, 20, dims=(512, 512))
    out = attend(*(each.transpose(1, 2) for each in qkv), enable_gqa=True)
    assert torch.equal(out.transpose(1, 2), tt.attention(*qkv))


def latents(device, *shape):
    return torch.randn(*shape, 576, device=device).bfloat16()


def parts(joined, together=True):
    """The 64 columns of q or k, and the 512 of qv or v."""
    both = joined[..., 512:], joined[..., :512]
    return both if together else tuple(each.contiguous() for each in both)


def check_qv(attend, *inputs, **options):
    """With qv, attention is that of the joined queries to the joined keys."""

    def reference(q, k):
        return plain_batch(plain_sequence, q, k, k[..., :512], **options)

    check(attend, reference, *inputs, backward=False)


@on_each_device
@with_and_without_a_mask
@pytest.mark.parametrize(("kv_heads", "together"), [(1, True), (2, True), (2, False)])
def test_qv_on_a_dense_batch(device, causal, kv_heads, together):
    def attend(queries, keys):
        q, qv = parts(queries)
        options = {"qv": qv, "causal": causal, "return_attn_probs": True}
        return fa3.flash_attn_func(q, *parts(keys, together), **options)

    check_qv(attend, latents(device, 2, 5, 4), latents(device, 2, 19, kv_heads), causal=causal)


@on_each_device
@with_and_without_a_mask
@pytest.mark.parametrize("used", [None, [4, 2, 0]])
def test_qv_on_a_packed_batch(device, causal, used):
    offsets = indices([0, 3, 3, 8], device), indices([0, 9, 12, 30], device)
    used = used and indices(used, device)
    options = {"causal": causal, "softmax_scale": 0.07}

    def attend(queries, keys):
        q, qv = parts(queries)
        more = {"qv": qv, "seqused_k": used, "return_attn_probs": True}
        return fa3.flash_attn_varlen_func(q, *parts(keys), *offsets, 5, 18, **options, **more)

    rows = {"queries": spans(offsets[0]), "keys": spans(offsets[1], used)}
    check_qv(attend, latents(device, 8, 4), latents(device, 30, 1), **rows, **options)


@on_each_device
@with_and_without_a_mask
@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("has_pages", [True, False])
def test_qv_on_a_cache_that_it_appends_to(device, causal, together, has_pages):
    rows, cached = indices([3, 0], device), indices([15, 0], device)
    table = shuffled_table(4, 2, device) if has_pages else None
    queries, whole = latents(device, 2, 3, 4), latents(device, 4, 32, 1)
    new, before = torch.stack([whole[3, 15:18], whole[0, :3]]), whole.clone()
    before[3, 15:] = before[0] = torch.nan
    caches = parts(paged(before, table) if has_pages else before, together)

    def attend(queries, _):
        q, qv = parts(queries)
        places = {"cache_seqlens": cached, "cache_batch_idx": rows, "page_table": table}
        options = {"causal": causal, "return_softmax_lse": True}
        return fa3.flash_attn_with_kvcache(q, *caches, *parts(new), qv, **places, **options)

    check_qv(attend, queries, whole[rows], keys=prefixes(cached + 3), causal=causal)


@on_each_device
def test_views_of_one_cache_are_read_in_place(device, monkeypatch):
    """As SGLang calls it, with offsets of new keys that it does not give."""
    pools, decode = [], tt.mla_decode
    monkeypatch.setattr(tt, "mla_decode", lambda *x, **y: pools.append(x[2]) or decode(*x, **y))
    cache, (q, qv) = latents(device, 64), parts(latents(device, 5, 4))
    k, v = (each.view(4, 16, 1, -1) for each in parts(cache))
    table, lengths = shuffled_table(2, 2, device), indices([20, 7], device)
    offsets = indices([0, 1, 5], device)
    call = {"page_table": table, "cache_seqlens": lengths, "cu_seqlens_q": offsets, "causal": True}
    out = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, cu_seqlens_k_new=offsets, **call)
    assert [pool.data_ptr() for pool in pools] == [cache.data_ptr()]
    pages = cache.view(4, 16, 576)
    assert torch.equal(
        out, decode(qv, q, pages, table, lengths, cu_seqlens_q=offsets, scale=1 / 24)
    )


def test_a_full_cache_is_refused_and_no_other_request_is_written():
    cache, (q, qv) = latents("cpu", 2, 8, 1), parts(latents("cpu", 2, 1, 4))
    new, before = parts(latents("cpu", 2, 1, 1)), cache.clone()
    with pytest.raises(tt.InvalidArgument, match=r"^cache_seqlens\[0\] is 9"):
        fa3.flash_attn_with_kvcache(q, *parts(cache), *new, qv, cache_seqlens=8)
    assert torch.equal(cache, before)


@pytest.mark.parametrize(
    "option",
    [
        {"window_size": (3, 0)},
        {"softcap": 30.0},
        {"cache_leftpad": torch.zeros(2).int()},
        {"rotary_cos": torch.ones(8, 16)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_qv_lacks_is_refused(option):
    q, qv = parts(latents("cpu", 2, 1, 4))
    with pytest.raises(tt.Unsupported, match=f"^{next(iter(option))} is given beside qv"):
        fa3.flash_attn_with_kvcache(q, *parts(latents("cpu", 2, 8, 1)), qv=qv, **option)


def test_qv_has_no_derivative():
    q, qv = parts(latents("cpu", 2, 1, 4).requires_grad_())
    with pytest.raises(tt.Unsupported, match="attention with qv has no derivative"):
        fa3.flash_attn_func(q, *parts(latents("cpu", 2, 8, 1)), qv=qv)
