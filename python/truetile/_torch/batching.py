"""How the ops run under torch.vmap."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard, _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.utils import _pytree as pytree

from truetile._torch.parameters import Values
from truetile.errors import InvalidArgument, Unsupported

# The tensors of dense attention that start with the batch axis, and those that it takes unstrided.
_BATCH_FIRST = {"q", "k", "v", "out", "lse", "residual", "dout", "dlse"}
_CONTIGUOUS = {"lse", "residual"}


# From an op, the number of samples, its arguments and the mapped axis of each (or None), to its
# results with the samples first.
Rule = Callable[[Any, int, Values, Values], Any]


def kernel(op: Any, rule: Rule, flat: Values) -> Any:
    """For the FuncTorchBatched key. That of torch 2.5's register_vmap drops gradients."""
    interpreter = retrieve_current_functorch_interpreter()
    level = interpreter.level()
    leaves, tree = pytree.tree_flatten(flat)
    pairs = [
        _functorch._unwrap_batched(x, level) if torch.is_tensor(x) else (x, None) for x in leaves
    ]
    values, axes = (pytree.tree_unflatten(side, tree) for side in zip(*pairs, strict=True))
    with _ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.FuncTorchBatched)):
        if all(axis is None for _, axis in pairs):
            return op(*flat)
        results = rule(op, interpreter.batch_size(), values, axes)
    return pytree.tree_map_only(
        torch.Tensor, lambda x: _functorch._add_batch_dim(x, 0, level), results
    )


def one_by_one(op: Any, samples: int, flat: Values, axes: Values) -> Any:
    for index, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None:
            _require_own_parts(op, index, flat, axes[index])
    if samples == 0:
        raise Unsupported(f"vmap has 0 samples; {op.name()} accepts 1 or more")

    def call(sample: int) -> Any:
        return op(
            *pytree.tree_map(lambda x, a: x if a is None else x.select(a, sample), flat, axes)
        )

    results = [call(sample) for sample in range(samples)]
    if results[0] is None:
        return None
    return pytree.tree_map(lambda *parts: torch.stack(parts), *results)


def _require_own_parts(op: Any, index: int, flat: Values, axis: int | None) -> None:
    """A sample's call sees only its own part of the written argument at `index`."""
    names, written = [argument.name for argument in op._schema.arguments], flat[index]
    accepted = "a tensor with a part for each sample is accepted"
    if axis is None:
        raise InvalidArgument(
            f"{names[index]} is written, and vmap does not map over it; {accepted}"
        )
    parts = np.moveaxis(_addresses(written), axis, 0)
    if np.shares_memory(parts[:1], parts[1:]):
        raise InvalidArgument(f"{names[index]} is written, and its samples overlap; {accepted}")
    for name, other in zip(names, flat, strict=True):
        is_near = torch.is_tensor(other) and torch._C._is_alias_of(written, other)
        if name != names[index] and is_near and np.shares_memory(parts, _addresses(other)):
            raise InvalidArgument(f"{names[index]} is written, and overlaps {name}; {accepted}")


def _addresses(tensor: torch.Tensor) -> NDArray[Any]:
    """An array that is laid out like the tensor within its storage. It must not be read."""
    size = tensor.itemsize
    layout = {
        "data": (1 + size * int(tensor.storage_offset()), True),  # 0 would be taken for none
        "shape": tuple(map(int, tensor.shape)),
        "strides": tuple(size * int(stride) for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"typestr": f"V{size}"}))


def as_one_batch(op: Any, samples: int, flat: Values, axes: Values) -> Any:
    """For dense attention: one call, if the samples can join its batch axis."""
    names = [argument.name for argument in op._schema.arguments]
    # Every sample has its own gradient of the sinks.
    shared = {"alibi_slopes"} if "dout" in names else {"alibi_slopes", "sinks"}
    joined = []
    for name, value, axis in zip(names, flat, axes, strict=True):
        if not torch.is_tensor(value) or (name in shared and axis is None and value.ndim == 1):
            joined.append(value)
        elif name in _BATCH_FIRST and axis is not None:
            batch = value.movedim(axis, 0).flatten(0, 1)
            joined.append(batch.contiguous() if name in _CONTIGUOUS else batch)
        else:
            return one_by_one(op, samples, flat, axes)
    sizes = flat[0].movedim(axes[0], 0).shape[:2]
    results = op(*joined)
    # Only the empty gradient of absent sinks has one axis.
    parts = [x.unflatten(0, sizes) if x.ndim > 1 else x.expand(samples, 0) for x in results]
    return type(results)(parts)
