"""Options that several commands take."""

import argparse
import os


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("auto", "cuda", "cpu"),
        default="auto",
        help="auto takes the first GPU if it is supported",
    )


def utf8(value: str) -> str:
    """For the library, which takes UTF-8 whatever the locale has made of an argument."""
    try:
        return os.fsencode(value).decode("utf-8")
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{value!r} is not UTF-8") from None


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
