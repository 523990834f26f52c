"""The stored form of a BlockScaled. Every later release must still load each version.

Version 1 has these entries, each under the caller's prefix:

    version       int32 scalar
    format        uint8 vector, the format's name in ASCII
    swizzled      uint8 scalar, 0 or 1
    data, scales  uint8, in the shapes that BlockScaled takes
    global_scale  float32 scalar; left out if there is none
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from truetile import _core
from truetile._arrays import Kind, kind_of
from truetile.errors import InvalidArgument, Unsupported

if TYPE_CHECKING:
    from truetile._block_scaled import Parts

VERSION = 1


def store(kind: Kind, parts: Parts, prefix: str) -> dict[str, Any]:
    data, scales, format, swizzled, global_scale = parts
    entries = {
        "version": kind.on_cpu(VERSION, "int32"),
        "format": kind.on_cpu(list(format.encode("ascii")), "uint8"),
        "swizzled": kind.on_cpu(int(swizzled), "uint8"),
        "data": kind.stored(data, "uint8"),
        "scales": kind.stored(scales, "uint8"),
    }
    if global_scale is not None:
        # A copy: the experts of one tensor share it, and safetensors refuses shared memory.
        entries["global_scale"] = copy = kind.empty(global_scale, (), "float32")
        copy[...] = kind.stored(global_scale, "float32").reshape(())
    return {prefix + key: array for key, array in entries.items()}


def load(tensors: Mapping[str, Any], prefix: str) -> Parts:
    def entry(key: str, dtype: str) -> Any:
        name = f"tensors[{prefix + key!r}]"
        if prefix + key not in tensors:
            raise InvalidArgument(
                f"{name} is missing; the entries of state_dict(prefix={prefix!r}) are accepted"
            )
        array = tensors[prefix + key]
        if kind_of(name, array).dtype(dtype) != array.dtype:
            raise InvalidArgument(f"{name} has dtype {array.dtype}; {dtype} is accepted")
        return array

    if (version := entry("version", "int32").tolist()) != VERSION:
        raise Unsupported(
            f"tensors[{prefix + 'version'!r}] is {version}; truetile {_core.version()} reads "
            f"version {VERSION}, and later versions need a later release"
        )
    format = bytes(entry("format", "uint8").reshape(-1).tolist()).decode("ascii", "replace")
    data, scales = entry("data", "uint8"), entry("scales", "uint8")
    data, scales = (
        array.view(kind_of("data", array).dtype(own))
        for array, own in zip((data, scales), _core.own_dtypes(format), strict=True)
    )
    global_scale = entry("global_scale", "float32") if prefix + "global_scale" in tensors else None
    return data, scales, format, entry("swizzled", "uint8").tolist(), global_scale
