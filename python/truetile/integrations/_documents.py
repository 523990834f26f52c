"""Splits rows into documents, where position_ids restart or at given offsets.

Transformers does so itself only in some models, and never beside a cache or an attention_mask.
"""

from typing import Any

import torch
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from truetile.errors import Unsupported
from truetile.integrations._make_mask import packed
from truetile.integrations._masks import FunctionMask, Mask, PackedMask, SpanMask
from truetile.integrations._patterns import refuse

_JOINED = "the model's recurrent layers would join the documents"
_ONE_DOCUMENT = "one document a row is accepted"


def split_at_offsets(mask: Mask, queries: Any, keys: Any, recurrent: bool) -> Mask:
    """`recurrent` is true where splitting attention would not keep the documents apart."""
    batch, _, row_queries, row_keys = mask.shape
    by_function = isinstance(mask, FunctionMask) and mask.real is None and row_queries == row_keys
    if type(mask) not in (Mask, PackedMask) and not by_function:
        refuse(
            "cu_seq_lens_q is given, beside padding or a static cache",
            "packed rows without an attention_mask are accepted",
        )
    if recurrent and type(mask) is not PackedMask and len(queries) > batch + 1:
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
    if by_function:
        tokens = torch.arange(batch * row_queries, device=mask.device)
        sequences = torch.searchsorted(queries.long(), tokens, right=True).view(batch, -1)
        return _split(mask, pad(sequences.diff() != 0, (1, 0)))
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
        behind = positions[:, 0] < mask.own_keys()[:, 0]
    elif mask.shape[2] == 1:
        behind = positions[:, 0] < mask.real.sum(1) - 1
    else:
        real = mask.real.gather(1, mask.own_keys())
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
        real = mask.real.gather(1, mask.own_keys())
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
        lowest = torch.where(mask.own_keys()[:, :1] > 0, 0, lowest)
    repeats = (after == before) & (after == lowest) & compared
    return pad((falls & ~reordered) | repeats, (1, 0))


def _split(mask: Mask, restarts: Any) -> Mask:
    if isinstance(mask, PackedMask):
        return packed(mask, restarts | mask.starts)
    if isinstance(mask, SpanMask):
        return mask.split(restarts)
    if mask.shape[2] == mask.shape[3]:
        return packed(mask, pad(restarts[:, 1:], (1, 0), value=True))
    return SpanMask(**mask.fields()).split(restarts)
