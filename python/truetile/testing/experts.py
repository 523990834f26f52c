"""The cases of grouped_mm and moe, and their references."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile._dispatch import backend_of
from truetile._formats import REPACKED_FORMATS
from truetile.testing.accuracy import Error, Errors, Outcome, describe, one_rounding, require_right
from truetile.testing.arrays import (
    DTYPES,
    beside,
    cast,
    find_torch,
    largest,
    library_of,
    on_host,
    same,
    stored_bytes,
)
from truetile.testing.formats import FLOAT_SCALED_FORMATS, FORMATS, MX_FORMATS, decode
from truetile.testing.gemm import ACTIVATION_DTYPES, FP8_RATE, ExpectedGemm, relative_error
from truetile.testing.machine import Machine
from truetile.testing.timing import Bench, Cost, Result

ACTIVATIONS = ("swiglu", "geglu", "gpt_oss")
_CHECKED_EXPERTS = 4  # of a case that is timed


def _is_fp8(operand: Any) -> bool:
    return getattr(operand, "format", None) in FLOAT_SCALED_FORMATS


def _worst(all_errors: Sequence[Errors]) -> Errors:
    """NaN is the worst of all."""
    names = {name for errors in all_errors for name in errors}
    return {
        name: max(
            (errors[name] for errors in all_errors if name in errors),
            key=lambda error: (not error.found <= error.limit, error.found),
        )
        for name in sorted(names)
    }


def grouped_errors(arguments: dict[str, Any], out: Any, step: int = 1) -> Errors:
    """Against float64, within the limits of scaled_mm, for every `step`-th expert."""
    a, b, bias = decode(arguments["a"]), arguments["b"], arguments.get("bias")
    offsets = on_host(arguments["offsets"]).tolist()
    outside = largest(out[: offsets[0]]) + largest(out[offsets[-1] :])
    found = [{"outside": Error(outside, 0)}]
    for expert, (begin, end) in [*enumerate(pairwise(offsets))][::step]:
        if begin < end:
            call = {
                "a": a[begin:end],
                "b": b[expert],
                "fast": arguments.get("fast") or (_is_fp8(arguments["a"]) and _is_fp8(b)),
            }
            call["bias"] = None if bias is None else bias[expert]
            found.append(ExpectedGemm(call).errors(out[begin:end]))
    return _worst(found)


def activated(features: Any, activation: str) -> Any:
    library = library_of(features)
    if activation == "gpt_oss":
        gate, up = features[:, ::2].clip(max=7), features[:, 1::2].clip(-7, 7)
        return gate * (1 + library.tanh(1.702 / 2 * gate)) / 2 * (up + 1)
    half = features.shape[1] // 2
    gate, up = features[:, :half], features[:, half:]
    inner = gate / 2 if activation == "swiglu" else (2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)
    return gate * (1 + library.tanh(inner)) / 2 * up


def moe_errors(arguments: dict[str, Any], out: Any, step: int = 1) -> Errors:
    """Against float64, for every `step`-th token.

    Four roundings to the dtype of x are allowed. Quantised activations of the second product may
    err as much as quantising them does, since a rounding before it can tip any code.
    """
    x, format = arguments["x"], arguments.get("activation_format")
    dtype = str(x.dtype).removeprefix("torch.")
    ids = on_host(arguments["expert_ids"])[::step]
    tokens, choices = (ids >= 0).nonzero()
    experts = ids[tokens, choices]
    weights = decode(arguments["expert_weights"])[::step]

    def quantized(values: Any) -> Any:
        return decode(values if format is None else tt.quantize(cast(values, dtype), format))

    def project(rows: Any, name: str) -> Any:
        matrices, bias = arguments[name], arguments.get(f"{name}_bias")
        results = beside(np.zeros((len(rows), matrices.shape[1])), rows)
        for expert in np.unique(experts).tolist():
            own = beside(experts == expert, rows)
            results[own] = rows[own] @ decode(matrices[expert]).T
            results[own] += 0 if bias is None else decode(bias[expert])
        return results

    def summed(hidden: Any) -> Any:
        terms = beside(np.zeros((*ids.shape, x.shape[1])), hidden)
        terms[beside(tokens, hidden), beside(choices, hidden)] = project(hidden, "down")
        return (
            library_of(terms)
            .where(beside(ids >= 0, terms)[..., None], terms * weights[..., None], 0)
            .sum(1)
        )

    features = project(quantized(x)[::step][beside(tokens, x)], "up")
    hidden = activated(features, arguments.get("activation", "swiglu"))
    exact, limit = summed(quantized(hidden)), max(4 * one_rounding(1, dtype), 1e-5)
    if format is not None:
        limit += relative_error(summed(hidden), exact)
    return {"relative": Error(relative_error(out[::step], exact), limit)}


def route(tokens: int, experts: int, choices: int) -> NDArray[np.int64]:
    """Each token's experts. With torch, these are the routes on which the peers were timed."""
    if torch := find_torch():
        scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0)).numpy()
    else:
        scores = np.random.default_rng(0).random((tokens, experts))
    return np.asarray((-scores).argsort(-1)[:, :choices])


def _operand(
    machine: Machine, shape: tuple[int, ...], kind: str, seed: int, gain: float = 1
) -> Any:
    dtype = kind if kind in DTYPES else "bfloat16"
    values = cast(machine.randn(shape, dtype, seed) * gain, dtype)
    if kind in DTYPES:
        return values
    tensor = tt.quantize(values, kind)
    if kind != "nvfp4" or len(shape) < 3:
        return tensor
    scales = beside(np.linspace(0.5, 2, shape[0], dtype=np.float32), values) * tensor.global_scale
    return tt.BlockScaled(tensor.data, tensor.scales, kind, global_scale=scales)


def _weights(
    machine: Machine, shape: tuple[int, int, int], kind: str, layout: str, seed: int
) -> Any:
    experts, n, k = shape
    if layout == "transposed":
        return _operand(machine, (experts, k, n), kind, seed, k**-0.5).swapaxes(1, 2)
    weights = _operand(machine, shape, kind, seed, k**-0.5)
    if layout == "prepared":
        return weights._repacked()
    return weights.to_swizzled() if layout == "swizzled" else weights


class _ExpertsCase(ABC):
    has_baseline = False

    @abstractmethod
    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Seeded and random."""

    @abstractmethod
    def run(self, arguments: dict[str, Any]) -> Any: ...

    @abstractmethod
    def plan(self, arguments: dict[str, Any]) -> tt.Plan: ...

    @abstractmethod
    def errors(self, arguments: dict[str, Any], out: Any) -> Errors: ...

    def call(self, machine: Machine) -> None:
        self.run(self.arguments(machine))

    def check(self, machine: Machine) -> list[Outcome]:
        arguments = self.arguments(machine)

        def outcome() -> Outcome:
            out, again = self.run(arguments), self.run(arguments)
            return Outcome.of(
                self, self.plan(arguments), self.errors(arguments, out), same(out, again)
            )

        return machine.per_cluster_setting(outcome)


@dataclass(frozen=True)
class GroupedCase(_ExpertsCase):
    counts: tuple[int, ...]  # of each expert's rows
    n: int
    k: int
    a: str = "bfloat16"  # a format or a dtype
    b: str = "bfloat16"
    layout: str = ""  # of the weights: "prepared", "swizzled" or "transposed"
    bias: str | None = None  # its dtype
    out_dtype: str = "bfloat16"
    gap: int = 0  # rows before the first expert, and after the last
    fast: bool = False
    name: str = ""

    def __str__(self) -> str:
        return describe(
            self.name,
            f"{sum(self.counts)}x{self.n}x{self.k} in {len(self.counts)} experts",
            f"{self.a} by {self.b}",
            self.layout,
            "" if self.out_dtype == "bfloat16" else f"to {self.out_dtype}",
            f"bias({self.bias})" if self.bias else "",
            "fast" if self.fast else "",
        )

    def arguments(self, machine: Machine) -> dict[str, Any]:
        experts = len(self.counts)
        return {
            "a": _operand(machine, (sum(self.counts) + 2 * self.gap, self.k), self.a, 0),
            "b": _weights(machine, (experts, self.n, self.k), self.b, self.layout, 1),
            "offsets": machine.place(np.cumsum([self.gap, *self.counts], dtype=np.int32)),
            "bias": machine.randn((experts, self.n), self.bias, 2) if self.bias else None,
            "out_dtype": machine.dtype(self.out_dtype),
            "fast": self.fast,
        }

    def run(self, arguments: dict[str, Any]) -> Any:
        return tt.grouped_mm(**arguments)

    def plan(self, arguments: dict[str, Any]) -> tt.Plan:
        return tt.explain(tt.grouped_mm, **arguments)

    def errors(self, arguments: dict[str, Any], out: Any) -> Errors:
        return grouped_errors(arguments, out)

    def measure(self, bench: Bench) -> Result:
        arguments, experts = self.arguments(bench.machine), len(self.counts)
        out = self.run(arguments)
        errors = grouped_errors(arguments, out, max(experts // _CHECKED_EXPERTS, 1))
        require_right(self, errors)
        a, b = arguments["a"], arguments["b"]
        read = stored_bytes(b) // experts * int(np.count_nonzero(self.counts))
        seconds = bench.time_rotating(lambda b: self.run(arguments | {"b": b}), b, read=read)
        cost = Cost(2 * sum(self.counts) * self.n * self.k, read + stored_bytes(a) + out.nbytes)
        rate = FP8_RATE if (_is_fp8(a) or self.fast) and bench.machine.on_gpu else 1
        error = errors.get("relative", errors["outside"]).found
        return bench.result(self, self.plan(arguments), error, seconds, cost, rate)


@dataclass(frozen=True)
class WeightGradientCase(_ExpertsCase):
    counts: tuple[int, ...]
    n: int
    k: int
    dtype: str = "bfloat16"
    out_dtype: str = "float32"

    def __str__(self) -> str:
        size = f"{sum(self.counts)}x{self.n}x{self.k} in {len(self.counts)} experts"
        return f"weight gradient {size} {self.dtype} to {self.out_dtype}"

    def arguments(self, machine: Machine) -> dict[str, Any]:
        rows = sum(self.counts) + 10
        return {
            "dout": machine.randn((rows, self.n), self.dtype, 0),
            "a": machine.randn((rows, self.k), self.dtype, 1),
            "offsets": machine.place(np.cumsum([5, *self.counts])),
            "out_dtype": machine.dtype(self.out_dtype),
        }

    def run(self, arguments: dict[str, Any]) -> Any:
        return backend_of("a", arguments["a"]).ops.grouped_mm_weight_gradient(**arguments)

    def plan(self, arguments: dict[str, Any]) -> tt.Plan:
        ops: Any = backend_of("a", arguments["a"]).direct
        plan: tt.Plan = ops.explain_grouped_mm_weight_gradient(**arguments)
        return plan

    def errors(self, arguments: dict[str, Any], out: Any) -> Errors:
        dout, a = arguments["dout"], arguments["a"]
        rows = [slice(*pair) for pair in pairwise(on_host(arguments["offsets"]).tolist())]
        return _worst(
            [
                ExpectedGemm({"a": dout[own].T, "b": a[own].T}).errors(db)
                for own, db in zip(rows, out, strict=True)
            ]
        )


@dataclass(frozen=True)
class MoeCase(_ExpertsCase):
    tokens: int
    experts: int
    choices: int
    width: int
    inner: int
    weights: str = "bfloat16"  # a format, or the dtype of x
    layout: str = ""
    activation: str = "swiglu"
    activation_format: str | None = None
    dtype: str = "bfloat16"
    biased: bool = False
    awkward: bool = False  # some choices are skipped, and some repeated
    name: str = ""

    def __str__(self) -> str:
        return describe(
            self.name,
            f"moe {self.tokens} tokens, {self.choices} of {self.experts}x{self.width}x{self.inner}",
            f"{self.activation_format or self.dtype} by {self.weights}",
            self.layout,
            self.activation,
            "bias" if self.biased else "",
        )

    def arguments(self, machine: Machine) -> dict[str, Any]:
        ids = route(self.tokens, self.experts, self.choices)
        if self.awkward:
            ids[::3, 0], ids[1::5, -1] = -1, ids[1::5, 0]
        up, down = (
            (self.experts, 2 * self.inner, self.width),
            (self.experts, self.width, self.inner),
        )
        return {
            "x": _operand(machine, (self.tokens, self.width), self.dtype, 0, gain=3),
            "up": _weights(machine, up, self.weights, self.layout, 1),
            "down": _weights(machine, down, self.weights, self.layout, 2),
            "expert_ids": machine.place(ids),
            "expert_weights": machine.randn(ids.shape, "float32", 3),
            "up_bias": machine.randn(up[:2], self.dtype, 4) if self.biased else None,
            "down_bias": machine.randn(down[:2], "float32", 5) if self.biased else None,
            "activation": self.activation,
            "activation_format": self.activation_format,
        }

    def run(self, arguments: dict[str, Any]) -> Any:
        return tt.moe(**arguments)

    def plan(self, arguments: dict[str, Any]) -> tt.Plan:
        return tt.explain(tt.moe, **arguments)

    def errors(self, arguments: dict[str, Any], out: Any) -> Errors:
        return moe_errors(arguments, out)

    def measure(self, bench: Bench) -> Result:
        arguments = self.arguments(bench.machine)
        errors = moe_errors(arguments, self.run(arguments), max(self.tokens // _CHECKED_EXPERTS, 1))
        require_right(self, errors)
        x, up, down = (arguments[name] for name in ("x", "up", "down"))
        hit = len(np.unique(on_host(arguments["expert_ids"])))
        read = (stored_bytes(up) + stored_bytes(down)) // self.experts * hit
        seconds = bench.time_rotating(
            lambda up, down: self.run(arguments | {"up": up, "down": down}), up, down, read=read
        )
        cost = Cost(6 * self.tokens * self.choices * self.width * self.inner, read + 2 * x.nbytes)
        rate = (
            FP8_RATE
            if self.activation_format in FLOAT_SCALED_FORMATS and bench.machine.on_gpu
            else 1
        )
        return bench.result(
            self, self.plan(arguments), errors["relative"].found, seconds, cost, rate
        )


def _operand_kinds() -> Iterator[tuple[str, str, str]]:
    """Activations, weights and their layout. Each needs kernels of its own."""
    for dtype, layout in product(ACTIVATION_DTYPES, ("", "transposed")):
        yield dtype, dtype, layout
    for format in FORMATS:
        yield "bfloat16", format, ""
        yield "float16", format, "swizzled"
        yield format, format, "prepared" if format in REPACKED_FORMATS else ""
    for format in REPACKED_FORMATS:
        yield "bfloat16", format, "prepared"
    for format in FLOAT_SCALED_FORMATS:
        yield "bfloat16", format, ""
        yield "fp8_1x128", format, ""
    yield "mxfp8", "bfloat16", ""


def cases(machine: Machine) -> list[_ExpertsCase]:
    """Between them they reach every kernel, and every width of an MMA."""
    few = (3, 0, 17, 1, 40, 0, 0, 70, 9)
    many = (*range(5, 260, 31), 0, 300, 2500) if machine.on_gpu else (0, 141, 70)
    found: list[_ExpertsCase] = []
    dtypes, activations = cycle(DTYPES), cycle(ACTIVATIONS)
    for (a, b, layout), counts in product(_operand_kinds(), (few, many)):
        case = GroupedCase(counts, 392, 416, a, b, layout, gap=7)
        found += [replace(case, bias=next(dtypes), out_dtype=next(dtypes)), replace(case, n=136)]
        dtype = a if a in DTYPES else "bfloat16"
        tokens = 19 if counts is few else 900 if machine.on_gpu else 100
        layer = partial(
            MoeCase, tokens, 7, 3, 160, weights=b, layout=layout, dtype=dtype, awkward=True
        )
        format = None if a in DTYPES else a
        found.append(layer(inner=256, activation_format=format, activation=next(activations)))
        found.append(
            layer(inner=96, activation_format=format, activation=next(activations), biased=True)
        )
    for a, b, layout in _operand_kinds():
        if b.endswith("fp4"):  # these have a tile for still fewer rows
            fewest = (*few, *[0] * 16)
            found.append(GroupedCase(fewest, 392, 672, a, b, layout, bias=next(dtypes), gap=7))
    for a, (n, k) in zip(MX_FORMATS, ((392, 416), (136, 640), (520, 96)), strict=True):
        case = GroupedCase(many, n, k, a, "mxfp4", "prepared", gap=7, fast=True)
        found += [case, replace(case, bias=next(dtypes), out_dtype=next(dtypes))]
    for dtype, counts in product(ACTIVATION_DTYPES, (few, many)):
        found += [WeightGradientCase(counts, 328, 136, dtype, each) for each in (dtype, "float32")]
    if machine.on_gpu:  # sums in several parts, and more experts than a CTA has threads
        found += [
            GroupedCase((5, 70), 136, 4384, b=b, out_dtype="float32") for b in ("bfloat16", "mxfp4")
        ]
        found.append(MoeCase(1500, 600, 4, 32, 16))
    return found
