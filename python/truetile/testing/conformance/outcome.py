"""What a check found, as the report gives it."""

from dataclasses import dataclass, field
from typing import Any

from truetile.testing.conformance.accuracy import Errors, acceptable


@dataclass(frozen=True)
class Outcome:
    case: str
    kernel: str
    passed: bool
    details: dict[str, Any] = field(default_factory=dict)
    helpers: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, case: str, kernel: str, errors: Errors, repeatable: bool, helpers: tuple[str, ...] = ()
    ) -> "Outcome":
        details: dict[str, Any] = {}
        for name, error in errors.items():
            details[name] = float(f"{error.found:.3g}")
            details[f"{name}_limit"] = float(f"{error.limit:.3g}")
        details["repeatable"] = repeatable
        return cls(case, kernel, acceptable(errors) and repeatable, details, helpers)

    @classmethod
    def refused(cls, case: str, error: Exception) -> "Outcome":
        return cls(case, "none", False, {"error": str(error)})

    def as_json(self) -> dict[str, Any]:
        summary = {"case": self.case, "kernel": self.kernel, "passed": self.passed}
        return summary | self.details | ({"helpers": self.helpers} if self.helpers else {})
