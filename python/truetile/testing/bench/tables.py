"""A report as text, CSV and Markdown."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict, fields
from urllib.parse import quote

from truetile.testing.bench.report import (
    ONLY_RECORDED,
    PAGED_PEERS,
    PEER_NAMES,
    RECORDED,
    Report,
    bound_of,
    has_recorded_peer,
    is_paged,
    recorded_us,
)
from truetile.testing.gemm import GEMM_PEERS
from truetile.testing.timing import Result

Rows = list[list[str]]

# Decodes are known by their bytes a second, and quantising has no FLOPs.
RATED_BY_BOUND = (
    "models",
    "decode",
    "mla",
    "sparse",
    "indexer",
    "gemm",
    "linear",
    "quantize",
    "shape",
)
FACTS = {"driver": "driver ", "compiler": "", "torch": "torch ", "truetile": "truetile "}

# Names come from saved files, and have to stay text in whatever shows them.
# Control characters, the other line breaks, and what UTF-8 or XML cannot hold.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
# An underscore inside a word, as in mxfp8_e5m2, marks nothing.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_FORMULA_STARTS = ("=", "+", "-", "@")


def visible(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def for_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", visible(text))


def for_spreadsheet(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from evaluating text."""
    if not isinstance(cell, str):
        return cell
    text = visible(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def for_file_name(text: str) -> str:
    """Different names stay different, none leaves its folder, and any locale can spell them."""
    return quote(text, safe="", errors="surrogatepass")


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


def compared(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result.speedup]


def speedups(results: Sequence[Result]) -> list[float]:
    return [result.speedup for result in results if result.speedup]


def peer_name(result: Result) -> str:
    return (PEER_NAMES | ONLY_RECORDED).get(result.best_peer or "", result.best_peer or "")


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
        "sparse attention": of("sparse"),
        "indexer, with selection": [r for r in of("indexer") if "scores" not in r.case.split()],
        "indexer, scores alone": [r for r in of("indexer") if "scores" in r.case.split()],
    } | {
        f"{suite}, {name}": [result for result in of(suite) if is_backward(result) == backward]
        for suite in ("nearby", "models")
        for name, backward in (("forward", False), ("backward", True))
    }


def summary_rows(report: Report) -> Rows:
    """With a heading, unless there are none."""
    rows = []
    for name, results in _groups(report).items():
        if ratios := speedups(results):
            mean = statistics.geometric_mean(ratios)
            rows.append([name, str(len(ratios)), f"{mean:.3f}x", f"{min(ratios):.3f}x"])
    return [["against the best peer", "cases", "geometric mean", "lowest"], *rows] if rows else []


def notes(report: Report) -> list[str]:
    """Where the peers' times come from."""
    results = [result for found in report.suites.values() for result in found]
    if not (report.corrections and any(recorded_us(result.case) for result in results)):
        return []
    times = "FA3's and FlashMLA's times, and cuDNN's where this run has none,"
    if set(PAGED_PEERS).intersection(_peers_in(results)):
        times = "Where this run has no time of FA3, FlashMLA or cuDNN, the times"
    lines = [
        f"{times} were measured in a separate run on an {RECORDED['device']}, "
        f"with {RECORDED['versions']}."
    ]
    if any("flex" in recorded_us(result.case) for result in results):
        lines.append(f"So were the times under masks and biases, with {RECORDED['mask_versions']}.")
    if report.suites.keys() & {"sparse", "indexer"}:
        versions = RECORDED["sparse_versions"]
        lines.append(f"So were the times of sparse attention and the indexer, with {versions}.")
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
    for peer in GEMM_PEERS:  # which differ in kind, so the slower one matters too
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
