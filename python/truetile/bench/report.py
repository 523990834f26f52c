"""Results as a table and as CSV."""

import csv
import io
import statistics
from collections.abc import Sequence
from dataclasses import asdict

from truetile.bench.run import Result


def _peers_in(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(peer for result in results for peer in result.peers_us))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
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
                f"vs {peer}: geometric mean {statistics.geometric_mean(ratios):.3f}x, "
                f"lowest {min(ratios):.3f}x, over {len(ratios)} cases"
            )
    return "\n".join(lines)


def as_csv(suites: dict[str, list[Result]]) -> str:
    peers = _peers_in([result for results in suites.values() for result in results])
    rows = []
    for suite, results in suites.items():
        for result in results:
            row = {"suite": suite, **asdict(result)}
            del row["peers_us"]
            best = {name: row.pop(name) for name in ("best_peer", "best_peer_us", "speedup")}
            rows.append(row | {f"{peer}_us": result.peers_us.get(peer) for peer in peers} | best)
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0] if rows else (), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
