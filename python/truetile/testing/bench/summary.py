"""How a report stands against the best peers."""

import statistics
from collections.abc import Sequence

from truetile.testing.bench import recorded
from truetile.testing.bench.best_peer import PEER_NAMES, has_recorded_peer, is_paged
from truetile.testing.bench.escapes import visible
from truetile.testing.bench.report import aligned
from truetile.testing.bench.run import Result
from truetile.testing.bench.saved import Report

Rows = list[list[str]]


def compared(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result.speedup]


def speedups(results: Sequence[Result]) -> list[float]:
    return [result.speedup for result in results if result.speedup]


def peer_name(result: Result) -> str:
    return PEER_NAMES.get(result.best_peer or "", result.best_peer or "")


def is_backward(result: Result) -> bool:
    return "backward" in result.case.split()


def short_names(cases: Sequence[str]) -> tuple[str, list[str]]:
    """The words that all the cases share, and each case without them."""
    names = [case.split() for case in cases]
    shared = [word for word in names[0] if all(word in name for name in names)]
    rests = [" ".join(word for word in name if word not in shared) for name in names]
    # The names of products and of quantising are phrases, which need every word.
    if not all(rests) or any({"by", "to"}.intersection(name) for name in names):
        return "", list(cases)
    return " ".join(shared), rests


def _groups(report: Report) -> dict[str, list[Result]]:
    def of(*suites: str) -> list[Result]:
        return [result for name in suites for result in compared(report.suites.get(name, []))]

    return {
        "dense and window, forward": of("dense", "window"),
        "causal 16x1024, forward": [r for r in of("dense") if r.case.endswith("b16 s1024 causal")],
        "dense and window, backward": of("dense-backward", "window-backward"),
        "paged prefill and decode": list(filter(is_paged, of("prefill", "decode"))),
        "MLA": of("mla"),
        "nearby, forward": [result for result in of("nearby") if not is_backward(result)],
        "nearby, backward": list(filter(is_backward, of("nearby"))),
    }


def summary_rows(report: Report) -> Rows:
    """With a heading, unless there are none."""
    rows = []
    for name, results in _groups(report).items():
        if ratios := speedups(results):
            mean = statistics.geometric_mean(ratios)
            rows.append([name, str(len(ratios)), f"{mean:.3f}x", f"{min(ratios):.3f}x"])
    return [["against the best peer", "cases", "geometric mean", "lowest"], *rows] if rows else []


def uses_recorded_times(report: Report) -> bool:
    cases = (result.case for results in report.suites.values() for result in results)
    return bool(report.corrections) and any(case in recorded.TIMES_US for case in cases)


def notes(report: Report) -> list[str]:
    """Where the peers' times come from."""
    if not uses_recorded_times(report):
        return []
    lines = [
        "FA3's and FlashMLA's times, and cuDNN's where this run has none, were measured in a "
        f"separate run on an {recorded.DEVICE}, with {recorded.VERSIONS}."
    ]
    for each in report.corrections:
        run = f"In the run of {', '.join(each.suites)} they" if report.corrections[1:] else "They"
        lines.append(visible(f"{run} are {each}."))
    return lines


def _best_peer_rows(suite: str, results: Sequence[Result]) -> Rows:
    _, names = short_names([result.case for result in results])
    return [[suite, "us", "best peer", "its us", "speed-up"]] + [
        [name, f"{r.us:.1f}", peer_name(r), f"{r.best_peer_us:.1f}", f"{r.speedup:.3f}x"]
        for name, r in zip(names, results, strict=True)
    ]


def as_standings(report: Report) -> str:
    """What the suites' own tables lack. It comes last, since a correction needs the whole run."""
    tables = [
        _best_peer_rows(name, compared(results))
        for name, results in report.suites.items()
        if any(map(has_recorded_peer, results))
    ]
    blocks = [*(aligned(rows) for rows in (*tables, summary_rows(report)) if rows), notes(report)]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)
