"""Tells torch which tensors a BlockScaled holds, so that an exported program can take one."""

import json
from collections.abc import Iterable
from typing import Any

from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree as pytree

from truetile._block_scaled import BlockScaled, unchecked

Layout = tuple[str, bool]  # format and swizzled


def _flatten_with_keys(tensor: BlockScaled) -> tuple[list[tuple[Any, Any]], Layout]:
    names = ("data", "scales") + (() if tensor.global_scale is None else ("global_scale",))
    children = [(pytree.GetAttrKey(name), getattr(tensor, name)) for name in names]
    return children, (tensor.format, tensor.swizzled)


def _flatten(tensor: BlockScaled) -> tuple[list[Any], Layout]:
    children, layout = _flatten_with_keys(tensor)
    return [child for _, child in children], layout


def _unflatten(children: Iterable[Any], layout: Layout) -> BlockScaled:
    # torch also builds trees whose leaves are not tensors. Each operation checks its operands.
    data, scales, *global_scale = children
    return unchecked((data, scales, *layout, global_scale[0] if global_scale else None))


pytree.register_pytree_node(
    BlockScaled,
    _flatten,
    _unflatten,
    serialized_type_name="truetile.BlockScaled",
    to_dumpable_context=json.dumps,
    from_dumpable_context=lambda text: tuple(json.loads(text)),
    flatten_with_keys_fn=_flatten_with_keys,
)
register_pytree_flatten_spec(BlockScaled, lambda tensor, _: _flatten(tensor)[0])  # for torch 2.5
