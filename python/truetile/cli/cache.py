"""Show or clear the kernel cache."""

import argparse

from truetile import _core
from truetile.cli.options import print_facts, utf8


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear", action="store_true", help="delete truetile's own files, and no others"
    )
    parser.add_argument("--folder", type=utf8, help="such as a warmed folder; by default the cache")


def run(options: argparse.Namespace) -> int:
    found = (_core.clear_cache if options.clear else _core.cache_contents)(options.folder)
    facts = {"folder": found.folder}
    if found.warmed_by is not None:
        facts["warmed by"] = f"NVRTC {found.warmed_by}"
    facts["deleted" if options.clear else "holds"] = (
        f"{found.kernels} kernels and {found.verdicts} verdicts; "
        f"{found.files} files, {found.bytes / 2**20:.1f} MiB"
    )
    if found.other_files:
        facts["not truetile's"] = f"{found.other_files} files or folders, left alone"
    print_facts(facts)
    return 0
