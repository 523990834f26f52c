"""The arrays that hold a mask. kernels/mask/params.hpp describes them."""

from typing import Any, NamedTuple

MASK_SIDE = 128  # of a block
WORD_BITS = 32


class MaskParts(NamedTuple):
    """How _core takes a mask."""

    elements: Any
    key_runs: Any
    query_runs: Any
    keys: int
