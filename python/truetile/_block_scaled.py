from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from truetile import _checkpoints, _state_dict
from truetile._arrays import Library
from truetile._dependencies import when_torch_is_imported
from truetile._dispatch import backend_of
from truetile._formats import OWN_DTYPES, Parts, value_shape
from truetile._values import to_flag
from truetile.errors import InvalidArgument

_LARGEST_FLOAT32 = 2.0**128 - 2.0**104


class BlockScaled:
    """A (..., rows, K) tensor whose values are data * block scale * global_scale.

    It wraps its arrays without copying them. Blocks run along K and hold 32 elements, or 16 in
    NVFP4. The last may be partial.

    Args:
        data: (..., rows, K), or (..., rows, K / 2) for FP4, in the format's dtype or uint8. With
            linear scales, (..., rows, blocks, bytes of a block) works too, as in gpt-oss.
        scales: (..., rows, blocks), in the format's dtype or uint8. Swizzled scales are padded to
            multiples of 128 rows and 4 blocks, and those two axes may be flattened into one.
        format: "mxfp8", "mxfp8_e5m2", "mxfp4" or "nvfp4".
        swizzled: The scales lie in the 128x4 tiles that Blackwell's tensor cores read.
        global_scale: A float, or an array of one float32 on the device of the data.
    """

    __module__ = "truetile"  # the name that pickles keep
    __slots__ = ("_held_as_bytes", "_parts")

    _parts: Parts
    # A traced quantize gives uint8, which gets its own dtype only when someone looks at it:
    # torch.export cannot save a graph in which FP4 or E8M0 appears.
    _held_as_bytes: bool

    def __init__(
        self, data: Any, scales: Any, format: str, swizzled: bool = False, global_scale: Any = None
    ) -> None:
        self._wrap(Parts(data, scales, format, swizzled, global_scale))

    def _wrap(self, parts: Parts) -> None:
        data, scales, format, swizzled, global_scale = parts
        backend = backend_of("data", data)
        if isinstance(global_scale, numbers.Real) and not isinstance(global_scale, bool):
            global_scale = _scale_beside(data, backend.library, global_scale)
        self._parts = Parts(data, scales, format, to_flag("swizzled", swizzled), global_scale)
        self._held_as_bytes = False
        backend.ops.value_shape(t=self._parts)  # refuses parts that do not fit together

    @property
    def _library(self) -> Library:
        return backend_of("data", self._parts.data).library

    @property
    def data(self) -> Any:
        data_dtype, _ = OWN_DTYPES[self.format]
        return self._typed(self._parts.data, data_dtype)

    @property
    def scales(self) -> Any:
        _, scales_dtype = OWN_DTYPES[self.format]
        return self._typed(self._parts.scales, scales_dtype)

    def _typed(self, codes: Any, dtype: str) -> Any:
        return codes.view(self._library.dtype(dtype)) if self._held_as_bytes else codes

    @property
    def format(self) -> str:
        return self._parts.format

    @property
    def swizzled(self) -> bool:
        return self._parts.swizzled

    @property
    def global_scale(self) -> Any:
        """An array of one float32, or None for 1."""
        return self._parts.global_scale

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return value_shape(self._parts)

    @property
    def device(self) -> Any:
        """A torch.device, or "cpu" for NumPy arrays."""
        return self._library.device(self._parts.data)

    def __repr__(self) -> str:
        return (
            f"BlockScaled(shape={self.shape}, format={self.format!r}, swizzled={self.swizzled}, "
            f"device='{self.device}')"
        )

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> BlockScaled:
        """Index the batch axes, and the rows too if the scales are linear. Nothing is copied."""
        indices = index if isinstance(index, tuple) else (index,)
        axes = len(self.shape) - (2 if self.swizzled else 1)
        if len(indices) > axes or not all(map(_is_basic_index, indices)):
            raise InvalidArgument(
                f"index is {index!r}; integers and slices are accepted, for the first {axes} axes "
                f"of {self!r}"
            )
        return BlockScaled(
            self.data[index], self.scales[index], self.format, self.swizzled, self.global_scale
        )

    def to(self, device: Any) -> BlockScaled:
        """The same tensor on `device`. Arrays that are there already are shared."""
        if type(device).__name__ == "dtype" or isinstance(device, type):
            raise InvalidArgument(
                f"device is {device}; a device is accepted, and dequantize() takes a dtype"
            )
        data, scales, global_scale = (
            None if array is None else self._library.move(array, device)
            for array in (self.data, self.scales, self.global_scale)
        )
        return BlockScaled(data, scales, self.format, self.swizzled, global_scale)

    def to_swizzled(self) -> BlockScaled:
        """The same tensor with swizzled scales. The data is shared."""
        return self if self.swizzled else self._in_other_layout()

    def to_linear(self) -> BlockScaled:
        """The same tensor with linear scales. The data is shared."""
        return self._in_other_layout() if self.swizzled else self

    def _in_other_layout(self) -> BlockScaled:
        backend = backend_of("data", self._parts.data)
        backend.refuse_gradient("a change of layout", (self._parts.scales,))
        scales = backend.ops.convert_scales(t=self._parts)
        data = self._parts.data
        if data.ndim > len(self.shape):  # only linear scales go with data that is split into blocks
            data = data.reshape(*self.shape[:-1], data.shape[-2] * data.shape[-1])
        parts = Parts(data, scales, self.format, not self.swizzled, self.global_scale)
        return unchecked(parts, self._held_as_bytes)

    def state_dict(self, prefix: str = "") -> dict[str, Any]:
        """Contiguous arrays of plain dtypes, as safetensors takes them, that hold everything."""
        return _state_dict.store(self._library, self._parts, prefix)

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Any], prefix: str = "") -> BlockScaled:
        """Wrap what `state_dict(prefix)` gave in this or an earlier release."""
        return cls(*_state_dict.load(tensors, prefix))

    @classmethod
    def from_checkpoint(cls, tensors: Mapping[str, Any], prefix: str) -> BlockScaled:
        """Wrap a weight that ModelOpt, compressed-tensors or gpt-oss stored under `prefix`."""
        return _checkpoints.load(tensors, prefix, cls)

    # Unlike the arrays themselves, whose narrow dtypes torch cannot always pickle or clone.
    def __getstate__(self) -> dict[str, Any]:
        return _state_dict.to_pickle(self._library, self._parts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._wrap(_state_dict.from_pickle(state))

    def __copy__(self) -> BlockScaled:
        return unchecked(self._parts, self._held_as_bytes)  # the stored form copies a view


def unchecked(parts: Parts, held_as_bytes: bool = False) -> BlockScaled:
    """For parts that truetile has made itself."""
    tensor = object.__new__(BlockScaled)
    tensor._parts, tensor._held_as_bytes = parts, held_as_bytes
    return tensor


def _scale_beside(data: Any, library: Library, number: Any) -> Any:
    if not abs(number) <= _LARGEST_FLOAT32:
        raise InvalidArgument(f"global_scale is {number}; a finite float32 is accepted")
    if 0 < abs(number) <= 2.0**-150:
        raise InvalidArgument(f"global_scale is {number}; as a float32 it would be 0")
    return library.scalar(data, float(number))


def _is_basic_index(index: object) -> bool:
    return isinstance(index, (numbers.Integral, slice)) and not isinstance(index, bool)


def require_block_scaled(name: str, value: object) -> None:
    if not isinstance(value, BlockScaled):
        raise InvalidArgument(
            f"{name} has type {type(value).__name__}; a truetile.BlockScaled is accepted, "
            "such as truetile.quantize returns"
        )


def _introduce_to_torch() -> None:
    from truetile._torch import serialization

    serialization.register(BlockScaled, unchecked)


when_torch_is_imported(_introduce_to_torch)
