"""FlashMLA's sparse prefill and decode. Its LSE leaves the sink out, and is +inf with no key."""

import math
from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile._dispatch import backend_of
from truetile._ops.mla import LATENT_DIM
from truetile.compat._arguments import (
    REFUSALS,
    Names,
    renamed,
    require_axes,
    require_indices,
)

# By the bytes of a token.
_FORMATS = {656: "deepseek_v3.2", 584: "deepseek_v4"}
_OTHER_FORMATS = {528: "V4.1's FP8", 288: "V4.1's FP4", 352: "V3.2's NVFP4"}

_NAMES = {"scale": "softmax_scale", "sparse_attention": "flash_mla_with_kvcache"}
_MAIN = _NAMES | {"kv_cache": "k_cache", "index_lens": "topk_length"}
_EXTRA = _NAMES | {
    "kv_cache": "extra_k_cache",
    "indices": "extra_indices_in_kvcache",
    "index_lens": "extra_topk_length",
}
_PREFILL = {"kv_cache": "kv", "index_lens": "topk_length", "scale": "sm_scale"}

Keys = tuple[Any, Any, Any]  # a cache, the lists of its slots, and their lengths


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = LATENT_DIM,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the output, (queries, heads, 512), and each row's largest logit and LSE.

    Those two are (queries, heads), in natural logarithms. A query that sees no key gets 0, -inf
    and +inf.

    Args:
        q: (queries, heads, 576 or 512).
        kv: (keys, 1, dim), of the same dtype.
        indices: (queries, 1, top_k). An entry that is not a row of `kv` is skipped.
        sm_scale: Of the scores.
        d_v: 512.
        attn_sink: (heads,): one more logit for each head, which changes only the output.
        topk_length: (queries,): how many leading entries of each list count.
        out: Write the output into this tensor.
    """
    require_axes("q", q, ("queries", "heads", "dim"))
    require_axes("kv", kv, ("keys", 1, q.shape[2]))
    require_axes("indices", indices, (q.shape[0], 1, "top_k"))
    require_value_dim("d_v", d_v)
    _require_sink(attn_sink, q)
    backend = backend_of("q", q)
    backend.refuse_gradient("flash_mla_sparse_fwd", (q, kv, attn_sink, out))
    maxima = q.new_full((q.shape[1], q.shape[0]), -math.inf, dtype=torch.float32)
    try:
        result, lse = backend.ops.sparse_attention_with_maxima(
            q=q,
            kv_cache=kv,  # as pages of one key
            indices=indices[:, 0],
            sinks=None,
            index_lens=topk_length,
            maxima=maxima,
            cache_format=None,
            scale=sm_scale,
            num_splits=None,
            return_lse=True,
            out=out,
        )
    except REFUSALS as error:
        raise renamed(error, _PREFILL) from None
    _apply_sink(result, lse, attn_sink)
    return result, maxima.T.contiguous(), as_flash_lse(lse.T)


def decode(
    q: Tensor, main: Keys, extra: Keys, is_fp8: bool, scale: Any, sink: Any, out: Any
) -> tuple[Tensor, Tensor]:
    """`out`, if it is given, has the right shape."""
    _require_sink(sink, q)
    backend_of("q", q).refuse_gradient("flash_mla_with_kvcache", (sink, out))
    batch, queries = q.shape[:2]
    options = {"scale": q.shape[3] ** -0.5 if scale is None else scale, "return_lse": True}
    has_extra = any(each is not None for each in extra)
    has_even_rows = out is not None and (
        min(batch, queries) == 1 or out.stride(0) == queries * out.stride(1)
    )
    in_place = has_even_rows and not has_extra
    target = out.flatten(0, 1) if in_place else None
    rows, lse = _attend(_MAIN, q, main, is_fp8, options | {"out": target})
    if has_extra:
        more_rows, more_lse = _attend(_EXTRA, q, extra, is_fp8, options)
        rows, lse = tt.merge_attention((rows, more_rows), (lse, more_lse))
    _apply_sink(rows, lse, sink)
    if out is None:
        out = rows.unflatten(0, (batch, queries))
    elif not in_place:
        out.copy_(rows.unflatten(0, (batch, queries)))
    return out, as_flash_lse(lse.unflatten(1, (batch, queries)).transpose(0, 1))


def as_flash_lse(lse: Tensor) -> Tensor:
    return lse.contiguous().nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)


def require_value_dim(name: str, dim: object) -> None:
    if dim != LATENT_DIM:
        raise tt.InvalidArgument(f"{name} is {dim!r}; {LATENT_DIM} is accepted")


def _attend(names: Names, q: Tensor, keys: Keys, is_fp8: bool, options: dict[str, Any]) -> Any:
    cache, indices, lengths = keys
    batch, queries = q.shape[:2]
    try:
        require_axes("kv_cache", cache, ("pages", "page_size", 1, "width"))
        require_axes("indices", indices, (batch, queries, "top_k"))
        if lengths is not None:
            require_indices("index_lens", lengths, batch, q)
            lengths = lengths[:, None].expand(-1, queries).flatten()
        format = _format_of(cache, is_fp8)
        pool = cache.view(torch.uint8) if cache.dtype == torch.int8 else cache
        return tt.sparse_attention(
            q.flatten(0, 1),
            pool[:, :, 0],
            indices.flatten(0, 1),
            index_lens=lengths,
            cache_format=format,
            **options,
        )
    except REFUSALS as error:
        raise renamed(error, names) from None


def _format_of(cache: Tensor, is_fp8: bool) -> str | None:
    if is_fp8 != (cache.element_size() == 1):
        raise tt.InvalidArgument(
            f"kv_cache has dtype {cache.dtype}, and is_fp8_kvcache is {is_fp8}; "
            "bytes are accepted with True, and the dtype of q with False"
        )
    if not is_fp8:
        return None
    width, accepted = cache.shape[3], "V3.2's 656 and V4's 584 are accepted"
    if width in _OTHER_FORMATS:
        raise tt.Unsupported(
            f"kv_cache has {width} bytes a token, which is {_OTHER_FORMATS[width]} format; "
            f"{accepted}"
        )
    if width not in _FORMATS:
        raise tt.InvalidArgument(f"kv_cache has {width} bytes a token; {accepted}")
    return _FORMATS[width]


def _require_sink(sink: Tensor | None, q: Tensor) -> None:
    if sink is None:
        return
    require_axes("attn_sink", sink, (q.shape[-2],))
    if not sink.is_floating_point() or sink.device != q.device:
        raise tt.InvalidArgument(
            f"attn_sink is {sink.dtype} on {sink.device}; floats on {q.device} are accepted"
        )


def _apply_sink(out: Tensor, lse: Tensor, sink: Tensor | None) -> None:
    """The kernel's own sinks enter its LSE, from which a large one could not be taken out again."""
    if sink is not None:
        # NaN here is the difference of two infinities, in a row that is 0 or NaN already.
        out.mul_((lse.T - sink).sigmoid_().nan_to_num_(0)[..., None])
