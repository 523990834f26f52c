"""Checks of plain values that torch.compile can trace, as it cannot those of _core."""

from typing import Any

from truetile.errors import InvalidArgument

_FOREIGN_FLAGS = ("bool", "bool_", "SymBool")  # NumPy's and torch's


def to_flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if (isinstance(value, int) and value in (0, 1)) or type(value).__name__ in _FOREIGN_FLAGS:
        return True if value else False  # noqa: SIM210  (bool() would stay symbolic)
    raise InvalidArgument(f"{name} is {value!r}; True and False are accepted")
