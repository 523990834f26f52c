"""A report as Markdown tables."""

from collections.abc import Sequence

from truetile.testing.bench.best_peer import PEER_NAMES, bound_of
from truetile.testing.bench.block_scaled import PRODUCT_PEERS
from truetile.testing.bench.escapes import for_markdown
from truetile.testing.bench.run import Result
from truetile.testing.bench.saved import Report
from truetile.testing.bench.summary import (
    Rows,
    is_backward,
    notes,
    peer_name,
    short_names,
    summary_rows,
)

# Decodes are known by their bytes a second, and quantising has no FLOPs.
RATED_BY_BOUND = ("decode", "mla", "gemm", "quantize", "shape")
FACTS = {"driver": "driver ", "compiler": "", "torch": "torch ", "truetile": "truetile "}


def _table(rows: Rows) -> str:
    heading, *body = ("| " + " | ".join(map(for_markdown, row)) + " |" for row in rows)
    return "\n".join([heading, "|---|" + "---:|" * (len(rows[0]) - 1), *body])


def _rate(suite: str, result: Result) -> tuple[str, str]:
    in_bytes = suite in RATED_BY_BOUND and bound_of(result) == "memory"
    rate, unit = (result.gbps, "GB/s") if in_bytes else (result.tflops, "TFLOP/s")
    return f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}", unit


def _columns(suite: str, results: Sequence[Result], prefix: str) -> dict[str, dict[str, str]]:
    """By heading and then by case, without the columns that would be empty."""
    rates = {result.case: _rate(suite, result) for result in results}
    units = {unit for _, unit in rates.values()}
    columns = {f"{prefix}us": {result.case: f"{result.us:.1f}" for result in results}}
    if len(units) == 1:
        columns[units.pop()] = {case: rate for case, (rate, _) in rates.items()}
    else:
        columns["rate"] = {case: " ".join(rate) for case, rate in rates.items()}
    columns["best peer, us"] = {
        r.case: f"{peer_name(r)} {r.best_peer_us:.1f}" for r in results if r.speedup
    }
    columns["speed-up"] = {r.case: f"{r.speedup:.2f}x" for r in results if r.speedup}
    for peer in PRODUCT_PEERS:  # which differ in kind, so the slower one matters too
        columns[f"vs {PEER_NAMES[peer]}"] = {
            r.case: f"{r.peers_us[peer] / r.us:.2f}x"
            for r in results
            if peer in r.peers_us and peer != r.best_peer
        }
    return {heading: cells for heading, cells in columns.items() if cells}


def _suite_table(suite: str, results: Sequence[Result]) -> str:
    passes = {"forward ": [r for r in results if not is_backward(r)]}
    passes["backward "] = list(filter(is_backward, results))
    columns = [
        (heading, {case.replace(" backward", ""): cell for case, cell in cells.items()})
        for name, found in passes.items()
        for heading, cells in _columns(suite, found, name if passes["backward "] else "").items()
    ]
    cases = list(dict.fromkeys(result.case.replace(" backward", "") for result in results))
    shared, names = short_names(cases)
    rows = [[shared or "case", *(heading for heading, _ in columns)]]
    for case, name in zip(cases, names, strict=True):
        rows.append([name, *(cells.get(case, "") for _, cells in columns)])
    return _table(rows)


def as_markdown(report: Report) -> str:
    facts = [f"{label}{report.facts[key]}" for key, label in FACTS.items() if key in report.facts]
    machine = ", ".join([report.facts["device"] + report.method, *facts])
    blocks = ["\n".join(map(for_markdown, [f"Measured on {machine}.", *notes(report)]))]
    paired: dict[str, list[Result]] = {}
    for name, results in report.suites.items():
        paired.setdefault(name.removesuffix("-backward"), []).extend(results)
    for name, results in paired.items():
        blocks += [f"### {for_markdown(name)}", _suite_table(name, results)]
    if rows := summary_rows(report):
        blocks += ["### summary", _table(rows)]
    return "\n\n".join(blocks) + "\n"
