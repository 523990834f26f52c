"""How each type of argument of _core's functions is spelled in an op's schema.

`encode` runs while torch traces. It refuses only what a schema cannot carry: _core checks the rest
when the op runs.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from truetile._values import to_bounds, to_flag, to_scalar
from truetile.errors import InvalidArgument
from truetile.ops._views import take_view

Values = tuple[Any, ...]

_INTEGERS = (int, torch.SymInt)
_NUMBERS = (float, torch.SymFloat, *_INTEGERS)
_FLOAT_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


class Parameter:
    """An argument that takes one place in a schema."""

    schema_type = ""
    accepted = ""

    def __init__(self, name: str) -> None:
        self.name = name

    def declaration(self) -> str:
        return f"{self.schema_type} {self.name}"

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
    """A tensor that the op writes, or its base and the view to take of that: see _views."""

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


_TYPES = {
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
}


def parse(group: str) -> tuple[Parameter, ...]:
    """The parameters of "Tensor q, bool causal"."""
    declarations = (each.split() for each in group.split(",") if each)
    return tuple(_TYPES[spelling](name) for spelling, name in declarations)
