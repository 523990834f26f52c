"""The `truetile` command."""

import argparse
import io
import sys
from collections.abc import Sequence

import truetile as tt
from truetile.cli import bench, cache, demo, info, verify, warm


def _write_utf8() -> None:
    """Under any locale. A file's name that is not UTF-8 is printed as its own bytes."""
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)


def main(argv: Sequence[str] | None = None) -> int:
    _write_utf8()
    parser = argparse.ArgumentParser(prog="truetile", description=tt.__doc__)
    parser.add_argument("--version", action="version", version=f"truetile {tt.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (info, demo, verify, bench, warm, cache):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_options(command)
    try:
        options = parser.parse_args(argv)
        return int(options.run(options))
    except (tt.Error, OSError, MemoryError) as error:
        print(f"truetile: {error}", file=sys.stderr)
    except UnicodeDecodeError as error:  # the library takes folders from the environment as bytes
        print(f"truetile: {error.object!r} is not UTF-8", file=sys.stderr)
    return 1
