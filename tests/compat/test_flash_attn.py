"""FlashAttention-2's dense and packed functions."""

from functools import partial

import pytest
import torch

import truetile as tt
from flash import (
    check,
    fa2_sequence,
    paged,
    plain_batch,
    prefixes,
    sequences,
    shuffled_table,
    spans,
)
from gradients import offsets_of
from support import random_qkv
from truetile.compat import flash_attn as fa2

OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.3, "deterministic": True},
    {"window_size": (7, 3)},
    {"window_size": (-5, 2)},
    {"window_size": [4, -9], "softcap": 3.0},
]
# The first three reach the causal kernel, since no sequence has 1000 keys.
ALIBI_MASKS = [
    {"causal": True},
    {"window_size": (-1, 0)},
    {"causal": True, "window_size": (1000, 5)},
    {"causal": True, "window_size": (6, -1)},
    {},
]


def reference(**options):
    options.pop("deterministic", None)
    return partial(plain_batch, fa2_sequence, **options)


def with_lse(function, *arguments, **options):
    return lambda *tensors: function(*tensors, *arguments, **options, return_attn_probs=True)


@pytest.mark.parametrize("lengths", [(20, 33), (33, 20)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_dense(device, lengths, options):
    attend = with_lse(fa2.flash_attn_func, **options)
    inputs = random_qkv(device, *lengths)
    check(attend, reference(**options), *inputs, softcap=options.get("softcap"))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_varlen(device, options):
    *inputs, cu_q, cu_k = sequences(device)
    attend = with_lse(fa2.flash_attn_varlen_func, cu_q, cu_k, 40, 30, **options)
    plain = reference(queries=spans(cu_q), keys=spans(cu_k), **options)
    check(attend, plain, *inputs, softcap=options.get("softcap"))


@pytest.mark.parametrize("per_sequence", [False, True])
@pytest.mark.parametrize("mask", ALIBI_MASKS, ids=str)
def test_alibi_shifts_the_lse_of_the_causal_kernel(device, mask, per_sequence):
    slopes = 0.3 * torch.rand((4, 4) if per_sequence else 4).to(device)
    options = mask | {"alibi_slopes": slopes}
    for lengths in [(20, 33), (33, 20)]:
        inputs = random_qkv(device, *lengths, batch=4)
        check(with_lse(fa2.flash_attn_func, **options), reference(**options), *inputs)
    *inputs, cu_q, cu_k = sequences(device)
    for longest in [
        (40, 30),
        (cu_q.diff().max(), cu_k.diff().max()),
    ]:  # Transformers passes tensors
        attend = with_lse(fa2.flash_attn_varlen_func, cu_q, cu_k, *longest, **options)
        check(attend, reference(queries=spans(cu_q), keys=spans(cu_k), **options), *inputs)


@pytest.mark.parametrize("dim", [59, 64])
def test_stacked_inputs_and_uneven_dims(device, dim):
    q, k, v = random_qkv(device, 24, 24, heads=(2, 2), dims=(dim, dim))
    qkv, kv = torch.stack([q, k, v], 2), torch.stack([k, v], 2)
    offsets = offsets_of([10, 38], device)
    dense = reference(causal=True)
    packed = reference(queries=spans(offsets), keys=spans(offsets), causal=True)
    rows = partial(torch.flatten, start_dim=0, end_dim=1)
    both = (offsets, offsets, 38, 38)
    for function, inputs, arguments in [
        (fa2.flash_attn_func, [q, k, v], ()),
        (fa2.flash_attn_qkvpacked_func, [qkv], ()),
        (fa2.flash_attn_kvpacked_func, [q, kv], ()),
        (fa2.flash_attn_varlen_func, [rows(q), rows(k), rows(v)], both),
        (fa2.flash_attn_varlen_qkvpacked_func, [rows(qkv)], (offsets, 38)),
        (fa2.flash_attn_varlen_kvpacked_func, [rows(q), rows(kv)], both),
    ]:

        def plain(*tensors, attend=packed if arguments else dense):
            return attend(
                *tensors if len(tensors) == 3 else (*tensors[:-1], *tensors[-1].unbind(-3))
            )

        check(with_lse(function, *arguments, causal=True), plain, *inputs)
        out, _, probabilities = function(
            *inputs, *arguments, 0.0, None, True, return_attn_probs=True
        )
        assert (probabilities.shape, probabilities.dtype) == ((0,), q.dtype)
        assert torch.equal(function(*inputs, *arguments, 0.0, None, True), out)


def test_no_keys(device):
    out, lse, _ = fa2.flash_attn_func(*random_qkv(device, 3, 0), return_attn_probs=True)
    assert not out.any()
    assert lse.isposinf().all()


def test_a_batch_of_no_sequences(device):
    *inputs, cu_q, cu_k = sequences(device)
    options = {"causal": True, "alibi_slopes": torch.ones(4, device=device)}
    out, lse, _ = with_lse(fa2.flash_attn_varlen_func, cu_q[:1], cu_k[:1], 0, 0, **options)(*inputs)
    assert not out.any()
    assert lse.isposinf().all()


@pytest.mark.parametrize("dim", [59, 64])
@pytest.mark.parametrize("causal", [False, True])
def test_block_table(device, causal, dim):
    q, _, _, cu_q, cu_k = sequences(device, dim=dim)
    _, k, v = random_qkv(device, 1, 32, batch=4, dims=(dim, dim))
    table = shuffled_table(4, 2, device)
    options = {"causal": causal, "alibi_slopes": torch.rand(4, 4).to(device)}
    attend = with_lse(fa2.flash_attn_varlen_func, cu_q, cu_k, 40, 30, block_table=table, **options)
    plain = reference(queries=spans(cu_q), keys=prefixes(cu_k.diff()), **options)
    check(
        lambda q, k, v: attend(q, paged(k, table), paged(v, table)), plain, q, k, v, backward=False
    )


def test_dropout_is_the_native_one(device):
    dense, packed = random_qkv(device, 20, 33), sequences(device)
    for compat, native in [
        (partial(fa2.flash_attn_func, *dense), partial(tt.attention, *dense)),
        (
            partial(fa2.flash_attn_varlen_func, *packed, 40, 30),
            partial(tt.varlen_attention, *packed, max_seqlen_q=40, max_seqlen_k=30),
        ),
    ]:
        torch.manual_seed(1)
        out = compat(0.25)
        torch.manual_seed(1)
        assert torch.equal(out, native(dropout_p=0.25))
        assert not torch.equal(out, compat(0.0))
