"""The functions of FlashAttention-4's `flash_attn.cute`, with its signatures and conventions.

Both return (output, LSE). The LSE includes the sink, and is None unless `return_lse` is set or an
input requires grad. `scales`, `qv`, score or mask functions, and block sparsity in a packed batch
raise `tt.Unsupported`.
"""

from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile._ops.attention import Window
from truetile._values import to_bounds
from truetile.compat._arguments import REFUSALS, count, flag, renamed, require_absent, require_axes
from truetile.compat._block_lists import mask_of
from truetile.compat._flash import (
    NAMES,
    check_hints,
    combined,
    is_negative,
    length_hint,
    softcap_of,
    window_of,
)
from truetile.compat._flash_varlen import attend, attend_paged

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
]

_NAMES = NAMES | {
    "sinks": "learnable_sink",
    "paged_attention": "flash_attn_varlen_func with a page_table",
    "k_cache": "k",
    "v_cache": "v",
    "kv_lens": "seqused_k",
    "cache_seqlens": "seqused_k",
}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: object = None,
    score_mod_bwd: object = None,
    mask_mod: object = None,
    aux_tensors: object = None,
    aux_scalars: object = None,
    block_sparse_tensors: object = None,
    block_sparse_tensors_bwd: object = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: object = None,
    scales: object = None,
) -> tuple[Tensor, Tensor | None]:
    """`tt.attention`: q is (batch, queries, heads, dim), k and v (batch, keys, kv_heads, dim)."""
    require_absent(
        qv=qv,
        gather_kv_indices=gather_kv_indices,
        score_mod=score_mod,
        score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod,
        aux_tensors=aux_tensors,
        aux_scalars=aux_scalars,
        gather_bwd_token_chunk=gather_bwd_token_chunk,
        config=config,
        scales=scales,
    )
    _require_no_gather(gather_bwd_recompute_p)
    check_hints(num_splits, pack_gqa)
    causal = flag("causal", causal)
    window = _window_of(window_size, causal)
    wants_lse: Any = flag("return_lse", return_lse) or _requires_grad(q, k, v, learnable_sink)
    try:
        results: Any = tt.attention(
            q,
            k,
            v,
            causal=causal,
            window=window,
            mask=None if block_sparse_tensors is None else _sparse(block_sparse_tensors, q, k),
            scale=softmax_scale,
            softcap=softcap_of(softcap, negative_is_off=False),
            sinks=learnable_sink,
            deterministic=flag("deterministic", deterministic),
            return_lse=wants_lse,
        )
    except REFUSALS as error:
        raise renamed(error, _NAMES) from None
    return results if wants_lse else (results, None)


def _sparse(blocks: Any, q: Tensor, k: Tensor) -> tt.Mask:
    """Without a mask function, a partial block hides nothing. Backward needs no other lists."""
    name = "block_sparse_tensors"
    for tensor_name, tensor in (("q", q), ("k", k)):
        require_axes(tensor_name, tensor, ("batch", "length", "heads", "head_dim"))
    size = getattr(blocks, "block_size", None)
    if size is None or len(size) != 2:
        raise tt.InvalidArgument(
            f"{name} has block_size {size}; a pair (queries, keys) is accepted, since "
            "FlashAttention-4's default depends on its own tiles"
        )
    size = [count("block_size", side, least=1) for side in size]
    partial = blocks.mask_block_cnt, blocks.mask_block_idx
    full = blocks.full_block_cnt, blocks.full_block_idx
    return mask_of(name, partial, full, size, None, q, k.shape[1])


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: object = None,
    score_mod_bwd: object = None,
    mask_mod: object = None,
    block_sparse_tensors: object = None,
    aux_tensors: object = None,
    aux_scalars: object = None,
    return_lse: bool = False,
    scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: object = None,
    scales: object = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention on sequences of any lengths.

    Queries and keys are each packed, (total, heads, dim) with their `cu_seqlens`, or padded,
    (batch, length, heads, dim) without. `seqused_q` and `seqused_k`, (batch,), keep only the start
    of each sequence, and the other rows get output and gradient 0. With `page_table`,
    (batch, max_pages), k and v are (pages, page_size, kv_heads, dim), and there is no derivative.
    """
    require_absent(
        qv=qv,
        gather_kv_indices=gather_kv_indices,
        score_mod=score_mod,
        score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod,
        aux_tensors=aux_tensors,
        aux_scalars=aux_scalars,
        block_sparse_tensors=block_sparse_tensors,
        seqlen_k_per_split=seqlen_k_per_split,
        gather_bwd_token_chunk=gather_bwd_token_chunk,
        config=config,
        scales=scales,
    )
    _require_no_gather(gather_bwd_recompute_p)
    splits = check_hints(num_splits, pack_gqa)
    longest_q = length_hint("max_seqlen_q", max_seqlen_q)
    longest_k = length_hint("max_seqlen_k", max_seqlen_k)
    length_hint("min_seqlen_k", min_seqlen_k)
    flag("disable_scheduler_metadata", disable_scheduler_metadata)
    causal, deterministic = flag("causal", causal), flag("deterministic", deterministic)
    requires_grad = _requires_grad(q, k, v, learnable_sink)
    wants_lse = flag("return_lse", return_lse) or requires_grad
    options = {
        "causal": causal,
        "window": _window_of(window_size, causal),
        "scale": softmax_scale,
        "softcap": softcap_of(softcap, negative_is_off=False),
        "sinks": learnable_sink,
        "return_lse": wants_lse,
    }
    queries = (cu_seqlens_q, seqused_q)
    may_decode = cu_seqlens_k is None and seqused_q is None and not requires_grad
    try:
        if page_table is not None:
            if cu_seqlens_k is not None:
                raise tt.InvalidArgument(
                    "page_table is given with cu_seqlens_k; seqused_k is accepted for the lengths"
                )
            options["num_splits"] = splits
            results = attend_paged(q, k, v, queries, page_table, seqused_k, options)
        elif may_decode and _is_cache(k, v, seqused_k):
            # This is how version 4 decodes, which wants the kernels that split the keys.
            options["cu_seqlens_q"], options["num_splits"] = cu_seqlens_q, splits
            results = tt.kvcache_attention(q, k, v, cache_seqlens=seqused_k, **options)
        else:
            options["max_seqlen_q"], options["max_seqlen_k"] = longest_q, longest_k
            options["deterministic"] = deterministic
            results = attend(q, k, v, queries, (cu_seqlens_k, seqused_k), options)
    except REFUSALS as error:
        raise renamed(error, _NAMES) from None
    return results if wants_lse else (results, None)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Merges attention over separate keys. Every row is merged, so `cu_seqlens` is not read."""
    require_absent(seqused=seqused, virtual_batch_idx=virtual_batch_idx)
    wants_lse = flag("return_lse", return_lse)
    merged, lse = combined(out_partial, lse_partial, out, out_dtype)
    return merged, lse if wants_lse else None


def get_scheduler_metadata(*sizes: object, **options: object) -> None:
    """truetile schedules inside each call, so there is nothing to pass on."""


def _requires_grad(*tensors: object) -> bool:
    for tensor in tensors:  # noqa: SIM110, as any() would take a microsecond more
        if getattr(tensor, "requires_grad", False):
            return True
    return False


def _is_cache(k: object, v: object, seqused_k: object) -> bool:
    """Whether k and v have a padded row for each length, in a layout that can be read in place."""
    return isinstance(seqused_k, Tensor) and all(
        isinstance(cache, Tensor)
        and cache.ndim == 4
        and cache.shape[:1] == seqused_k.shape
        and cache.numel() > 0
        and cache.is_contiguous()
        for cache in (k, v)
    )


def _require_no_gather(gather_bwd_recompute_p: bool) -> None:
    if flag("gather_bwd_recompute_p", gather_bwd_recompute_p):
        raise tt.Unsupported(
            "gather_bwd_recompute_p is True, which is for sparse attention; only False is accepted"
        )


def _window_of(window_size: Any, causal: bool) -> Any:
    """Accept a negative bound only where every release of version 4 reads it alike.

    Earlier ones take it as an offset, and drop a window whose bounds sum to less than 0. Later ones
    take it as unbounded. They agree if both bounds are negative, or if `causal` sets the right one.
    """
    bounds = window_size if type(window_size) is tuple else to_bounds("window_size", window_size)
    if isinstance(bounds, tuple) and len(bounds) == 2:
        left, right = bounds
        if left is None and right is None:
            return bounds
        only_one = not is_negative(right) if is_negative(left) else is_negative(right)
        if only_one and not causal:
            raise tt.Unsupported(
                f"window_size is {window_size!r}, and releases of FlashAttention-4 disagree on one "
                "negative bound; None is accepted for unbounded"
            )
    return window_of(bounds)
