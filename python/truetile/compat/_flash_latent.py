"""FlashAttention-3's `qv` on `mla_decode`. Scores are q . k + qv . v, so [v, k] is a latent key."""

from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile._ops.mla import LATENT_DIM, ROPE_DIM
from truetile.compat._arguments import (
    count,
    mla_decode,
    require_axes,
    require_indices,
    require_tensor,
)

Options = dict[str, Any]
Keys = tuple[Tensor, Tensor, Tensor, Tensor]  # pages of k and of v, their table, and the lengths

_NAMES = {"q_nope": "qv", "q_pe": "q", "kv_cache": "v", "scale": "softmax_scale"}
_NAMES |= {"kv_lens": "cache_seqlens", "mla_decode": "attention with qv"}


def require_served(q: Tensor, qv: Tensor, options: Options, **absent: object) -> None:
    require_tensor("qv", qv)
    require_tensor("q", q)
    require_axes("qv", qv, (*q.shape[:-1], "value_dim"))
    if (q.shape[-1], qv.shape[-1]) != (ROPE_DIM, LATENT_DIM):
        raise tt.Unsupported(
            f"qv has dim {qv.shape[-1]}, and q has {q.shape[-1]}; "
            f"{LATENT_DIM} and {ROPE_DIM} are accepted"
        )
    has_window = options["window"] not in ((None, None), (None, 0))
    used = {"window_size": has_window, "softcap": bool(options["softcap"])}
    for name, is_used in (used | {k: v is not None for k, v in absent.items()}).items():
        if is_used:
            raise tt.Unsupported(f"{name} is given beside qv; there only its default is accepted")


def cached_keys(
    q: Tensor, k: Tensor, v: Tensor, table: Any, rows: Any, lengths: Any, requests: int
) -> Keys:
    """Without a table, each row of the cache is a page. `rows` picks the requests' rows."""
    require_axes("k", k, ("pages", "page_size", "kv_heads", ROPE_DIM))
    require_axes("v", v, (*k.shape[:3], LATENT_DIM))
    if rows is not None:
        require_indices("cache_batch_idx", rows, requests, q)
    if table is None:
        table = (torch.arange(requests, device=q.device) if rows is None else rows)[:, None]
    else:
        require_axes("page_table", table, (requests if rows is None else "rows", "max_pages"))
        if rows is not None:
            table = _rows_of(table, rows)
    if isinstance(lengths, Tensor):
        require_indices("cache_seqlens", lengths, requests, q)
    else:
        length = table.shape[1] * k.shape[1] if lengths is None else count("cache_seqlens", lengths)
        lengths = table.new_full((requests,), length)
    return k, v, table, lengths


def packed_keys(
    q: Tensor, k: Tensor, v: Tensor, offsets: Any, used: Any, longest: int | None, requests: int
) -> Keys:
    """Sequences start anywhere, so each key is a page."""
    if used is not None:
        require_indices("seqused_k", used, requests, q)
    if offsets is None:
        return cached_keys(q, k, v, None, None, used, requests)
    require_axes("k", k, ("total_keys", "kv_heads", ROPE_DIM))
    require_axes("v", v, (*k.shape[:2], LATENT_DIM))
    require_indices("cu_seqlens_k", offsets, requests + 1, q)
    places = torch.arange(longest or k.shape[0], dtype=offsets.dtype, device=q.device)
    lengths = offsets.diff() if used is None else used
    return k[:, None], v[:, None], offsets[:-1, None] + places, lengths


def appended(keys: Keys, k: Any, v: Any, offsets: Any) -> Keys:
    """Write new keys and values after each request's own."""
    if k is None and v is None:
        return keys
    k_cache, v_cache, table, lengths = keys
    requests, page_size = table.shape[0], k_cache.shape[1]
    if offsets is None:
        require_axes("k", k, (requests, "new", "kv_heads", ROPE_DIM))
        offsets = torch.arange(requests + 1, device=table.device) * k.shape[1]
    else:
        require_axes("k", k, ("total_new", "kv_heads", ROPE_DIM))
        require_indices("cu_seqlens_k_new", offsets, requests + 1, k_cache)
    require_axes("v", v, (*k.shape[:-1], LATENT_DIM))
    k, v = k.flatten(0, -3), v.flatten(0, -3)
    tokens, owners = _owners(k, offsets)
    places = tokens + _rows_of(lengths - offsets[:-1], owners)
    columns = places // page_size
    # Tokens with no place are skipped. Attention then finds a length or a page at fault.
    pages = _rows_of(table.flatten(), owners * table.shape[1] + columns)
    fits = (places >= 0) & (columns < table.shape[1]) & (pages >= 0)
    slots = torch.where(fits, pages.long() * page_size + places % page_size, -1)
    tt.append_kv(k, v, k_cache, v_cache, slots)
    return k_cache, v_cache, table, lengths + offsets.diff()


def count_requests(q: Tensor, offsets: Any) -> int:
    if offsets is None:
        require_axes("q", q, ("batch", "queries", "heads", ROPE_DIM))
        return int(q.shape[0])
    require_axes("q", q, ("total_queries", "heads", ROPE_DIM))
    require_indices("cu_seqlens_q", offsets, "batch + 1", q)
    return int(offsets.shape[0] - 1)


def attend(q: Tensor, qv: Tensor, keys: Keys, offsets: Any, options: Options) -> Any:
    """`options` are those of `tt.paged_attention`, and so are the results."""
    k, v, table, lengths = keys
    heads, kv_heads = q.shape[-2], k.shape[2]
    if kv_heads < 1 or heads % kv_heads != 0 or (k.dtype, k.device) != (v.dtype, v.device):
        raise tt.InvalidArgument(
            f"k has {kv_heads} heads of {k.dtype} on {k.device}; a divisor of q's {heads} heads is "
            f"accepted, of {v.dtype} on {v.device}, like v"
        )
    cache, table = _joined(k, v, table)
    causal = options["causal"] or options["window"] == (None, 0)
    # mla_decode is causal. Without a mask, a request's queries become heads, or requests.
    fold = not causal and offsets is None and q.shape[1] > 1
    split = not causal and offsets is not None
    if split:
        _, owners = _owners(q, offsets)
        table, lengths, offsets = _rows_of(table, owners), _rows_of(lengths, owners, 0), None
    scale = (LATENT_DIM + ROPE_DIM) ** -0.5 if options["scale"] is None else options["scale"]
    fixed = {"scale": scale, "num_splits": options.get("num_splits"), "return_lse": True}

    def of_kv_head(latent: Tensor, rope: Tensor, pages: Tensor) -> tuple[Tensor, Tensor]:
        rows = (latent.flatten(1, 2), rope.flatten(1, 2)) if fold else (latent, rope)
        out, lse = mla_decode(_NAMES, *rows, pages, table, lengths, cu_seqlens_q=offsets, **fixed)
        if fold:
            return out.unflatten(1, rope.shape[1:3]), lse.unflatten(1, rope.shape[1:3]).mT
        return out, lse.T if split else lse

    if kv_heads == 1:
        out, lse = of_kv_head(qv, q, cache[:, :, 0])
    else:
        groups = zip(qv.chunk(kv_heads, -2), q.chunk(kv_heads, -2), cache.unbind(2), strict=True)
        outs, lses = zip(*(of_kv_head(*group) for group in groups), strict=True)
        out, lse = torch.cat(outs, -2), torch.cat(lses, -2)
    return (out, lse.contiguous()) if options["return_lse"] else out


def _owners(rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The index of each packed row, and that of its request."""
    indices = torch.arange(rows.shape[0], dtype=offsets.dtype, device=offsets.device)
    return indices, torch.searchsorted(offsets.contiguous(), indices, right=True) - 1


def _rows_of(table: Tensor, rows: Tensor, missing: int = -1) -> Tensor:
    """A row outside the table holds `missing`, where torch would fail an assertion on the GPU."""
    padded = torch.cat([table, table.new_full((1, *table.shape[1:]), missing)])
    return padded[rows.clamp(-1, table.shape[0])]


def _joined(k: Tensor, v: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """One cache of [v, k], and its table. It is a view if the two lie that way in memory."""
    if _follows(k, v):
        return v.as_strided((*v.shape[:3], LATENT_DIM + ROPE_DIM), v.stride()), table
    if table.numel() < k.shape[0]:  # fewer pages to copy than the pool has
        pages = table.clamp(0, k.shape[0] - 1)
        k, v = k[pages.flatten()], v[pages.flatten()]
        own = torch.arange(table.numel(), device=table.device).view(table.shape)
        table = own.masked_fill(pages != table, -1)
    return torch.cat([v, k], -1), table


def _follows(k: Tensor, v: Tensor) -> bool:
    strides = zip(k.shape, k.stride(), v.stride(), strict=True)
    return (
        v.stride(3) == 1
        and all(size == 1 or of_k == of_v for size, of_k, of_v in strides)
        and k.storage_offset() == v.storage_offset() + LATENT_DIM
        and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    )
