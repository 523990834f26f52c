"""The results of one run or of several, each beside its best peer, and their JSON."""

import json
import math
import re
import reprlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import truetile as tt
from truetile.testing.timing import Result

# Peers' times from a separate run, by the method of `timing`, and the ceilings of that run's card.
RECORDED = json.loads(resources.files(__package__).joinpath("recorded.json").read_bytes())
PAGED_PEERS = ("fa3", "flashmla")
BOUNDS = ("compute", "memory")
PEER_NAMES = {
    "fa2": "FA2",
    "fa3": "FA3",
    "flashmla": "FlashMLA",
    "cudnn": "cuDNN",
    "flex": "FlexAttention",
    "sdpa": "SDPA",
    "bf16": "bfloat16 matmul",
    "fp8": "plain FP8",
    "deepgemm": "DeepGEMM",
}
ONLY_RECORDED = {
    "fa4": "FA4",
    "cudnn_frontend": "cuDNN Frontend",
    "deepgemm_topk": "DeepGEMM + torch.topk",
}


def is_paged(result: Result) -> bool:
    return re.search(r" page\d", result.case) is not None


def recorded_us(case: str) -> dict[str, float]:
    """By peer. One time serves a paged case with and without cu_seqlens_q."""
    return dict(RECORDED["us"].get(case.replace(" ragged ", " "), {}))


def bound_of(result: Result) -> str:
    """What would limit a perfect kernel on the card of the recorded times."""
    computing = result.tflops * 1e12 / RECORDED["flops_per_second"]
    return "compute" if computing > result.gbps * 1e9 / RECORDED["bytes_per_second"] else "memory"


def has_recorded_peer(result: Result) -> bool:
    """Whether its best peer's time comes from the separate run."""
    return result.best_peer is not None and result.best_peer not in result.peers_us


@dataclass(frozen=True)
class Correction:
    """How much longer cuDNN took in one run than it did on the card of the recorded times."""

    suites: list[str]  # those of the run
    factors: dict[str, float]  # by bound, where a case has both times
    cases: dict[str, int]  # how many each factor is the median of

    @classmethod
    def of(cls, suites: dict[str, list[Result]]) -> "Correction":
        ratios: dict[str, list[float]] = {}
        for result in (result for results in suites.values() for result in results):
            then = recorded_us(result.case).get("cudnn")
            if then and (now := result.peers_us.get("cudnn")):
                ratios.setdefault(bound_of(result), []).append(now / then)
        factors = {bound: statistics.median(found) for bound, found in ratios.items()}
        return cls(list(suites), factors, {bound: len(found) for bound, found in ratios.items()})

    def __str__(self) -> str:
        if not self.factors:
            return "not corrected for the card, since cuDNN was timed on no recorded case"
        return "corrected for the card by cuDNN's times: " + ", ".join(
            f"x{self.factors[bound]:.3f} where {bound}-bound (median of {self.cases[bound]})"
            if bound in self.factors
            else f"no correction where {bound}-bound (cuDNN was timed on no such case)"
            for bound in BOUNDS
        )


def _with_best_peer(result: Result, correction: Correction | None) -> Result:
    """Without a correction, the recorded times do not apply."""
    times = result.peers_us
    if correction is not None:
        factor = correction.factors.get(bound_of(result), 1)
        times = {peer: us * factor for peer, us in recorded_us(result.case).items()} | times
    if is_paged(result):  # torch's kernels read the same keys without pages
        times = {peer: us for peer, us in times.items() if peer in PAGED_PEERS}
    if not times:
        return result
    peer, us = min(times.items(), key=lambda item: item[1])
    return replace(result, best_peer=peer, best_peer_us=us, speedup=us / result.us)


@dataclass(frozen=True)
class Report:
    facts: dict[str, Any]
    suites: dict[str, list[Result]]
    corrections: list[Correction]  # one for each run that the recorded times apply to

    @classmethod
    def of_run(cls, facts: dict[str, Any], suites: dict[str, list[Result]]) -> "Report":
        # The recorded times are those of bursts, which a card at its power limit does not match.
        alike = facts["device"].endswith(RECORDED["device"]) and not facts.get("sustained")
        correction = Correction.of(suites) if alike else None
        compared = {name: [_with_best_peer(r, correction) for r in suites[name]] for name in suites}
        return cls(facts, compared, [correction] if correction else [])

    @classmethod
    def load(cls, path: Path) -> "Report":
        try:
            facts, suites, corrections = _parse(json.loads(path.read_bytes()))
        except (RecursionError, ValueError) as error:
            raise tt.InvalidArgument(
                f"--load has {path}; a file that `truetile bench --json` wrote is accepted "
                f"({error})"
            ) from error
        # A file may join several runs, each of which was compared under its own correction.
        return cls.of_run(facts, suites) if corrections is None else cls(facts, suites, corrections)

    @classmethod
    def merge(cls, reports: Sequence["Report"]) -> "Report":
        """A later result takes the place of an earlier one of the same suite and case."""
        kinds = {each.facts["device"] + each.method for each in reports}
        if len(kinds) > 1:
            raise tt.InvalidArgument(
                f"--load has results of {' and of '.join(map(repr, sorted(kinds)))}; "
                "files of one device and method are accepted"
            )
        latest: dict[str, dict[str, tuple[Result, Report]]] = {}
        for report in reports:
            for name, results in report.suites.items():
                latest.setdefault(name, {}).update((each.case, (each, report)) for each in results)
        sources = {id(report) for cases in latest.values() for _, report in cases.values()}
        used = [report for report in reports if id(report) in sources or not report.suites]

        facts = {name: fact for report in used for name, fact in report.facts.items()}
        for name in [name for name, fact in facts.items() if isinstance(fact, str)]:
            values = (str(report.facts[name]) for report in used if name in report.facts)
            facts[name] = " and ".join(dict.fromkeys(values))
        suites = {name: [each for each, _ in cases.values()] for name, cases in latest.items()}
        return cls(facts, suites, [each for report in used for each in report.corrections])

    @property
    def method(self) -> str:
        """Words to follow the device's name."""
        gain = self.facts.get("query_gain") or 1
        sustained = " at its power limit" if self.facts.get("sustained") else ""
        return sustained + (f" with q times {gain:g}" if gain != 1 else "")

    def as_json(self) -> str:
        suites = {name: list(map(asdict, found)) for name, found in self.suites.items()}
        rest = {"corrections": list(map(asdict, self.corrections)), "suites": suites}
        return json.dumps(self.facts | rest, indent=2) + "\n"


# What a saved file has to hold. A ValueError names the field that is damaged.
Rule = tuple[str, Callable[[Any], bool]]  # what is accepted, and the test of it

# No measurement comes near these, and ratios of numbers between them stay finite.
_LEAST, _MOST = 1e-15, 1e15


def _is_number(value: Any, least: float) -> bool:
    return type(value) in (int, float) and least <= value <= _MOST


def _or_null(rule: Rule) -> Rule:
    return rule[0], lambda value: value is None or rule[1](value)


TEXT: Rule = "text", lambda value: isinstance(value, str)
LIST: Rule = "a list", lambda value: isinstance(value, list)
OBJECT: Rule = "an object", lambda value: isinstance(value, dict)
POSITIVE: Rule = "a positive number in range", lambda value: _is_number(value, _LEAST)
NOT_NEGATIVE: Rule = "0 or a positive number in range", lambda value: _is_number(value, 0)
FLAG: Rule = "true or false", lambda value: isinstance(value, bool)

_FILE = {"device": TEXT, "suites": OBJECT, "sustained": _or_null(FLAG)}
_FILE |= {"corrections": _or_null(LIST), "query_gain": _or_null(POSITIVE)}
_CORRECTION = {"suites": LIST, "factors": OBJECT, "cases": OBJECT}
_RESULT = {
    **dict.fromkeys(("case", "kernel"), TEXT),
    **dict.fromkeys(("us", "gbps"), POSITIVE),
    **dict.fromkeys(("error", "tflops", "share_of_ceiling"), NOT_NEGATIVE),
    "peers_us": OBJECT,
    **dict.fromkeys(("baseline", "best_peer"), _or_null(TEXT)),
    **dict.fromkeys(("share_of_baseline", "best_peer_us", "speedup"), _or_null(POSITIVE)),
}
_TOGETHER = (("baseline", "share_of_baseline"), ("best_peer", "best_peer_us", "speedup"))


def _require(where: str, value: Any, rule: Rule) -> None:
    accepted, accepts = rule
    if not accepts(value):
        found = "missing" if value is None else f"{reprlib.repr(value)}, which is not {accepted}"
        raise ValueError(f"{where} is {found}")


def _fields(where: str, value: Any, rules: Mapping[str, Rule]) -> dict[str, Any]:
    _require(where, value, OBJECT)
    for name, rule in rules.items():
        _require(f"{name} of {where}", value.get(name), rule)
    return {name: value.get(name) for name in rules}


def _result(where: str, value: Any) -> Result:
    fields = _fields(where, value, _RESULT)
    if unknown := value.keys() - fields.keys():
        raise ValueError(f"{where} has the unknown field {min(unknown)!r}")
    for peer, us in fields["peers_us"].items():
        _require(f"the time of {peer!r} in {where}", us, POSITIVE)
    for names in _TOGETHER:
        if len({fields[name] is None for name in names}) > 1:
            raise ValueError(f"{where} has only some of {', '.join(names)}")
    result = Result(**fields)
    speedup, theirs = result.speedup, result.best_peer_us
    if speedup and theirs and not math.isclose(speedup, theirs / result.us, rel_tol=0.01):
        raise ValueError(f"speedup of {where} is {speedup}, which is not best_peer_us over us")
    return result


def _correction(where: str, value: Any) -> Correction:
    correction = Correction(**_fields(where, value, _CORRECTION))
    for suite in correction.suites:
        _require(f"a suite of {where}", suite, TEXT)
    for bound in correction.factors.keys() | correction.cases.keys():
        _require(f"a bound of {where}", bound, (" or ".join(BOUNDS), BOUNDS.__contains__))
        _require(f"the {bound} factor of {where}", correction.factors.get(bound), POSITIVE)
        _require(f"the count of {bound} cases of {where}", correction.cases.get(bound), POSITIVE)
    return correction


def _parse(saved: Any) -> tuple[dict[str, Any], dict[str, list[Result]], list[Correction] | None]:
    """The facts, the suites that have results, and the corrections if the file states them."""
    fields = _fields("the file", saved, _FILE)
    facts = {name: fact for name, fact in saved.items() if name not in ("suites", "corrections")}
    suites = {}
    for name, rows in fields["suites"].items():
        _require(f"suite {name!r}", rows, LIST)
        if rows:
            suites[name] = [_result(f"result {n} in {name!r}", r) for n, r in enumerate(rows, 1)]
    if fields["corrections"] is None:
        return facts, suites, None
    numbered = enumerate(fields["corrections"], 1)
    return facts, suites, [_correction(f"correction {n}", each) for n, each in numbered]
