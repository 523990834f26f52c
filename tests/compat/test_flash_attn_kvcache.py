"""flash_attn_with_kvcache of FlashAttention-2 and 3."""

from functools import partial

import pytest
import torch

from flash import (
    check,
    fa2_sequence,
    indices,
    paged,
    plain_batch,
    plain_sequence,
    prefixes,
    shuffled_table,
    spans,
)
from gradients import offsets_of
from support import check_lse, largest_error, random_qkv
from truetile.compat import flash_attn as fa2
from truetile.compat import flash_attn_interface as fa3

CAPACITY = 48
CACHED, LEFTPAD, ROWS = [17, 0, 41], [3, 0, 40], [4, 0, 2]


def rotated(rows, cos, sin, positions, interleaved):
    """As complex products, in float32 or wider."""
    half, wide = cos.shape[1], torch.promote_types(rows.dtype, torch.float32)
    real = slice(0, 2 * half, 2) if interleaved else slice(half)
    imaginary = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    turns = torch.complex(cos.to(wide), sin.to(wide))[positions, None]
    pairs = torch.complex(rows[..., real].to(wide), rows[..., imaginary].to(wide)) * turns
    result = rows.clone()
    result[..., real], result[..., imaginary] = pairs.real, pairs.imag
    return result


def plain_step(
    sequence, q, k_cache, v_cache, k, v, queries, new, *, rows, cached, leftpad, rotary, **options
):
    """Appends in place. `rotary` is None or (cos, sin, interleaved, first positions)."""
    q, keys = q.clone(), []
    advances = options.get("causal") or "window_size" in options
    for request, row in enumerate(rows):
        fresh, start = k[new[request]], cached[request]
        if rotary:
            *tables, interleaved, firsts = rotary
            steps = torch.arange(CAPACITY, device=q.device)
            positions = firsts[request] + steps[: len(fresh)]
            fresh = rotated(fresh, *tables, positions, interleaved)
            own = q[queries[request]]
            positions = firsts[request] + steps[: len(own)] * bool(advances)
            q[queries[request]] = rotated(own, *tables, positions, interleaved)
        end = start + len(fresh)
        k_cache[row, start:end], v_cache[row, start:end] = fresh, v[new[request]]
        keys.append((row, slice(leftpad[request], end)))
    return plain_batch(sequence, q, k_cache, v_cache, queries, keys, **options)


def check_step(attend, reference, tensors, table=None):
    """FlashAttention's bounds on the output and on the caches."""
    ours, plain = ([tensor.clone() for tensor in tensors] for _ in range(2))
    exact = [tensor.double() for tensor in tensors]
    if table is not None:
        ours[1:3] = (paged(cache, table) for cache in ours[1:3])
    out, lse, *_ = attend(*ours)
    (plain_out, plain_lse), (exact_out, exact_lse) = reference(*plain), reference(*exact)
    assert largest_error(out, exact_out) <= 3 * largest_error(plain_out, exact_out) + 1e-5
    if reference.keywords["rotary"] is None:
        check_lse(lse, exact_lse, reference.keywords)
    else:  # rotated rows are rounded
        seen = exact_lse.isfinite()
        assert torch.equal(lse[~seen].double(), exact_lse[~seen])
        limit = 3 * largest_error(plain_lse[seen], exact_lse[seen])
        assert largest_error(lse[seen], exact_lse[seen]) <= limit
    k_cache, v_cache = (cache if table is None else paged(cache, table) for cache in plain[1:3])
    torch.testing.assert_close(ours[1], k_cache, rtol=torch.finfo(out.dtype).eps, atol=1e-5)
    assert torch.equal(ours[2], v_cache)


def rotary_tables(device):
    angles = 6.28 * torch.rand(2 * CAPACITY, 16)
    return [table.to(device, torch.bfloat16) for table in (angles.cos(), angles.sin())]


def step_tensors(device, rows, dim=64):
    q, k, v = random_qkv(device, 5, 3, batch=3, dims=(dim, dim))
    return [q, *random_qkv(device, 1, CAPACITY, batch=rows, dims=(dim, dim))[1:], k, v]


@pytest.mark.parametrize("layout", ["rows", "chosen and padded rows", "pages"])
@pytest.mark.parametrize("interleaved", [None, False, True])
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (9, -3)}], ids=str)
@pytest.mark.parametrize("version", [2, 3, "2, alibi", "2, dim 59"])
def test_a_step(device, version, mask, interleaved, layout):
    chosen = "chosen" in layout
    rows, leftpad = (ROWS, LEFTPAD) if chosen else (range(3), [0, 0, 0])
    table = shuffled_table(3, 3, device) if layout == "pages" else None
    options = mask | (
        {"alibi_slopes": torch.rand(3, 4).to(device) / 4} if version == "2, alibi" else {}
    )
    arguments = {"cache_seqlens": indices(CACHED, device), "return_softmax_lse": True}
    arguments["page_table" if version == 3 else "block_table"] = table
    if chosen:
        arguments |= {
            "cache_batch_idx": indices(ROWS, device),
            "cache_leftpad": indices(LEFTPAD, device),
        }
    rotary = None
    if interleaved is not None:
        cos, sin = rotary_tables(device)
        rotary = (cos, sin, interleaved, CACHED)
        arguments |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    module, sequence = (fa3, plain_sequence) if version == 3 else (fa2, fa2_sequence)
    requests = {"queries": range(3), "new": range(3), "rows": rows, "cached": CACHED}
    check_step(
        partial(module.flash_attn_with_kvcache, **arguments, **options),
        partial(plain_step, sequence, **requests, leftpad=leftpad, rotary=rotary, **options),
        step_tensors(device, 5 if chosen else 3, 59 if version == "2, dim 59" else 64),
        table,
    )


@pytest.mark.parametrize("rotates", [False, True])
def test_a_packed_step_of_version_3(device, rotates):
    q, *caches, k, v = step_tensors(device, 3)
    cu_q, cu_new = offsets_of([9, 0, 6], device), offsets_of([2, 7, 0], device)
    cached, firsts = indices(CACHED, device), [30, 5, 1]
    cos, sin = rotary_tables(device) if rotates else (None, None)
    options = {"causal": True, "softmax_scale": 0.2, "softcap": 4.0}
    attend = partial(
        fa3.flash_attn_with_kvcache,
        rotary_cos=cos,
        rotary_sin=sin,
        cache_seqlens=cached,
        cu_seqlens_q=cu_q,
        cu_seqlens_k_new=cu_new,
        max_seqlen_q=9,
        rotary_seqlens=indices(firsts, device),
        scheduler_metadata=fa3.get_scheduler_metadata(3, 9, CAPACITY, 4, 2, 64, cached),
        num_splits=2,
        return_softmax_lse=True,
    )
    requests = {"queries": spans(cu_q), "new": spans(cu_new), "rows": range(3), "cached": CACHED}
    rotary = (cos, sin, True, firsts) if rotates else None
    reference = partial(plain_step, plain_sequence, **requests, leftpad=[0] * 3, rotary=rotary)
    tensors = [q.flatten(0, 1), *caches, k.flatten(0, 1), v.flatten(0, 1)]
    check_step(partial(attend, **options), partial(reference, **options), tensors)


@pytest.mark.parametrize("cached", [None, 3, 0])
def test_one_length_for_all(device, cached):
    keys = prefixes(torch.full((3,), CAPACITY if cached is None else cached))
    options = {"causal": True, "alibi_slopes": torch.rand(4).to(device)}
    attend = partial(fa2.flash_attn_with_kvcache, cache_seqlens=cached, return_softmax_lse=True)
    plain = partial(plain_batch, fa2_sequence, keys=keys, **options)
    check(partial(attend, **options), plain, *step_tensors(device, 3)[:3], backward=False)


def test_what_is_returned(device):
    q, k_cache, v_cache = step_tensors(device, 3)[:3]
    for module, shapes in [(fa2, [(3, 4, 5)]), (fa3, [(3, 4, 5), (0,), (0,)])]:
        attend = partial(module.flash_attn_with_kvcache, q, k_cache, v_cache)
        out, *rest = attend(return_softmax_lse=True)
        assert [tensor.shape for tensor in rest] == shapes
        assert torch.equal(attend(), out)


def test_descales_of_an_fp8_cache(device):
    q, *caches = step_tensors(device, 3)[:3]
    k_cache, v_cache = (cache.to(torch.float8_e4m3fn) for cache in caches)
    per_head, scalar = torch.tensor([0.5, 2.0], device=device), torch.tensor(0.25, device=device)
    descales = {"k_descale": per_head.expand(3, 2), "v_descale": scalar.expand(3, 2)}
    attend = partial(fa3.flash_attn_with_kvcache, **descales, return_softmax_lse=True)
    values = [k_cache.to(q) * per_head[:, None].to(q), v_cache.to(q) * 0.25]
    plain = partial(plain_batch, plain_sequence)
    check(lambda q, *_: attend(q, k_cache, v_cache), plain, q, *values, backward=False)


def test_each_request_has_its_own_descales(device):
    """They follow the request and not its row of the cache, for new tokens too."""
    q, k, v = random_qkv(device, 2, 2, batch=3)
    caches = [x.to(torch.float8_e4m3fn) for x in random_qkv(device, 1, CAPACITY, batch=5)[1:]]
    powers = 2.0 ** torch.tensor([[-1, 1], [2, 0], [1, -2]], device=device)
    descales = [powers, powers.flip(0).T.contiguous().T]
    rows, lengths = indices(ROWS, device), indices(CACHED, device)

    values = []
    for cache, new, descale in zip(caches, (k, v), descales, strict=True):
        codes = cache.to(q)[rows]
        for request, length in enumerate(CACHED):
            scaled = new[request] / descale[request, :, None]
            codes[request, length : length + 2] = scaled.to(cache.dtype).to(q)
        values.append(codes * descale[:, None, :, None].to(q))

    options = {"cache_seqlens": lengths, "cache_batch_idx": rows, "return_softmax_lse": True}
    options |= {"k_descale": descales[0], "v_descale": descales[1]}
    plain = partial(plain_batch, plain_sequence, keys=prefixes(lengths + 2))

    def attend(q, *_):
        return fa3.flash_attn_with_kvcache(q, *caches, k, v, **options)

    check(attend, plain, q, *values, backward=False)
    for cache, descale, expected in zip(caches, descales, values, strict=True):
        assert torch.equal(cache.to(q)[rows] * descale[:, None, :, None].to(q), expected)
