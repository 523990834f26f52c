"""The functions of FlashAttention-2's `flash_attn`, with its signatures and conventions.

A negative window bound is unbounded. A query that sees no key has LSE +inf, and a causal LSE under
ALiBi is higher by slope * position. Head dims that are no multiple of 8 are padded.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import truetile as tt
from truetile._torch.library import require_storage
from truetile._values import to_scalar
from truetile.compat._arguments import (
    REFUSALS,
    Names,
    flag,
    renamed,
    require_axes,
    require_indices,
    require_no_fp8,
    require_tensor,
)
from truetile.compat._flash import (
    MAX_DIM,
    NAMES,
    WindowSize,
    length_hint,
    softcap_of,
    splits_of,
    unpacked,
    window_of,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_KV_NAMES = NAMES | {"k": "kv's k", "v": "kv's v"}
_QKV_NAMES = NAMES | {name: f"qkv's {name}" for name in "qkv"}
_QKV_NAMES |= {"cu_seqlens_q": "cu_seqlens", "cu_seqlens_k": "cu_seqlens"}
_QKV_NAMES |= {"max_seqlen_q": "max_seqlen", "max_seqlen_k": "max_seqlen"}
_PAGED_NAMES = NAMES | {
    "paged_attention": "flash_attn_varlen_func with a block_table",
    "k_cache": "k",
    "v_cache": "v",
    "page_table": "block_table",
    "kv_lens": "cu_seqlens_k.diff()",
}
_CACHE_NAMES = NAMES | {"kvcache_attention": "flash_attn_with_kvcache", "page_table": "block_table"}


class _Packing(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    block_table: Tensor | None = None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`tt.attention`: q is (batch, queries, heads, dim), k and v (batch, keys, kv_heads, dim).

    Returns the output, or with `return_attn_probs` (output, LSE, an empty tensor).
    """
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(NAMES, q, k, v, None, options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv of (batch, length, 3, heads, dim)."""
    q, k, v = unpacked("qkv", qkv, "batch", "length")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(_QKV_NAMES, q, k, v, None, options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on kv of (batch, keys, 2, kv_heads, dim)."""
    k, v = unpacked("kv", kv, "batch", "keys")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(_KV_NAMES, q, k, v, None, options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`tt.varlen_attention`: q is (total_queries, heads, dim), k and v (total_keys, kv_heads, dim).

    With `block_table`, (batch, max_pages), k and v are (pages, page_size, kv_heads, dim), and there
    is neither dropout nor a derivative. Returns as `flash_attn_func` does.
    """
    names = NAMES if block_table is None else _PAGED_NAMES
    packing = _Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(names, q, k, v, packing, options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv of (total, 3, heads, dim)."""
    q, k, v = unpacked("qkv", qkv, "total")
    packing = _Packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(_QKV_NAMES, q, k, v, packing, options, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on kv of (total_keys, 2, kv_heads, dim)."""
    k, v = unpacked("kv", kv, "total_keys")
    packing = _Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(_KV_NAMES, q, k, v, packing, options, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`tt.kvcache_attention`: rotate and append k and v in place, then attend to the caches.

    Returns the output, or (output, LSE). It has no derivative. A head dim that is no multiple of 8
    costs a copy of the caches, as it does in FlashAttention.
    """
    wants_lse = flag("return_softmax_lse", return_softmax_lse)
    causal, window = flag("causal", causal), window_of(window_size)
    require_no_fp8("q", q)
    caches = (k_cache, v_cache)
    dim = _uneven_dim(q)
    if dim:
        q, k_cache, v_cache, k, v = _padded(dim, q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
        softmax_scale = dim**-0.5 if softmax_scale is None else softmax_scale
        _require_narrow_rotary(rotary_cos, dim)
    try:
        results = tt.kvcache_attention(
            q,
            k_cache,
            v_cache,
            k,
            v,
            cache_seqlens=cache_seqlens,
            page_table=block_table,
            cache_batch_idx=cache_batch_idx,
            cache_leftpad=cache_leftpad,
            rotary_cos=rotary_cos,
            rotary_sin=rotary_sin,
            rotary_interleaved=flag("rotary_interleaved", rotary_interleaved),
            causal=causal,
            window=window,
            scale=softmax_scale,
            softcap=softcap_of(softcap),
            alibi_slopes=alibi_slopes,
            num_splits=splits_of(num_splits),
            return_lse=wants_lse,
        )
    except REFUSALS as error:
        raise renamed(error, _CACHE_NAMES) from None
    if dim and k is not None:
        for cache, padded in zip(caches, (k_cache, v_cache), strict=True):
            cache.copy_(padded[..., :dim])
    if not wants_lse:
        return results[..., :dim] if dim else results

    out, lse = results
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    slopes = _shifting_slopes(alibi_slopes, causal, window, capacity)
    if slopes is not None:
        keys = capacity if cache_seqlens is None else cache_seqlens
        keys = keys + (0 if k is None else k.shape[1])
        lse = _shift_dense(lse, slopes, keys if cache_leftpad is None else keys - cache_leftpad)
    return out[..., :dim] if dim else out, _mark_blind(lse)


def _attend(
    names: Names, q: Tensor, k: Tensor, v: Tensor, packing: Any, options: Any, return_probs: bool
) -> Any:
    dropout_p, scale, causal, window_size, softcap, slopes, deterministic = options
    causal, window = flag("causal", causal), window_of(window_size)
    if type(dropout_p) is not float:
        dropout_p = to_scalar("dropout_p", dropout_p)
    try:
        require_no_fp8("q", q)
        wants_lse = flag("return_attn_probs", return_probs)
        if wants_lse and isinstance(dropout_p, float) and 0 < dropout_p < 1:
            raise tt.Unsupported(
                f"return_attn_probs is True and dropout_p is {dropout_p}, but the probabilities "
                "are never stored; one or the other is accepted. truetile's own functions return "
                "the LSE under dropout"
            )
        dim = _uneven_dim(q)
        if dim:
            q, k, v = _padded(dim, q=q, k=k, v=v)
            scale = dim**-0.5 if scale is None else scale
        keywords = {
            "dropout_p": dropout_p,
            "scale": scale,
            "causal": causal,
            "window": window,
            "softcap": softcap_of(softcap),
            "alibi_slopes": slopes,
            "deterministic": flag("deterministic", deterministic),
            "return_lse": wants_lse,
        }
        if packing is None:
            results = tt.attention(q, k, v, **keywords)
        else:
            results = _attend_packed(q, k, v, packing, keywords)
    except REFUSALS as error:
        raise renamed(error, names) from None
    if not wants_lse:
        return results[..., :dim] if dim else results

    out, lse = results
    lse = _shifted(lse, k, packing, keywords)
    if packing is not None or k.shape[1] < q.shape[1]:  # or else each query sees its own position
        lse = _mark_blind(lse)
    return out[..., :dim] if dim else out, lse, out.new_empty(0)


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, packing: Any, keywords: dict[str, Any]) -> Any:
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table = packing
    longest_q = length_hint("max_seqlen_q", max_seqlen_q)
    longest_k = length_hint("max_seqlen_k", max_seqlen_k)
    if block_table is None:
        keywords["max_seqlen_q"], keywords["max_seqlen_k"] = longest_q, longest_k
        return tt.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **keywords)
    del keywords["deterministic"]
    dropout_p = keywords.pop("dropout_p")
    if dropout_p != 0:
        raise tt.Unsupported(f"dropout_p is {dropout_p!r}; with a block_table, only 0 is accepted")
    require_indices("cu_seqlens_q", cu_seqlens_q, "batch + 1", q)
    require_indices("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0], q)
    lengths = cu_seqlens_k.diff()
    return tt.paged_attention(q, k, v, block_table, lengths, cu_seqlens_q=cu_seqlens_q, **keywords)


def _uneven_dim(q: Tensor) -> int:
    """The head dim if it needs padding, and otherwise 0."""
    require_tensor("q", q)
    shape = q.shape
    return shape[-1] if shape and shape[-1] % 8 != 0 and shape[-1] < MAX_DIM else 0


def _padded(dim: int, **tensors: Any) -> list[Any]:
    """Zeros up to a multiple of 8, which change no score."""
    for name, tensor in tensors.items():
        if tensor is not None:
            require_tensor(name, tensor)
            require_axes(name, tensor, (*tensor.shape[:-1], dim))
            require_storage(name, tensor)
    pad = torch.nn.functional.pad
    return [None if tensor is None else pad(tensor, (0, -dim % 8)) for tensor in tensors.values()]


def _require_narrow_rotary(rotary_cos: object, dim: int) -> None:
    """The operation would compare it with the padded dim."""
    if isinstance(rotary_cos, Tensor) and rotary_cos.ndim == 2 and 2 * rotary_cos.shape[1] > dim:
        raise tt.InvalidArgument(
            f"rotary_cos has {rotary_cos.shape[1]} columns; "
            f"at most half of the head dim, {dim}, is accepted"
        )


# The LSE as FlashAttention-2 reports it.


def _mark_blind(lse: Tensor) -> Tensor:
    """A query that sees no key has +inf."""
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def _shifted(lse: Tensor, k: Tensor, packing: Any, options: Any, sign: int = 1) -> Tensor:
    """FlashAttention's LSE from truetile's, or with a sign of -1 the other way."""
    keys = k.shape[1] if packing is None else packing.max_seqlen_k
    slopes = _shifting_slopes(options["alibi_slopes"], options["causal"], options["window"], keys)
    if slopes is None:
        return lse
    if packing is None:
        return _shift_dense(lse, sign * slopes, keys)
    return _shift_packed(lse, sign * slopes, packing)


def _shifting_slopes(slopes: Tensor | None, causal: bool, window: Any, max_keys: Any) -> Any:
    """The slopes by which a query's position shifts its LSE, or None.

    Its causal kernel adds slope * key in place of -slope * (position - key). That kernel serves
    when the mask ends at the diagonal and no left bound is below `max_keys`, which may be a tensor.
    """
    left, right = window
    if slopes is None or not (causal or right == 0):
        return None
    if left is None:
        return slopes.float()
    return None if max_keys is None else slopes.float() * (left >= max_keys)


def _shift_dense(lse: Tensor, slopes: Tensor, keys: Any) -> Tensor:
    """`keys` is a number, or (batch,)."""
    from_end = torch.arange(-lse.shape[-1], 0, device=lse.device)
    positions = from_end + (keys[:, None, None] if isinstance(keys, Tensor) else keys)
    return lse + slopes[..., None] * positions


def _shift_packed(lse: Tensor, slopes: Tensor, packing: _Packing) -> Tensor:
    ends = packing.cu_seqlens_q[1:].contiguous()
    if ends.shape[0] == 0:
        return lse
    rows = torch.arange(lse.shape[-1], device=lse.device, dtype=ends.dtype)
    owners = torch.searchsorted(ends, rows, right=True).clamp(max=ends.shape[0] - 1)
    positions = rows + (packing.cu_seqlens_k.diff() - ends)[owners]
    return lse + (slopes[:, None] if slopes.ndim == 1 else slopes[owners].T) * positions
