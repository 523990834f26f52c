"""Attention on a sequence that is divided among the ranks of a torch.distributed group."""

from truetile._dependencies import require_torch

require_torch()

from truetile.distributed._attention import ring_attention  # noqa: E402
from truetile.distributed._shards import shard, unshard  # noqa: E402

__all__ = ["ring_attention", "shard", "unshard"]
