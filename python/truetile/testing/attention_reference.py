"""An attention problem, and its results in float64 as their definitions state them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from math import inf, prod
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from truetile import _core
from truetile._ops.attention import Window
from truetile.testing.accuracy import (
    LSE_TOLERANCE,
    Error,
    Errors,
    describe,
    distance,
    error_limit,
    lse_limit,
    one_rounding,
)
from truetile.testing.arrays import arange, beside, cast, join, largest, library_of, on_host, store
from truetile.testing.machine import Machine
from truetile.testing.timing import Cost

AnyProblem = TypeVar("AnyProblem", bound="Problem")

SAMPLED_ROWS = 256
# Under a causal mask, a head's largest error lies in its one or two shortest sampled rows. Two
# maxima over so few values can differ twofold by chance.
SAMPLED_HEADS = 12

# The GPU's tanh has a relative error of 2^-11, which softcap passes on to the logits.
SOFTCAP_LSE_TOLERANCE = 2**-11
DROPOUT_SEED = -0x123456789ABCDEF  # of every case

BIASES = ("bias", "relative_bias")

_OF_BIASES = ("dbias", "drelative_bias")
_PER_KEY = ("k", "v", "dk", "dv")
_PER_ROW = ("lse", "dlse")
_RANDOM_BITS, _RANDOM_SPAN = 16, 16
_WORD = np.uint64(2**32 - 1)
_HALF = np.uint64(32)


def _pair(first: object, second: object) -> str:
    return str(first) if first == second else f"{first}/{second}"


def spread(lengths: Sequence[int]) -> str:
    shortest, longest = min(lengths), max(lengths)
    return str(longest) if shortest == longest else f"{shortest}..{longest}"


@dataclass(frozen=True)
class Problem:
    """The description of a call."""

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: str = "bfloat16"
    causal: bool = False
    window: Window = (None, None)
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    backward: bool = False
    dlse: bool = False  # a gradient arrives through LSE as well
    deterministic: bool = False
    # With offsets, batch is 1, and queries and keys count all the packed rows.
    query_offsets: tuple[int, ...] = ()
    key_offsets: tuple[int, ...] = ()
    dropout: float = 0.0
    label: str = ""  # the model or use that it comes from
    learned: bool = True  # whether biases get gradients

    def pack(
        self: AnyProblem,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int] = (),
        margin: int = 0,
    ) -> AnyProblem:
        """The same call on a packed batch, with `margin` unused rows at either end."""
        query_offsets = tuple(accumulate(query_lengths, initial=margin))
        key_offsets = tuple(accumulate(key_lengths or query_lengths, initial=margin))
        return replace(
            self,
            batch=1,
            queries=query_offsets[-1] + margin,
            keys=key_offsets[-1] + margin,
            query_offsets=query_offsets,
            key_offsets=key_offsets,
        )

    @property
    def packed(self) -> bool:
        return bool(self.query_offsets)

    @property
    def operation(self) -> str:
        """The name of the forward function."""
        return "varlen_attention" if self.packed else "attention"

    @property
    def sequences(self) -> list[tuple[range, range]]:
        """The rows of q and of k that belong together, in each entry of the batch."""
        queries = pairwise(self.query_offsets or (0, self.queries))
        keys = pairwise(self.key_offsets or (0, self.keys))
        return [(range(*q), range(*k)) for q, k in zip(queries, keys, strict=True)]

    @property
    def windowed(self) -> bool:
        return self.window != (None, None)

    @property
    def plain_scores(self) -> bool:
        return not (self.softcap or self.sinks or self.alibi)

    def _describe_batch(self) -> str:
        if not self.packed:
            return f"b{self.batch} s{_pair(self.queries, self.keys)}"
        lengths = [len(queries) for queries, _ in self.sequences]
        return f"packed b{len(lengths)} s{spread(lengths)}"

    def __str__(self) -> str:
        return describe(
            self.label,
            f"d{_pair(self.head_dim, self.value_dim)}",
            f"h{_pair(self.heads, self.kv_heads)}",
            self._describe_batch(),
            "causal" if self.causal else "" if self.windowed else "full",
            "window({},{})".format(*self.window) if self.windowed else "",
            "" if self.scale is None else f"scale({self.scale:g})",
            f"softcap({self.softcap:g})" if self.softcap else "",
            "sinks" if self.sinks else "",
            "alibi" if self.alibi else "",
            f"dropout({self.dropout:g})" if self.dropout else "",
            "" if self.dtype == "bfloat16" else self.dtype,
            "backward" if self.backward else "",
            "dlse" if self.dlse else "",
            "deterministic" if self.deterministic else "",
        )

    def cost(self) -> Cost:
        count = _core.attention_backward_cost if self.backward else _core.attention_cost
        widths = (self.heads, self.kv_heads, self.head_dim, self.value_dim)
        costs = [
            count((self.batch, len(q), len(k), *widths), self.dtype, self.causal, self.window)
            for q, k in self.sequences
        ]
        return Cost(sum(cost.flops for cost in costs), sum(cost.bytes for cost in costs))

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Seeded random arguments for the forward function."""
        shapes = {
            "q": self._shape(self.queries, self.heads, self.head_dim),
            "k": self._shape(self.keys, self.kv_heads, self.head_dim),
            "v": self._shape(self.keys, self.kv_heads, self.value_dim),
        }
        arguments: dict[str, Any] = {
            name: machine.randn(shape, self.dtype, seed)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        arguments |= self._mask_and_scores(machine) | {"deterministic": self.deterministic}
        if self.dropout:
            arguments["dropout_p"] = self.dropout
        if self.packed:
            for side, offsets in (("q", self.query_offsets), ("k", self.key_offsets)):
                arguments[f"cu_seqlens_{side}"] = machine.place(np.array(offsets, np.int32))
                arguments[f"max_seqlen_{side}"] = int(np.diff(offsets).max())
        return arguments

    def arriving_gradients(self, machine: Machine) -> dict[str, Any]:
        """Seeded random dout and dlse, as far as the case has them."""
        gradients = {}
        if self.backward:
            shape = self._shape(self.queries, self.heads, self.value_dim)
            gradients["dout"] = machine.randn(shape, self.dtype, seed=3)
        if self.dlse:
            shape = self._shape(self.heads, self.queries)
            gradients["dlse"] = machine.randn(shape, "float32", seed=4)
        return gradients

    def limit(self, name: str, plain: Any, exact: Any) -> float:
        """Of a result's error, given that of the plain formula in the case's dtype."""
        if name == "out":
            return 2 * distance(plain, exact)
        if name == "lse":
            return lse_limit(exact, SOFTCAP_LSE_TOLERANCE if self.softcap else LSE_TOLERANCE)
        return error_limit(plain, exact, self.dtype)

    def shown(self, part: "Part", mask: Any) -> Any:
        """The scores of a part that the call's mask leaves."""
        return part.pairs(mask)

    def _mask_and_scores(self, machine: Machine) -> dict[str, Any]:
        sinks = np.linspace(1, 5, self.heads, dtype=np.float32)
        slopes = np.geomspace(2**-4, 2**-8, self.heads, dtype=np.float32)
        return {name: getattr(self, name) for name in ("causal", "window", "scale", "softcap")} | {
            "sinks": machine.place(sinks) if self.sinks else None,
            "alibi_slopes": machine.place(slopes) if self.alibi else None,
        }

    def _shape(self, *sizes: int) -> tuple[int, ...]:
        return sizes if self.packed else (self.batch, *sizes)


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


@dataclass(frozen=True)
class Part:
    """What the reference works out at a time: one sequence, in some entries of the batch and for
    some KV heads with their query heads."""

    case: Problem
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

    def pairs(self, array: Any) -> Any:
        """The same for what broadcasts to a dense case's (batch, heads, queries, keys)."""
        case = self.case
        full = library_of(array).broadcast_to(
            array, (case.batch, case.heads, case.queries, case.keys)
        )
        own = full[_as_slice(self.batch), self.heads, self.rows]
        return own.reshape(len(self.batch), len(self.kv_heads), self.group, *own.shape[2:])

    def per_head(self, values: Any) -> Any:
        return values[self.heads].reshape(len(self.kv_heads), self.group, 1, 1)


def whole(case: Problem) -> list[Part]:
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


def sample(case: Problem) -> list[Part]:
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


def dropout_mask(
    probability: float, seed: int, sequences: Any, heads: Any, queries: Any, keys: int
) -> NDArray[np.bool_]:
    """Which entries of P dropout keeps, as (sequences, heads, queries, keys).

    `keys` is a count, and the others are vectors of indices.
    """
    sequence, head, query, span = np.ix_(sequences, heads, queries, range(-(-keys // _RANDOM_SPAN)))
    place = ((query[..., None] & 8) * 2 + np.arange(_RANDOM_SPAN)).astype(np.uint32)
    random: Any = np.uint32(0)
    for block in range(_RANDOM_BITS // 4):
        words = philox((query & ~8, sequence, 4 * span + block, head), seed)
        for index, word in enumerate(words):
            bit = word.astype(np.uint32)[..., None] >> place & 1
            random = random | bit << 4 * block + index
    threshold = min(int(probability * 2**_RANDOM_BITS + 0.5), 2**_RANDOM_BITS - 1)
    found = np.asarray(random >= threshold)
    return found.reshape(*found.shape[:3], span.size * _RANDOM_SPAN)[..., :keys]


def _mask(part: Part, like: Any) -> tuple[Any, Any]:
    """Which keys each query sees, and how far from it they are."""
    queries, keys = len(part.queries), len(part.keys)
    positions = arange(queries, like)[part.rows] + keys - queries
    ahead = arange(keys, like) - positions[:, None]
    far = queries + keys
    left, right = (far if bound in (None, -1) else min(bound, far) for bound in part.case.window)
    visible = (-ahead <= left) & (ahead <= (0 if part.case.causal else right))
    return visible & (not part.unused), abs(ahead)


def _places_in(name: str, bias: Any, case: Problem) -> Any:
    """The flat index of the element that each score adds."""
    places = arange(prod(bias.shape), bias).reshape(tuple(bias.shape))
    if name == "bias":
        return places
    return places[
        :, arange(case.keys, bias) - arange(case.queries, bias)[:, None] + case.queries - 1
    ]


def _sum_by_place(values: Any, places: Any, like: Any) -> Any:
    """In the precision of the values."""
    terms = on_host(values.reshape(-1))
    sums = np.zeros(prod(like.shape), terms.dtype)
    np.add.at(sums, on_host(places.reshape(-1)), terms)
    return beside(sums, like)


def _dropout_factors(part: Part, like: Any) -> Any:
    sequences = [part.sequence] if part.case.packed else part.batch
    heads, queries = range(part.case.heads)[part.heads], range(len(part.queries))[part.rows]
    kept = dropout_mask(part.case.dropout, DROPOUT_SEED, sequences, heads, queries, len(part.keys))
    factors = kept.reshape(tuple(like.shape)) / (1 - part.case.dropout)
    return beside(factors, like)


def _grouped_matmul(per_head: Any, shared: Any) -> Any:
    """per_head @ shared. A group's heads become rows, so that their one matrix is read once."""
    batch, kv_heads, group, rows, columns = per_head.shape
    stacked = per_head.reshape(batch, kv_heads, 1, group * rows, columns) @ shared
    return stacked.reshape(batch, kv_heads, group, rows, shared.shape[-1])


def softmax(scores: Any, sink: Any) -> tuple[Any, Any, Any]:
    """The weights along the last axis, the weight of the sink's extra logit, and LSE."""
    library = library_of(scores)
    top = sink.clip(min=-1e38)
    if scores.shape[-1]:
        top = library.maximum(top, library.amax(scores, -1)[..., None])
    weights, sink_weight = library.exp(scores - top), library.exp(sink - top)
    total = weights.sum(-1)[..., None] + sink_weight
    with np.errstate(divide="ignore"):
        lse = top + library.log(total)
    total = total.clip(min=1)  # which changes only a row with nothing in it
    return weights / total, sink_weight / total, lse


def attend(part: Part, inputs: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The results of a part, when every intermediate matrix is rounded to `dtype`.

    "dsinks" holds each row's term of that gradient.
    """
    case, library = part.case, library_of(inputs["q"])
    rounded = partial(store, dtype=dtype)
    q, k, v = (rounded(part.matrices(name, inputs[name])) for name in "qkv")
    visible, apart = _mask(part, q)
    if "mask" in inputs:
        visible = visible & case.shown(part, inputs["mask"])
    places = {
        name: part.pairs(_places_in(name, inputs[name], case)) for name in BIASES if name in inputs
    }

    scale = case.head_dim**-0.5 if case.scale is None else case.scale
    scores = rounded(rounded(_grouped_matmul(q, k.swapaxes(-1, -2))) * scale)
    if case.softcap:
        squashed = library.tanh(scores / case.softcap)
        scores = rounded(case.softcap * squashed)
    if case.alibi:
        slopes = cast(part.per_head(inputs["alibi_slopes"]), "float64")
        scores = rounded(scores - slopes * apart)
    for name, where in places.items():
        scores = rounded(scores + cast(inputs[name], "float64").reshape(-1)[where])
    sink = part.per_head(inputs["sinks"]) if case.sinks and not part.unused else -inf
    weights, sink_weight, lse = softmax(
        library.where(visible, scores, -inf), library.zeros_like(q[..., :1]) + sink
    )
    weights = rounded(weights)
    factors = _dropout_factors(part, weights) if case.dropout else None

    def drop(per_pair: Any) -> Any:
        return per_pair if factors is None else rounded(per_pair * factors)

    results = {"out": rounded(_grouped_matmul(drop(weights), v)), "lse": lse}
    if not case.backward:
        return results

    def sum_over_queries(per_pair: Any, per_query: Any) -> Any:
        return rounded(rounded(per_pair.swapaxes(-1, -2) @ per_query).sum(2))

    dout = rounded(part.matrices("dout", inputs["dout"]))
    dweights = drop(rounded(dout @ v.swapaxes(-1, -2)))
    shift = -(weights * dweights).sum(-1)[..., None]
    if case.dlse:
        shift = shift + part.matrices("dlse", inputs["dlse"])
    dscores = rounded(weights * (dweights + shift))
    for name, where in places.items() if case.learned else ():
        sums = _sum_by_place(dscores, where, inputs[name])
        own_dtype = str(inputs[name].dtype).removeprefix("torch.")
        results[f"d{name}"] = sums if dtype == "float64" else store(rounded(sums), own_dtype)
    if case.softcap:
        dscores = rounded(dscores * (1 - squashed**2))
    dscores = rounded(dscores * scale)
    results["dq"] = rounded(dscores @ k)
    results["dk"] = sum_over_queries(dscores, q)
    results["dv"] = sum_over_queries(drop(weights), dout)
    if case.sinks:
        results["dsinks"] = rounded(sink_weight * shift)
    return results


def _attend_each(parts: list[Part], inputs: dict[str, Any], dtype: str) -> list[dict[str, Any]]:
    """The first part collects every part's share of the gradient of a bias."""
    results = [attend(parts[0], inputs, dtype)]
    for part in parts[1:]:
        results.append(attend(part, inputs, dtype))
        for name in results[0].keys() & _OF_BIASES:
            results[0][name] = results[0][name] + results[-1].pop(name)
    return results


class Expectation:
    """The reference for some parts of a case. Any number of results can be held against it."""

    def __init__(self, case: Problem, parts: list[Part], inputs: dict[str, Any]) -> None:
        self._parts = parts
        exact, plain = (_attend_each(parts, inputs, dtype) for dtype in ("float64", case.dtype))
        self._exact, self._limits = {}, {}
        for name in exact[0]:
            exacts, plains = ([x[name] for x in each if name in x] for each in (exact, plain))
            if name == "dsinks":
                self._exact[name], self._limits[name] = self._dsinks(case, inputs, exacts, plains)
            else:
                self._exact[name] = join(exacts)
                self._limits[name] = case.limit(name, join(plains), self._exact[name])

    def tighten(self, name: str, limit: float) -> None:
        self._limits[name] = min(self._limits[name], limit)

    def errors(self, results: dict[str, Any]) -> Errors:
        errors = {}
        for name, exact in self._exact.items():
            actual = results[name]
            if name in _OF_BIASES:
                actual = join([actual])
            elif name != "dsinks":
                actual = join([part.matrices(name, actual) for part in self._parts])
            errors[name] = Error(distance(actual, exact), self._limits[name])
        return errors

    def _dsinks(
        self, case: Problem, inputs: dict[str, Any], exacts: list[Any], plains: list[Any]
    ) -> tuple[Any, float]:
        def per_head(terms_of_parts: list[Any]) -> Any:
            sums = 0 * cast(inputs["sinks"], "float64")
            for part, terms in zip(self._parts, terms_of_parts, strict=True):
                sums[part.heads] += terms.sum((0, 3, 4)).flatten()
            return sums

        # In so few sums, plain attention's errors often cancel by luck. What it typically does is
        # to round each term twice, and independent roundings add in quadrature.
        exact = per_head(exacts)
        typical = 2 * one_rounding(largest(per_head([x**2 for x in exacts])) ** 0.5, case.dtype)
        if case.dtype == "float32":
            # A term's dot products are then summed in its own precision, and round at every step.
            squares = [(plain - x) ** 2 for plain, x in zip(plains, exacts, strict=True)]
            typical = max(typical, largest(per_head(squares)) ** 0.5)
        return exact, 2 * max(distance(per_head(plains), exact), typical)
