"""Opens a checkpoint's quantised experts into truetile.nn.GroupedLinear.

Transformers would stack the experts' codes and drop their scales, so its loader is told to pass
over them, and they are read from the files here.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import initialization

from truetile._block_scaled import BlockScaled
from truetile._formats import block_rows, plain_scales_dtype
from truetile.errors import InvalidArgument, Unsupported
from truetile.integrations import _experts
from truetile.nn._grouped_linear import GroupedLinear
from truetile.nn._layer import STORED, stored_options

Tensors = Mapping[str, Tensor]


class StoredExperts:
    """Where a checkpoint has the weights of one module of experts."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module = name, module
        # The prefix of each projection's keys: for all its experts, or by expert and part.
        self._whole: dict[str, str] = {}
        self._pieces: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        self._bytes: dict[str, int] = defaultdict(int)

    def add(
        self, projection: str, prefix: str, tensors: Tensors, place: tuple[int, int] | None = None
    ) -> None:
        if place is None:
            self._whole[projection] = prefix
        else:
            self._pieces[projection][place] = prefix
        self._bytes[projection] += sum(tensor.nbytes for tensor in tensors.values())

    def make_room(self, model: Any) -> None:
        """An empty buffer takes each weight's place, so that a device map sees its size."""
        module, names = self.module, _experts.projections_of(self.module)
        if {*self._bytes} != {*names}:
            raise Unsupported(
                f"the checkpoint quantises {sorted(self._bytes)} of {self.name!r}; experts whose "
                f"{' and '.join(names)} are both quantised are accepted"
            )
        self._like = {name: _experts.weight_of(module, name).detach() for name in names}
        for name in names:
            room = torch.nn.Module()
            space = torch.empty(self._bytes[name], dtype=torch.uint8, device="meta")
            room.register_buffer("space", space, persistent=False)
            delattr(module, name)
            module.add_module(name, room)
        module._is_hf_initialized = True
        inside = re.escape(self.name.removeprefix(f"{model.base_model_prefix}.") + ".")
        ignored = model._keys_to_ignore_on_load_unexpected  # a list in Transformers 5.4
        model._keys_to_ignore_on_load_unexpected = (
            ignored | {inside} if isinstance(ignored, set) else [*(ignored or ()), inside]
        )

    def open(self, tensors: Tensors, **options: Any) -> None:
        """`options` are for another library's weights."""
        for name, like in self._like.items():
            room = getattr(self.module, name)
            device = room.space.device
            del room.space
            prefix, given = self._whole.get(name), options
            if prefix is None:
                weight = self._stack(tensors, name, device)
            elif f"{prefix}{STORED}version" in tensors:
                weight = BlockScaled.from_state_dict(tensors, prefix + STORED)
                given = stored_options(tensors, prefix)
            else:
                weight = BlockScaled.from_checkpoint(tensors, prefix)
            if weight.shape != like.shape:
                raise InvalidArgument(
                    f"the checkpoint has {weight!r} for '{self.name}.{name}', where the model "
                    f"needs the shape {tuple(like.shape)}"
                )
            _experts.hold(self.module, name, GroupedLinear(weight.to(device), **given), like.dtype)
        for bias in self.module.parameters(recurse=False):
            initialization.zeros_(bias)  # unless it was loaded

    def _stack(self, tensors: Tensors, name: str, device: torch.device) -> BlockScaled:
        found, count = self._pieces[name], self._like[name].shape[0]
        parts = range(2 if name == "gate_up_proj" else 1)
        if {*found} != {(expert, part) for expert in range(count) for part in parts}:
            raise InvalidArgument(
                f"the checkpoint has {len(found)} quantised weights for '{self.name}.{name}', "
                f"where the model needs {len(parts)} for each of {count} experts"
            )
        prefixes = [found[place] for place in sorted(found)]
        pieces = [BlockScaled.from_checkpoint(tensors, prefix) for prefix in prefixes]
        first = pieces[0]
        for prefix, piece in zip(prefixes, pieces, strict=True):
            if (piece.format, piece.shape) != (first.format, first.shape):
                raise Unsupported(
                    f"the checkpoint has {piece!r} under {prefix!r}, and {first!r} under "
                    f"{prefixes[0]!r}; experts of one format and shape are accepted"
                )
        if len(parts) > 1 and first.shape[0] % block_rows(first.format):
            raise Unsupported(
                f"the checkpoint has {first!r} under {prefixes[0]!r}; a gate is joined to its up "
                "projection, so whole blocks of rows are accepted"
            )

        def stacked(arrays: Sequence[Tensor], dtype: str) -> Tensor:
            plain = [array.view(getattr(torch, dtype)) for array in arrays]
            return torch.cat(plain).unflatten(0, (count, -1)).to(device)

        return BlockScaled(
            stacked([piece.data for piece in pieces], "uint8"),
            stacked([piece.scales for piece in pieces], plain_scales_dtype(first.format)),
            first.format,
            global_scale=self._global_scales(pieces, count, name, device),
        )

    def _global_scales(
        self, pieces: Sequence[BlockScaled], count: int, name: str, device: torch.device
    ) -> Tensor | None:
        if pieces[0].global_scale is None:
            return None
        scales = torch.stack([piece.global_scale for piece in pieces]).view(count, -1)
        if (scales != scales[:, :1]).any():
            raise Unsupported(
                f"the checkpoint gives a gate of '{self.name}.{name}' another global scale than "
                "its up projection; one for each expert is accepted"
            )
        return scales[:, 0].contiguous().to(device)
