"""The files that `truetile bench` writes."""

import argparse
import os
import secrets
import sys
from collections.abc import Callable, Collection
from pathlib import Path

import truetile as tt
from truetile.cli.files import is_stream, output_file, require_distinct, write_files
from truetile.testing.bench import charts
from truetile.testing.bench.report import Report
from truetile.testing.bench.tables import as_csv, as_markdown

FORMS: dict[str, Callable[[Report], str]] = {
    "json": Report.as_json,
    "csv": lambda report: as_csv(report.suites),
    "markdown": as_markdown,
}
RESULTS = ("json", "csv")  # the forms that are kept when a run is cut short


def chart_path(value: str) -> Path:
    path = Path(value)
    if path.suffix in charts.SUFFIXES:
        return output_file(value)
    if path.suffix and not path.is_dir():
        endings = " or ".join(charts.SUFFIXES)
        raise argparse.ArgumentTypeError(f"{value} is no folder, and does not end in {endings}")
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise argparse.ArgumentTypeError(f"{value} is not a folder that can be written")
    return path


def _place_until_finished(path: Path) -> Path:
    """Part of a run never replaces what a file held before."""
    if not path.exists() or path.stat().st_size == 0:
        return path
    return path.with_stem(f"{path.stem}.partial-{secrets.token_hex(4)}")


class BenchFiles:
    def __init__(self, options: argparse.Namespace) -> None:
        self.inputs: list[Path] = options.load or []
        self.plot: Path | None = options.plot
        self.paths: dict[str, Path] = {f: getattr(options, f) for f in FORMS if getattr(options, f)}
        results = {form: path for form, path in self.paths.items() if form in RESULTS}
        self.streams = {form: path for form, path in results.items() if is_stream(path)}
        self.unfinished = {
            form: _place_until_finished(path)
            for form, path in results.items()
            if form not in self.streams
        }
        self.measured: Report | None = None

    def check(self, suites: Collection[str]) -> None:
        outputs = [(f"--{form}", path) for form, path in self.paths.items()]
        if self.plot:
            if not suites:
                raise tt.InvalidArgument("--plot has nothing to draw, since no suite has cases")
            files = [file for file, _ in charts.files(self.plot, suites)]
            for file in files:
                if file.is_dir() or (file.exists() and not os.access(file, os.W_OK)):
                    raise tt.InvalidArgument(f"--plot would write {file}, which cannot be written")
            new_folders = [folder for folder in files[0].parents if not folder.exists()]
            outputs += [("--plot", path) for path in (*new_folders, *files)]
        require_distinct([("--load", path) for path in self.inputs], outputs)

    def keep(self, report: Report) -> None:
        """What has been measured so far."""
        self.measured = report
        write_files(_contents(report, self.unfinished))

    def give_up(self) -> None:
        if self.measured is None:
            return
        for path in filter(Path.exists, self.unfinished.values()):
            print(f"truetile: the results so far are in {path}", file=sys.stderr)
        write_files(_contents(self.measured, self.streams))

    def finish(self, report: Report) -> None:
        contents = _contents(report, self.paths)
        if self.plot:
            drawn = charts.draw(report, self.plot)
            drawn[0][0].parent.mkdir(parents=True, exist_ok=True)
            contents += drawn
        self.streams = {}  # which are written once
        write_files(contents)
        for form, path in self.unfinished.items():
            if path != self.paths[form]:
                path.unlink(missing_ok=True)


def _contents(report: Report, paths: dict[str, Path]) -> list[tuple[Path, bytes]]:
    return [(path, FORMS[form](report).encode("utf-8")) for form, path in paths.items()]
