"""Attention on a sequence that is divided among the ranks of a torch.distributed group."""

from truetile.distributed._attention import ring_attention
from truetile.distributed._shards import shard, unshard

__all__ = ["ring_attention", "shard", "unshard"]
