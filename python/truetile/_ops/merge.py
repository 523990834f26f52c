from collections.abc import Sequence

from truetile._dispatch import backend_of
from truetile._ops.attention import Array
from truetile.errors import InvalidArgument


def merge_attention(outs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Combine attention over separate sets of keys into the (out, lse) of attention over them all.

    A row of a part whose LSE is -inf is absent, whatever its output holds. A row that is absent
    from every part gets output 0 and LSE -inf. With torch, both results are differentiable in
    both arguments.

    Args:
        outs: One or more outputs of the same dtype, each (batch, queries, heads, value_dim) or
            (total_queries, heads, value_dim).
        lses: Their float32 LSEs, each (batch, heads, queries) or (heads, total_queries).
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if len(lses) != len(outs):
        raise InvalidArgument(f"lses has {len(lses)} parts; it must have {len(outs)}, like outs")
    backend = backend_of("outs[0]", outs[0])
    ops = backend.autograd if backend.wants_gradient(outs + lses) else backend.ops
    out, lse = ops.merge_attention(outs=outs, lses=lses)
    return out, lse


def _parts(name: str, arrays: Sequence[Array]) -> tuple[Array, ...]:
    # Iterating over one dense array would pass its batch off as packed parts.
    if not isinstance(arrays, Sequence):
        raise InvalidArgument(
            f"{name} has type {type(arrays).__name__}; a list or tuple of arrays is accepted"
        )
    if not arrays:
        raise InvalidArgument(f"{name} has 0 parts; 1 or more are accepted")
    return tuple(arrays)
