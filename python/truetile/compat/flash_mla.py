"""The dense decode of DeepSeek's `flash_mla`, in its older and its newer calling style.

Every call divides its work on the GPU, so the metadata holds nothing and never goes stale. Sparse
attention, and the FP8 cache that belongs to it, raise `tt.Unsupported`.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile._ops.mla import LATENT_DIM, ROPE_DIM
from truetile.compat._arguments import flag, mla_decode, require_axes

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

_NAMES = {
    "mla_decode": "flash_mla_with_kvcache",
    "q_nope": "q",
    "kv_cache": "k_cache",
    "page_table": "block_table",
    "kv_lens": "cache_seqlens",
    "scale": "softmax_scale",
}
_KEY_DIM = LATENT_DIM + ROPE_DIM
_METADATA_COLUMNS = 8  # as in FlashMLA, so that a row can be copied into a buffer made for it


@dataclass
class FlashMLASchedMeta:
    """The metadata of the newer style. It stays empty."""

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    *,
    num_heads_per_head_k: int | None = None,
) -> tuple[Any, Any]:
    """Make the `tile_scheduler_metadata` and `num_splits` that `flash_mla_with_kvcache` takes.

    Without `cache_seqlens` they are a `FlashMLASchedMeta` and None. With it they are int32 zeros,
    (1, 8) and (batch + 1,), since callers in the older style copy them into buffers of their own.
    They do not depend on the head counts.
    """
    _require_dense(is_fp8_kvcache, topk=topk)
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    require_axes("cache_seqlens", cache_seqlens, ("batch",))
    zeros = cache_seqlens.new_zeros(
        _METADATA_COLUMNS + cache_seqlens.shape[0] + 1, dtype=torch.int32
    )
    return zeros[None, :_METADATA_COLUMNS], zeros[_METADATA_COLUMNS:]


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the output, (batch, queries, heads, 512), and the LSE, (batch, heads, queries).

    A query that sees no key gets output 0 and, as in FlashMLA, LSE +inf. The arguments after
    `causal` are accepted only at their defaults.

    Args:
        q: (batch, queries, heads, 576), with any strides.
        k_cache: (pages, page_size, kv_heads, 576), of the same dtype. `heads` is a multiple of
            `kv_heads`.
        block_table: (batch, max_pages).
        cache_seqlens: (batch,), counting the new tokens too.
        head_dim_v: 512.
        tile_scheduler_metadata: From `get_mla_metadata`. It is not read.
        num_splits: Likewise.
        softmax_scale: 576 ** -0.5 by default.
        causal: Let each query see only the keys up to its own token.
    """
    _require_dense(
        is_fp8_kvcache,
        indices=indices,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
    )
    _require_metadata(tile_scheduler_metadata, num_splits)
    _require_sizes(q, k_cache, head_dim_v)
    scale = _KEY_DIM**-0.5 if softmax_scale is None else softmax_scale
    # Queries without a mask all see the same keys, as the heads of one query do.
    fold = not flag("causal", causal) and q.shape[1] > 1

    def attend(heads: Tensor, cache: Tensor) -> Any:
        """The heads of one KV head."""
        rows = heads.flatten(1, 2) if fold else heads
        q_nope, q_pe = rows.split_with_sizes((LATENT_DIM, ROPE_DIM), -1)
        out, lse = mla_decode(
            _NAMES, q_nope, q_pe, cache, block_table, cache_seqlens, scale=scale, return_lse=True
        )
        if fold:
            return out.unflatten(1, heads.shape[1:3]), lse.unflatten(1, heads.shape[1:3]).mT
        return out, lse

    kv_heads = k_cache.shape[2]
    if kv_heads == 1:
        out, lse = attend(q, k_cache.squeeze(2))
    else:
        groups = zip(q.chunk(kv_heads, 2), k_cache.unbind(2), strict=True)
        outs, lses = zip(*(attend(*group) for group in groups), strict=True)
        out, lse = torch.cat(outs, 2), torch.cat(lses, 1)
    return out, lse.contiguous().nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)


def _require_dense(is_fp8_kvcache: bool, **sparse: object) -> None:
    for name, value in sparse.items():
        if value is not None:
            raise tt.Unsupported(
                f"{name} is given, which is for sparse attention; only None is accepted"
            )
    if flag("is_fp8_kvcache", is_fp8_kvcache):
        raise tt.Unsupported(
            "is_fp8_kvcache is True, which is for tokens of 656 bytes; only False is accepted. "
            "truetile.mla_decode takes a float8_e4m3fn cache with one scale"
        )


def _require_metadata(metadata: object, num_splits: object) -> None:
    if not isinstance(metadata, (FlashMLASchedMeta, Tensor)):
        raise tt.InvalidArgument(
            f"tile_scheduler_metadata has type {type(metadata).__name__}; "
            "the first result of get_mla_metadata is accepted"
        )
    if num_splits is not None and not isinstance(num_splits, Tensor):
        raise tt.InvalidArgument(
            f"num_splits is {num_splits!r}; None or the second result of get_mla_metadata is "
            "accepted"
        )


def _require_sizes(q: Tensor, k_cache: Tensor, head_dim_v: int) -> None:
    require_axes("q", q, ("batch", "queries", "heads", _KEY_DIM))
    require_axes("k_cache", k_cache, ("pages", "page_size", "kv_heads", _KEY_DIM))
    heads, kv_heads = q.shape[2], k_cache.shape[2]
    if heads < 1 or kv_heads < 1 or heads % kv_heads != 0:
        raise tt.InvalidArgument(
            f"q has {heads} heads and k_cache has {kv_heads}; "
            "q's must be a positive multiple of k_cache's"
        )
    if head_dim_v != LATENT_DIM:
        raise tt.InvalidArgument(f"head_dim_v is {head_dim_v!r}; {LATENT_DIM} is accepted")
