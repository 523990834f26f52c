"""Check every kernel on this machine against a float64 reference, and write a report."""

import argparse
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import truetile as tt
from truetile import _core
from truetile.cli.files import output_file, write_files
from truetile.cli.options import add_device, print_facts
from truetile.testing import approval
from truetile.testing.machine import Machine
from truetile.testing.verify import FAMILIES, OPERATIONS, call_all_cases, verify


def add_options(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument(
        "--only", nargs="+", choices=OPERATIONS, default=OPERATIONS, help="default: all of them"
    )
    parser.add_argument(
        "--families", nargs="+", choices=FAMILIES, help="default: all that may serve on this GPU"
    )
    outcome = parser.add_mutually_exclusive_group()
    outcome.add_argument(
        "--output", type=output_file, help="the JSON report; by default a new file in this folder"
    )
    outcome.add_argument(
        "--calls-only",
        action="store_true",
        help="run the cases with no reference and no report, as under compute-sanitizer",
    )


def _new_report_path(machine: Machine) -> Path:
    stem = "truetile-" + re.sub(r"\W+", "-", machine.name.lower()).strip("-")
    number = 1
    while True:
        path = Path(f"{stem}-{number}.json")
        with suppress(FileExistsError):
            path.touch(exist_ok=False)  # so that a run beside this one takes the next name
            return path
        number += 1


def as_text(report: dict[str, Any]) -> str:
    """JSON, with one case a line."""
    cases = ",\n".join(f"    {json.dumps(case)}" for case in report["cases"])
    outline = json.dumps(report | {"cases": "CASES"}, indent=2)
    return outline.replace('"CASES"', f"[\n{cases}\n  ]") + "\n"


def _coverage(machine: Machine, covered: list[str]) -> str:
    known = [family for family in FAMILIES if family != "sm100" or family in machine.families]
    left_out = [family for family in known if family not in covered]
    return f"{' and '.join(covered)} checked" + "".join(
        f"; {name} not checked" for name in left_out
    )


def run(options: argparse.Namespace) -> int:
    machine = Machine.choose(options.device)
    if options.calls_only:
        called = call_all_cases(machine, options.only, options.families)
        print_facts(machine.describe() | {"cases": f"{called} ran, unchecked"})
        return 0
    if options.output is None and not os.access(".", os.W_OK):
        raise tt.InvalidArgument("--output is needed, since this folder cannot be written")
    jobs = approval.withdraw(machine, options.only, options.families)
    report = verify(machine, options.only, options.families)
    approvals = approval.decide(machine, jobs, report)
    path = options.output or _new_report_path(machine)
    write_files([(path, as_text(report).encode("utf-8"))])
    for case in report["cases"]:
        if not case["passed"]:
            print("failed:", json.dumps(case))
    if set(options.only) == set(OPERATIONS):
        for kernel in report["kernels_not_run"]:
            print("not run:", kernel)
    cases, kernels = len(report["cases"]), report["kernels"]
    summary = {
        "cases": f"{cases - report['cases_failed']} of {cases} passed",
        "kernels": f"{kernels - len(report['kernels_not_run'])} of {kernels} ran",
        "report": str(path),
    }
    if machine.on_gpu:
        summary = {"families": _coverage(machine, report["families"])} | summary
    if approvals:
        approval.record(approvals)
        summary["sm100"] = approval.describe_approvals(_core.gpus()[0].approvals)
    print_facts(machine.describe() | summary)
    return 0 if report["passed"] else 1
