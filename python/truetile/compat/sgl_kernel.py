"""The MLA decode of SGLang's `sgl_kernel`, without Blackwell.

It accepts all that SGLang's does, and also CPU tensors, int64 indices, and any head count, page
size and table width. It needs no workspace.
"""

import torch

import truetile as tt
from truetile._ops.mla import LATENT_DIM, ROPE_DIM
from truetile.compat._arguments import count, integer, mla_decode, require_axes, require_tensor

__all__ = ["cutlass_mla_decode", "cutlass_mla_get_workspace_size"]

_NAMES = {
    "mla_decode": "cutlass_mla_decode",
    "kv_cache": "kv_c_and_k_pe_cache",
    "kv_lens": "seq_lens",
    "scale": "sm_scale",
}
_MOST_SPLITS = 1024


def cutlass_mla_decode(
    q_nope: torch.Tensor,
    q_pe: torch.Tensor,
    kv_c_and_k_pe_cache: torch.Tensor,
    seq_lens: torch.Tensor,
    page_table: torch.Tensor,
    workspace: torch.Tensor,
    sm_scale: float,
    num_kv_splits: int = -1,
) -> torch.Tensor:
    """Compute `tt.mla_decode` of one query for each request. The result is (batch, heads, 512).

    Args:
        q_nope: (batch, heads, 512), with any strides.
        q_pe: (batch, heads, 64), likewise.
        kv_c_and_k_pe_cache: (pages, page_size, 576), of the same dtype.
        seq_lens: (batch,).
        page_table: (batch, max_pages).
        workspace: Any tensor. It is neither read nor written.
        sm_scale: Of the scores.
        num_kv_splits: 1 to 1024, or -1 to let the GPU decide. SGLang's default is 1, to be safe
            in CUDA graphs. Here every choice is, and one split leaves a small batch's GPU idle.
    """
    require_axes("q_nope", q_nope, ("batch", "heads", LATENT_DIM))
    cache = kv_c_and_k_pe_cache
    require_axes("kv_c_and_k_pe_cache", cache, ("pages", "page_size", LATENT_DIM + ROPE_DIM))
    require_tensor("workspace", workspace)
    splits = _splits(num_kv_splits)
    return mla_decode(
        _NAMES, q_nope, q_pe, cache, page_table, seq_lens, scale=sm_scale, num_splits=splits
    )


def cutlass_mla_get_workspace_size(
    max_seq_len: int, num_batches: int, sm_count: int = 0, num_kv_splits: int = 1
) -> int:
    """The bytes of workspace that `cutlass_mla_decode` needs, which are always 0."""
    count("max_seq_len", max_seq_len, 1)
    count("num_batches", num_batches, 1)
    count("sm_count", sm_count)
    _splits(num_kv_splits)
    return 0


def _splits(num_kv_splits: int) -> int | None:
    splits = integer("num_kv_splits", num_kv_splits)
    if splits is None or not (splits == -1 or 1 <= splits <= _MOST_SPLITS):
        raise tt.InvalidArgument(
            f"num_kv_splits is {num_kv_splits!r}; -1 and 1 to {_MOST_SPLITS} are accepted"
        )
    return None if splits == -1 else splits
