"""The stored form of a BlockScaled. Every later release must still load each version.

Version 2 has these entries, each under the caller's prefix:

    version       int32 scalar
    entries       uint8 vector, the names of the entries below in ASCII, with spaces between
    format        uint8 vector, the format's name in ASCII
    swizzled      uint8 scalar, 0 or 1
    data, scales  uint8, in the shapes that BlockScaled takes; float32 scales stay float32
    global_scale  float32 scalar, or a vector of one for each matrix; left out if there is none

Version 1 has no `entries`, and is also the state of its pickles. A pickle of version 2 holds the
version and the five arguments of BlockScaled, with only the last three entries above as arrays:
torch may unpickle before it fills its tensors, or put them on the meta device.
"""

import math
from collections.abc import Mapping
from typing import Any

from truetile import _core
from truetile._arrays import Library
from truetile._dispatch import backend_of
from truetile._formats import Parts, plain_scales_dtype
from truetile.errors import InvalidArgument, Unsupported

VERSION = 2
_REQUIRED = "format swizzled data scales"
_WITH_GLOBAL_SCALE = f"{_REQUIRED} global_scale"


def store(library: Library, parts: Parts, prefix: str) -> dict[str, Any]:
    data, scales, format, swizzled, global_scale = _plain(library, parts)
    entries = {
        "format": library.on_cpu(list(format.encode("ascii")), "uint8"),
        "swizzled": library.on_cpu(int(swizzled), "uint8"),
        "data": data,
        "scales": scales,
    }
    if global_scale is not None:
        entries["global_scale"] = global_scale
    header = {
        "version": library.on_cpu(VERSION, "int32"),
        "entries": library.on_cpu(list(" ".join(entries).encode("ascii")), "uint8"),
    }
    return {prefix + key: array for key, array in (header | entries).items()}


def load(tensors: Mapping[str, Any], prefix: str) -> Parts:
    def name(key: str) -> str:
        return f"tensors[{prefix + key!r}]"

    def entry(key: str, dtype: str) -> Any:
        if prefix + key not in tensors:
            raise InvalidArgument(
                f"{name(key)} is missing; the entries of state_dict(prefix={prefix!r}) are accepted"
            )
        array = tensors[prefix + key]
        if backend_of(name(key), array).library.dtype(dtype) != array.dtype:
            raise InvalidArgument(f"{name(key)} has dtype {array.dtype}; {dtype} is accepted")
        return array

    def text(key: str) -> str:
        return bytes(entry(key, "uint8").reshape(-1).tolist()).decode("ascii", "replace")

    version = entry("version", "int32").tolist()
    _require_known(name("version"), version)
    is_scaled = prefix + "global_scale" in tensors
    if version > 1:
        listed = text("entries")
        if listed not in (_REQUIRED, _WITH_GLOBAL_SCALE):
            raise InvalidArgument(
                f"{name('entries')} is {listed!r}; {_REQUIRED!r} is accepted, with or without "
                "' global_scale'"
            )
        if is_scaled and listed == _REQUIRED:
            raise InvalidArgument(
                f"{name('global_scale')} is not of this tensor, which was stored without one; "
                f"the entries of state_dict(prefix={prefix!r}) are accepted"
            )
        is_scaled = listed == _WITH_GLOBAL_SCALE
    format = text("format")
    _core.own_dtypes(format)  # refuses one that is unknown
    return _in_own_dtypes(
        entry("data", "uint8"),
        entry("scales", plain_scales_dtype(format)),
        format,
        entry("swizzled", "uint8").tolist(),
        entry("global_scale", "float32") if is_scaled else None,
    )


def to_pickle(library: Library, parts: Parts) -> dict[str, Any]:
    return {"version": VERSION, **_plain(library, parts)._asdict()}


def from_pickle(state: Mapping[str, Any]) -> Parts:
    if not isinstance(state.get("version"), int):
        return load(state, "")
    _require_known("the version of a pickled BlockScaled", state["version"])
    return _in_own_dtypes(*(state[key] for key in Parts._fields))


def _require_known(name: str, version: object) -> None:
    if version not in range(1, VERSION + 1):
        raise Unsupported(
            f"{name} is {version}; truetile {_core.version()} reads versions 1 to {VERSION}, and "
            "later versions need a later release"
        )


def stored_shape(global_scale: Any) -> tuple[int, ...]:
    return () if math.prod(global_scale.shape) == 1 else tuple(global_scale.shape)


def _plain(library: Library, parts: Parts) -> Parts:
    data, scales, format, swizzled, global_scale = parts
    if global_scale is not None:
        # A copy: the experts of one tensor share it, and safetensors refuses shared memory.
        shape = stored_shape(global_scale)
        copy = library.empty(global_scale, shape, "float32")
        copy[...] = library.stored("global_scale", global_scale, "float32").reshape(shape)
        global_scale = copy
    data = _own_bytes(library, "data", data, "uint8")
    scales = _own_bytes(library, "scales", scales, plain_scales_dtype(format))
    return Parts(data, scales, format, swizzled, global_scale)


def _own_bytes(library: Library, name: str, array: Any, dtype: str) -> Any:
    """torch saves, pickles and deep-copies the whole storage of a view."""
    codes = library.stored(name, array, dtype)
    is_part = library.is_torch and codes.untyped_storage().nbytes() > codes.nbytes
    return codes.clone() if is_part else codes


def _in_own_dtypes(data: Any, scales: Any, format: str, swizzled: Any, global_scale: Any) -> Parts:
    data, scales = (
        array.view(backend_of("data", array).library.dtype(own))
        for array, own in zip((data, scales), _core.own_dtypes(format), strict=True)
    )
    return Parts(data, scales, format, swizzled, global_scale)
