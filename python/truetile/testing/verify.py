"""Running every operation's cases, and the report."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any, Protocol

from tqdm import tqdm

import truetile as tt
from truetile import _core
from truetile.testing import attention, gemm, kvcache, merge, mla, paged, quantize
from truetile.testing.accuracy import Outcome
from truetile.testing.machine import Found, Machine, in_threads

FAMILIES = ("sm90", "portable")


class CheckedCase(Protocol):
    def call(self, machine: Machine) -> object:
        """Launch its kernels, and look at no result."""

    def check(self, machine: Machine) -> Iterable[Outcome]:
        """Compare its results with the reference, and with those of a second run."""


@dataclass(frozen=True)
class Operation:
    cases: Callable[[Machine], Iterable[CheckedCase]]
    has_clusters: bool = False  # the setting `two_cta` changes its kernels
    has_families: bool = True  # otherwise every family runs the same kernels


OPERATIONS = {
    "attention": Operation(
        lambda machine: [*attention.cases(machine), *merge.cases(machine)], has_clusters=True
    ),
    "paged_attention": Operation(paged.cases),
    "kvcache_attention": Operation(kvcache.cases),
    "append_kv": Operation(kvcache.append_cases, has_families=False),
    "mla_decode": Operation(mla.cases, has_clusters=True),
    "quantize": Operation(quantize.cases, has_families=False),
    "scaled_mm": Operation(gemm.cases, has_clusters=True),
}


def _check(machine: Machine, _: Operation, case: CheckedCase) -> Iterable[Outcome]:
    try:
        return case.check(machine)
    except tt.Error as error:
        return [Outcome(str(case), "none", False, {"error": str(error)})]


def _call(machine: Machine, operation: Operation, case: CheckedCase) -> list[CheckedCase]:
    if operation.has_clusters:
        machine.per_cluster_setting(partial(case.call, machine))
    else:
        case.call(machine)
    return [case]


def choose_families(machine: Machine, wanted: Collection[str] | None) -> list[str]:
    """By default, all that may serve."""
    usable = machine.families
    for family in wanted or ():
        if family not in usable:
            raise tt.InvalidArgument(
                f"families has {family!r}; this machine and its settings allow "
                + (", ".join(map(repr, usable)) or "only the CPU back end")
            )
    return [family for family in usable if wanted is None or family in wanted]


def _run(
    machine: Machine,
    families: list[str],
    operations: Collection[str],
    work: Callable[[Machine, Operation, CheckedCase], Iterable[Found]],
) -> list[Found]:
    """All that `work` finds for each case of these operations, in each family."""
    found: list[Found] = []

    def run(operation: Operation) -> None:
        cases = list(operation.cases(machine))
        # Threads, because on a GPU most of the time goes into compiling.
        done = (in_threads if machine.on_gpu else map)(partial(work, machine, operation), cases)
        for each in tqdm(done, total=len(cases), unit="case", leave=False, disable=None):
            found.extend(each)

    for index, family in enumerate(families or ["cpu"]):
        with tt.config(kernels="portable" if family == "portable" else None):
            for name, operation in OPERATIONS.items():
                if name in operations and (index == 0 or operation.has_families):
                    run(operation)
    # cuBLASLt stands before the portable family, but is optional, and so in no family's count.
    if families and "scaled_mm" in operations and gemm.may_use_cublas_lt():
        run(OPERATIONS["scaled_mm"])
    return found


def kernels_of(machine: Machine, families: list[str]) -> set[str]:
    if not machine.on_gpu:
        return {_core.cpu_kernel()}
    portable = set(_core.gpu_kernel_names(0, "portable"))
    by_family = {"portable": portable, "sm90": set(_core.gpu_kernel_names(0)) - portable}
    return {kernel for family in families for kernel in by_family[family]}


def call_all_cases(
    machine: Machine, operations: Collection[str], families: Collection[str] | None
) -> int:
    """Launch the kernels and nothing else, for a memory checker. Returns the number of cases."""
    called = _run(machine, choose_families(machine, families), operations, _call)
    machine.wait()
    return len(called)


def verify(
    machine: Machine,
    operations: Collection[str] = OPERATIONS,
    families: Collection[str] | None = None,
) -> dict[str, Any]:
    """The report. It passes if every case does and, in a full run, every kernel has served one."""
    facts = machine.describe()
    chosen = choose_families(machine, families)
    outcomes = _run(machine, chosen, operations, _check)
    kernels = kernels_of(machine, chosen)
    served = {kernel for outcome in outcomes for kernel in (outcome.kernel, *outcome.helpers)}
    unproven = sorted(kernels - served)
    failed = sum(not outcome.passed for outcome in outcomes)
    return {
        **facts,
        "date": datetime.now(timezone.utc).date().isoformat(),
        "families": chosen,
        "operations": [name for name in OPERATIONS if name in operations],
        "passed": not failed and not (unproven and set(operations) == set(OPERATIONS)),
        "kernels": len(kernels),
        "kernels_not_run": unproven,
        "cases_failed": failed,
        "cases": [outcome.as_json() for outcome in outcomes],
    }
