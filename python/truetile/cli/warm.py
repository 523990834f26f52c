"""Compile kernels ahead of time for named architectures. This needs NVRTC but no GPU."""

import argparse
import shlex
import sys

from tqdm import tqdm

from truetile import _core
from truetile.cli.options import positive, print_facts, utf8
from truetile.testing.arrays import find_torch

_MOST_JOBS = 1024


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", nargs="+", type=utf8, required=True, help="such as sm_80 or sm_90"
    )
    parser.add_argument(
        "--output",
        type=utf8,
        metavar="FOLDER",
        help="a folder for TRUETILE_WARM_DIR; by default the kernels go to the cache",
    )
    parser.add_argument(
        "--only", nargs="+", choices=_core.warm_operations(), default=[], help="default: all"
    )
    parser.add_argument(
        "--match",
        nargs="+",
        default=[],
        type=utf8,
        metavar="TEXT",
        help="only the main kernels with one of these in their names, such as bf16_d128",
    )
    parser.add_argument(
        "--kernels",
        choices=("auto", "portable"),
        default="auto",
        help="auto takes every family that the architecture can run",
    )
    parser.add_argument(
        "--ptx", action="store_true", help="make PTX, for a later GPU with TRUETILE_ARCH set"
    )
    parser.add_argument("--jobs", type=positive, help="default: one for each core allowed")


def run(options: argparse.Namespace) -> int:
    if options.output is None:
        find_torch()  # a program that imports torch looks in the cache for its NVRTC's kernels
    with tqdm(unit="kernel", leave=False, disable=None) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        report = _core.warm(
            archs=options.arch,
            folder=options.output,
            operations=options.only,
            match=options.match,
            kernels=options.kernels,
            ptx=options.ptx,
            jobs=min(options.jobs or 0, _MOST_JOBS),
            progress=progress,
        )
    for failure in report.failures:
        print("failed:", failure, file=sys.stderr)
    facts = {
        "folder": report.folder,
        "compiler": f"NVRTC {report.compiler}",
        "kernels": f"{report.compiled} compiled, {report.already_there} already there, "
        f"{len(report.failures)} failed",
    }
    if options.output is not None:
        facts["to use it"] = f"set TRUETILE_WARM_DIR={shlex.quote(report.folder)}"
    print_facts(facts)
    return 1 if report.failures else 0
