"""The indexer of vLLM's sparse models on `select_keys`, in place of DeepGEMM and a top k.

vLLM has no hook for an indexer. So the attention back end takes over that of each layer it serves.
"""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.v1.attention.backend import AttentionBackend

import truetile as tt
from truetile._ops.mla import LATENT_DIM, ROPE_DIM
from truetile.integrations._engines import prove_kernels
from truetile.integrations.vllm import _shared, attention

_FORMAT = "deepseek_indexer"
_PAGE_SIZE = 64  # the keys of smaller pages take more loads
_MOST_SCRATCH = 256 << 20  # of select_keys
_CHOICE = "truetile_choice"
_FUSED_MODEL = "vllm.models.deepseek_v32.attention"


class Capabilities(_shared.Capabilities):
    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return _PAGE_SIZE

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        """vLLM's kernels that quantise the keys need FP8, and on 10.x write other scales."""
        return (capability.major, capability.minor) >= (8, 9) and capability.major != 10


@dataclass
class _Choice:
    """The latest in a forward pass. Its slots are in vLLM's buffer."""

    lengths: Tensor
    table: Tensor


class Selector(torch.nn.Module):  # type: ignore[misc]
    topk_backend = logits_dtype = None  # which the fused model reads, to hand them back

    def __init__(self, indexer: Any, attention_heads: int) -> None:
        super().__init__()
        self.name, self.heads, self.dim = indexer.k_cache.prefix, indexer.n_head, indexer.head_dim
        self.topk_indices_buffer = indexer.topk_indices_buffer
        self.kind, self.attention_heads = (self.heads, self.dim), attention_heads

    def forward(self, hidden_states: Tensor, q: Tensor, k: Tensor | None, weights: Tensor) -> Any:
        """Without k, the keys are in the cache already."""
        _select(self, hidden_states, q, k, weights)
        return self.topk_indices_buffer

    def prove_kernels(self, layer: Any, spec: Any, config: Any, device: torch.device) -> None:
        cache = torch.zeros(1, spec.block_size, spec.head_size, dtype=torch.uint8, device=device)
        key = cache.new_zeros(1, self.dim, dtype=config.model_config.dtype)
        slots = cache.new_full((1,), -1, dtype=torch.int64)
        tt.append_latent(key, cache, slots, cache_format=_FORMAT)
        tokens, top_k = self.topk_indices_buffer.shape
        q = cache.new_zeros(tokens, self.heads, self.dim).view(torch.float8_e4m3fn)
        weights = cache.new_zeros(tokens, self.heads, dtype=torch.float32)
        fixed = {"k_cache": cache, "top_k": top_k}
        with _shared.settings():
            prove_kernels(
                (tt.select_keys, fixed | step | {"q": q[:n], "weights": weights[:n]})
                for n, step in _shared.sample_batches(config, q, spec.block_size, tokens)
            )


@eager_break_during_capture  # type: ignore[untyped-decorator]
def _select(selector: Selector, states: Tensor, q: Tensor, k: Any, weights: Tensor) -> None:
    step, _, cache, slots = get_attention_context(selector.name)
    if step is None:  # while vLLM measures its memory, which must have room for the larger call
        columns = selector.attention_heads * (2 * LATENT_DIM + ROPE_DIM)
        states.new_empty(max(_MOST_SCRATCH // states.element_size(), len(q) * columns))
        return
    tokens = step.num_actual_tokens
    if k is not None:
        tt.append_latent(k[: len(slots)], cache, slots, cache_format=_FORMAT)
    with _shared.settings():
        _, lengths = tt.select_keys(
            q[:tokens],
            weights[:tokens].float(),
            cache,
            step.block_table,
            step.seq_lens,
            cu_seqlens_q=step.query_start_loc,
            top_k=selector.topk_indices_buffer.shape[1],
            return_lens=True,
            out=selector.topk_indices_buffer[:tokens],
        )
    get_forward_context().additional_kwargs[_CHOICE] = _Choice(lengths, step.block_table)


def lengths_for(step: Any) -> Tensor | None:
    """Of the latest lists. None if another pass made them, as for a draft's later steps."""
    choice: _Choice | None = get_forward_context().additional_kwargs.get(_CHOICE)
    if choice is None:
        return None
    if choice.table.data_ptr() != step.block_table.data_ptr():  # vLLM's warm-up would meet this
        raise tt.Unsupported(
            "vLLM gives an indexer and its attention layer different pages; "
            "TRUETILE_MLA_SPARSE needs them in one group of caches"
        )
    return choice.lengths


def take_over(indexer: Any, attention_heads: int) -> None:
    selector = indexer.indexer_op = Selector(indexer, attention_heads)
    indexer.k_cache.impl = selector
    indexer.k_cache.get_attn_backend = lambda: Backend
    fused: Any = sys.modules.get(_FUSED_MODEL)
    if fused is not None and not isinstance(fused.sparse_attn_indexer, partial):
        fused.sparse_attn_indexer = partial(_in_fused_model, fused.sparse_attn_indexer)


def _in_fused_model(original: Any, *arguments: Any, **options: Any) -> Any:
    """vLLM's model for NVIDIA GPUs calls a function, and not the indexer's module."""
    states, name, _, q, _, k, weights = arguments[:7]
    selector = getattr(get_forward_context().no_compile_layers[name], "impl", None)
    if isinstance(selector, Selector):
        return selector(states, q, k, weights)
    return original(*arguments, **options)


class Backend(Capabilities, AttentionBackend):  # type: ignore[misc]
    """Of the indexer's cache."""

    @staticmethod
    def get_name() -> str:
        return "TRUETILE_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[attention.Builder]:
        return attention.Builder
