"""FlashAttention's conventions in plain PyTorch, and its tolerances."""

import math
from itertools import pairwise

import torch

from gradients import offsets_of
from support import check_lse, largest_error, plain_attention, random_qkv


def plain_sequence(q, k, v, softmax_scale=None, window_size=(-1, -1), learnable_sink=None, **rest):
    """One sequence, without a batch axis."""
    window = [None if bound is None or bound < 0 else bound for bound in window_size]
    rest |= {"window": window, "scale": softmax_scale, "sinks": learnable_sink}
    out, lse = plain_attention(q[None], k[None], v[None], **rest)
    return out[0], lse[0]


def fa2_sequence(q, k, v, alibi_slopes=None, **options):
    """Where the mask is causal and no more, the LSE is that of a bias of slope * key."""
    out, lse = plain_sequence(q, k, v, alibi_slopes=alibi_slopes, **options)
    left, right = options.get("window_size", (-1, -1))
    if alibi_slopes is not None and (options.get("causal") or right == 0) and not 0 <= left < 1000:
        keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
        scale = options.get("softmax_scale") or q.shape[-1] ** -0.5
        scores = torch.einsum("qhd,khd->hqk", q, keys) * scale
        scores = scores + alibi_slopes[:, None, None] * torch.arange(len(k), device=q.device)
        visible = q.new_ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        lse = scores.masked_fill(~visible, -math.inf).logsumexp(-1)
    return out, lse.masked_fill(lse == -math.inf, math.inf)


def plain_batch(sequence, q, k, v, queries=None, keys=None, alibi_slopes=None, **options):
    """`queries` and `keys` index each sequence's rows. The LSE of other rows is NaN."""
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    lse = q.new_full(q.shape[:-1], math.nan)
    pairs = zip(queries or range(len(q)), keys or range(len(k)), strict=True)
    for index, (rows, columns) in enumerate(pairs):
        if alibi_slopes is not None:
            options["alibi_slopes"] = alibi_slopes[index if alibi_slopes.ndim == 2 else ...]
        found = sequence(q[rows], k[columns], v[columns], **options)
        out[rows], lse[rows] = found[0], found[1].T.to(lse)
    return out, lse.mT


def spans(offsets, used=None):
    """Indices of packed sequences, for `plain_batch`."""
    bounds = list(pairwise(offsets.tolist()))
    counts = [end - start for start, end in bounds] if used is None else used.tolist()
    return [slice(start, start + count) for (start, _), count in zip(bounds, counts, strict=True)]


def prefixes(used):
    """Indices of padded sequences, for `plain_batch`."""
    return [(row, slice(count)) for row, count in enumerate(used.tolist())]


def sequences(device, queries=(9, 0, 40, 21), keys=(30, 5, 17, 21), dim=64):
    """Packed q, k, v, and their offsets."""
    q, k, v = random_qkv(device, sum(queries), sum(keys), batch=1, dims=(dim, dim))
    return q[0], k[0], v[0], offsets_of(queries, device), offsets_of(keys, device)


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def check(attend, reference, *inputs, backward=True, softcap=None):
    """FlashAttention's bound: twice the error of plain PyTorch, or three times for a gradient."""
    dout = None

    def results(function, dtype=None):
        nonlocal dout
        leaves = [tensor.detach().to(dtype).requires_grad_(backward) for tensor in inputs]
        out, lse = function(*leaves)[:2]
        dout = torch.randn_like(out) if dout is None else dout
        gradients = torch.autograd.grad(out, leaves, dout.to(out)) if backward else ()
        return lse.detach(), out.detach(), *gradients

    ours, plain, exact = results(attend), results(reference), results(reference, torch.float64)
    assert ours[0].shape == exact[0].shape
    used = ~exact[0].isnan()
    check_lse(ours[0][used], exact[0][used], {"softcap": softcap})
    for index in range(1, len(exact)):
        assert (ours[index].shape, ours[index].dtype) == (plain[index].shape, plain[index].dtype)
        limit = (2 if index == 1 else 3) * largest_error(plain[index], exact[index])
        assert largest_error(ours[index], exact[index]) <= limit, index


def paged(cache, table):
    """The pool in which `table` finds the rows of `cache`."""
    pages = cache.unflatten(1, (table.shape[1], -1)).flatten(0, 1)
    pool = torch.empty_like(pages)
    pool[table.flatten()] = pages
    return pool


def shuffled_table(rows, pages, device):
    return torch.randperm(rows * pages, dtype=torch.int32).view(rows, pages).to(device)
