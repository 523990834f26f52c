"""The cases of merge_attention, their reference and their check."""

from dataclasses import dataclass
from math import inf
from typing import Any

import truetile as tt
from truetile.testing.accuracy import Error, Outcome, distance, error_limit, lse_limit
from truetile.testing.arrays import as_torch, cast, find_torch, join, library_of, same, store
from truetile.testing.attention_reference import softmax
from truetile.testing.machine import Machine


@dataclass(frozen=True)
class MergeCase:
    parts: int
    shape: tuple[int, ...]  # of one output, dense or packed
    dtype: str

    def __str__(self) -> str:
        return f"merge {self.parts} of {'x'.join(map(str, self.shape))} {self.dtype}"

    def inputs(self, machine: Machine) -> dict[str, Any]:
        """The parts lie along the first axis of outs and lses."""
        *batch, rows, heads, _ = self.shape
        lses = 3 * machine.randn((self.parts, *batch, heads, rows), "float32", seed=1)
        lses[0, ..., :9] = lses[..., :2] = -inf  # rows that lack a part, and rows that lack all
        return {
            "outs": machine.randn((self.parts, *self.shape), self.dtype, seed=0),
            "lses": lses,
            "dout": machine.randn(self.shape, self.dtype, seed=2),
            "dlse": machine.randn(lses.shape[1:], "float32", seed=3),
        }

    def call(self, machine: Machine) -> object:
        return _compute(self.inputs(machine))

    def check(self, machine: Machine) -> list[Outcome]:
        inputs = self.inputs(machine)
        if find_torch() is not None:
            inputs = {name: as_torch(array) for name, array in inputs.items()}
        results, again = _compute(inputs), _compute(inputs)
        exact, plain = _reference(inputs, "float64"), _reference(inputs, self.dtype)

        def error(name: str) -> Error:
            ours, wanted, rounded = (join([found[name]]) for found in (results, exact, plain))
            limit = lse_limit(wanted) if name == "lse" else error_limit(rounded, wanted, self.dtype)
            return Error(distance(ours, wanted), limit)

        def outcome(kernel: str, *names: str) -> Outcome:
            repeatable = all(same(results[name], again[name]) for name in names)
            return Outcome.of(self, [kernel], {name: error(name) for name in names}, repeatable)

        backward = [outcome("merge_backward", "douts", "dlses")] if "douts" in results else []
        return [outcome("merge", "out", "lse"), *backward]


def _compute(inputs: dict[str, Any]) -> dict[str, Any]:
    """The gradients come from autograd, so they are left out where there is no torch."""
    if (torch := find_torch()) is None:
        out, lse = tt.merge_attention(list(inputs["outs"]), list(inputs["lses"]))
        return {"out": out, "lse": lse}
    leaves = [as_torch(inputs[name]).detach().requires_grad_() for name in ("outs", "lses")]
    out, lse = tt.merge_attention(*map(list, leaves))
    arriving = [as_torch(inputs[name]) for name in ("dout", "dlse")]
    douts, dlses = torch.autograd.grad((out, lse), leaves, arriving)
    return {"out": out.detach(), "lse": lse.detach(), "douts": douts, "dlses": dlses}


def _reference(inputs: dict[str, Any], dtype: str) -> dict[str, Any]:
    library = library_of(inputs["outs"])
    outs, dout = store(inputs["outs"], dtype), store(inputs["dout"], dtype)
    lses = library.moveaxis(cast(inputs["lses"], "float64"), 0, -1)
    weights, _, lse = softmax(lses, library.full_like(lses[..., :1], -inf))
    weights = store(library.moveaxis(weights, -1, 0), dtype)
    by_row = weights.swapaxes(-1, -2)[..., None]
    dweights = store((dout * outs).sum(-1), dtype).swapaxes(-1, -2)
    return {
        "out": store((by_row * outs).sum(0), dtype),
        "lse": lse,
        "douts": store(by_row * dout, dtype),
        "dlses": weights * (dweights - (weights * dweights).sum(0) + inputs["dlse"]),
    }


def cases(machine: Machine) -> list[MergeCase]:
    shapes = {2: (2, 77, 3, 128), 5: (301, 4, 40), 3: (1, 33, 2, 256)}
    return [MergeCase(*each, dtype) for dtype in machine.dtypes for each in shapes.items()]
