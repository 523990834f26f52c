"""The FP8 formats of a cache with one head, as DeepSeek's models store them.

A token's bytes are handled as one row, wherever a page keeps its scales.
"""

from dataclasses import dataclass
from typing import Any

from truetile.testing.arrays import (
    DTYPES,
    FP8,
    arange,
    as_bytes,
    beside,
    cast,
    contiguous,
    library_of,
)
from truetile.testing.formats import E8M0

NAN_BYTE = 255  # repeated, it is NaN in every type that a cache holds
INDEXER_FORMAT = "deepseek_indexer"


def _viewed(array: Any, dtype: str) -> Any:
    library = library_of(array)
    return contiguous(array).view(getattr(library, dtype, None) or DTYPES.get(dtype, dtype))


@dataclass(frozen=True)
class LatentFormat:
    """The first columns are e4m3 codes, which are scaled in groups. The others are bfloat16."""

    codes: int
    group: int
    wide: int
    scale_bytes: int  # of a token, with any that are spare
    least_largest: float  # a group of smaller values is scaled as if it held this one
    byte_scales: bool = False  # e8m0, and otherwise float32
    scales_last: bool = True  # after all of a page's values, and otherwise after the token's codes

    @property
    def value_bytes(self) -> int:
        return self.codes + 2 * self.wide

    def encode(self, values: Any, any_scales: bool = False) -> Any:
        """From (tokens, dim). With `any_scales`, float32 scales are not rounded to powers of 2."""
        library, values = library_of(values), cast(values, "float32")
        groups = values[:, : self.codes].reshape(len(values), -1, self.group)
        largest = library.amax(abs(groups), -1).clip(min=self.least_largest)
        fraction, exponent = library.frexp(largest)
        biased = cast(exponent - 9 + (fraction > 448 / 2**9) + 127, "int64")
        scales = largest / 448 if any_scales else cast(beside(E8M0, values)[biased], "float32")
        codes = as_bytes(cast(groups / scales[..., None], FP8)).reshape(len(values), -1)
        if self.byte_scales:
            spare = library.full_like(biased[:, : self.scale_bytes - biased.shape[1]], NAN_BYTE)
            scales = cast(library.concatenate([biased, spare], -1), "uint8")
        parts = [as_bytes(scales)]
        if self.wide:
            wide = _viewed(cast(values[:, self.codes :], "bfloat16"), "uint8")
            parts.insert(0 if self.scales_last else 1, wide)
        return library.concatenate([codes, *parts], -1)

    def decode(self, tokens: Any) -> Any:
        """As float32, from (..., bytes of a token)."""
        first = self.value_bytes if self.scales_last else self.codes
        scales = tokens[..., first : first + self.scale_bytes]
        if self.byte_scales:
            scales = cast(beside(E8M0, tokens)[cast(scales, "int64")], "float32")
        else:
            scales = _viewed(scales, "float32")
        codes = cast(_viewed(tokens[..., : self.codes], FP8), "float32")
        values = codes * scales[..., arange(self.codes, tokens) // self.group]
        if not self.wide:
            return values
        first = self.codes + (0 if self.scales_last else self.scale_bytes)
        wide = _viewed(tokens[..., first : first + 2 * self.wide], "bfloat16")
        return library_of(tokens).concatenate([values, cast(wide, "float32")], -1)

    def paginate(self, tokens: Any, page_size: int) -> Any:
        """The cache that holds these tokens in its slots."""
        pages = tokens.reshape(-1, page_size, tokens.shape[-1])
        if not self.scales_last:
            return pages
        parts = pages[..., : self.value_bytes], pages[..., self.value_bytes :]
        flat = [part.reshape(len(pages), -1) for part in parts]
        return library_of(tokens).concatenate(flat, -1).reshape(pages.shape)

    def tokens_in(self, cache: Any, slots: Any) -> Any:
        pages, page_size, _ = cache.shape
        page, place = slots // page_size, slots % page_size
        if not self.scales_last:
            return cache[page, place]
        flat, split = cache.reshape(pages, -1), page_size * self.value_bytes
        parts = flat[:, :split], flat[:, split:]
        rows = [part.reshape(pages, page_size, -1)[page, place] for part in parts]
        return library_of(cache).concatenate(rows, -1)


def latent_format(name: str, dim: int) -> LatentFormat:
    return {
        "deepseek_v3.2": LatentFormat(512, 128, 64, 16, 448e-4, scales_last=False),
        "deepseek_v4": LatentFormat(448, 64, 64, 8, 448e-4, byte_scales=True),
        INDEXER_FORMAT: LatentFormat(dim, dim, 0, 4, 1e-4),
    }[name]
