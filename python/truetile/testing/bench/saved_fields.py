"""What a saved file has to hold. A ValueError names the field that is damaged."""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from truetile.testing.bench.best_peer import BOUNDS, Correction
from truetile.testing.bench.run import Result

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
_FILE["corrections"] = _or_null(LIST)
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


def parse(saved: Any) -> tuple[dict[str, Any], dict[str, list[Result]], list[Correction] | None]:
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
