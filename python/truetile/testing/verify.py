"""Running every operation's cases, and the report."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any, Literal, Protocol

from tqdm import tqdm

import truetile as tt
from truetile import _core
from truetile.testing import (
    attention,
    eight_bits,
    experts,
    gemm,
    indexer,
    kvcache,
    masks,
    merge,
    mla,
    paged,
    quantize,
    sparse,
)
from truetile.testing.accuracy import Outcome
from truetile.testing.machine import Found, Machine, in_threads

# Each with the value of `kernels` under which it serves.
FAMILIES: dict[str, Literal["auto", "portable", "blackwell"]] = {
    "sm100": "blackwell",
    "sm90": "auto",
    "portable": "portable",
}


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
    jobs: tuple[str, ...] = ()  # that the sm100 family does for it


OPERATIONS = {
    "attention": Operation(
        lambda machine: [*attention.cases(machine), *merge.cases(machine)],
        has_clusters=True,
        jobs=("attention_forward", "attention_backward"),
    ),
    "masked_attention": Operation(masks.cases),
    "paged_attention": Operation(paged.cases),
    "kvcache_attention": Operation(kvcache.cases),
    "quantized_attention": Operation(eight_bits.cases, has_clusters=True),
    "append_kv": Operation(kvcache.append_cases, has_families=False),
    "mla_decode": Operation(mla.cases, has_clusters=True, jobs=("mla_decode",)),
    "sparse_attention": Operation(sparse.cases),
    "append_latent": Operation(sparse.append_cases, has_families=False),
    "select_keys": Operation(indexer.cases),
    "quantize": Operation(quantize.cases, has_families=False),
    "scaled_mm": Operation(gemm.cases, has_clusters=True, jobs=("gemm",)),
    "experts": Operation(experts.cases, has_clusters=True),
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

    for name, operation in OPERATIONS.items():
        serving = [family for family in families or ["cpu"] if family != "sm100" or operation.jobs]
        for family in (
            serving[: None if operation.has_families else 1] if name in operations else ()
        ):
            with tt.config(kernels=FAMILIES.get(family)):
                run(operation)
    # cuBLASLt stands before the portable family, but is optional, and so in no family's count.
    if "portable" in families and "scaled_mm" in operations and gemm.may_use_cublas_lt():
        with tt.config(kernels="auto"):
            run(OPERATIONS["scaled_mm"])
    return found


def kernels_of(machine: Machine, families: list[str]) -> set[str]:
    if not machine.on_gpu:
        return {_core.cpu_kernel()}
    portable = set(_core.gpu_kernel_names(0, "portable"))
    others = set(_core.gpu_kernel_names(0)) - portable
    sm100 = {name for name in others if name.startswith("sm100_")}
    by_family = {"sm100": sm100, "sm90": others, "portable": portable}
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
