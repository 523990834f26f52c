from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Mapping
from typing import Any

from truetile import _checkpoints, _indexing, _prepare, _state_dict
from truetile._arrays import Library
from truetile._dependencies import when_torch_is_imported
from truetile._dispatch import backend_of
from truetile._formats import OWN_DTYPES, Parts, is_repacked, value_shape
from truetile._values import to_flag
from truetile.errors import InvalidArgument

_LARGEST_FLOAT32 = 2.0**128 - 2.0**104


class BlockScaled:
    """A (..., rows, K) tensor whose values are data * block scale * global_scale.

    It wraps its arrays without copying them. Blocks run along K and hold 32 elements in the MX
    formats and 16 in NVFP4. The names of the others give their blocks. The last may be partial.

    Args:
        data: (..., rows, K), or (..., rows, K / 2) for FP4, in the format's dtype or uint8. With
            linear scales, (..., rows, blocks, bytes of a block) works too, as in gpt-oss.
        scales: (..., rows, blocks), in the format's dtype or uint8. Swizzled scales are padded to
            multiples of 128 rows and 4 blocks, and those two axes may be flattened into one.
            fp8_128x128 has a row of them for every 128 rows, and fp8_rowwise one block.
        format: "mxfp8", "mxfp8_e5m2", "mxfp4" or "nvfp4"; or "fp8_1x128", "fp8_128x128" or
            "fp8_rowwise", whose scales are float32 and linear, and which have no global scale.
        swizzled: The scales lie in the 128x4 tiles that Blackwell's tensor cores read.
        global_scale: A float, or an array of one float32 on the device of the data. Values of shape
            (E, rows, K) may have one for each matrix, in an array of shape (E,).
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
        if self.prepared:  # only prepare() can vouch for the order and the values
            raise InvalidArgument(
                f"data has dtype {data.dtype}; {OWN_DTYPES[format][0]} and uint8 are accepted"
            )

    @property
    def _library(self) -> Library:
        return backend_of("data", self._parts.data).library

    @property
    def data(self) -> Any:
        """Of a prepared tensor, a copy in the plain order."""
        return self._codes

    @property
    def _codes(self) -> Any:
        return self._typed(self._reordered() if self.prepared else self._parts.data, 0)

    @property
    def scales(self) -> Any:
        """Of a prepared tensor, a linear copy."""
        return self._typed(self._converted() if self.prepared else self._parts.scales, 1)

    @property
    def _held_data(self) -> Any:
        return self._parts.data if self.prepared else self._codes

    @property
    def _held_scales(self) -> Any:
        return self._parts.scales if self.prepared else self.scales

    def _typed(self, codes: Any, part: int) -> Any:
        dtype = OWN_DTYPES[self.format][part]
        is_bytes = (self._held_as_bytes or self.prepared) and dtype != "float32"
        return codes.view(self._library.dtype(dtype)) if is_bytes else codes

    @property
    def format(self) -> str:
        return self._parts.format

    @property
    def swizzled(self) -> bool:
        """Whether `scales` is."""
        return self._parts.swizzled and not self.prepared

    @property
    def prepared(self) -> bool:
        """Whether it is held in the layout of `prepare`."""
        return self._parts.swizzled and is_repacked(self._parts.data)

    @property
    def global_scale(self) -> Any:
        """An array of one float32 or of one for each matrix, or None for 1."""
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
        layout = "prepared=True" if self.prepared else f"swizzled={self.swizzled}"
        return (
            f"BlockScaled(shape={self.shape}, format={self.format!r}, {layout}, "
            f"device='{self.device}')"
        )

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> BlockScaled:
        """A view. Swizzled scales allow only the batch axes, and no slice may cut a block.

        The rows and K of a prepared tensor are taken from a plain copy.
        """
        if self.prepared and _indexing.reaches_rows(self._parts, index):
            return self.to_linear()[index]
        of_data, of_scales = _indexing.split(self._parts, index)
        scale = self.global_scale
        if scale is not None and math.prod(scale.shape) != 1:
            scale = scale[(*of_data[:1], ...)]
        return self._holding(self._held_data[of_data], self._held_scales[of_scales], scale)

    def _holding(self, data: Any, scales: Any, global_scale: Any) -> BlockScaled:
        """Other arrays in this tensor's format and layout."""
        parts = Parts(data, scales, self.format, self._parts.swizzled, global_scale)
        return unchecked(parts) if self.prepared else BlockScaled(*parts)

    def to(self, device: Any) -> BlockScaled:
        """The same tensor on `device`. Arrays that are there already are shared.

        A prepared tensor becomes plain when it leaves CUDA.
        """
        if type(device).__name__ == "dtype" or isinstance(device, type):
            raise InvalidArgument(
                f"device is {device}; a device is accepted, and dequantize() takes a dtype"
            )
        if self.prepared and not self._library.stays_on_kind(self._parts.data, device):
            return self.to_linear().to(device)
        data, scales, global_scale = (
            None if array is None else self._library.move(array, device)
            for array in (self._held_data, self._held_scales, self.global_scale)
        )
        return self._holding(data, scales, global_scale)

    def prepare(self) -> BlockScaled:
        """The same values, in the layout that this GPU multiplies fastest.

        The result shares no memory with this tensor. Where no layout is faster, or a graph is
        being traced or captured, it is this tensor itself. It may wait for the GPU.
        """
        if self.prepared or not _prepare.pays(self._parts):
            return self
        backend_of("data", self._parts.data).refuse_gradient("prepare", self._parts)
        parts = self._repacked()._parts
        return unchecked(parts._replace(global_scale=_copy_of(parts.global_scale)))

    def _repacked(self) -> BlockScaled:
        """Prepared, on any device and whether or not that pays."""
        return self if self.prepared else unchecked(_prepare.repack(self.to_linear()._parts))

    def to_swizzled(self) -> BlockScaled:
        """The same tensor with swizzled scales. The data is shared, unless it is prepared."""
        if self.prepared:
            return unchecked(self._parts._replace(data=self._reordered()), held_as_bytes=True)
        return self if self.swizzled else self._in_other_layout()

    def to_linear(self) -> BlockScaled:
        """The same tensor with linear scales. The data is shared, unless it is prepared."""
        if self.prepared:
            plain = self._reordered(), self._converted(), self.format, False, self.global_scale
            return unchecked(Parts(*plain), held_as_bytes=True)
        return self._in_other_layout() if self.swizzled else self

    def _reordered(self) -> Any:
        return backend_of("data", self._parts.data).ops.repack(t=self._parts)

    def _converted(self) -> Any:
        backend = backend_of("data", self._parts.data)
        backend.refuse_gradient("a change of layout", (self._parts.scales,))
        return backend.ops.convert_scales(t=self._parts)

    def _in_other_layout(self) -> BlockScaled:
        data, scales = self._parts.data, self._converted()
        if data.ndim > len(self.shape):  # only linear scales go with data that is split into blocks
            data = data.reshape(*self.shape[:-1], data.shape[-2] * data.shape[-1])
        parts = Parts(data, scales, self.format, not self.swizzled, self.global_scale)
        return unchecked(parts, self._held_as_bytes)

    def state_dict(self, prefix: str = "") -> dict[str, Any]:
        """Contiguous arrays of plain dtypes, as safetensors takes them, that hold everything."""
        return _state_dict.store(self._library, self._plain_parts(), prefix)

    def _plain_parts(self) -> Parts:
        return self.to_linear()._parts if self.prepared else self._parts

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Any], prefix: str = "") -> BlockScaled:
        """Wrap what `state_dict(prefix)` gave in this or an earlier release."""
        return cls(*_state_dict.load(tensors, prefix))

    @classmethod
    def from_checkpoint(cls, tensors: Mapping[str, Any], prefix: str) -> BlockScaled:
        """Wrap a weight of DeepSeek, ModelOpt, compressed-tensors or gpt-oss under `prefix`."""
        return _checkpoints.load(tensors, prefix, cls)

    # Unlike the arrays themselves, whose narrow dtypes torch cannot always pickle or clone.
    def __getstate__(self) -> dict[str, Any]:
        return _state_dict.to_pickle(self._library, self._plain_parts())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._wrap(_state_dict.from_pickle(state))

    def __copy__(self) -> BlockScaled:
        return unchecked(self._parts, self._held_as_bytes)  # the stored form copies a view

    def __deepcopy__(self, memo: dict[int, Any]) -> BlockScaled:
        if self.prepared:
            data, scales, format, swizzled, global_scale = self._parts
            copies = _copy_of(data), _copy_of(scales), format, swizzled, _copy_of(global_scale)
            return unchecked(Parts(*copies))
        tensor = object.__new__(BlockScaled)
        tensor.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return tensor


def _copy_of(array: Any) -> Any:
    """Without the rest of the storage of a view."""
    if array is None:
        return None
    return array.detach().clone() if backend_of("data", array).library.is_torch else array.copy()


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
