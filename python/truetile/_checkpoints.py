"""Block-scaled weights, as other libraries store them. A layout is told by its keys and dtypes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from truetile._dispatch import backend_of
from truetile._formats import Parts, scales_shape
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

_FP8_LAYOUTS = {("weight", "weight_scale"), ("weight", "weight_scale_inv")}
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


def input_scale(tensors: Mapping[str, Any], prefix: str) -> float | None:
    """The global scale that a layer's NVFP4 activations were calibrated to, if they were."""
    keys = [key for key in ("input_scale", "input_global_scale") if prefix + key in tensors]
    if len(keys) > 1:
        raise InvalidArgument(f"tensors has {keys} under the prefix {prefix!r}; one is accepted")
    return _multiplier(prefix + keys[0], tensors[prefix + keys[0]]) if keys else None


def _parts(found: dict[str, Any]) -> Parts:
    keys = tuple(found)
    if keys not in _FP8_LAYOUTS | _MX_LAYOUTS | _NVFP4_LAYOUTS:
        raise InvalidArgument(
            "the layouts of DeepSeek, ModelOpt, compressed-tensors and gpt-oss are accepted"
        )
    data, scales, *global_scale = found.values()
    if keys[-1] == "weight_scale_inv":  # which multiplies, despite its name
        if _is_mxfp8(data, scales):
            return Parts(data, scales, "mxfp8", False, None)
        return _float_scaled(data, scales, (*_FLOATS, "float8_e8m0fnu"))
    if keys in _FP8_LAYOUTS and _dtype(data) in _MXFP8 and _dtype(scales) in _FLOATS:
        return _float_scaled(data, scales, _FLOATS)
    if global_scale and _dtype(data) in _FP4 and _dtype(scales) == "float8_e4m3fn":
        return Parts(data, scales, "nvfp4", False, _multiplier(keys[-1], global_scale[0]))
    mx_format = "mxfp4" if _dtype(data) in _FP4 else _MXFP8.get(_dtype(data))
    if mx_format and not global_scale and _dtype(scales) in _E8M0:
        return Parts(data, scales, mx_format, False, None)
    raise InvalidArgument("the dtypes of FP8, MXFP8, MXFP4 and NVFP4 are accepted")


def _is_mxfp8(data: Any, scales: Any) -> bool:
    return (
        _dtype(data) == "float8_e4m3fn"
        and _dtype(scales) in _E8M0
        and data.ndim > 1
        and scales.shape == scales_shape(data.shape, "mxfp8", False)
    )


def _float_scaled(data: Any, scales: Any, scales_dtypes: tuple[str, ...]) -> Parts:
    if _dtype(data) != "float8_e4m3fn" or _dtype(scales) not in scales_dtypes:
        raise Unsupported(
            f"FP8 with floating-point scales is accepted as float8_e4m3fn, with scales of "
            f"{', '.join(scales_dtypes)}"
        )
    if data.ndim < 2:
        raise InvalidArgument("a weight of 2 or more axes is accepted")
    if data.ndim == 2 and scales.ndim == 4 and tuple(scales.shape[1::2]) == (1, 1):
        scales = scales[:, 0, :, 0]  # ModelOpt keeps the axes that it reduced
    if scales.shape == data.shape[:-1]:
        scales = scales[..., None]
    formats = ("fp8_128x128", "fp8_rowwise", "fp8_1x128")
    shapes = {format: scales_shape(data.shape, format, False) for format in formats}
    fitting = [format for format in formats if shapes[format] == scales.shape]
    if fitting:
        _refuse_other_blocks(data.shape, scales.shape, fitting[0])
    if fitting and _dtype(scales) == "float32":
        return Parts(data, scales, fitting[0], False, None)
    if not fitting and math.prod(scales.shape) != 1:
        raise Unsupported(
            "FP8 with floating-point scales is accepted with one scale for the tensor, for each "
            "row, or for each block of 1x128 or 128x128"
        )
    format = fitting[0] if fitting else "fp8_rowwise"
    widened = backend_of("weight", data).library.empty(data, shapes[format], "float32")
    widened[...] = scales if fitting else scales.reshape(())
    return Parts(data, widened, format, False, None)


def _refuse_other_blocks(shape: Sequence[int], scales: Sequence[int], format: str) -> None:
    """Whole blocks of 96 can give as many scales as blocks of 128 whose last is partial."""
    axes = {"fp8_128x128": (-2, -1), "fp8_1x128": (-1,)}.get(format, ())
    if axes and all(shape[axis] == 96 * scales[axis] > 96 for axis in axes):
        raise InvalidArgument(
            f"blocks of 96 fit as well as those of 128; if it has 128, wrap the weight with "
            f"BlockScaled(data, scales, {format!r})"
        )


def _multiplier(key: str, scale: Any) -> float:
    """compressed-tensors stores the number that it divides by."""
    values = scale.reshape(-1).tolist()
    if _dtype(scale) not in _FLOATS or len(values) != 1 or not 0 < values[0] < math.inf:
        raise InvalidArgument(f"{key} is {values[:4]}, and one positive finite float is accepted")
    return 1 / float(values[0]) if key.endswith("_global_scale") else float(values[0])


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
