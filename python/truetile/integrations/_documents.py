"""Splits rows into documents, where position_ids restart or at given offsets.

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
from truetile.integrations._patterns import refuse

_JOINED = "the model's recurrent layers would join the documents"
_ONE_DOCUMENT = "one document a row is accepted"


def split_at_offsets(mask: Mask, queries: Any, keys: Any, recurrent: bool) -> Mask:
    """`recurrent` is true where splitting attention would not keep the documents apart."""
    if type(mask) not in (Mask, PackedMask):
        refuse(
            "cu_seq_lens_q is given, beside padding or a static cache",
            "packed rows without an attention_mask are accepted",
        )
    batch, _, row_queries, row_keys = mask.shape
    if recurrent and type(mask) is Mask and len(queries) > batch + 1:
        raise Unsupported(f"cu_seq_lens_q is given, and {_JOINED}; {_ONE_DOCUMENT}, or seq_idx")
    if (batch > 1 or row_queries != row_keys) and mask.checked is not queries:
        # Tokens after the last offset may be padding, but whole rows and cached keys are not.
        short = queries[-1] <= (batch - 1) * row_queries
        if row_queries != row_keys:
            short = short | (keys[-1] != batch * row_keys)
        _refuse_any(
            short,
            "cu_seq_lens_q and cu_seq_lens_k leave out a row or a cache",
            "offsets into all the rows laid end to end are accepted",
        )
        _spare_later_layers(mask, queries)
    return PackedMask(**mask.fields(), query_offsets=queries, key_offsets=keys)


def split_at_restarts(mask: Mask, positions: Any, recurrent: bool) -> Mask:
    if not _fit(mask, positions):
        return mask
    restarts = _restarts(mask, positions.expand(mask.shape[0], -1))
    if isinstance(mask, PackedMask):  # where Transformers has split the rows already
        restarts = restarts & ~mask.starts
    split = mask
    if recurrent:
        cause = f"position_ids restart, and {_JOINED}"
        _refuse_any(restarts, cause, f"{_ONE_DOCUMENT}, or packing by seq_idx")
    elif is_tracing(restarts) or restarts.any():
        split = _split(mask, restarts)
    if not torch.compiler.is_compiling():  # where a checkpointed layer may change nothing outside
        mask.by_positions = False if split is mask else split
    return split


def require_one_cached_document(mask: Mask, positions: Any, even_with_holes: bool) -> None:
    """A row whose position is below its count of cached tokens has other documents among them."""
    if not _fit(mask, positions) or mask.checked is positions:
        return
    given, positions = positions, positions.expand(mask.shape[0], -1)
    if mask.real is None:
        behind = positions[:, 0] < _own_keys(mask)[:, 0]
    elif mask.shape[2] == 1:
        behind = positions[:, 0] < mask.real.sum(1) - 1
    else:
        real = mask.real.gather(1, _own_keys(mask))
        first = positions.gather(1, real.byte().argmax(1, keepdim=True))[:, 0]
        behind = real.any(1) & (first < mask.real.sum(1) - real.sum(1))
    if mask.real is not None and not even_with_holes:
        # After right padding, generate counts on from the padding's position.
        gaps = mask.real.cummax(1).values & ~mask.real
        behind = behind & ~(gaps[:, :-1] & mask.real[:, 1:]).any(1)
    _refuse_any(
        behind,
        "position_ids continue a cache that holds several documents",
        f"{_ONE_DOCUMENT} in a cache that is continued",
    )
    _spare_later_layers(mask, given)


def _spare_later_layers(mask: Mask, checked: Any) -> None:
    """Each check waits for the GPU."""
    if not torch.compiler.is_compiling():
        mask.checked = checked


def _refuse_any(faults: Any, cause: str, accepted: str) -> None:
    if is_tracing(faults):
        torch._assert_async(~faults.any(), f"truetile: {cause}")
    elif faults.any():
        raise Unsupported(f"{cause}; {accepted}")


def _fit(mask: Mask, positions: Any) -> bool:
    return positions.shape[1:] == (mask.shape[2],) and positions.shape[0] in (1, mask.shape[0])


def _restarts(mask: Mask, positions: Any) -> Any:
    """(batch, queries), true where a real token starts another document than the last one's.

    Padding may have any position. Tokens may share one, as an image's do, unless it is the first.
    """
    queries, keys = mask.shape[2:]
    compared, before, real_positions = True, positions[:, :-1], positions
    if mask.real is not None:
        index = torch.arange(queries, device=mask.device)
        real = mask.real.gather(1, _own_keys(mask))
        latest = torch.where(real, index, -1).cummax(1).values[:, :-1]
        compared, before = real[:, 1:] & (latest >= 0), positions.gather(1, latest.clamp(min=0))
        real_positions = torch.where(real, positions, positions.max() + 1 + index)
    if not mask.causal:  # one position for all is how an encoder is given a set
        compared = compared & (positions.max() > positions.min())
    after, ordered = positions[:, 1:], real_positions.sort(1).values
    falls, lowest = (after < before) & compared, ordered[:, :1]
    # One sequence in another order, as for filling in the middle, has each position once.
    distinct = (ordered.diff() != 0).all(1, keepdim=True)
    reordered = distinct & (falls & (after > lowest)).any(1, keepdim=True)
    if queries < keys:  # the first position may be in the cache
        lowest = torch.where(_own_keys(mask)[:, :1] > 0, 0, lowest)
    repeats = (after == before) & (after == lowest) & compared
    return pad((falls & ~reordered) | repeats, (1, 0))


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
