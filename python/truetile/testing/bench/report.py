"""Results as a table and as CSV."""

import csv
import io
import statistics
from collections.abc import Sequence
from dataclasses import asdict, fields

from truetile.testing.bench.escapes import for_spreadsheet, visible
from truetile.testing.bench.run import Result


def _peers_in(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(peer for result in results for peer in result.peers_us))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [list(map(visible, row)) for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]


def as_table(results: Sequence[Result]) -> str:
    peers = _peers_in(results)
    rows = [["case", "us", "TFLOP/s", "GB/s", "of ceiling"]]
    has_baselines = any(result.baseline for result in results)
    if has_baselines:
        rows[0].append("vs baseline")
    for peer in peers:
        rows[0] += [f"{peer} us", f"vs {peer}"]
    for result in results:
        row = [result.case, f"{result.us:.1f}", f"{result.tflops:.4g}" if result.tflops else "-"]
        row += [f"{result.gbps:.4g}", f"{result.share_of_ceiling:.0%}"]
        if has_baselines:
            row.append(f"{result.share_of_baseline:.2f}x" if result.baseline else "-")
        for peer in peers:
            theirs = result.peers_us.get(peer)
            row += [f"{theirs:.1f}", f"{theirs / result.us:.2f}x"] if theirs else ["-", "-"]
        rows.append(row)

    lines = aligned(rows)
    for peer in peers:
        ratios = [each.peers_us[peer] / each.us for each in results if peer in each.peers_us]
        if len(ratios) > 1:
            lines.append(
                f"vs {visible(peer)}: geometric mean {statistics.geometric_mean(ratios):.3f}x, "
                f"lowest {min(ratios):.3f}x, over {len(ratios)} cases"
            )
    return "\n".join(lines)


def as_csv(suites: dict[str, list[Result]]) -> str:
    peers = _peers_in([result for results in suites.values() for result in results])
    names = [field.name for field in fields(Result) if field.name != "peers_us"]
    own, best = names[: names.index("best_peer")], names[names.index("best_peer") :]
    rows: list[list[object]] = [["suite", *own, *(f"{peer}_us" for peer in peers), *best]]
    for suite, results in suites.items():
        for result in results:
            cell = asdict(result).get
            rows.append(
                [suite, *map(cell, own), *map(result.peers_us.get, peers), *map(cell, best)]
            )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(for_spreadsheet, row) for row in rows)
    return text.getvalue()
