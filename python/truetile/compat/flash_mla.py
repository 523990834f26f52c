"""DeepSeek's `flash_mla`: dense and sparse decode, in both calling styles, and sparse prefill.

Every call divides its work on the GPU, so the metadata holds nothing and never goes stale.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile._ops.mla import LATENT_DIM, ROPE_DIM
from truetile.compat import _sparse_mla
from truetile.compat._arguments import count, flag, mla_decode, require_axes
from truetile.compat._sparse_mla import as_flash_lse, flash_mla_sparse_fwd, require_value_dim

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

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
    They do not depend on the other arguments.
    """
    flag("is_fp8_kvcache", is_fp8_kvcache)
    if topk is not None:
        count("topk", topk)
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
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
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
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Compute the output, (batch, queries, heads, 512), and the LSE, (batch, heads, queries).

    A query that sees no key gets output 0 and, as in FlashMLA, LSE +inf. With `indices` the call is
    sparse, and `block_table` and `cache_seqlens` are not read.

    Args:
        q: (batch, queries, heads, 576), with any strides. In a sparse call the dim may be 512.
        k_cache: (pages, page_size, kv_heads, dim), of the same dtype. `heads` is a multiple of
            `kv_heads`, which is 1 in a sparse call.
        block_table: (batch, max_pages).
        cache_seqlens: (batch,), counting the new tokens too.
        head_dim_v: 512.
        tile_scheduler_metadata: From `get_mla_metadata`. It is not read.
        num_splits: Likewise.
        softmax_scale: dim ** -0.5 by default.
        causal: Let each query of a dense call see only the keys up to its own token.
        is_fp8_kvcache: The caches of a sparse call hold bytes: 656 a token for DeepSeek-V3.2, or
            584 for V4.
        indices: (batch, queries, top_k): the slots that each query sees. -1 is skipped.
        attn_sink: (heads,): one more logit for each head, which the LSE leaves out.
        extra_k_cache: A second cache, whose keys share the softmax.
        extra_indices_in_kvcache: Its slots.
        topk_length: (batch,): how many leading entries of a request's lists count.
        extra_topk_length: The same for the second cache.
        out: Write the output into this tensor.
        enable_batch_invariant: As in `tt.config`.
    """
    _require_metadata(tile_scheduler_metadata, num_splits)
    require_axes("q", q, ("batch", "queries", "heads", _KEY_DIM if indices is None else "dim"))
    require_value_dim("head_dim_v", head_dim_v)
    if out is not None:
        _require_out(out, q)
    is_causal, is_fp8 = flag("causal", causal), flag("is_fp8_kvcache", is_fp8_kvcache)
    invariant = flag("enable_batch_invariant", enable_batch_invariant)
    with tt.config(batch_invariant=True) if invariant else nullcontext():
        if indices is not None:
            if is_causal:
                raise tt.InvalidArgument("causal is True; beside indices, False is accepted")
            main = k_cache, indices, topk_length
            extra = extra_k_cache, extra_indices_in_kvcache, extra_topk_length
            return _sparse_mla.decode(q, main, extra, is_fp8, softmax_scale, attn_sink, out)
        _require_dense(
            is_fp8,
            attn_sink=attn_sink,
            extra_k_cache=extra_k_cache,
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            topk_length=topk_length,
            extra_topk_length=extra_topk_length,
        )
        result, lse = _dense(q, k_cache, (block_table, cache_seqlens), softmax_scale, is_causal)
    return result if out is None else out.copy_(result), as_flash_lse(lse)


def _dense(
    q: Tensor, k_cache: Tensor, requests: tuple[Any, Any], softmax_scale: Any, causal: bool
) -> Any:
    _require_heads(q, k_cache)
    scale = _KEY_DIM**-0.5 if softmax_scale is None else softmax_scale
    # Queries without a mask all see the same keys, as the heads of one query do.
    fold = not causal and q.shape[1] > 1

    def attend(heads: Tensor, cache: Tensor) -> Any:
        """The heads of one KV head."""
        rows = heads.flatten(1, 2) if fold else heads
        q_nope, q_pe = rows.split_with_sizes((LATENT_DIM, ROPE_DIM), -1)
        out, lse = mla_decode(_NAMES, q_nope, q_pe, cache, *requests, scale=scale, return_lse=True)
        if fold:
            return out.unflatten(1, heads.shape[1:3]), lse.unflatten(1, heads.shape[1:3]).mT
        return out, lse

    kv_heads = k_cache.shape[2]
    if kv_heads == 1:
        return attend(q, k_cache.squeeze(2))
    groups = zip(q.chunk(kv_heads, 2), k_cache.unbind(2), strict=True)
    outs, lses = zip(*(attend(*group) for group in groups), strict=True)
    return torch.cat(outs, 2), torch.cat(lses, 1)


def _require_dense(is_fp8_kvcache: bool, **sparse: object) -> None:
    for name, value in sparse.items():
        if value is not None:
            raise tt.InvalidArgument(f"{name} is given without indices; there None is accepted")
    if is_fp8_kvcache:
        raise tt.Unsupported(
            "is_fp8_kvcache is True without indices; there only False is accepted. "
            "truetile.mla_decode takes a float8_e4m3fn cache with one scale"
        )


def _require_out(out: Tensor, q: Tensor) -> None:
    require_axes("out", out, (*q.shape[:3], LATENT_DIM))
    if (out.dtype, out.device) != (q.dtype, q.device):
        raise tt.InvalidArgument(
            f"out is {out.dtype} on {out.device}; {q.dtype} on {q.device} is accepted, like q"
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


def _require_heads(q: Tensor, k_cache: Tensor) -> None:
    require_axes("k_cache", k_cache, ("pages", "page_size", "kv_heads", _KEY_DIM))
    heads, kv_heads = q.shape[2], k_cache.shape[2]
    if heads < 1 or kv_heads < 1 or heads % kv_heads != 0:
        raise tt.InvalidArgument(
            f"q has {heads} heads and k_cache has {kv_heads}; "
            "q's must be a positive multiple of k_cache's"
        )
