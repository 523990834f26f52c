"""The dense and ragged functions of FlashAttention-3 and 4."""

import math
from functools import partial

import pytest
import torch

from flash import (
    check,
    indices,
    paged,
    plain_batch,
    plain_sequence,
    prefixes,
    sequences,
    shuffled_table,
    spans,
)
from support import random_qkv
from truetile.compat import flash_attn_cute as fa4
from truetile.compat import flash_attn_interface as fa3

reference = partial(partial, plain_batch, plain_sequence)
OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.3},
    {"window_size": (7, 3), "softcap": 3.0},
    {"causal": True, "window_size": (-3, 9)},
    {"causal": True, "window_size": (5, -1)},
    {"window_size": (-2, -1)},
    {"window_size": (None, 2)},
]
USED_Q, USED_K = [4, 0, 40, 0], [30, 2, 9, 11]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_dense(device, options):
    inputs = random_qkv(device, 33, 20, dims=(192, 128))
    hints = {"num_splits": 3, "pack_gqa": True, "deterministic": True}
    for attend in (
        partial(fa3.flash_attn_func, return_attn_probs=True, sm_margin=8),
        partial(fa4.flash_attn_func, return_lse=True),
    ):
        attend = partial(attend, **options, **hints)
        check(attend, reference(**options), *inputs, softcap=options.get("softcap"))


def test_any_negative_bound_is_unbounded_in_version_3(device):
    options = {"window_size": (-4, 0)}
    attend = partial(fa3.flash_attn_func, return_attn_probs=True, **options)
    check(attend, reference(causal=True), *random_qkv(device, 20, 33))


def test_what_is_returned(device):
    q, k, v = random_qkv(device, 5, 7)
    *packed, cu_q, cu_k = sequences(device)
    out, lse = fa3.flash_attn_func(q, k, v, return_attn_probs=True)
    assert torch.equal(fa3.flash_attn_func(q, k, v), out)
    assert fa3.flash_attn_varlen_func(*packed, cu_q, cu_k, 40, 30).shape == packed[0].shape
    assert fa4.flash_attn_varlen_func(*packed, None, cu_q, cu_k)[1] is None
    for attend in (fa4.flash_attn_func, fa4.flash_attn_varlen_func):
        plain, absent = attend(q, k, v)
        assert absent is None
        torch.testing.assert_close(plain, out, rtol=2**-7, atol=2**-7)
        torch.testing.assert_close(attend(q, k, v.detach().requires_grad_())[1], lse)


def test_an_empty_k_has_lse_inf_only_in_version_3(device):
    q, k, v = random_qkv(device, 3, 0)
    cu_q, cu_k = indices([0, 3], device), indices([0, 0], device)
    assert fa3.flash_attn_func(q, k, v, return_attn_probs=True)[1].isposinf().all()
    packed = (q[0], k[0], v[0], cu_q, cu_k, 3, 0)
    assert fa3.flash_attn_varlen_func(*packed, return_attn_probs=True)[1].isposinf().all()
    assert fa4.flash_attn_func(q, k, v, return_lse=True)[1].isneginf().all()


def test_qkvpacked(device):
    q, k, v = random_qkv(device, 24, 24)
    attend = partial(fa3.flash_attn_qkvpacked_func, causal=True, return_attn_probs=True)
    plain = reference(causal=True)
    check(attend, lambda qkv: plain(*qkv.unbind(2)), torch.stack([q[:, :, :2], k, v], 2))
    grouped = torch.cat([q, k, v], 2)
    check(partial(attend, num_heads_q=4), lambda qkv: plain(*qkv.split([4, 2, 2], 2)), grouped)


def test_the_sink_and_the_lse_are_differentiable():
    leaves = [*random_qkv("cpu", 9, 5, dtype=torch.float32), torch.randn(4)]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    found = []
    for attend in (partial(fa4.flash_attn_func, return_lse=True), reference()):
        out, lse = attend(*leaves[:3], causal=True, learnable_sink=leaves[3])
        found.append(
            [out, lse, *torch.autograd.grad(out.square().sum() + lse.square().sum(), leaves)]
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("used", ["", "q", "k", "qk"])
@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
def test_varlen(device, options, used):
    *inputs, cu_q, cu_k = sequences(device)
    used_q = indices(USED_Q, device) if "q" in used else None
    used_k = indices(USED_K, device).long() if "k" in used else None
    plain = reference(queries=spans(cu_q, used_q), keys=spans(cu_k, used_k), **options)
    options = options | {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "seqused_q": used_q}
    options |= {"seqused_k": used_k, "max_seqlen_q": 40, "max_seqlen_k": cu_k.diff().max()}
    for attend in (
        partial(fa3.flash_attn_varlen_func, return_attn_probs=True),
        partial(fa4.flash_attn_varlen_func, return_lse=True, min_seqlen_k=2),
    ):
        check(partial(attend, **options), plain, *inputs, softcap=options.get("softcap"))


def test_unused_rows_may_hold_anything(device):
    *inputs, cu_q, cu_k = sequences(device)
    used_q, used_k = indices(USED_Q, device), indices(USED_K, device)
    found = []
    for filling in (0, math.nan):
        leaves = [torch.full_like(tensor, filling) for tensor in inputs]
        kept = [spans(cu_q, used_q), *2 * [spans(cu_k, used_k)]]
        for leaf, tensor, slices in zip(leaves, inputs, kept, strict=True):
            for rows in slices:
                leaf[rows] = tensor[rows]
            leaf.requires_grad_()
        lengths = (cu_q, cu_k, 40, 30, used_q, used_k)
        out = fa3.flash_attn_varlen_func(*leaves, *lengths, causal=True, deterministic=True)
        found.append([out, *torch.autograd.grad(out.sum(), leaves)])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("keys", ["packed", "padded", "padded, no gradient", "paged", "all pages"])
@pytest.mark.parametrize("queries", ["packed", "packed, cut", "padded", "padded, cut"])
def test_every_layout_of_version_4(device, queries, keys):
    q, k, v, cu_q, cu_k = sequences(device)
    padded = random_qkv(device, 40, 32, batch=4)
    used_q = indices(USED_Q, device) if "cut" in queries else None
    used_k = indices(USED_K, device) if keys != "all pages" else None
    rows, columns = spans(cu_q, used_q), spans(cu_k, used_k)
    if "padded" in queries:
        q, cu_q, rows = padded[0], None, None if used_q is None else prefixes(used_q)
    if keys != "packed":
        k, v, cu_k, columns = *padded[1:], None, None if used_k is None else prefixes(used_k)
    table = shuffled_table(4, 2, device) if "page" in keys else None
    options = {
        "causal": True,
        "window_size": (12, None),
        "learnable_sink": torch.randn(4).to(device),
    }

    def attend(q, k, v):
        caches = (k, v) if table is None else (paged(k, table), paged(v, table))
        lengths = {"seqused_q": used_q, "seqused_k": used_k, "page_table": table}
        return fa4.flash_attn_varlen_func(
            q, *caches, None, cu_q, cu_k, **lengths, **options, num_splits=0, return_lse=True
        )

    plain = reference(queries=rows, keys=columns, **options)
    check(attend, plain, q, k, v, backward=keys in ("packed", "padded"))


@pytest.mark.gpu
def test_a_count_beyond_its_sequence_spoils_that_sequence_alone():
    *inputs, cu_q, cu_k = sequences("cuda")
    attend = partial(fa3.flash_attn_varlen_func, *inputs, cu_q, cu_k, 40, 30, None)
    out, good = attend(indices([31, 2, 9, 11], "cuda")), attend(indices(USED_K, "cuda"))
    assert out[:9].isnan().all()
    assert torch.equal(out[9:], good[9:])
