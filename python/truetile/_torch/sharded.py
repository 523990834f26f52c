"""Attention on DTensors: each rank runs the op on its share of the batch and the heads.

Any other placement is first redistributed. Shards of the sequence become shards of the heads by an
all-to-all, as in DeepSpeed-Ulysses, and the results stay sharded by head.
"""

from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from truetile._mask_parts import MaskParts
from truetile._torch.autograd import Call
from truetile._torch.operation import Attending
from truetile._torch.parameters import Values
from truetile._torch.registry import merge
from truetile._values import SCALES
from truetile.errors import InvalidArgument


class Axes(NamedTuple):
    """Where a tensor has its batch and its heads. It is the same for all of those that it lacks."""

    batch: int | None = None
    heads: int | None = None


_BATCH, _HEADS = range(2)


class _Watch(torch.autograd.Function):  # type: ignore[misc]
    """The ops save local tensors, whose versions a write to their DTensors does not change."""

    @staticmethod
    def forward(ctx: Any, result: Any, saved: list[Any]) -> Any:
        ctx.save_for_backward(*saved)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Values:
        _ = ctx.saved_tensors  # which compares the versions
        return gradient, None


class Split:
    """Which of those two, if either, each dimension of the mesh divides."""

    def __init__(self, name: str, first: Any, axes: Axes, heads: int) -> None:
        """`first` decides. `heads` is the number of groups of heads that can be parted."""
        self.mesh = first.device_mesh
        self.name = name
        self.roles: list[int | None] = []
        self._read: list[Any] = []
        sizes = [1 if axes.batch is None else first.shape[axes.batch], heads]
        for index, placement in enumerate(first.placements):
            ranks = self.mesh.size(index)
            order = (_BATCH, _HEADS) if placement == Shard(0) else (_HEADS, _BATCH)
            fitting = [
                role for role in order if sizes[role] % ranks == 0 and axes[role] is not None
            ]
            role = fitting[0] if fitting and not placement.is_replicate() else None
            if role is not None:
                sizes[role] = sizes[role] // ranks
            self.roles.append(role)

    def placements(self, axes: Axes, otherwise: Any) -> list[Any]:
        """`otherwise` is for the dimensions that divide an axis which the tensor lacks."""
        return [
            Replicate() if role is None else otherwise if axes[role] is None else Shard(axes[role])
            for role in self.roles
        ]

    def local(self, name: str, tensor: Any, axes: Axes) -> Any:
        """This rank's share. A plain tensor is taken to be the same on every rank."""
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, self.placements(Axes(), Replicate()))
        self._require_same_mesh(name, tensor)
        placements = tuple(self.placements(axes, Replicate()))
        if tensor.placements != placements:  # torch 2.5 cannot differentiate a change of nothing
            tensor = tensor.redistribute(placements=placements)
        self._read.append(tensor)
        return tensor.to_local(grad_placements=self.placements(axes, Partial()))

    def written(self, name: str, tensor: Any, axes: Axes) -> Any:
        self._require_same_mesh(name, tensor)
        placements = tuple(self.placements(axes, Replicate()))
        if tensor.placements != placements:
            raise InvalidArgument(
                f"{name} has placements {tensor.placements}; those of the result, {placements}, "
                "are accepted"
            )
        torch.autograd.graph.increment_version(tensor)
        return tensor.to_local()

    def whole(self, local: torch.Tensor, axes: Axes) -> Any:
        return DTensor.from_local(local, self.mesh, self.placements(axes, Replicate()))

    def watched(self, *results: Any) -> Values:
        """Makes backward refuse a DTensor that has been written since."""
        if torch.compiler.is_compiling() or not results[0].requires_grad:
            return results
        return tuple(_Watch.apply(result, [*self._read, *results]) for result in results)

    def seed(self, drawn: torch.Tensor) -> torch.Tensor:
        """Replicas drop the same weights and shards drop others, however the ranks were seeded."""
        largest = [Partial("max") for _ in self.roles]
        shard = 0
        for index, role in enumerate(self.roles):
            if role is not None:
                shard = shard * self.mesh.size(index) + self.mesh.get_local_rank(index)
        return DTensor.from_local(drawn, self.mesh, largest).full_tensor() ^ shard

    def _require_same_mesh(self, name: str, tensor: Any) -> None:
        if tensor.device_mesh != self.mesh:
            raise InvalidArgument(
                f"{name} is on {tensor.device_mesh}; it must be on {self.mesh}, like {self.name}"
            )


def attention(ops: Attending, call: Call) -> Values:
    q, k, v = call["q"], call["k"], call["v"]
    sinks, slopes, out = call.get("sinks"), call.get("alibi_slopes"), call.get("out")
    for name, tensor in (("k", k), ("v", v), ("out", q if out is None else out)):
        _require_dtensor(name, tensor, "q")
    rows, lse_axes = _result_axes(q)
    _require_shapes(q, k, v, sinks, slopes)
    is_multi_query = k.shape[-2] == 1
    split = Split("q", q, rows, q.shape[-2] if is_multi_query else k.shape[-2])
    keys = Axes(rows.batch) if is_multi_query else rows
    has_rows = isinstance(slopes, torch.Tensor) and slopes.ndim == 2
    axes = {
        "q": rows,
        "k": keys,
        "v": keys,
        "sinks": Axes(heads=0),
        "alibi_slopes": Axes(rows.batch, 1) if has_rows else Axes(heads=0),
        "cu_seqlens_q": Axes(),
        "cu_seqlens_k": Axes(),
    }
    for name in SCALES:
        if isinstance(scale := call.get(name), torch.Tensor):
            axes[name] = _scale_axes(name, scale, k, rows.batch)
    local = {name: split.local(name, call.get(name), where) for name, where in axes.items()}
    if "bias" in call:
        local |= _local_masking(split, call)
    if out is not None:
        local["out"] = split.written("out", out, rows)
    if call.get("dropout_seed") is not None:
        local["dropout_seed"] = split.seed(call["dropout_seed"])
    result, lse = ops.call({**call, **local})
    if out is not None:
        return out, split.whole(lse, lse_axes)
    return split.watched(split.whole(result, rows), split.whole(lse, lse_axes))


def _scale_axes(name: str, scale: torch.Tensor, k: Any, batch_axis: int | None) -> Axes:
    if scale.numel() == 1:
        return Axes()
    kv_heads = k.shape[-2]
    rows = (tuple(k.shape[:-3]) or (scale.shape[0],)) if scale.ndim == 2 else ()
    _require_shape(name, scale, (*rows, kv_heads))
    return Axes(batch_axis if rows else None, None if kv_heads == 1 else scale.ndim - 1)


def _local_masking(split: Split, call: Call) -> Call:
    """Axes of size 1 are broadcast, so every rank keeps them."""
    batch, _, heads, _ = call["q"].shape

    def share(name: str, tensor: Any, batch_axis: int, head_axis: int) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        axes: list[int | None] = []
        for axis, size in ((batch_axis, batch), (head_axis, heads)):
            if axis >= 0 and tensor.shape[axis] not in (1, size):
                raise InvalidArgument(
                    f"{name} has shape {tuple(tensor.shape)}; one that broadcasts to q's {batch} "
                    f"sequences and {heads} heads is accepted"
                )
            axes.append(axis if axis >= 0 and tensor.shape[axis] != 1 else None)
        return split.local(name, tensor, Axes(*axes))

    mask, bias, relative = call["mask"], call["bias"], call["relative_bias"]
    if mask is not None:
        elements, key_blocks, query_blocks = [share("mask", part, 0, 1) for part in mask[:3]]
        mask = MaskParts(elements, key_blocks, query_blocks, mask.keys)
    rank = getattr(bias, "ndim", 0)
    return {
        "mask": mask,
        "bias": share("bias", bias, rank - 4, rank - 3),
        "relative_bias": share("relative_bias", relative, -1, getattr(relative, "ndim", 0) - 2),
    }


def merge_attention(outs: Values, lses: Values) -> Values:
    rows, lse_axes = _result_axes(outs[0])
    split = Split("outs[0]", outs[0], rows, outs[0].shape[-2])
    *batch, queries, heads, _ = outs[0].shape

    def shares(name: str, parts: Values, axes: Axes, shape: Values) -> Values:
        for index, part in enumerate(parts):
            _require_dtensor(f"{name}[{index}]", part, "outs[0]")
            _require_shape(f"{name}[{index}]", part, shape)
        return tuple([split.local(name, part, axes) for part in parts])

    local_outs = shares("outs", outs, rows, tuple(outs[0].shape))
    local_lses = shares("lses", lses, lse_axes, (*batch, heads, queries))
    out, lse = merge.call({"outs": local_outs, "lses": local_lses})
    return split.watched(split.whole(out, rows), split.whole(lse, lse_axes))


def _result_axes(rows: torch.Tensor) -> tuple[Axes, Axes]:
    """Those of an output and of its LSE."""
    return (Axes(0, 2), Axes(0, 1)) if rows.ndim == 4 else (Axes(heads=1), Axes(heads=0))


def _require_dtensor(name: str, tensor: Any, like: str) -> None:
    if not isinstance(tensor, DTensor):
        raise InvalidArgument(
            f"{name} has type {type(tensor).__name__}; it must be a DTensor, like {like}"
        )


def _require_shapes(q: Any, k: Any, v: Any, sinks: Any, slopes: Any) -> None:
    """Sizes that do not fit may give some ranks shares that do, so they are checked whole."""
    batch, heads = tuple(q.shape[:-3]), q.shape[-2]
    if k.shape[-2] == 0 or heads % k.shape[-2]:
        raise InvalidArgument(
            f"q has {heads} heads and k has {k.shape[-2]}; q's must be a multiple of k's"
        )
    _require_shape("k", k, (*batch, *k.shape[-3:]))
    _require_shape("v", v, (*k.shape[:-1], v.shape[-1]))
    if isinstance(sinks, torch.Tensor):
        _require_shape("sinks", sinks, (heads,))
    if isinstance(slopes, torch.Tensor):
        rows = (batch or (slopes.shape[0],)) if slopes.ndim == 2 else ()
        _require_shape("alibi_slopes", slopes, (*rows, heads))


def _require_shape(name: str, tensor: torch.Tensor, shape: Values) -> None:
    if tuple(tensor.shape) != shape:
        raise InvalidArgument(f"{name} has shape {tuple(tensor.shape)}; {shape} is accepted")
