"""A sequence is cut into two chunks a rank. An early and a late one balance a causal mask."""

from typing import Any

import torch

from truetile._dispatch import backend_of
from truetile.distributed._ring import Ring, require_tensor, resolve
from truetile.errors import InvalidArgument


def chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def shard(tensor: torch.Tensor, *, dim: int = 1, group: Any = None) -> torch.Tensor:
    """Copy this rank's share of a whole sequence: of tokens, labels or position ids, say.

    The length along `dim` is a multiple of twice the number of ranks. Nothing is communicated, and
    the result is differentiable.
    """
    group = resolve(group)
    chunks = _cut(tensor, dim, 2 * group.size())
    return torch.cat([chunks[index] for index in chunks_of(group.rank(), group.size())], dim)


def unshard(tensor: torch.Tensor, *, dim: int = 1, group: Any = None) -> torch.Tensor:
    """Gather the whole sequence from every rank's shard. All ranks call it, and all get the whole.

    It has no derivative.
    """
    _cut(tensor, dim, 2)
    backend_of("tensor", tensor).refuse_gradient("unshard", (tensor,))
    ring = Ring(group, "tensor", tensor)
    ring.agree(
        {
            "the call": "unshard",
            "tensor": (tuple(tensor.shape), tensor.dtype, tensor.device.type),
            "dim": dim % tensor.ndim,
        }
    )
    chunks: dict[int, torch.Tensor] = {}
    for rank, (part,) in ring.circulate([tensor]):
        chunks.update(zip(chunks_of(rank, ring.size), _cut(part, dim, 2), strict=True))
    return torch.cat([chunks[index] for index in sorted(chunks)], dim)


def _cut(tensor: torch.Tensor, dim: int, count: int) -> tuple[torch.Tensor, ...]:
    require_tensor("tensor", tensor)
    if type(dim) is not int or not -tensor.ndim <= dim < tensor.ndim:
        raise InvalidArgument(
            f"dim is {dim!r}; an axis of tensor, whose shape is {tuple(tensor.shape)}, is accepted"
        )
    if tensor.shape[dim] % count:
        raise InvalidArgument(
            f"tensor has length {tensor.shape[dim]} along dim {dim}; "
            f"a multiple of {count} is accepted, as each rank holds two equal chunks"
        )
    return tuple(tensor.tensor_split(count, dim))
