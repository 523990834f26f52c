"""Running the conformance cases, and the report."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from itertools import product
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

import truetile as tt
from truetile import _core
from truetile._case import Case
from truetile._machine import Machine, as_float64
from truetile.conformance.cases import conformance_cases
from truetile.conformance.reference import measure_errors

TwoCta = Literal["on", "off"]


@dataclass(frozen=True)
class Outcome:
    case: str
    kernel: str
    passed: bool
    details: dict[str, Any]


def check(machine: Machine, case: Case, two_cta: TwoCta) -> Outcome:
    arguments = case.arguments(machine)
    with tt.config(two_cta=two_cta):
        try:
            out, lse = tt.attention(**arguments, return_lse=True)
            again = tt.attention(**arguments)
        except tt.Error as error:
            return Outcome(str(case), "none", False, {"error": str(error)})
        # Asked afterwards, so that it names the stand-in of a kernel that failed its self-check.
        kernel = str(tt.explain(tt.attention, **arguments).kernel)
    heads = product(range(case.batch), range(case.heads))
    errors = measure_errors(case, arguments, (out, lse), heads, np.arange(case.queries))
    repeatable = np.array_equal(as_float64(out), as_float64(again))
    details = {name: float(f"{value:.3g}") for name, value in asdict(errors).items()}
    return Outcome(
        str(case), kernel, errors.acceptable and repeatable, details | {"repeatable": repeatable}
    )


def check_gather(machine: Machine) -> Outcome:
    """A layout that TMA cannot address is copied, and must give the same bits."""
    case = Case(2, 77, 130, 4, 2, 64, 64)
    arguments = case.arguments(machine)
    expected = tt.attention(**arguments)
    arguments["k"] = arguments["k"].mT.contiguous().mT
    same = bool((tt.attention(**arguments) == expected).all())
    return Outcome(f"{case} transposed k", "gather", same, {})


def run_cases(machine: Machine) -> Iterator[Outcome]:
    dtypes = ("bfloat16", "float16") + (() if machine.on_gpu else ("float32",))
    settings: tuple[TwoCta, ...] = ("off", "on") if machine.on_gpu else ("off",)
    jobs = list(product(conformance_cases(dtypes), settings))
    # Threads, because most of the time goes into compiling.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) if machine.on_gpu else 1) as pool:
        outcomes = pool.map(lambda job: check(machine, *job), jobs)
        yield from tqdm(outcomes, total=len(jobs), unit="case", leave=False, disable=None)
    if machine.on_gpu:
        yield check_gather(machine)


def verify(machine: Machine) -> dict[str, Any]:
    """The report. It passes if every case does and every kernel has served one."""
    facts = machine.describe()
    outcomes = list(run_cases(machine))
    kernels = _core.kernel_names(facts["arch"]) if machine.on_gpu else [_core.cpu_kernel()]
    unproven = sorted(set(kernels) - {outcome.kernel for outcome in outcomes})
    failed = sum(not outcome.passed for outcome in outcomes)
    return {
        **facts,
        "date": datetime.now(timezone.utc).date().isoformat(),
        "passed": not failed and not unproven,
        "kernels": len(kernels),
        "kernels_not_run": unproven,
        "cases_failed": failed,
        "cases": [
            {"case": each.case, "kernel": each.kernel, "passed": each.passed, **each.details}
            for each in outcomes
        ],
    }
