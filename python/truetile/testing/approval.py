"""Whether the sm100 family serves by default: only for jobs that it does right and faster."""

from collections.abc import Collection
from dataclasses import replace
from itertools import product
from typing import Any, Literal

import truetile as tt
from truetile import _core
from truetile.testing.attention import Case
from truetile.testing.gemm import GemmCase
from truetile.testing.machine import Machine
from truetile.testing.mla import MlaCase
from truetile.testing.timing import Bench, Ceilings, TimedCase, time_on_gpu
from truetile.testing.verify import OPERATIONS, choose_families

_TRAINING = (
    Case(4, 4096, 4096, 16, 16, 128, 128),
    Case(16, 1024, 1024, 32, 8, 128, 128, causal=True),
    Case(2, 8192, 8192, 16, 16, 192, 128, causal=True, window=(1024, None)),
)
_GEMMS = product(((4096, 4096, 4096), (16, 7168, 7168)), ("mxfp8", "mxfp4", "nvfp4"))

TIMED_CASES: dict[str, list[TimedCase]] = {
    "attention_forward": [*_TRAINING, Case(4, 4096, 4096, 32, 32, 64, 64, causal=True)],
    "attention_backward": [replace(case, backward=True) for case in _TRAINING],
    "mla_decode": [MlaCase().decode([4096] * 128), MlaCase(heads=16).decode([8192] * 8)],
    "gemm": [GemmCase(*shape, format, format) for shape, format in _GEMMS],
}

Kernels = Literal["auto", "portable", "blackwell"]


def record(approvals: dict[str, bool]) -> None:
    for job, approved in approvals.items():
        _core.approve(0, job, approved)


def withdraw(
    machine: Machine, operations: Collection[str], families: Collection[str] | None
) -> list[str]:
    """The jobs that a run of `verify` decides anew. A run that fails or dies leaves them off."""
    if "sm100" not in choose_families(machine, families):
        return []
    jobs = [job for name in operations for job in OPERATIONS[name].jobs]
    record(dict.fromkeys(jobs, False))
    return jobs


def compare(bench: Bench, case: TimedCase, before: Kernels, after: Kernels) -> dict[str, Any]:
    """A case's kernel and time under two settings, or what was wrong with a result."""
    found: dict[str, Any] = {"case": str(case)}
    try:
        for when, kernels in (("before", before), ("after", after)):
            with tt.config(kernels=kernels, two_cta="auto", sm_margin=0, batch_invariant=False):
                result = case.measure(bench)
            found |= {f"kernel_{when}": result.kernel, f"us_{when}": round(result.us, 2)}
    except tt.Error as error:
        found["error"] = str(error)
    return found


def decide(machine: Machine, jobs: list[str], report: dict[str, Any]) -> dict[str, bool]:
    """Times each job whose kernels have all passed, and adds the times to the report."""
    unproven = " ".join(report["kernels_not_run"])
    proven = [job for job in jobs if report["passed"] and f"sm100_{job}" not in unproven]
    approvals = dict.fromkeys(jobs, False)
    if proven:
        bench = Bench(machine, time_on_gpu, Ceilings.measure(machine), peers=())
    for job in proven:
        timings = [compare(bench, case, "auto", "blackwell") for case in TIMED_CASES[job]]
        right = not any("error" in each for each in timings)
        approvals[job] = right and all(
            each["kernel_after"].startswith("sm100_") and each["us_after"] < each["us_before"]
            for each in timings
        )
        report["passed"] &= right
        report.setdefault("timings", {})[job] = timings
    if not report["passed"]:  # the kernels share so much that one wrong result counts against all
        approvals = dict.fromkeys(jobs, False)
    if jobs:
        report["approvals"] = approvals
    return approvals


def describe_approvals(approvals: dict[str, bool]) -> str:
    approved, waiting = ([job for job in approvals if approvals[job] == each] for each in (1, 0))
    words = [f"approved for {', '.join(approved)}"] if approved else []
    if waiting:
        words.append(
            f"not approved for {', '.join(waiting)}. `truetile verify` approves what it finds "
            "right and faster here, and TRUETILE_KERNELS=blackwell uses the family regardless"
        )
    return "; ".join(words)
