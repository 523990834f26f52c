"""Options that several commands take."""

import argparse
import os
from pathlib import Path


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("auto", "cuda", "cpu"),
        default="auto",
        help="auto takes the first GPU if it is supported",
    )


def output_file(value: str) -> Path:
    """Checked before the run, so that its results are not lost."""
    path = Path(value)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{value} is not a file that can be written")
    return path


def positive(value: str) -> int:
    if not value.isdecimal() or not 0 < int(value) < 2**63:
        raise argparse.ArgumentTypeError(f"{value} is not a positive 64-bit integer")
    return int(value)


def not_negative(value: str) -> int:
    if not value.isdecimal():
        raise argparse.ArgumentTypeError(f"{value} is neither 0 nor a positive integer")
    return int(value)


def print_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        print(f"{name + ':':{width}}{value}")
