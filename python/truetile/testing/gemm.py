"""The cases of scaled_mm, their reference and their peers."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product
from math import inf
from typing import Any, Literal

import ml_dtypes
import numpy as np

import truetile as tt
from truetile import _core
from truetile._config import settings
from truetile._formats import REPACKED_FORMATS
from truetile._ops.gemm import operands
from truetile.testing.accuracy import Error, Errors, Outcome, describe, one_rounding, require_right
from truetile.testing.arrays import DTYPES, FP8, as_torch, cast, largest, library_of, same
from truetile.testing.formats import FLOAT_SCALED_FORMATS, FORMATS, MX_FORMATS, decode
from truetile.testing.machine import Machine
from truetile.testing.quantize import row_step
from truetile.testing.timing import Bench, Cost, Result, try_peer

ACTIVATION_DTYPES = ("bfloat16", "float16")
ALPHA = -0.37
PAIRS = (
    *product(MX_FORMATS, MX_FORMATS),
    ("nvfp4", "nvfp4"),
    *product(ACTIVATION_DTYPES, FORMATS),
)
FP8_RATE = 2  # of the tensor cores, over that in 16 bits
FP4_RATE = 4
# For random data, and much tighter than the bounds that hold for every input.
EXACT_TOLERANCE = 1e-5
FAST_TOLERANCE = 3e-3


def _row_norms(matrix: Any) -> Any:
    return (matrix * matrix).sum(-1) ** 0.5


def relative_error(actual: Any, exact: Any) -> float:
    """In the Frobenius norm."""
    norm = library_of(exact).linalg.norm
    error, size = float(norm(cast(actual, "float64") - exact)), float(norm(exact))
    return error / size if size else 0.0 if error == 0 else inf


def _may_use_fp8(arguments: dict[str, Any]) -> bool:
    """Whether FP8 tensor cores may serve the call."""
    return (
        bool(arguments.get("fast")) or getattr(arguments["a"], "format", "") in FLOAT_SCALED_FORMATS
    )


class ExpectedGemm:
    """The reference for every `step`-th row of a call, counting back from the last."""

    def __init__(self, arguments: dict[str, Any], step: int = 1) -> None:
        self._fast = _may_use_fp8(arguments)
        a, b = decode(arguments["a"]), decode(arguments["b"])
        self._rows = slice((len(a) - 1) % step, None, step)
        bias = arguments.get("bias")
        alpha: Any = arguments.get("alpha")
        alpha = alpha.item() if hasattr(alpha, "item") else alpha
        a = a[self._rows] * (1 if alpha is None else alpha)
        self.exact = a @ b.T
        # What an element's error is measured against, as the element itself may cancel to nothing.
        # Folding errs in proportion to the largest values of two rows, wherever they lie.
        self._size = _row_norms(a)[:, None] * _row_norms(b) if self._fast else abs(a) @ abs(b).T
        if bias is not None:
            self.exact += decode(bias)
            self._size += abs(decode(bias))

    def errors(self, out: Any) -> Errors:
        """The error of the whole, and that of the worst element as a share of its allowance."""
        dtype = str(out.dtype).removeprefix("torch.")
        out = cast(out[self._rows], "float64")
        tolerance = FAST_TOLERANCE if self._fast else EXACT_TOLERANCE
        allowed = tolerance * self._size + one_rounding(1, dtype) * abs(self.exact)
        allowed += float(ml_dtypes.finfo(DTYPES[dtype]).smallest_subnormal)
        if dtype != "float32":
            # An error in the sum counts twice where it tips the rounding. This passes the fast
            # route's limit only where a few elements that round badly hold the whole norm.
            rounding = relative_error(cast(self.exact, dtype), self.exact)
            tolerance = max(tolerance, rounding + 2 * EXACT_TOLERANCE)
        return {
            "relative": Error(relative_error(out, self.exact), tolerance),
            "element": Error(largest((out - self.exact) / allowed), 1),
        }


@dataclass(frozen=True)
class GemmCase:
    m: int
    n: int
    k: int
    a: str = "mxfp8"  # a format, or the dtype of activations that are not quantised
    b: str = "mxfp8"
    swizzled: str = ""  # the operands whose scales are: "a", "b" or "ab"
    alpha: Literal["float", "tensor"] | None = None
    bias: str | None = None  # its dtype
    out_dtype: str = "bfloat16"
    fast: bool = False
    opposed: int = 0  # blocks are scaled by 2^+-this in turn, in opposite directions in a and b
    prepared: bool = False  # the weights
    has_baseline = False

    def __str__(self) -> str:
        return describe(
            f"{self.m}x{self.n}x{self.k} {self.a} by {self.b}",
            "prepared" if self.prepared else "",
            "" if self.out_dtype == "bfloat16" else f"to {self.out_dtype}",
            f"swizzled({self.swizzled})" if self.swizzled else "",
            f"alpha({self.alpha})" if self.alpha else "",
            f"bias({self.bias})" if self.bias else "",
            f"opposed({self.opposed})" if self.opposed else "",
            "fast" if self.fast else "",
        )

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Seeded random arguments for scaled_mm."""
        alpha = machine.place(np.array([ALPHA], np.float32)) if self.alpha == "tensor" else ALPHA
        return {
            "a": self._operand(machine, "a"),
            "b": self._operand(machine, "b"),
            "alpha": alpha if self.alpha else None,
            "bias": machine.randn((self.n,), self.bias, seed=2) if self.bias else None,
            "out_dtype": machine.dtype(self.out_dtype),
            "fast": self.fast,
        }

    def _operand(self, machine: Machine, name: str) -> Any:
        rows, kind, seed = (self.m, self.a, 0) if name == "a" else (self.n, self.b, 1)
        if kind in DTYPES:
            return machine.randn((rows, self.k), kind, seed)
        values = machine.randn((rows, self.k), "float32", seed)
        if self.opposed:
            exponents = self.opposed * (-1) ** (np.arange(self.k) // 32 + seed)
            values = values * machine.place(np.exp2(exponents).astype(np.float32))
        tensor = tt.quantize(values, kind, swizzled=name in self.swizzled)
        return tensor.prepare() if self.prepared and name == "b" else tensor

    def call(self, machine: Machine) -> None:
        arguments = self.arguments(machine)
        for dtype in {self.out_dtype, "float32"}:  # `measure` takes both
            tt.scaled_mm(**arguments | {"out_dtype": machine.dtype(dtype)})

    def check(self, machine: Machine) -> list[Outcome]:
        arguments = self.arguments(machine)
        expected = ExpectedGemm(arguments)

        def outcome() -> Outcome:
            out, again = tt.scaled_mm(**arguments), tt.scaled_mm(**arguments)
            # Asked afterwards, so that it names the fallback of a kernel that was disabled.
            plan = tt.explain(tt.scaled_mm, **arguments)
            found = Outcome.of(self, plan, expected.errors(out), same(out, again))
            return self._check_route(arguments, found, out) if self.fast else found

        return machine.per_cluster_setting(outcome)

    def _check_route(self, arguments: dict[str, Any], outcome: Outcome, out: Any) -> Outcome:
        """The device chooses the route, so only the bits show that the FP8 kernel was tried."""
        exact: dict[str, Any] = arguments | {"fast": False}
        folded = not same(out, tt.scaled_mm(**exact))
        plan, exact_plan = (tt.explain(tt.scaled_mm, **each) for each in (arguments, exact))
        may_fold = _kernels(plan) != _kernels(exact_plan) and not self.opposed
        # With fewer bits in the elements, both routes can be free of error.
        as_expected = folded == may_fold or (may_fold and (self.a, self.b) != ("mxfp8", "mxfp8"))
        details = outcome.details | {"folded": folded}
        return replace(outcome, passed=outcome.passed and as_expected, details=details)

    def measure(self, bench: Bench) -> Result:
        machine, arguments = bench.machine, self.arguments(bench.machine)
        out = tt.scaled_mm(**arguments)
        expected = ExpectedGemm(arguments, row_step(self.m))
        require_right(self, expected.errors(out))
        unrounded = tt.scaled_mm(**arguments | {"out_dtype": machine.dtype("float32")})
        error = expected.errors(unrounded)["relative"].found

        a, b = arguments["a"], arguments["b"]
        seconds = bench.time_rotating(partial(tt.scaled_mm, a, fast=self.fast), b)
        backend, left, right = operands(a, b)
        cost = backend.direct.scaled_mm_cost(a=left, b=right, out_dtype=out.dtype)
        plan = tt.explain(tt.scaled_mm, **arguments)
        rate = FP8_RATE if _may_use_fp8(arguments) and machine.on_gpu else 1
        if str(plan.kernel).startswith(("sm100_", "cublaslt_")):
            rate = FP4_RATE if self.b.endswith("fp4") else FP8_RATE
        result = bench.result(self, plan, error, seconds, Cost(cost.flops, cost.bytes), rate)
        for name in bench.chosen_peers(GEMM_PEERS):
            dtype, prepare = GEMM_PEERS[name]
            a, b = (
                cast(as_torch(machine.randn((rows, self.k), "bfloat16", seed)), dtype)
                for seed, rows in enumerate((self.m, self.n))
            )
            with bench.running(name, self):
                if peer := try_peer(name, partial(prepare, a, b), b):
                    result.peers_us[name] = bench.peer_us((name, self.m, self.n, self.k), peer, b)
        return result


def _kernels(plan: tt.Plan) -> set[str | None]:
    return {plan.kernel, *plan.helpers}


def _plain_fp8(a: Any, b: Any) -> Any:
    import torch

    one = torch.ones((), device=a.device)
    return lambda weights: torch._scaled_mm(a, weights.T, one, one, out_dtype=torch.bfloat16)


def _deep_gemm(a: Any, b: Any) -> Any:
    """With its own scales, all 1: one for 128 values of `a`, and one for 128 x 128 of `b`."""
    import torch

    deep_gemm = importlib.import_module("deep_gemm")
    (m, k), n = a.shape, len(b)
    # Contiguous along M in aligned columns, or every call would transpose them.
    a_scales = torch.ones(-(-k // 128), m + -m % 4, device=a.device).T[:m]
    b_scales = torch.ones(-(-n // 128), -(-k // 128), device=a.device)
    out = torch.empty(m, n, dtype=torch.bfloat16, device=a.device)
    return lambda weights: deep_gemm.fp8_gemm_nt((a, a_scales), (weights, b_scales), out)


# The dtype of each one's operands, and what makes from them a function of the weights.
GEMM_PEERS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "bf16": ("bfloat16", lambda a, b: lambda weights: a @ weights.T),
    "fp8": (FP8, _plain_fp8),
    "deepgemm": (FP8, _deep_gemm),
}


# One for each height of tile, filling it in part.
_TOKENS = (5, 13, 29, 50, 127, 250)


def _tile_cases(on_gpu: bool) -> Iterator[GemmCase]:
    """So few tiles that K is split, and more tiles than multiprocessors."""
    shapes = [(m, 331, 2080) for m in _TOKENS]
    if on_gpu:
        shapes += [(m, 35_000, 288) for m in _TOKENS]
        shapes += [(127, 33_000, 1184), (8352, 1536, 2880), (4100, 4090, 416)]
        shapes.append((50, 2500, 288))  # the portable tile of 64, with few multiprocessors
        shapes += [(5, 40, 70_016), (4100, 1500, 4384)]  # sums in three parts
    layouts = cycle(("", "ab", "b"))
    # Neighbours need different kernels, so that threads do not wait for each other's compilation.
    for shape, format in product(shapes, FORMATS):
        yield GemmCase(*shape, format, format, next(layouts), out_dtype="float32")


def _weight_cases(on_gpu: bool) -> Iterator[GemmCase]:
    """Plain and prepared weights, and those with float32 scales, each have tiles of their own."""
    shapes = [(5, 331, 2080), (141, 200, 672)]
    if on_gpu:
        # A tile is chosen for certain where it makes exactly one wave.
        sms = _core.gpus()[0].multiprocessors
        shapes += [(tokens - 3, 128 * sms - 40, 1184) for tokens in (16, 80, *range(32, 257, 32))]
        shapes += [(125, features * sms - 40, 672) for features in (64, 192, 256)]
        shapes += [(50, 2500, 288), (4100, 4090, 416)]
        for tokens, format in product((96, 160, 192), REPACKED_FORMATS):
            yield GemmCase(tokens - 3, 192 * sms - 40, 1184, "bfloat16", format, prepared=True)
    scaled = cycle(FLOAT_SCALED_FORMATS)
    for shape in shapes:
        case = GemmCase(*shape, "bfloat16")
        for format in FORMATS:
            yield replace(case, b=format)
            if on_gpu and format in REPACKED_FORMATS:
                yield replace(case, b=format, prepared=True)
        yield replace(case, b=next(scaled))
        yield replace(case, a="fp8_1x128", b="fp8_1x128")
        yield replace(case, a=next(scaled), b="fp8_128x128")
        yield replace(case, a="fp8_1x128", b="fp8_rowwise", alpha="tensor", bias="float32")


def _option_cases() -> Iterator[GemmCase]:
    for (a, b), (m, n, k) in product(PAIRS, ((3, 200, 672), (141, 77, 160))):
        case = GemmCase(m, n, k, a, b, out_dtype="float32")
        yield replace(case, swizzled="a", alpha="float", bias="float32")
        yield replace(case, swizzled="b", alpha="tensor")
    for out_dtype, bias, (m, n) in product(DTYPES, DTYPES, ((7, 129), (300, 264))):
        yield GemmCase(m, n, 1056, "bfloat16", alpha="tensor", bias=bias, out_dtype=out_dtype)
    # K ends in half a block, and N in a single row.
    for a, swizzled, (m, n, k) in product(
        ("mxfp8", *ACTIVATION_DTYPES), ("", "ab"), ((1, 256, 464), (130, 1, 16))
    ):
        yield GemmCase(m, n, k, a, swizzled=swizzled, out_dtype="float32")


def _fast_cases(on_gpu: bool) -> Iterator[GemmCase]:
    case = GemmCase(*((4100, 3990, 4128) if on_gpu else (70, 90, 288)), fast=True)
    for a, b in product(MX_FORMATS, MX_FORMATS):
        yield replace(case, a=a, b=b, swizzled="ab" if a == b else "")
    for out_dtype in DTYPES:
        yield replace(case, k=case.k - 16, alpha="tensor", bias=out_dtype, out_dtype=out_dtype)
    yield replace(case, opposed=12)
    if on_gpu:
        yield from (replace(case, b=b, prepared=True) for b in ("mxfp8", "mxfp4"))
        yield GemmCase(8352, 1536, 2880, fast=True)


def _cublas_lt_cases() -> Iterator[GemmCase]:
    """Every pair that it takes, with each result and the bias that goes with it."""
    pairs = (("mxfp8", "mxfp8"), ("mxfp8", "mxfp8_e5m2"), ("mxfp8_e5m2", "mxfp8"), ("nvfp4",) * 2)
    for (a, b), out_dtype in product(pairs, DTYPES):
        case = GemmCase(141, 200, 416, a, b, out_dtype=out_dtype)
        bias = "float16" if out_dtype == "float16" else "bfloat16"
        yield replace(case, swizzled="a", alpha="float")
        yield replace(case, swizzled="b", alpha="tensor", bias=bias)


def may_use_cublas_lt() -> bool:
    """On this machine's GPU, under the current settings."""
    kernels = _core.gpu_kernel_names(0)
    return "prepare_cublas_lt" in kernels and _core.kernels_setting(settings.get()) != "portable"


def cases(machine: Machine) -> list[GemmCase]:
    """Between them they reach every kernel."""
    on_gpu = machine.on_gpu
    return [
        *_tile_cases(on_gpu),
        *_weight_cases(on_gpu),
        *_option_cases(),
        *_fast_cases(on_gpu),
        *_cublas_lt_cases(),
    ]
