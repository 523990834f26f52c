from collections.abc import Sequence
from typing import Any

from truetile._backend import Backend
from truetile._block_scaled import BlockScaled
from truetile._dispatch import backend_of, explainable


@explainable
def grouped_mm(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    bias: Any = None,
    out_dtype: Any = None,
    fast: bool = False,
    out: Any = None,
) -> Any:
    """Multiply each expert's rows by its weights: a[rows of e] b[e]^T + bias[e], in float32.

    Gradients reach the bias, and each operand that is not quantised.

    Args:
        a: (rows, K), sorted by expert: a BlockScaled, float16 or bfloat16; on the CPU also
            float32. K is a multiple of 8, of 16 with a quantised operand, or of 32 with FP4.
        b: (E, N, K), likewise, where N is a multiple of 8. Two plain operands have one dtype, and
            two quantised ones pair as in `scaled_mm`.
        offsets: (E + 1,), int32 or int64, on the same device. Expert e has the rows from
            offsets[e] to offsets[e + 1]. Rows outside every expert give 0.
        bias: (E, N), float16, bfloat16 or float32.
        out_dtype: By default that of `out`, or of a plain `a`, or else bfloat16.
        fast: As in `scaled_mm`, for a quantised `a` and prepared MXFP4 weights.
        out: Write the result, (rows, N), into this array, whose last stride is 1.
    """
    backend, (left, right) = operands("a", (a, b))
    ops = backend.ops
    if backend.wants_gradient((*_arrays_of(left, right), bias, out)):
        codes = [each for each in (left, right) if isinstance(each, tuple)]
        backend.refuse_gradient("grouped_mm of quantised operands", _arrays_of(*codes))
        if out is not None:
            backend.refuse_gradient("grouped_mm with out", (left, right, bias, out))
        ops = backend.autograd
    return ops.grouped_mm(
        a=left, b=right, offsets=offsets, bias=bias, out_dtype=out_dtype, fast=fast, out=out
    )


@explainable
def moe(
    x: Any,
    up: Any,
    down: Any,
    expert_ids: Any,
    expert_weights: Any,
    *,
    up_bias: Any = None,
    down_bias: Any = None,
    activation: str = "swiglu",
    activation_format: str | None = None,
    out: Any = None,
) -> Any:
    """A layer of gated experts, routed on the device. It has no derivative.

    A token gets the sum of weight * (down(act(up(x) + up_bias)) + down_bias) over its experts.

    Args:
        x: (T, D), float16 or bfloat16; on the CPU also float32.
        up, down: (E, 2 I, D) and (E, D, I): each a BlockScaled, or an array of the dtype of x.
            D and I are multiples of 8, of 16 with a quantised operand, or of 32 with FP4.
        expert_ids: (T, k), int32 or int64. An id of -1 is skipped.
        expert_weights: (T, k), float16, bfloat16 or float32.
        up_bias, down_bias: (E, 2 I) and (E, D), likewise.
        activation: "swiglu" and "geglu" take the gate from the first I features. "gpt_oss" is
            that model's form, which is interleaved and clamped.
        activation_format: Quantise the input of both products to this format.
        out: Write the result, which is like x, into this array, whose last stride is 1.
    """
    backend, (x, up, down) = operands("x", (x, up, down), out)
    others = expert_weights, up_bias, down_bias, out
    backend.refuse_gradient("moe", (*_arrays_of(x, up, down), *others))
    return backend.ops.moe(
        x=x,
        up=up,
        down=down,
        expert_ids=expert_ids,
        expert_weights=expert_weights,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=activation,
        activation_format=activation_format,
        out=out,
    )


def operands(name: str, given: Sequence[Any], out: Any = None) -> tuple[Backend, Sequence[Any]]:
    """As _core takes them. The first, which has this name, decides the backend."""
    taken = [each._parts if isinstance(each, BlockScaled) else each for each in given]
    if name == "a" and isinstance(given[0], BlockScaled):
        return backend_of("a.data", taken[0].data), taken
    backend = backend_of(name, given[0])
    return backend, backend.autocast(taken, out) if backend.may_autocast() else taken


def _arrays_of(*operands: Any) -> list[Any]:
    return [part for each in operands for part in (each if isinstance(each, tuple) else (each,))]
