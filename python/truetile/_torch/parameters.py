"""How each type of field in _core.FIELDS is spelled in an op's schema.

Encoding runs while torch traces. It refuses only what a schema cannot carry: _core checks the rest
when the op runs.
"""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from truetile._formats import OWN_DTYPES, Parts
from truetile._mask_parts import MaskParts
from truetile._torch.views import take_view
from truetile._values import to_bounds, to_flag, to_scalar
from truetile.errors import InvalidArgument, Unsupported

Values = tuple[Any, ...]

_INTEGERS = (int, torch.SymInt)
_NUMBERS = (float, torch.SymFloat, *_INTEGERS)
_FLOAT_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def is_dtensor(value: Any) -> bool:
    """Without importing the class, which is slow."""
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


class Parameter:
    """A keyword, and the places that it takes in a schema."""

    def __init__(self, name: str, type: str) -> None:
        declaration, self._encode, self.decode = TYPES[type]
        self.name = name
        self.declaration = declaration.format(name, prefix=_prefix(name))

    def encode(self, value: Any) -> Values:
        for tensor in value if isinstance(value, tuple) else (value,):
            if is_dtensor(tensor):
                raise Unsupported(
                    f"{self.name} is a DTensor; its full_tensor() or to_local() is accepted. "
                    "DTensors are served by attention, varlen_attention and merge_attention, "
                    "if the first argument is one"
                )
        return self._encode(self.name, value)


def _refuse(name: str, value: Any, accepted: str) -> NoReturn:
    is_plain = value is None or isinstance(value, (str, int, float, torch.dtype))
    received = f"is {value!r}" if is_plain else f"has type {type(value).__name__}"
    raise InvalidArgument(f"{name} {received}; {accepted} is accepted")


def _tensor(name: str, value: Any, accepted: str = "a torch.Tensor") -> Values:
    if not isinstance(value, torch.Tensor):
        _refuse(name, value, accepted)
    return (value,)


def _optional_tensor(name: str, value: Any) -> Values:
    return (None,) if value is None else _tensor(name, value, "a torch.Tensor or None")


def _tensors(name: str, value: Any) -> Values:
    return ([_tensor(name, each, "a sequence of torch.Tensor")[0] for each in value],)


def _text(name: str, value: Any) -> Values:
    if not isinstance(value, str):
        _refuse(name, value, "a string")
    return (value,)


def _optional_text(name: str, value: Any) -> Values:
    return (None,) if value is None else _text(name, value)


def _float_dtype(name: str, value: Any) -> Values:
    dtype = (value.__name__ if isinstance(value, type) else str(value)).removeprefix("torch.")
    if value is not None and dtype not in _FLOAT_DTYPES:
        _refuse(name, value, "float16, bfloat16 or float32")
    return (_FLOAT_DTYPES.get(dtype),)


def _number(name: str, value: Any, types: Any, accepted: str) -> Any:
    number = to_scalar(name, value)
    if isinstance(number, bool) or not isinstance(number, types):
        _refuse(name, number, accepted)
    return number


def _integer(name: str, value: Any, accepted: str = "an integer or None") -> Values:
    return (None if value is None else _number(name, value, _INTEGERS, accepted),)


def _float(name: str, value: Any, accepted: str = "a float or None") -> Values:
    return (None if value is None else float(_number(name, value, _NUMBERS, accepted)),)


def _window(name: str, value: Any) -> Values:
    bounds, accepted = to_bounds(name, value), "a pair (left, right), each an integer or None,"
    if not isinstance(bounds, tuple) or len(bounds) != 2:
        _refuse(name, value, accepted)
    return _integer(name, bounds[0], accepted) + _integer(name, bounds[1], accepted)


def _tensor_or_integer(name: str, value: Any) -> Values:
    if isinstance(value, torch.Tensor):
        return value, None
    return None, *_integer(name, value, "an integer, a torch.Tensor or None")


def _tensor_or_float(name: str, value: Any) -> Values:
    if isinstance(value, torch.Tensor):
        return value, None
    return None, *_float(name, value, "a float, a torch.Tensor or None")


def _decode_either(values: Iterator[Any]) -> Any:
    tensor, number = next(values), next(values)
    return number if tensor is None else tensor


def _prefix(name: str) -> str:
    """Of the parts of a block-scaled tensor. A lone operand needs none."""
    return "" if name == "t" else f"{name}_"


def _parts(name: str, value: Any) -> Values:
    """Data and scales enter as uint8, since much of torch, inductor included, cannot handle an op
    on the narrow dtypes. A plain tensor has no scales, and its format is ignored."""
    if not isinstance(value, tuple):
        return *_tensor(name, value), None, "", False, None
    data, scales, format, swizzled, global_scale = value
    data_dtype, scales_dtype = OWN_DTYPES[format]
    return (
        _as_bytes(f"{_prefix(name)}data", data, data_dtype),
        _as_bytes(f"{_prefix(name)}scales", scales, scales_dtype),
        format,
        swizzled,
        *_optional_tensor(f"{_prefix(name)}global_scale", global_scale),
    )


def _as_bytes(name: str, codes: Any, own_dtype: str) -> Any:
    """Float32 scales stay, and so does a wrong dtype, for _core to refuse."""
    _tensor(name, codes)
    is_narrow = own_dtype != "float32" and codes.dtype == getattr(torch, own_dtype, None)
    return codes.view(torch.uint8) if is_narrow else codes


def _decode_parts(values: Iterator[Any]) -> Any:
    parts = Parts(*[next(values) for _ in Parts._fields])
    return parts.data if parts.scales is None else parts


def _decode_mask(values: Iterator[Any]) -> Any:
    parts = MaskParts(*[next(values) for _ in MaskParts._fields])
    return None if parts.elements is None else parts


_LAYOUT = "str {prefix}format, bool {prefix}swizzled, Tensor? {prefix}global_scale"

# The declaration of each type, how a value becomes its places, and how they become the value again.
TYPES: dict[str, tuple[str, Callable[[str, Any], Values], Callable[[Iterator[Any]], Any]]] = {
    "Tensor": ("Tensor {0}", _tensor, next),
    # A tensor that the op writes, or its base and the view to take of that: see views.py.
    "Tensor!": (
        "Tensor({0}!) {0}, SymInt[] {0}_view, ScalarType? {0}_view_dtype",
        lambda name, value: (*_tensor(name, value), [], None),
        lambda values: take_view(next(values), next(values), next(values)),
    ),
    "Tensor?": ("Tensor? {0}", _optional_tensor, next),
    "Tensor[]": ("Tensor[] {0}", _tensors, lambda values: tuple(next(values))),
    "bool": ("bool {0}", lambda name, value: (to_flag(name, value),), next),
    "str": ("str {0}", _text, next),
    "str?": ("str? {0}", _optional_text, next),
    "format?": ("str? {0}", _optional_text, next),
    "dtype": ("ScalarType? {0}", _float_dtype, next),
    "float": ("float? {0}", _float, next),
    "int": ("SymInt? {0}", _integer, next),
    "window": ("SymInt? {0}_left, SymInt? {0}_right", _window, lambda x: (next(x), next(x))),
    "Tensor|float": ("Tensor? {0}, float? {0}_value", _tensor_or_float, _decode_either),
    "Tensor|int": ("Tensor? {0}, SymInt? {0}_value", _tensor_or_integer, _decode_either),
    "Mask?": (
        "Tensor? {0}, Tensor? {0}_key_blocks, Tensor? {0}_query_blocks, SymInt? {0}_keys",
        lambda _, parts: (None, None, None, None) if parts is None else tuple(parts),
        _decode_mask,
    ),
    "Parts": ("Tensor {prefix}data, Tensor {prefix}scales, " + _LAYOUT, _parts, _decode_parts),
    "Tensor|Parts": ("Tensor {0}, Tensor? {0}_scales, " + _LAYOUT, _parts, _decode_parts),
}
