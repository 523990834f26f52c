"""Plain values from what callers pass for them. torch.compile can trace this, but not _core."""

import sys
from numbers import Integral, Real
from typing import Any

from truetile.errors import InvalidArgument, Unsupported

_PLAIN = (bool, int, float, str, type(None))


def to_scalar(name: str, value: Any) -> Any:
    """The Python number in a NumPy scalar or a tensor of one element. Other values pass through.

    Reading a tensor on a GPU waits for it, as it does in torch's own operations.
    """
    if isinstance(value, _PLAIN):
        return value
    torch: Any = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.numel() != 1 or value.is_meta:
            return value
        if value.requires_grad and torch.is_grad_enabled():
            raise Unsupported(
                f"{name} requires grad, and it has no gradient; {name}.detach() is accepted"
            )
        return value.item()
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def to_bounds(name: str, window: Any) -> Any:
    """A sequence or array of two bounds as a pair of Python values. Other values pass through."""
    bounds = window.tolist() if getattr(window, "shape", None) == (2,) else window
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        return window
    return to_scalar(name, bounds[0]), to_scalar(name, bounds[1])


def to_flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    number = to_scalar(name, value)
    if (isinstance(number, int) and number in (0, 1)) or _is_symbolic_flag(number):
        return True if number else False  # noqa: SIM210  (bool() would stay symbolic)
    raise InvalidArgument(f"{name} is {value!r}; True and False are accepted")


def _is_symbolic_flag(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "SymBool", ()))
