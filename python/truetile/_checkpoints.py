"""Block-scaled weights, as other libraries store them. A layout is told by its keys and dtypes."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from truetile._formats import Parts
from truetile.errors import InvalidArgument, Unsupported

Made = TypeVar("Made")

WEIGHT_KEYS = (
    *("weight", "weight_packed", "blocks"),
    *("weight_scale", "weight_scale_inv", "scales"),
    *("weight_scale_2", "weight_global_scale"),
)
# With any of these, the layer is more than a product with the scaled elements.
_MODIFIERS = (
    *("weight_zero_point", "weight_g_idx", "weight_bitmask"),
    *("pre_quant_scale", "svdquant_lora_a"),
)
_KEYS = (*WEIGHT_KEYS, *_MODIFIERS)

_FP4 = ("uint8", "float4_e2m1fn_x2")
_E8M0 = ("uint8", "float8_e8m0fnu")
_MXFP8 = {"float8_e4m3fn": "mxfp8", "float8_e5m2": "mxfp8_e5m2"}
_FLOATS = ("float32", "bfloat16", "float16")
_FLOAT_SCALES = "that is FP8 with floating-point scales, which truetile does not have"

_MX_LAYOUTS = {
    ("weight", "weight_scale"),
    ("weight_packed", "weight_scale"),
    ("blocks", "scales"),
}
_NVFP4_LAYOUTS = {
    ("weight", "weight_scale", "weight_scale_2"),
    ("weight", "weight_scale", "weight_global_scale"),
    ("weight_packed", "weight_scale", "weight_global_scale"),
}


def load(tensors: Mapping[str, Any], prefix: str, make: Callable[..., Made]) -> Made:
    """`make` takes the parts, and refuses those that do not fit together."""
    found = {key: tensors[prefix + key] for key in _KEYS if prefix + key in tensors}
    try:
        return make(*_parts(found))
    except (InvalidArgument, Unsupported) as error:
        raise type(error)(f"tensors has {_listing(tensors, prefix)}; {error}") from None


def _parts(found: dict[str, Any]) -> Parts:
    keys = tuple(found)
    if keys == ("weight", "weight_scale_inv"):
        raise Unsupported(_FLOAT_SCALES)
    if keys not in _MX_LAYOUTS | _NVFP4_LAYOUTS:
        raise InvalidArgument(
            "the layouts of ModelOpt, compressed-tensors and gpt-oss are accepted"
        )
    data, scales, *global_scale = found.values()
    if global_scale and _dtype(data) in _FP4 and _dtype(scales) == "float8_e4m3fn":
        return Parts(data, scales, "nvfp4", False, _multiplier(keys[-1], global_scale[0]))
    mx_format = "mxfp4" if _dtype(data) in _FP4 else _MXFP8.get(_dtype(data))
    if mx_format and not global_scale and _dtype(scales) in _E8M0:
        return Parts(data, scales, mx_format, False, None)
    if _dtype(data) in _MXFP8 and _dtype(scales) in _FLOATS:
        raise Unsupported(_FLOAT_SCALES)
    raise InvalidArgument("the dtypes of MXFP8, MXFP4 and NVFP4 are accepted")


def _multiplier(key: str, scale: Any) -> float:
    """compressed-tensors stores the number that it divides by."""
    values = scale.reshape(-1).tolist()
    if _dtype(scale) not in _FLOATS or len(values) != 1 or not 0 < values[0] < math.inf:
        raise InvalidArgument(f"{key} is {values[:4]}, and one positive finite float is accepted")
    return 1 / float(values[0]) if key == "weight_global_scale" else float(values[0])


def _dtype(array: Any) -> str:
    return str(getattr(array, "dtype", type(array).__name__)).removeprefix("torch.")


def _listing(tensors: Mapping[str, Any], prefix: str) -> str:
    most = 8
    keys = [key for key in tensors if key.startswith(prefix)]
    entries = [
        f"{key[len(prefix) :]!r} ({_dtype(tensors[key])}, {[*getattr(tensors[key], 'shape', ())]})"
        for key in keys[:most]
    ]
    more = f" and {len(keys) - most} more" if len(keys) > most else ""
    return f"{', '.join(entries) or 'no key'}{more} under the prefix {prefix!r}"
