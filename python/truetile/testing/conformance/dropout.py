"""Which weights dropout keeps, worked out a weight at a time from its definition."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

SEED = -0x123456789ABCDEF  # of every case
BITS = 16
SPAN = 16

_WORD = np.uint64(2**32 - 1)
_HALF = np.uint64(32)


def philox(counter: Sequence[ArrayLike], key: int, rounds: int = 7) -> list[NDArray[np.uint64]]:
    """The four words of Philox 4x32."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for index in range(rounds):
        low_key = np.uint64((key + index * 0x9E3779B9) % 2**32)
        high_key = np.uint64(((key >> 32) + index * 0xBB67AE85) % 2**32)
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, c = right >> _HALF ^ b ^ low_key, left >> _HALF ^ d ^ high_key
        b, d = right & _WORD, left & _WORD
    return [a, b, c, d]


def kept(
    probability: float, seed: int, sequences: Any, heads: Any, queries: Any, keys: int
) -> NDArray[np.bool_]:
    """For vectors of indices and a number of keys: (sequences, heads, queries, keys)."""
    sequence, head, query, span = np.ix_(sequences, heads, queries, range(-(-keys // SPAN)))
    place = ((query & 8) * 2)[..., None].astype(np.uint32) + np.arange(SPAN, dtype=np.uint32)
    random: Any = np.uint32(0)
    for block in range(BITS // 4):
        words = philox((query & ~8, sequence, 4 * span + block, head), seed)
        for index, word in enumerate(words):
            bit = word.astype(np.uint32)[..., None] >> place & 1
            random = random | bit << 4 * block + index
    threshold = min(int(probability * 2**BITS + 0.5), 2**BITS - 1)
    found = np.asarray(random >= threshold)
    return found.reshape(*found.shape[:3], span.size * SPAN)[..., :keys]
