"""The arrays that hold a mask. kernels/mask/params.hpp describes them."""

from typing import Any, NamedTuple

MASK_SIDE = 128  # of a block
WORD_BITS = 32
ENTRY_WORDS = 5  # of a tile in an index. The first two count its blocks, and its partial ones


class MaskParts(NamedTuple):
    """How _core takes a mask."""

    elements: Any
    key_blocks: Any
    query_blocks: Any
    keys: int
