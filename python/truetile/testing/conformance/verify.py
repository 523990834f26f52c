"""Running the conformance cases, and the report."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, TypeVar

from tqdm import tqdm

import truetile as tt
from truetile import _core
from truetile.testing.case import Case
from truetile.testing.conformance import (
    append_kv,
    calls,
    kvcache,
    merge,
    mla,
    paged,
    parts,
    quantize,
    scaled_mm,
)
from truetile.testing.conformance.accuracy import Expectation
from truetile.testing.conformance.algebra import same
from truetile.testing.conformance.cases import conformance_cases
from truetile.testing.conformance.mla_cases import mla_cases
from truetile.testing.conformance.outcome import Outcome
from truetile.testing.conformance.paged_cases import paged_cases
from truetile.testing.machine import Machine

OPERATIONS = (
    "attention",
    "paged_attention",
    "kvcache_attention",
    "append_kv",
    "mla_decode",
    "quantize",
    "scaled_mm",
)
FAMILIES = ("sm90", "portable")
# Every family runs the same kernels for these.
_COMMON = ("append_kv", "quantize")

AnyCase = TypeVar("AnyCase")
Found = TypeVar("Found")


@dataclass(frozen=True)
class Run:
    plan: tt.Plan
    results: dict[str, Any]
    repeatable: bool


def _dtypes(machine: Machine) -> tuple[str, ...]:
    return ("bfloat16", "float16") + (() if machine.on_gpu else ("float32",))


def _for_each(
    machine: Machine, cases: Iterable[AnyCase], work: Callable[[Machine, AnyCase], Found]
) -> Iterator[tuple[AnyCase, Found]]:
    cases = list(cases)
    context = copy_context()

    def job(case: AnyCase) -> Found:
        return context.copy().run(work, machine, case)  # a thread does not inherit tt.config

    # Threads, because on a GPU most of the time goes into compiling.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = zip(cases, pool.map(job, cases) if machine.on_gpu else map(job, cases), strict=True)
        yield from tqdm(found, total=len(cases), unit="case", leave=False, disable=None)


def _run(machine: Machine, case: Case) -> list[Run] | tt.Error:
    arguments, arriving = case.arguments(machine), case.arriving_gradients(machine)
    runs = []
    for two_cta in machine.cluster_settings:
        with tt.config(two_cta=two_cta):
            try:
                results, again = (calls.compute(case, arguments, arriving) for _ in range(2))
                # Asked afterwards, so that it names the stand-in of a kernel that was disabled.
                plan = calls.plan(case, arguments)
            except tt.Error as error:
                return error
        promised = results if case.deterministic else ("out", "lse")
        runs.append(Run(plan, results, all(same(results[name], again[name]) for name in promised)))
    return runs


def _judge(machine: Machine, case: Case, runs: list[Run]) -> Iterator[Outcome]:
    inputs = case.arguments(machine) | case.arriving_gradients(machine)
    expectation = Expectation(case, parts.whole(case), inputs)
    for run in runs:
        errors, helpers = expectation.errors(run.results), tuple(run.plan.helpers)
        yield Outcome.of(str(case), str(run.plan.kernel), errors, run.repeatable, helpers)


def check_gather(machine: Machine) -> Outcome:
    """A layout that TMA cannot address is copied, and must give the same bits."""
    case = Case(2, 77, 130, 4, 2, 64, 64)
    arguments = case.arguments(machine)
    expected = tt.attention(**arguments)
    arguments["k"] = arguments["k"].mT.contiguous().mT
    return Outcome(f"{case} transposed k", "gather", same(tt.attention(**arguments), expected))


def _check_all(
    machine: Machine,
    cases: Iterable[AnyCase],
    check: Callable[[Machine, AnyCase], Iterator[Outcome]],
) -> Iterator[Outcome]:
    def outcomes_of(machine: Machine, case: AnyCase) -> list[Outcome]:
        try:
            return list(check(machine, case))
        except tt.Error as error:
            return [Outcome.refused(str(case), error)]

    for _, outcomes in _for_each(machine, cases, outcomes_of):
        yield from outcomes


def _check_attention(machine: Machine) -> Iterator[Outcome]:
    # The references are left to this one thread: many would only fight over the GIL.
    for case, runs in _for_each(machine, conformance_cases(_dtypes(machine)), _run):
        if isinstance(runs, tt.Error):
            yield Outcome.refused(str(case), runs)
        else:
            yield from _judge(machine, case, runs)
    for merge_case in merge.merge_cases(_dtypes(machine)):
        yield from merge.check(machine, merge_case)
    if machine.on_gpu:
        yield check_gather(machine)


def run_cases(machine: Machine, operations: Collection[str]) -> Iterator[Outcome]:
    if "attention" in operations:
        yield from _check_attention(machine)
    if "paged_attention" in operations:
        yield from _check_all(machine, paged_cases(_dtypes(machine)), paged.check)
    if "kvcache_attention" in operations:
        yield from _check_all(machine, kvcache.kvcache_cases(), kvcache.check)
    if "append_kv" in operations:
        yield from _check_all(machine, append_kv.append_cases(_dtypes(machine)), append_kv.check)
    if "mla_decode" in operations:
        yield from _check_all(machine, mla_cases(_dtypes(machine)), mla.check)
    if "quantize" in operations:
        yield from _check_all(machine, quantize.quantize_cases(), quantize.check)
    if "scaled_mm" in operations:
        yield from _check_all(machine, scaled_mm.product_cases(machine.on_gpu), scaled_mm.check)


def call_case(machine: Machine, case: Case) -> None:
    """Launch the kernels of a case and nothing else, for a memory checker to watch."""
    arguments, arriving = case.arguments(machine), case.arriving_gradients(machine)
    for two_cta in machine.cluster_settings:
        with tt.config(two_cta=two_cta):
            calls.compute(case, arguments, arriving)


def _call_cases(machine: Machine, operations: Collection[str]) -> int:
    def call(cases: Iterable[AnyCase], work: Callable[[Machine, AnyCase], object]) -> int:
        return sum(1 for _ in _for_each(machine, cases, work))

    count = 0
    if "attention" in operations:
        count += call(conformance_cases(_dtypes(machine)), call_case)
        for merge_case in merge.merge_cases(_dtypes(machine)):
            merge.compute(merge_case.inputs(machine))
            count += 1
        if machine.on_gpu:
            check_gather(machine)
            count += 1
    if "paged_attention" in operations:
        count += call(paged_cases(_dtypes(machine)), paged.call)
    if "kvcache_attention" in operations:
        count += call(kvcache.kvcache_cases(), kvcache.call)
    if "append_kv" in operations:
        count += call(append_kv.append_cases(_dtypes(machine)), append_kv.call)
    if "mla_decode" in operations:
        count += call(mla_cases(_dtypes(machine)), mla.call)
    if "quantize" in operations:
        count += call(quantize.quantize_cases(), quantize.compute)
    if "scaled_mm" in operations:
        count += call(scaled_mm.product_cases(machine.on_gpu), scaled_mm.compute)
    machine.wait()
    return count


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


def _by_family(
    families: list[str], operations: Collection[str], work: Callable[[Collection[str]], Found]
) -> Iterator[Found]:
    for index, family in enumerate(families or ["cpu"]):
        with tt.config(kernels="portable" if family == "portable" else None):
            found = work([name for name in operations if index == 0 or name not in _COMMON])
        yield found
    # cuBLASLt stands before the portable family, but is optional, and so in no family's count.
    if families and "scaled_mm" in operations and scaled_mm.may_use_cublas_lt():
        yield work(["scaled_mm"])


def kernels_of(machine: Machine, families: list[str]) -> set[str]:
    if not machine.on_gpu:
        return {_core.cpu_kernel()}
    portable = set(_core.gpu_kernel_names(0, "portable"))
    by_family = {"portable": portable, "sm90": set(_core.gpu_kernel_names(0)) - portable}
    return {kernel for family in families for kernel in by_family[family]}


def call_all_cases(
    machine: Machine,
    operations: Collection[str] = OPERATIONS,
    families: Collection[str] | None = None,
) -> int:
    """Returns how many there were."""
    chosen = choose_families(machine, families)
    return sum(_by_family(chosen, operations, lambda names: _call_cases(machine, names)))


def verify(
    machine: Machine,
    operations: Collection[str] = OPERATIONS,
    families: Collection[str] | None = None,
) -> dict[str, Any]:
    """The report. It passes if every case does and, in a full run, every kernel has served one."""
    facts = machine.describe()
    chosen = choose_families(machine, families)
    runs = _by_family(chosen, operations, lambda names: list(run_cases(machine, names)))
    outcomes = [outcome for run in runs for outcome in run]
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
