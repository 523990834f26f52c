"""Chooses the Mask for a forward pass, and does the index arithmetic that its layers share."""

from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from truetile.integrations._masks import FEW_QUERIES, FunctionMask, Mask, PackedMask, SpanMask
from truetile.integrations._patterns import (
    MaskFunction,
    infer_pattern,
    is_for_causal_layers,
    read_pattern,
    refuse,
)

# These extend it, or route tokens by it, before their attention gets it as a bias.
_COMPUTE_WITH_THEIR_MASK = ("deepseek_v4", "doge", "nllb-moe", "t5gemma2_decoder")


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    use_vmap: bool = False,
    device: Any = "cpu",
    **hints: Any,
) -> Any:
    """An entry of Transformers' AttentionMaskInterface.

    The offsets are the positions of the first query and key. A static cache keeps `q_offset` on
    the device, and advances it in place while the layers run.
    """
    if isinstance(attention_mask, Mask):  # generate made it, outside the compiled model
        return attention_mask
    if getattr(hints.get("config"), "model_type", None) in _COMPUTE_WITH_THEIR_MASK:
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        return masking_utils.eager_mask(
            *sizes, mask_function, attention_mask, use_vmap=use_vmap, device=device, **hints
        )
    real = None
    if attention_mask is not None:
        if attention_mask.ndim != 2:
            refuse(
                f"attention_mask has shape {tuple(attention_mask.shape)}",
                "(batch, keys) and (batch, heads, queries, keys) are accepted",
            )
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = real[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)

    pattern = None
    if not use_vmap and torch.compiler.is_dynamo_compiling():
        rows, queries, keys = (
            torch.arange(size, device=device) for size in (batch_size, q_length, kv_length)
        )
        positions = (rows, queries + q_offset, keys + kv_offset)
        pattern = infer_pattern(mask_function, hints, positions, kv_offset + kv_length, real)
    elif not use_vmap:
        pattern = read_pattern(mask_function, kv_offset + kv_length)

    shape = (batch_size, 1, q_length, kv_length)
    window = (None, None) if pattern is None else _binding(pattern.window, kv_length)
    causal = is_for_causal_layers(hints) if pattern is None else pattern.causal
    whole = Mask(shape=shape, device=torch.device(device), causal=causal, window=window)
    if pattern is not None and pattern.starts is not None:
        mask = packed(whole, pattern.starts)
        if torch.compiler.is_dynamo_compiling():  # where a mask with no restarts looks the same
            mask.by_positions = None
        return mask

    filled = q_offset + (q_length - kv_offset)
    if pattern is None:
        first = filled - q_length + kv_offset  # a copy, since q_offset advances

        def shows(row: Any, query: Any, key: Any) -> Any:
            return mask_function(row, row * 0, query + first, key + kv_offset)

        fields: dict[str, Any] = whole.fields() | {
            "real": real,
            "filled": _unless_full(whole, filled),
        }
        mask = FunctionMask(**fields, shows=shows).prepared()
    else:
        mask = _padded(whole, real, filled if whole.positional else kv_length)
    ends_in_keys = isinstance(filled, torch.Tensor) or filled <= kv_length
    if q_length > 1 and ends_in_keys and (causal or q_length == kv_length):
        mask.by_positions = None
    return mask


def packed(whole: Mask, starts: Any) -> Mask:
    """`starts`, (batch, tokens), is true at the first token of each row and each sequence."""
    by_row = starts.expand(whole.shape[0], -1)
    starts = by_row.flatten()
    if is_tracing(starts):  # room for a sequence a token; those left over are empty
        numbers = torch.arange(1, len(starts) + 2, device=starts.device)
        offsets = torch.searchsorted(starts.cumsum(0), numbers, out_int32=True)
    else:
        offsets = torch.cat([starts, starts[:1]]).nonzero()[:, 0].int()
        if len(offsets) == whole.shape[0] + 1:
            return Mask(**whole.fields())
    return PackedMask(**whole.fields(), query_offsets=offsets, key_offsets=offsets, starts=by_row)


def _binding(window: tuple[Any, Any], keys: int) -> tuple[Any, Any]:
    """A window that hides nothing would only slow the kernel."""
    if torch.compiler.is_compiling():  # where asking would tie the graph to a range of lengths
        return window
    left, right = (None if reach is None or reach >= keys - 1 else reach for reach in window)
    return left, right


def _unless_full(whole: Mask, filled: Any) -> Any:
    """For each row, or None."""
    if not isinstance(filled, torch.Tensor) and filled == whole.shape[3]:
        return None
    return torch.zeros(whole.shape[0], dtype=torch.int32, device=whole.device).add_(filled)


def _padded(whole: Mask, real: Any, filled: Any) -> Mask:
    """`real`, (batch, keys), is false at padding. `filled` is the key after the last query's."""
    queries, keys = whole.shape[2:]
    mask = SpanMask(**whole.fields(), real=real, filled=_unless_full(whole, filled))
    known = real is not None and not is_tracing(real)
    # The usual step of generate, which this spares a dozen launches.
    if mask.filled is None and (real is None or (known and real.all())):
        return whole
    is_aligned = mask.filled is None or (
        whole.causal and (torch.is_tensor(filled) or filled < keys)
    )
    mask.on_cache = is_aligned and real is None
    if known:
        slots = torch.arange(keys, device=whole.device)
        reached = real & (slots < filled) if is_aligned else real
        so_far = reached.cumsum(1, dtype=torch.int32)
        start = (so_far == 0).sum(1, dtype=torch.int32).clamp(max=filled if is_aligned else keys)
        stop = start + so_far[:, -1]
        beyond_holes = (reached & (slots >= stop[:, None])).any(1)
        left, right, holes = torch.stack([start > 0, stop < filled, beyond_holes]).any(1).tolist()
        if is_aligned and not (left or right):
            return _padded(whole, None, filled)
        if not holes:
            mask.span = start, stop
            mask.on_cache = is_aligned and not (right and whole.positional)
    is_prompt = queries > FEW_QUERIES and (queries == keys or not whole.causal)
    return mask.prepared() if torch.is_grad_enabled() or is_prompt or not mask.on_cache else mask
