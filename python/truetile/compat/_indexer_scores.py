"""DeepGEMM's scores for the indexer: key_scale * sum over heads of weight * relu(q . key)."""

import math
from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile._dispatch import backend_of
from truetile.compat._arguments import (
    REFUSALS,
    Names,
    count,
    flag,
    renamed,
    require_absent,
    require_axes,
    require_indices,
    require_tensor,
)

_PACKED = {"k_cache": "kv[0]", "k_scales": "kv[1]", "starts": "cu_seq_len_k_start"}
_PAGED = {"k_cache": "kv_cache", "page_table": "block_table"}
_PAGED |= {"kv_lens": "context_lens", "ends": "context_lens"}
_ABSENT = dict.fromkeys(("page_table", "kv_lens", "k_scales", "cu_seqlens_q", "starts", "ends"))
_ROW_MULTIPLE = 256  # callers' kernels for the top k count on rows that are aligned like this


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """Score each query's range of keys. The result is (queries, keys), and may not be contiguous.

    Args:
        q: (queries, heads, dim) float8_e4m3fn.
        kv: The keys, (keys, dim) float8_e4m3fn, and their float32 scales, (keys,).
        weights: (queries, heads) float32.
        cu_seq_len_k_start, cu_seq_len_k_end: (queries,): where each range starts and ends.
        clean_logits: Entries outside a range are -inf. Otherwise they may hold anything.
        max_seqlen_k: If it is positive, the result has this many columns, and column 0 is the
            first key of the row's range.
        logits_dtype: float32, or bfloat16, to which they are then rounded.
        schedule_meta: Not read.
    """
    require_axes("q", q, ("queries", "heads", "dim"))
    keys, scales = _pair("kv", kv)
    require_axes("kv[0]", keys, ("keys", q.shape[2]))
    require_axes("kv[1]", scales, (keys.shape[0],))
    require_indices("cu_seq_len_k_start", cu_seq_len_k_start, q.shape[0], q)
    require_indices("cu_seq_len_k_end", cu_seq_len_k_end, q.shape[0], q)
    width = count("max_seqlen_k", max_seqlen_k)
    inputs = {"q": q, "weights": weights, "k_cache": keys[None], "k_scales": scales[None]}
    inputs |= {"starts": cu_seq_len_k_start, "ends": cu_seq_len_k_end.clamp(max=keys.shape[0])}
    return _scores(_PACKED, inputs, width or keys.shape[0], width > 0, clean_logits, logits_dtype)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """As `fp8_mqa_logits`, on pages. The result is (batch * queries, max_context_len).

    Args:
        q: (batch, queries, heads, dim) float8_e4m3fn.
        kv_cache: (pages, page_size, 1, dim + 4) uint8, with each page's scales after its keys.
        weights: (batch * queries, heads) float32.
        context_lens: (batch, queries): the keys that each query sees. Or (batch,): those that each
            request's last query sees, under a causal mask.
        block_table: (batch, max_pages).
        indices: None.
    """
    require_absent(indices=indices)
    require_axes("q", q, ("batch", "queries", "heads", "dim"))
    require_axes("kv_cache", kv_cache, ("pages", "page_size", 1, q.shape[3] + 4))
    require_axes("block_table", block_table, (q.shape[0], "max_pages"))
    require_tensor("context_lens", context_lens)
    inputs = {"q": q.flatten(0, 1), "weights": weights, "k_cache": kv_cache[:, :, 0]}
    inputs["page_table"] = block_table
    if context_lens.ndim == 1:
        inputs["kv_lens"] = context_lens
    else:
        require_axes("context_lens", context_lens, q.shape[:2])
        inputs["ends"] = context_lens.flatten()
    width = count("max_context_len", max_context_len)
    return _scores(_PAGED, inputs, width, False, clean_logits, logits_dtype)


def fp8_fp4_mqa_logits(q: tuple[Tensor, None], *arguments: Any, **keywords: Any) -> Tensor:
    """`fp8_mqa_logits`, where q is (values, None).

    DeepGEMM 2.9.4 has no `clean_logits`, and requires `max_seqlen_k`. Both forms are accepted.
    """
    required, rest = arguments[:4], arguments[4:]
    if rest and not isinstance(rest[0], bool):
        arguments = (*required, False, *rest)
    elif not rest and "max_seqlen_k" in keywords:
        keywords.setdefault("clean_logits", not keywords["max_seqlen_k"])
    return fp8_mqa_logits(_fp8_queries(q), *arguments, **keywords)


def fp8_fp4_paged_mqa_logits(q: tuple[Tensor, None], *arguments: Any, **keywords: Any) -> Tensor:
    """`fp8_paged_mqa_logits`, where q is (values, None).

    After `max_context_len` come `clean_logits`, which DeepGEMM 2.9.4 lacks, `logits_dtype` and
    `indices`. Both forms are accepted.
    """
    required, rest = arguments[:6], arguments[6:]
    names = ["clean_logits"] * bool(rest and isinstance(rest[0], bool))
    named: Any = dict(zip([*names, "logits_dtype", "indices"][: len(rest)], rest, strict=True))
    return fp8_paged_mqa_logits(_fp8_queries(q), *required, **named | keywords)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Make a `schedule_meta`: int32 zeros, (num_sms + 1, 2). Every call divides its own work."""
    require_absent(indices=indices)
    require_tensor("context_lens", context_lens)
    count("block_kv", block_kv, 1)
    return context_lens.new_zeros(count("num_sms", num_sms, 1) + 1, 2, dtype=torch.int32)


def _pair(name: str, operand: Any) -> Any:
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        raise tt.InvalidArgument(
            f"{name} has type {type(operand).__name__}; a pair of values and scales is accepted"
        )
    return operand


def _fp8_queries(q: Any) -> Any:
    values, scales = _pair("q", q)
    if scales is not None:
        raise tt.Unsupported(
            "q has scales, which are for MXFP4 and MXFP8; (values, None) is accepted"
        )
    return values


def _scores(
    names: Names, inputs: dict[str, Any], width: int, from_start: bool, clean: Any, dtype: Any
) -> Tensor:
    if dtype not in (torch.float32, torch.bfloat16):
        raise tt.InvalidArgument(f"logits_dtype is {dtype!r}; float32 and bfloat16 are accepted")
    q = inputs["q"]
    backend = backend_of("q", q)
    backend.refuse_gradient("DeepGEMM's indexer", [*inputs.values()])
    rows = q.new_empty(q.shape[0], width + -width % _ROW_MULTIPLE, dtype=torch.float32)
    if flag("clean_logits", clean):
        rows.fill_(-math.inf)
    try:
        backend.ops.score_keys(**_ABSENT | inputs, scores=rows[:, :width], from_start=from_start)
    except REFUSALS as error:
        raise renamed(error, names) from None
    return rows.to(dtype)[:, :width]
