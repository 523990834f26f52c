"""Reads Transformers' mask functions, which say for a query and a key whether one sees the other.

They are nested closures. Taking them apart costs no launch, and shows what is not understood.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from truetile._ops.attention import Window
from truetile.errors import Unsupported

MaskFunction = Callable[..., Any]
ACCEPTED = "causal and bidirectional masks, sliding windows, padding and packed rows are accepted"


@dataclass
class Pattern:
    """What a mask function shows, apart from padding."""

    causal: bool = False
    window: Window = (None, None)
    starts: Any = None  # (batch, tokens), true where a sequence of a packed row starts


def refuse(what: str, accepted: str = ACCEPTED) -> NoReturn:
    raise Unsupported(f'{what}; {accepted}. Use attn_implementation="eager" for this')


def read_pattern(function: MaskFunction, key_stop: int) -> Pattern:
    """`key_stop` is the position after the last key."""
    pattern = Pattern()
    pending = [function]
    while pending:
        part = pending.pop()
        match _maker_of(part):
            case "causal_mask_function":
                pattern.causal = True
            case "bidirectional_mask_function":
                pass
            case "and_masks":
                pending += _captured(part, "mask_functions")
            case "sliding_window_overlay":
                pattern.window = (_captured(part, "sliding_window") - 1, None)
            case "sliding_window_bidirectional_overlay":
                pattern.window = (_captured(part, "sliding_window"),) * 2
            case "packed_sequence_mask_function":
                sequence = _captured(part, "packed_sequence_mask")
                pattern.starts = sequence.diff(prepend=sequence[:, :1] - 1) != 0
            case "remap_positions_for_packed_sequence":  # distances inside a sequence stay
                pending.append(_captured(part, "mask_function"))
            case "chunked_overlay":
                if key_stop > (size := _captured(part, "chunk_size")):
                    refuse(
                        f"the mask is chunked attention, with {key_stop} keys in chunks of {size}"
                    )
            case "or_masks":
                base, *overlays = _captured(part, "mask_functions")
                if not all(map(_shows_nothing, overlays)):
                    refuse("the mask has an overlay that lets image or prefix tokens see ahead")
                pending.append(base)
            case name:
                refuse(f"the mask is made by {name}")
    return pattern


def _maker_of(function: MaskFunction) -> str:
    module, name = function.__module__, getattr(function, "__qualname__", repr(function))
    return name.partition(".")[0] if module == masking_utils.__name__ else f"{module}.{name}"


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _shows_nothing(overlay: MaskFunction) -> bool:
    """As when a model of text and images is given only text."""
    if _maker_of(overlay) != "blockwise_overlay":
        return False
    blocks = _captured(overlay, "block_sequence_ids")
    return not is_tracing(blocks) and bool((blocks < 0).all())


def infer_pattern(
    function: MaskFunction,
    hints: dict[str, Any],
    positions: tuple[Any, Any, Any],
    real: Any,
) -> Pattern:
    """For torch.compile, which cannot open a closure: guess, and check the guess on the device.

    `hints` are the keywords meant for SDPA's mask. `positions` lists the rows, queries and keys.
    `real` is false at padded keys, or None.
    """
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    rows, queries, keys = positions
    causal, local_size = "allow_is_bidirectional_skip" not in hints, hints.get("local_size")
    plain = hints.get("allow_is_causal_skip") or hints.get("allow_is_bidirectional_skip")
    pattern = Pattern(causal)
    behind = queries[:, None] - keys
    guess = behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool)
    if local_size is not None:
        reach = local_size - 1 if causal else local_size
        pattern.window = (reach, None if causal else reach)
        guess = guess & (behind.abs() <= reach)
    if not plain and real is None and len(queries) == len(keys):
        joined = function(rows[:, None], 0, queries[None], keys.roll(1)[None]) & (keys > keys[0])
        pattern.starts = ~joined.expand(len(rows), -1)
        sequence = pattern.starts.cumsum(1)
        guess = guess & (sequence[:, :, None] == sequence[:, None])
    # Inductor fails to compile != of these booleans.
    wrong = guess ^ function(rows[:, None, None], 0, queries[None, :, None], keys[None, None])
    wrong = wrong if real is None else wrong & real[:, None]
    torch._assert_async(
        ~wrong.any(), f"truetile: the mask is chunked or has an overlay; {ACCEPTED}"
    )
    return pattern
