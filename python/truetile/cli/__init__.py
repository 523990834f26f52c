"""The `truetile` command."""

import argparse
import sys
from collections.abc import Sequence

import truetile as tt
from truetile.cli import bench, cache, demo, info, verify, warm

COMMANDS = {
    "info": info,
    "demo": demo,
    "verify": verify,
    "bench": bench,
    "warm": warm,
    "cache": cache,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="truetile", description=tt.__doc__)
    parser.add_argument("--version", action="version", version=f"truetile {tt.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_options(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(argv)
    try:
        return int(COMMANDS[options.command].run(options))
    except (tt.Error, OSError, MemoryError) as error:
        print(f"truetile: {error}", file=sys.stderr)
        return 1
