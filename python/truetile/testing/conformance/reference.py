"""Attention and its gradients as their definitions state them."""

from functools import partial
from math import inf
from typing import Any

import numpy as np

from truetile.testing.conformance import algebra, dropout
from truetile.testing.conformance.parts import Part


def _mask(part: Part, like: Any) -> tuple[Any, Any]:
    """Which keys each query sees, and how far from it they are."""
    queries, keys = len(part.queries), len(part.keys)
    positions = algebra.arange(queries, like)[part.rows] + keys - queries
    ahead = algebra.arange(keys, like) - positions[:, None]
    far = queries + keys
    left, right = (far if bound in (None, -1) else min(bound, far) for bound in part.case.window)
    visible = (-ahead <= left) & (ahead <= (0 if part.case.causal else right))
    return visible & (not part.unused), abs(ahead)


def _dropout_factors(part: Part, like: Any) -> Any:
    sequences = [part.sequence] if part.case.packed else part.batch
    heads, queries = range(part.case.heads)[part.heads], range(len(part.queries))[part.rows]
    kept = dropout.kept(part.case.dropout, dropout.SEED, sequences, heads, queries, len(part.keys))
    factors = kept.reshape(tuple(like.shape)) / (1 - part.case.dropout)
    return algebra.beside(factors, like)


def _product(per_head: Any, shared: Any) -> Any:
    """per_head @ shared. A group's heads become rows, so that their one matrix is read once."""
    batch, kv_heads, group, rows, columns = per_head.shape
    stacked = per_head.reshape(batch, kv_heads, 1, group * rows, columns) @ shared
    return stacked.reshape(batch, kv_heads, group, rows, shared.shape[-1])


def softmax(scores: Any, sink: Any) -> tuple[Any, Any, Any]:
    """The weights along the last axis, the weight of the sink's extra logit, and LSE."""
    library = algebra.library_of(scores)
    top = sink.clip(min=-1e38)
    if scores.shape[-1]:
        top = library.maximum(top, library.amax(scores, -1)[..., None])
    weights, sink_weight = library.exp(scores - top), library.exp(sink - top)
    total = weights.sum(-1)[..., None] + sink_weight
    with np.errstate(divide="ignore"):
        lse = top + library.log(total)
    total = total.clip(min=1)  # which changes only a row with nothing in it
    return weights / total, sink_weight / total, lse


def attend(part: Part, inputs: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The results of a part, when every intermediate matrix is rounded to `dtype`.

    "dsinks" holds each row's term of that gradient.
    """
    case, library = part.case, algebra.library_of(inputs["q"])
    store = partial(algebra.store, dtype=dtype)
    q, k, v = (store(part.matrices(name, inputs[name])) for name in "qkv")
    visible, distance = _mask(part, q)

    scale = case.head_dim**-0.5 if case.scale is None else case.scale
    scores = store(store(_product(q, k.swapaxes(-1, -2))) * scale)
    if case.softcap:
        squashed = library.tanh(scores / case.softcap)
        scores = store(case.softcap * squashed)
    if case.alibi:
        slopes = algebra.cast(part.per_head(inputs["alibi_slopes"]), "float64")
        scores = store(scores - slopes * distance)
    sink = part.per_head(inputs["sinks"]) if case.sinks and not part.unused else -inf
    weights, sink_weight, lse = softmax(
        library.where(visible, scores, -inf), library.zeros_like(q[..., :1]) + sink
    )
    weights = store(weights)
    factors = _dropout_factors(part, weights) if case.dropout else None

    def drop(per_pair: Any) -> Any:
        return per_pair if factors is None else store(per_pair * factors)

    results = {"out": store(_product(drop(weights), v)), "lse": lse}
    if not case.backward:
        return results

    def sum_over_queries(per_pair: Any, per_query: Any) -> Any:
        return store(store(per_pair.swapaxes(-1, -2) @ per_query).sum(2))

    dout = store(part.matrices("dout", inputs["dout"]))
    dweights = drop(store(dout @ v.swapaxes(-1, -2)))
    shift = -(weights * dweights).sum(-1)[..., None]
    if case.dlse:
        shift = shift + part.matrices("dlse", inputs["dlse"])
    dscores = store(weights * (dweights + shift))
    if case.softcap:
        dscores = store(dscores * (1 - squashed**2))
    dscores = store(dscores * scale)
    results["dq"] = store(dscores @ k)
    results["dk"] = sum_over_queries(dscores, q)
    results["dv"] = sum_over_queries(drop(weights), dout)
    if case.sinks:
        results["dsinks"] = store(sink_weight * shift)
    return results
