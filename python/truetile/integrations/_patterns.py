"""Reads Transformers' mask functions, which say for a query and a key whether one sees the other.

They are nested closures. Taking them apart costs no launch, and shows what is not understood.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from truetile._ops.attention import Window
from truetile.errors import Unsupported

MaskFunction = Callable[..., Any]


@dataclass
class Pattern:
    """What a mask function shows, apart from padding."""

    causal: bool = False
    window: Window = (None, None)
    starts: Any = None  # (batch, tokens), true where a sequence of a packed row starts


def refuse(what: str, accepted: str) -> NoReturn:
    raise Unsupported(f'{what}; {accepted}. Use attn_implementation="eager" for this')


def read_pattern(function: MaskFunction, key_stop: int) -> Pattern | None:
    """None if the function shows more. `key_stop` is the position after the last key."""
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
                if key_stop > _captured(part, "chunk_size"):
                    return None
            case "or_masks":
                base, *overlays = _captured(part, "mask_functions")
                if not all(map(_shows_nothing, overlays)):
                    return None
                pending.append(base)
            case _:
                return None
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


def is_for_causal_layers(hints: dict[str, Any]) -> bool:
    return "allow_is_bidirectional_skip" not in hints


class _Unions(TorchFunctionMode):  # type: ignore[misc]
    found = False

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.Tensor.new_zeros:  # with which or_masks starts
            self.found = True
        return function(*arguments, **(keywords or {}))


def _has_overlay(function: MaskFunction, row: Any, query: Any, key: Any) -> bool:
    if not hasattr(masking_utils, "blockwise_overlay"):
        return False
    unions = _Unions()
    with unions:
        function(row, row, query, key)
    return unions.found


def infer_pattern(
    function: MaskFunction,
    hints: dict[str, Any],
    positions: tuple[Any, Any, Any],
    key_stop: int,
    real: Any,
) -> Pattern | None:
    """For torch.compile, which cannot open a closure: guess, and check the guess on the device.

    `hints` are the keywords meant for SDPA's mask. `positions` lists the rows, queries and keys.
    `real` is false at padded keys, or None.
    """
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    rows, queries, keys = positions
    causal, local_size = is_for_causal_layers(hints), hints.get("local_size")
    plain = hints.get("allow_is_causal_skip") or hints.get("allow_is_bidirectional_skip")
    chunk = getattr(hints.get("config"), "attention_chunk_size", None)
    if (chunk is not None and local_size == chunk and key_stop > chunk) or (
        not plain and _has_overlay(function, rows[:1], queries[:1], keys[:1])
    ):
        return None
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
        ~wrong.any(),
        "truetile: the model's own mask function can be read only outside torch.compile",
    )
    return pattern
