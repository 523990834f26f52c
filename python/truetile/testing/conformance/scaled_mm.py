"""The cases that between them reach every kernel of scaled_mm, and their check."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, product
from typing import Any

import truetile as tt
from truetile import _core
from truetile._config import settings
from truetile.testing.block_scaled_cases import ACTIVATION_DTYPES, FORMATS, MX_FORMATS, ProductCase
from truetile.testing.conformance.algebra import same
from truetile.testing.conformance.outcome import Outcome
from truetile.testing.conformance.product_accuracy import ExpectedProduct
from truetile.testing.machine import DTYPES, Machine

PAIRS = (
    *product(MX_FORMATS, MX_FORMATS),
    ("nvfp4", "nvfp4"),
    *product(ACTIVATION_DTYPES, FORMATS),
)

# One for each height of tile, filling it in part.
_TOKENS = (5, 13, 29, 50, 127, 250)


def _tile_cases(on_gpu: bool) -> Iterator[ProductCase]:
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
        yield ProductCase(*shape, format, format, next(layouts), out_dtype="float32")


def _option_cases() -> Iterator[ProductCase]:
    for (a, b), (m, n, k) in product(PAIRS, ((3, 200, 672), (141, 77, 160))):
        case = ProductCase(m, n, k, a, b, out_dtype="float32")
        yield replace(case, swizzled="a", alpha="float", bias="float32")
        yield replace(case, swizzled="b", alpha="tensor")
    for out_dtype, bias, (m, n) in product(DTYPES, DTYPES, ((7, 129), (300, 264))):
        yield ProductCase(m, n, 1056, "bfloat16", alpha="tensor", bias=bias, out_dtype=out_dtype)
    # K ends in half a block, and N in a single row.
    for a, swizzled, (m, n, k) in product(
        ("mxfp8", *ACTIVATION_DTYPES), ("", "ab"), ((1, 256, 464), (130, 1, 16))
    ):
        yield ProductCase(m, n, k, a, swizzled=swizzled, out_dtype="float32")


def _fast_cases(on_gpu: bool) -> Iterator[ProductCase]:
    case = ProductCase(*((4100, 3990, 4128) if on_gpu else (70, 90, 288)), fast=True)
    for a, b in product(MX_FORMATS, MX_FORMATS):
        yield replace(case, a=a, b=b, swizzled="ab" if a == b else "")
    for out_dtype in DTYPES:
        yield replace(case, k=case.k - 16, alpha="tensor", bias=out_dtype, out_dtype=out_dtype)
    yield replace(case, opposed=12)
    if on_gpu:
        yield ProductCase(8352, 1536, 2880, fast=True)


def _cublas_lt_cases() -> Iterator[ProductCase]:
    """Every pair that it takes, with each result and the bias that goes with it."""
    pairs = (("mxfp8", "mxfp8"), ("mxfp8", "mxfp8_e5m2"), ("mxfp8_e5m2", "mxfp8"), ("nvfp4",) * 2)
    for (a, b), out_dtype in product(pairs, DTYPES):
        case = ProductCase(141, 200, 416, a, b, out_dtype=out_dtype)
        bias = "float16" if out_dtype == "float16" else "bfloat16"
        yield replace(case, swizzled="a", alpha="float")
        yield replace(case, swizzled="b", alpha="tensor", bias=bias)


def may_use_cublas_lt() -> bool:
    """On this machine's GPU, under the current settings."""
    kernels = _core.gpu_kernel_names(0)
    return "prepare_cublas_lt" in kernels and not _core.is_portable(settings.get())


def product_cases(on_gpu: bool) -> list[ProductCase]:
    return [*_tile_cases(on_gpu), *_option_cases(), *_fast_cases(on_gpu), *_cublas_lt_cases()]


def compute(machine: Machine, case: ProductCase) -> None:
    arguments = case.arguments(machine)
    for two_cta in machine.cluster_settings:
        with tt.config(two_cta=two_cta):
            tt.scaled_mm(**arguments)


def _kernels(plan: tt.Plan) -> set[str | None]:
    return {plan.kernel, *plan.helpers}


def _check_route(
    case: ProductCase, arguments: dict[str, Any], outcome: Outcome, out: Any
) -> Outcome:
    """The device chooses the route, so only the bits show that the FP8 kernel has been tried."""
    exact: dict[str, Any] = arguments | {"fast": False}
    folded = not same(out, tt.scaled_mm(**exact))
    plan, exact_plan = (tt.explain(tt.scaled_mm, **each) for each in (arguments, exact))
    may_fold = _kernels(plan) != _kernels(exact_plan) and not case.opposed
    # With fewer bits in the elements, both routes can be free of error.
    as_expected = folded == may_fold or (may_fold and (case.a, case.b) != ("mxfp8", "mxfp8"))
    details = outcome.details | {"folded": folded}
    return replace(outcome, passed=outcome.passed and as_expected, details=details)


def check(machine: Machine, case: ProductCase) -> Iterator[Outcome]:
    arguments = case.arguments(machine)
    expected = ExpectedProduct(arguments)
    for two_cta in machine.cluster_settings:
        with tt.config(two_cta=two_cta):
            out, again = tt.scaled_mm(**arguments), tt.scaled_mm(**arguments)
            # Asked afterwards, so that it names the stand-in of a kernel that was disabled.
            plan = tt.explain(tt.scaled_mm, **arguments)
            errors, helpers = expected.errors(out), tuple(plan.helpers)
            outcome = Outcome.of(str(case), str(plan.kernel), errors, same(out, again), helpers)
            if case.fast:
                outcome = _check_route(case, arguments, outcome, out)
        yield outcome
