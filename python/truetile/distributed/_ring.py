"""The ranks of a group as a ring, in which each passes tensors to the next."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from truetile.errors import InvalidArgument

Tensors = Sequence[torch.Tensor]

_agreements: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()


def resolve(group: Any) -> dist.ProcessGroup:
    if not (dist.is_available() and dist.is_initialized()):
        raise InvalidArgument(
            f"group is {group!r}, and torch.distributed is not initialised; "
            "call torch.distributed.init_process_group first"
        )
    if group is None:
        return dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):  # new_group gives outsiders an integer
        raise InvalidArgument(
            f"group is {group!r}; None or a process group that has this rank is accepted"
        )
    return group


def require_tensor(name: str, value: object) -> None:
    # A DTensor's shape is that of the whole, and it has no memory of its own.
    if not isinstance(value, torch.Tensor) or hasattr(value, "device_mesh"):
        raise InvalidArgument(
            f"{name} has type {type(value).__name__}; a local torch.Tensor is accepted"
        )


class Ring:
    """Moves tensors that are on the device of `model`, the caller's argument called `name`."""

    def __init__(self, group: Any, name: str, model: torch.Tensor) -> None:
        self.group = resolve(group)
        self.rank: int = self.group.rank()
        self.size: int = self.group.size()
        self.device = model.device
        config = dist.get_backend_config(self.group)
        backends = dict(entry.split(":") for entry in config.split(","))
        if self.device.type not in backends:
            raise InvalidArgument(
                f"{name} is on {self.device}; the group's back ends, {config}, "
                f"accept {' or '.join(backends)}"
            )
        self.reaches_hosts = "cpu" in backends
        # gloo's send and receive take only host memory.
        self.wire = "cpu" if backends[self.device.type] == "gloo" else self.device

    def agree(self, facts: dict[str, object]) -> int:
        """Fail on every rank unless all give the same facts. Returns a number for this agreement.

        Neither gloo nor NCCL checks that a message has the size that its receiver expects.
        """
        texts = {name: str(fact) for name, fact in facts.items()}
        digest = int.from_bytes(hashlib.sha256(str(texts).encode()).digest()[:7], "little")
        ours = torch.full((1,), digest, device="cpu" if self.reaches_hosts else self.device)
        theirs = ours.new_empty(self.size)
        dist.all_gather_into_tensor(theirs, ours, self.group)
        same = (theirs == ours).all()
        if not self.reaches_hosts:
            # The host does not wait, and the stream stops before any transfer that follows.
            torch._assert_async(same, "truetile.distributed: the ranks' calls do not match")
        elif not same:
            raise InvalidArgument(self._first_difference(texts))
        _agreements[self.group] = _agreements.get(self.group, 0) + 1
        return _agreements[self.group]

    def _first_difference(self, texts: dict[str, str]) -> str:
        ranks: list[Any] = [None] * self.size
        dist.all_gather_object(ranks, texts, self.group)
        return next(
            f"{name} is {text} on rank 0 and {other.get(name)} on rank {rank}; "
            "it must be the same on every rank of the group"
            for name, text in ranks[0].items()
            for rank, other in enumerate(ranks)
            if other.get(name) != text
        )

    def pass_on(self, tensors: Tensors) -> Callable[[], Tensors]:
        """Start sending to the next rank. The result waits for the previous rank's tensors."""
        leaving = [tensor.contiguous().to(self.wire) for tensor in tensors]
        arriving = [torch.empty_like(tensor) for tensor in leaving]
        # One batch, or NCCL would make every rank's send wait for a receive queued behind another.
        operations = [
            dist.P2POp(operation, tensor, self._neighbour(distance), self.group)
            for operation, distance, side in ((dist.isend, 1, leaving), (dist.irecv, -1, arriving))
            for tensor in side
        ]
        works = dist.batch_isend_irecv(operations)

        def receive() -> Tensors:
            while works:
                works.pop().wait()
            operations.clear()  # which has kept what was leaving alive
            return [tensor.to(self.device) for tensor in arriving]

        return receive

    def circulate(self, tensors: Tensors) -> Iterator[tuple[int, Tensors]]:
        """Yield every rank's tensors with that rank, ours first. The next are then on their way."""
        for step in range(self.size - 1):
            receive = self.pass_on(tensors)
            yield (self.rank - step) % self.size, tensors
            tensors = receive()
        yield (self.rank + 1) % self.size, tensors

    def _neighbour(self, distance: int) -> int:
        return int(dist.get_global_rank(self.group, (self.rank + distance) % self.size))
