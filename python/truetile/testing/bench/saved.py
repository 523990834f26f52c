"""The results of one run or of several, and their JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import truetile as tt
from truetile.testing.bench import recorded
from truetile.testing.bench.best_peer import Correction, with_best_peers
from truetile.testing.bench.run import Result
from truetile.testing.bench.saved_fields import parse


@dataclass(frozen=True)
class Report:
    facts: dict[str, Any]
    suites: dict[str, list[Result]]
    corrections: list[Correction]  # one for each run that the recorded times apply to

    @classmethod
    def of_run(cls, facts: dict[str, Any], suites: dict[str, list[Result]]) -> "Report":
        # The recorded times are those of bursts, which a card at its power limit does not match.
        alike = facts["device"].endswith(recorded.DEVICE) and not facts.get("sustained")
        correction = Correction.of(suites) if alike else None
        compared = {name: with_best_peers(found, correction) for name, found in suites.items()}
        return cls(facts, compared, [correction] if correction else [])

    @classmethod
    def load(cls, path: Path) -> "Report":
        try:
            facts, suites, corrections = parse(json.loads(path.read_bytes()))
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
        return " at its power limit" if self.facts.get("sustained") else ""

    def as_json(self) -> str:
        suites = {name: list(map(asdict, found)) for name, found in self.suites.items()}
        rest = {"corrections": list(map(asdict, self.corrections)), "suites": suites}
        return json.dumps(self.facts | rest, indent=2) + "\n"
