"""How each type of field in _core.FIELDS is spelled in an op's schema.

`encode` runs while torch traces. It refuses only what a schema cannot carry: _core checks the rest
when the op runs.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from truetile._formats import OWN_DTYPES, Parts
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
    """An argument that takes one place in a schema."""

    schema_type = ""
    accepted = ""

    def __init__(self, name: str) -> None:
        self.name = name

    def declaration(self) -> str:
        return f"{self.schema_type} {self.name}"

    def flatten(self, value: Any) -> Values:
        for tensor in value if isinstance(value, tuple) else (value,):
            if is_dtensor(tensor):
                raise Unsupported(
                    f"{self.name} is a DTensor; its to_local() is accepted. DTensors are served by "
                    "attention, varlen_attention and merge_attention, if the first argument is one"
                )
        return self.encode(value)

    def encode(self, value: Any) -> Values:
        raise NotImplementedError

    def decode(self, values: Iterator[Any]) -> Any:
        return next(values)

    def refuse(self, value: Any) -> NoReturn:
        is_plain = value is None or isinstance(value, (str, int, float, torch.dtype))
        received = f"is {value!r}" if is_plain else f"has type {type(value).__name__}"
        raise InvalidArgument(f"{self.name} {received}; {self.accepted} is accepted")


class Tensor(Parameter):
    schema_type = "Tensor"
    accepted = "a torch.Tensor"

    def encode(self, value: Any) -> Values:
        if not isinstance(value, torch.Tensor):
            self.refuse(value)
        return (value,)


class Written(Tensor):
    """A tensor that the op writes, or its base and the view to take of that: see views.py."""

    def declaration(self) -> str:
        name = self.name
        return f"Tensor({name}!) {name}, SymInt[] {name}_view, ScalarType? {name}_view_dtype"

    def encode(self, value: Any) -> Values:
        return (*Tensor.encode(self, value), [], None)

    def decode(self, values: Iterator[Any]) -> Any:
        return take_view(next(values), next(values), next(values))


class OptionalTensor(Tensor):
    schema_type = "Tensor?"
    accepted = "a torch.Tensor or None"

    def encode(self, value: Any) -> Values:
        return (None,) if value is None else Tensor.encode(self, value)


class Tensors(Tensor):
    schema_type = "Tensor[]"
    accepted = "a sequence of torch.Tensor"

    def encode(self, value: Any) -> Values:
        return ([Tensor.encode(self, tensor)[0] for tensor in value],)

    def decode(self, values: Iterator[Any]) -> Any:
        return tuple(next(values))


class Flag(Parameter):
    schema_type = "bool"

    def encode(self, value: Any) -> Values:
        return (to_flag(self.name, value),)


class Text(Parameter):
    schema_type = "str"
    accepted = "a string"

    def encode(self, value: Any) -> Values:
        if not isinstance(value, str):
            self.refuse(value)
        return (value,)


class FloatDtype(Parameter):
    schema_type = "ScalarType?"
    accepted = "float16, bfloat16 or float32"

    def encode(self, value: Any) -> Values:
        if value is None:
            return (None,)
        name = (value.__name__ if isinstance(value, type) else str(value)).removeprefix("torch.")
        if name not in _FLOAT_DTYPES:
            self.refuse(value)
        return (_FLOAT_DTYPES[name],)


class Number(Parameter):
    schema_type = "float?"
    accepted = "a float or None"
    types: Any = _NUMBERS

    def encode(self, value: Any) -> Values:
        if value is None:
            return (None,)
        value = to_scalar(self.name, value)
        if isinstance(value, bool) or not isinstance(value, self.types):
            self.refuse(value)
        return (self.convert(value),)

    def convert(self, value: Any) -> Any:
        return float(value)


class Integer(Number):
    schema_type = "SymInt?"
    accepted = "an integer or None"
    types = _INTEGERS

    def convert(self, value: Any) -> Any:
        return value


class Window(Integer):
    accepted = "a pair (left, right), each an integer or None,"

    def declaration(self) -> str:
        return f"SymInt? {self.name}_left, SymInt? {self.name}_right"

    def encode(self, value: Any) -> Values:
        value = to_bounds(self.name, value)
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            self.refuse(value)
        return Integer.encode(self, value[0]) + Integer.encode(self, value[1])

    def decode(self, values: Iterator[Any]) -> Any:
        return next(values), next(values)


class TensorOrNumber(Number):
    accepted = "a float, a torch.Tensor or None"

    def declaration(self) -> str:
        return f"Tensor? {self.name}, {self.schema_type} {self.name}_value"

    def encode(self, value: Any) -> Values:
        if isinstance(value, torch.Tensor):
            return value, None
        return (None, *Number.encode(self, value))

    def decode(self, values: Iterator[Any]) -> Any:
        tensor, number = next(values), next(values)
        return number if tensor is None else tensor


class TensorOrInteger(TensorOrNumber, Integer):
    accepted = "an integer, a torch.Tensor or None"


class BlockScaled(Parameter):
    """Its five parts. Data and scales enter as uint8, since much of torch, inductor included,
    cannot handle an op on the narrow dtypes."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        prefix = "" if name == "t" else f"{name}_"  # a lone operand needs none
        self.parts = [
            Tensor(f"{prefix}data"),
            Tensor(f"{prefix}scales"),
            Text(f"{prefix}format"),
            Flag(f"{prefix}swizzled"),
            OptionalTensor(f"{prefix}global_scale"),
        ]

    def declaration(self) -> str:
        return ", ".join(part.declaration() for part in self.parts)

    def flatten(self, value: Any) -> Values:
        if isinstance(value, tuple):
            data, scales, format, swizzled, global_scale = value
            data_dtype, scales_dtype = OWN_DTYPES[format]
            data, scales = _as_bytes(data, data_dtype), _as_bytes(scales, scales_dtype)
            values = (data, scales, format, swizzled, global_scale)
        else:
            values = (value, None, "", False, None)
        return tuple([part.flatten(values[index])[0] for index, part in enumerate(self.parts)])

    def decode(self, values: Iterator[Any]) -> Any:
        parts = Parts(*[next(values) for _ in self.parts])
        return parts.data if parts.scales is None else parts


class TensorOrBlockScaled(BlockScaled):
    """A plain tensor has no scales, and its format is ignored."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.parts[:2] = Tensor(name), OptionalTensor(f"{name}_scales")


def _as_bytes(codes: Any, own_dtype: str) -> Any:
    """A wrong dtype stays, for _core to refuse."""
    is_narrow = codes.dtype == getattr(torch, own_dtype, None)
    return codes.view(torch.uint8) if is_narrow else codes


TYPES: dict[str, type[Parameter]] = {
    "Tensor": Tensor,
    "Tensor!": Written,
    "Tensor?": OptionalTensor,
    "Tensor[]": Tensors,
    "bool": Flag,
    "str": Text,
    "dtype": FloatDtype,
    "float": Number,
    "int": Integer,
    "window": Window,
    "Tensor|float": TensorOrNumber,
    "Tensor|int": TensorOrInteger,
    "Parts": BlockScaled,
    "Tensor|Parts": TensorOrBlockScaled,
}
