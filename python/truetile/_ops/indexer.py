from typing import Any

from truetile._dispatch import backend_of, explainable


@explainable
def select_keys(
    q: Any,
    weights: Any,
    k_cache: Any,
    page_table: Any = None,
    kv_lens: Any = None,
    *,
    top_k: int,
    k_scales: Any = None,
    cu_seqlens_q: Any = None,
    starts: Any = None,
    ends: Any = None,
    positions: bool = False,
    return_lens: bool = False,
    out: Any = None,
) -> Any:
    """Score each query's keys as DeepSeek's indexer does, and return the slots of the best.

    A score is key_scale * sum over heads of weight * relu(q . key). The result is (queries, top_k)
    int32, for `sparse_attention`. Its slots are in the order of the keys, and -1 fills the rest. Of
    equal scores the first keys stay, and NaN is the highest score. No gradient passes through it.

    Args:
        q: (queries, heads, dim) float8_e4m3fn, with up to 64 heads. dim is a multiple of 16 up
            to 128.
        weights: (queries, heads) float32, times the scales of q.
        k_cache: (pages, page_size, dim + 4) uint8 in the format "deepseek_indexer", or with
            `k_scales` (pages, page_size, dim) float8_e4m3fn. It is never copied.
        page_table: (requests, max_pages) int32 or int64, with room for up to 2^24 keys a request.
            Without it, request r is page r.
        kv_lens: (requests,): the keys of each request, the new tokens included. By default, all
            that it has room for.
        top_k: The most keys that a query keeps.
        k_scales: (pages, page_size) float32.
        cu_seqlens_q: As in `paged_attention`. Without it, requests have equally many queries.
        starts: (queries,): the first key that each query sees. 0 by default.
        ends: (queries,): the first key that each does not see. By default the queries are their
            request's last tokens, under a causal mask.
        positions: Return the keys' places in their request, and not their slots.
        return_lens: Also return how many keys each query keeps, (queries,) int32.
        out: Write the slots into this array.
    """
    return backend_of("q", q).ops.select_keys(
        q=q,
        weights=weights,
        k_cache=k_cache,
        page_table=page_table,
        kv_lens=kv_lens,
        k_scales=k_scales,
        cu_seqlens_q=cu_seqlens_q,
        starts=starts,
        ends=ends,
        top_k=top_k,
        positions=positions,
        return_lens=return_lens,
        out=out,
    )
