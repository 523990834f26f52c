"""Splits rows into documents where position_ids restart.

Transformers does so itself only in some models, and never beside a cache or an attention_mask.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from truetile.errors import Unsupported
from truetile.integrations._make_mask import last_query, packed, per_row
from truetile.integrations._masks import HoledMask, Mask, PackedMask, SortedMask, SpanMask

_LEAKS = "position_ids restart, and the model's recurrent layers would join the documents"


def split_at_restarts(mask: Mask, positions: Any, recurrent: bool) -> Mask:
    """`recurrent` is true where splitting attention would not keep the documents apart."""
    batch, _, queries, _ = mask.shape
    if positions.shape[1:] != (queries,) or positions.shape[0] not in (1, batch):
        return mask
    restarts = _restarts(mask, positions.expand(batch, -1))
    if isinstance(mask, PackedMask):  # where Transformers has split the rows already
        restarts = restarts & ~mask.starts
    tracing, split = is_tracing(restarts), mask
    if tracing and recurrent:
        torch._assert_async(~restarts.any(), f"truetile: {_LEAKS}")
    elif tracing or restarts.any():
        if recurrent:
            raise Unsupported(f"{_LEAKS}; one document a row is accepted, or packing by seq_idx")
        split = _split(mask, restarts)
    if not torch.compiler.is_compiling():  # where a checkpointed layer may change nothing outside
        mask.by_positions = False if split is mask else split
    return split


def _restarts(mask: Mask, positions: Any) -> Any:
    """(batch, queries), true where a real token starts another document than the last one's.

    Padding may have any position. Tokens may share one, as an image's do, unless it is the first.
    """
    queries, keys = mask.shape[2:]
    if mask.real is None:
        compared, before = True, positions[:, :-1]
        lowest = positions.amin(1, keepdim=True)
    else:
        index = torch.arange(queries, device=mask.device)
        real = mask.real.gather(1, _own_keys(mask))
        latest = torch.where(real, index, -1).cummax(1).values[:, :-1]
        compared, before = real[:, 1:] & (latest >= 0), positions.gather(1, latest.clamp(min=0))
        lowest = torch.where(real, positions, positions.max()).amin(1, keepdim=True)
    if queries < keys:  # the first position may be in the cache
        lowest = torch.where(_own_keys(mask)[:, :1] > 0, 0, lowest)
    if not mask.causal:  # one position for all is how an encoder is given a set
        compared = compared & (positions.max() > positions.min())
    after = positions[:, 1:]
    return pad(((after < before) | (after == lowest)) & compared, (1, 0))


def _own_keys(mask: Mask) -> Any:
    """(batch, queries): the key that each query's token made."""
    if isinstance(mask, HoledMask):
        return _own_keys(mask.inner)
    batch, _, queries, keys = mask.shape
    filled = mask.filled[:, None] if isinstance(mask, SpanMask) and mask.positional else keys
    return (torch.arange(-queries, 0, device=mask.device) + filled).expand(batch, -1)


def _split(mask: Mask, restarts: Any) -> Mask:
    if isinstance(mask, HoledMask):
        return replace(mask, inner=_split(mask.inner, restarts), by_positions=False)
    if isinstance(mask, SortedMask):
        inner = mask.inner
        sorted_keys = inner.start[:, None] + mask.real.cumsum(1) - 1
        return replace(mask, inner=_split_span(inner, restarts, sorted_keys), by_positions=False)
    if isinstance(mask, PackedMask):
        return packed(mask, restarts | mask.starts)
    if isinstance(mask, SpanMask):
        return _split_span(mask, restarts, _own_keys(mask))
    if mask.shape[2] == mask.shape[3]:
        return packed(mask, pad(restarts[:, 1:], (1, 0), value=True))
    stop = per_row(mask, mask.shape[3])
    span = SpanMask(**mask.fields(), start=None, stop=stop, filled=stop)
    return _split_span(span, restarts, _own_keys(mask))


def _split_span(span: SpanMask, restarts: Any, own_keys: Any) -> SpanMask:
    """Adds an offset for each restart, among the queries and among the keys."""
    batch, _, queries, keys = span.shape
    offsets = span.make_offsets(queries) if span.offsets is None else span.offsets
    rows, index = (torch.arange(size, device=span.device) for size in (batch, queries))
    added = torch.stack([rows[:, None] * queries + index, rows[:, None] * keys + own_keys]).int()
    if is_tracing(restarts):  # room for a document a token; those left over are empty
        added = torch.where(restarts, added, offsets[:, -1:, None]).flatten(1)
    else:
        added = added[:, restarts]
    last = span.last
    if last is not None:
        first_key = torch.where(restarts, own_keys, 0).amax(1, keepdim=True)
        document = span.real & (torch.arange(keys, device=span.device) >= first_key)
        last = last_query(span, document, span.filled[:, None])
    offsets = torch.cat([offsets, added], 1).sort().values
    return replace(span, offsets=offsets, last=last, by_positions=False)
