"""The pieces of a call that the reference works out one at a time."""

from dataclasses import dataclass
from typing import Any

from truetile.testing.case import Case

SAMPLED_ROWS = 256
# Under a causal mask, a head's largest error lies in its one or two shortest sampled rows. Two
# maxima over so few values can differ twofold by chance.
SAMPLED_HEADS = 12

_PER_KEY = ("k", "v", "dk", "dv")
_PER_ROW = ("lse", "dlse")


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


@dataclass(frozen=True)
class Part:
    """One sequence, in some entries of the batch and for some KV heads with their query heads."""

    case: Case
    batch: range
    kv_heads: range
    queries: range
    keys: range
    step: int = 1  # the last query and every step-th before it take part
    unused: bool = False  # packed rows that lie outside every sequence
    sequence: int = 0  # its index in a packed batch

    @property
    def group(self) -> int:
        return self.case.heads // self.case.kv_heads

    @property
    def heads(self) -> slice:
        return slice(self.kv_heads.start * self.group, self.kv_heads.stop * self.group)

    @property
    def rows(self) -> slice:
        """The queries that take part, counted from the start of the sequence."""
        return slice((len(self.queries) - 1) % self.step, None, self.step)

    def view(self, name: str, array: Any) -> Any:
        """This part of an argument or result, as (batch, rows, heads, columns)."""
        if self.case.packed:
            array = array[None]
        if name in _PER_ROW:
            array = array.swapaxes(1, 2)[..., None]
        array = array[_as_slice(self.batch)]
        if name in _PER_KEY:
            return array[:, _as_slice(self.keys), _as_slice(self.kv_heads)]
        return array[:, _as_slice(self.queries[self.rows]), self.heads]

    def matrices(self, name: str, array: Any) -> Any:
        """The same as (batch, KV heads, query heads of each or 1, rows, columns)."""
        array = self.view(name, array).swapaxes(1, 2)
        group = 1 if name in _PER_KEY else self.group
        return array.reshape(len(self.batch), len(self.kv_heads), group, *array.shape[2:])

    def per_head(self, values: Any) -> Any:
        return values[self.heads].reshape(len(self.kv_heads), self.group, 1, 1)


def whole(case: Case) -> list[Part]:
    batch, kv_heads = range(case.batch), range(case.kv_heads)
    parts = [
        Part(case, batch, kv_heads, *rows, sequence=index)
        for index, rows in enumerate(case.sequences)
    ]
    if case.packed:
        before = range(case.query_offsets[0]), range(case.key_offsets[0])
        after = range(case.query_offsets[-1], case.queries), range(case.key_offsets[-1], case.keys)
        parts += [Part(case, batch, kv_heads, *rows, unused=True) for rows in (before, after)]
    return parts


def sample(case: Case) -> list[Part]:
    """Rows from all along some KV heads, the first and last among them, of the shortest and longest
    sequences."""
    by_length = sorted(case.sequences, key=lambda rows: len(rows[0]))
    group = case.heads // case.kv_heads
    last = case.batch * case.kv_heads - 1
    heads = (divmod(n * last // (SAMPLED_HEADS - 1), case.kv_heads) for n in range(SAMPLED_HEADS))
    parts = (
        Part(
            case,
            range(batch, batch + 1),
            range(kv_head, kv_head + 1),
            queries,
            keys,
            step=len(queries) * group // SAMPLED_ROWS | 1,  # odd, to visit every place in a tile
            sequence=case.sequences.index((queries, keys)),
        )
        for batch, kv_head in heads
        for queries, keys in (by_length[0], by_length[-1])
    )
    return list(dict.fromkeys(parts))
