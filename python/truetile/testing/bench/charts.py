"""Charts of the speed-up over the best peer."""

import importlib
import io
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import truetile as tt
from truetile.testing.bench.report import Report, has_recorded_peer
from truetile.testing.bench.tables import (
    compared,
    for_file_name,
    peer_name,
    short_names,
    speedups,
    visible,
)
from truetile.testing.timing import Result

SUFFIXES = (".svg", ".png")
# Blue and orange differ under the common kinds of colour blindness too.
FASTER, SLOWER, INK, FAINT = "#1f6fc5", "#e0600f", "#24292f", "#e2e5e9"
TICKS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.4, 1.6, 2, 3, 5, 10)
# A chart brings its own background, so it reads the same on a dark page. The salt and the lack of
# a date give the same file for the same results.
STYLE = {
    "figure.facecolor": "white",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.color": INK,
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "truetile",
}


def require_matplotlib() -> None:
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise tt.Unsupported(
            f"--plot needs matplotlib, which the extra truetile[plot] installs ({error})"
        ) from error


def _colours(ratios: Sequence[float]) -> list[str]:
    return [FASTER if ratio >= 1 else SLOWER for ratio in ratios]


def _axes(report: Report, title: str, results: Sequence[Result], height: float) -> Any:
    """Speed-ups run along a log axis, on which a loss is as long as the win that undoes it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, height + 1.1), layout="constrained")
    figure.suptitle(visible(f"{title}, on {report.facts['device']}{report.method}"), weight="bold")
    axes = figure.add_subplot()
    ratios = speedups(results)
    low, high = min(*ratios, 0.92) / 1.03, max(*ratios, 1.1) * 1.03
    ticks = [tick for tick in TICKS if low <= tick <= high]
    if high / low > 6:  # or the labels near 1 would collide
        ticks = [tick for tick in ticks if tick in (0.1, 0.2, 0.5, 1) or tick >= 2]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xlim(low, high)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(axis="x", color=FAINT)
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    axes.axvline(1, color=INK, linewidth=1)
    label = "the best peer's time over truetile's: right of the line, truetile is faster"
    if peers := dict.fromkeys(map(peer_name, filter(has_recorded_peer, results))):
        label += f"\ntimes of {visible(' and '.join(peers))} were measured in a separate run"
    axes.set_xlabel(label, fontsize=8)
    return axes


def _label_rows(axes: Any, left: Sequence[str], right: Sequence[str]) -> None:
    axes.set_yticks(range(len(left)), left)
    axes.set_ylim(len(left) - 0.5, -0.5)
    other = axes.secondary_yaxis("right")
    other.set_yticks(range(len(right)), right)
    other.tick_params(length=0)
    other.spines[:].set_visible(False)


def _overview(report: Report, suites: dict[str, list[Result]]) -> Any:
    everything = [result for results in suites.values() for result in results]
    title = "Speed-up over the best peer, one dot a case"
    axes = _axes(report, title, everything, height=0.42 * len(suites))
    left, right = [], []
    for row, (name, results) in enumerate(suites.items()):
        ratios = speedups(results)
        spread = min(0.6, 0.06 * len(ratios))
        heights = [row + spread * ((n + 0.5) / len(ratios) - 0.5) for n in range(len(ratios))]
        axes.scatter(ratios, heights, s=16, c=_colours(ratios), linewidths=0, zorder=3)
        axes.axhline(row + 0.5, color=FAINT, linewidth=0.8)
        peers = ", ".join(sorted(set(map(peer_name, results))))
        left.append(f"{visible(name)}\nvs {visible(peers)}")
        mean = statistics.geometric_mean(ratios)
        right.append(f"geometric mean {mean:.2f}x\nlowest {min(ratios):.2f}x")
    _label_rows(axes, left, right)
    return axes.figure


def _suite_chart(report: Report, name: str, results: list[Result]) -> Any:
    shared, names = short_names([result.case for result in results])
    shared = shared.removesuffix("backward").strip() if name.endswith("backward") else shared
    title = f"{name} ({shared})" if shared else name
    axes = _axes(report, title, results, height=0.2 * len(results))
    ratios = speedups(results)
    starts, lengths = [min(r, 1) for r in ratios], [abs(r - 1) for r in ratios]
    axes.barh(range(len(ratios)), lengths, left=starts, height=0.7, color=_colours(ratios))
    outcomes = [visible(f"{r.speedup:.2f}x {peer_name(r)}") for r in results]
    _label_rows(axes, list(map(visible, names)), outcomes)
    return axes.figure


def files(path: Path, suites: Iterable[str]) -> list[tuple[Path, str | None]]:
    """The overview alone in a file, or in a folder with a chart named after each suite."""
    if path.suffix in SUFFIXES:
        return [(path, None)]
    return [(path / "overview.svg", None), *((path / f"{for_file_name(s)}.svg", s) for s in suites)]


def draw(report: Report, path: Path) -> list[tuple[Path, bytes]]:
    """The contents of `files`, for the suites that have a peer."""
    import matplotlib

    suites = {name: found for name, every in report.suites.items() if (found := compared(every))}
    if not suites:
        raise tt.InvalidArgument("--plot has nothing to draw, since no result has a peer")
    drawn = []
    with matplotlib.rc_context(STYLE):
        for file, name in files(path, suites):
            if name is None:
                figure = _overview(report, suites)
            else:
                figure = _suite_chart(report, name, suites[name])
            image = io.BytesIO()
            figure.savefig(image, format=file.name[-3:], dpi=130, metadata={"Date": None})
            drawn.append((file, image.getvalue()))
    return drawn
