"""Plain values from what callers pass for them. torch.compile can trace this, but not _core."""

import sys
from numbers import Integral, Real
from typing import Any

from truetile.errors import InvalidArgument, Unsupported

_PLAIN = (bool, int, float, str, type(None))
SCALES = ("q_scale", "k_scale", "v_scale")


def to_scalar(name: str, value: Any) -> Any:
    """The Python number in a NumPy scalar or a tensor of one element. Other values pass through.

    Reading a tensor on a GPU waits for it, as it does in torch's own operations.
    """
    if isinstance(value, _PLAIN):
        return value
    if _is_tensor(value):
        is_number = value.numel() == 1 and not value.is_meta
        return _readable(name, value).item() if is_number else value
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def to_bounds(name: str, window: Any) -> Any:
    """A sequence or array of two bounds as a pair of Python values. Other values pass through."""
    bounds = window
    if getattr(window, "shape", None) == (2,):
        bounds = (_readable(name, window) if _is_tensor(window) else window).tolist()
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


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _readable(name: str, tensor: Any) -> Any:
    """The tensor, if its values say all that it means."""
    import torch
    from torch.autograd import forward_ad

    from truetile._torch.library import require_storage

    has_tangent = forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor)[1] is not None
    if has_tangent or (tensor.requires_grad and torch.is_grad_enabled()):
        wish = "is a dual tensor" if has_tangent else "requires grad"
        raise Unsupported(f"{name} {wish}, and it has no gradient; {name}.detach() is accepted")
    if hasattr(tensor, "device_mesh"):  # a DTensor, whose item() is only this rank's share
        raise Unsupported(f"{name} is a DTensor; its full_tensor() is accepted")
    require_storage(name, tensor)
    return tensor


def _is_symbolic_flag(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "SymBool", ()))
