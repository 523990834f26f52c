"""vLLM's sparse latent attention, as in DeepSeek-V3.2 and GLM-5. Prefills and decodes alike go to
`sparse_attention`, with the slots that the indexer has chosen."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import MLAAttentionImpl

import truetile as tt
from truetile._ops.mla import LATENT_DIM, ROPE_DIM
from truetile.integrations._engines import doublings, prove_kernels
from truetile.integrations.vllm import _indexer, _shared, attention

_FP8_NAME, _FP8_FORMAT = "fp8_ds_mla", "deepseek_v3.2"
# Other models that ask for sparse attention have indexers, windows or sinks of their own.
_ARCHITECTURES = {"DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel"}


class Metadata(attention.Metadata):
    """vLLM's layer reads these to split off dense prefills, of which there are none."""

    num_decodes = num_prefills = num_decode_tokens = 0
    prefill = shardq = None


class Builder(attention.Builder):
    metadata_cls = Metadata


class Impl(MLAAttentionImpl):  # type: ignore[misc]
    is_sparse = True
    supports_dense_mha_prefill = supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        scale: float,
        kv_cache_dtype: str,
        indexer: Any,
        topk_indices_buffer: Tensor,
        **others: Any,
    ) -> None:
        names = get_current_vllm_config().model_config.architectures
        if _ARCHITECTURES.isdisjoint(names):
            raise tt.Unsupported(
                f"the model is {names[0]}; TRUETILE_MLA_SPARSE serves DeepSeek-V3.2 and GLM-5"
            )
        self.num_heads, self.scale, self.kv_cache_dtype = num_heads, float(scale), kv_cache_dtype
        self.cache_format = _FP8_FORMAT if kv_cache_dtype == _FP8_NAME else None
        self.kind, self.top_k = num_heads, topk_indices_buffer.shape[1]
        self.topk_indices_buffer = topk_indices_buffer
        if indexer is not None:  # or the layer reuses an earlier layer's choice
            _indexer.take_over(indexer, num_heads)

    def record_logical_topk_ready(self) -> None:
        """Everything runs on one stream."""

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        *unused: Any,
    ) -> None:
        """vLLM's model for NVIDIA GPUs does not call this. It writes as it normalises."""
        if kv_cache.numel() == 0:  # while vLLM measures its memory
            return
        slots = slot_mapping.flatten()
        rows = torch.cat([kv_c_normed[: len(slots)], k_pe[: len(slots), 0]], -1)
        tt.append_latent(rows, kv_cache, slots, cache_format=self.cache_format)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Metadata, layer: Any
    ) -> tuple[Tensor, None]:
        rows, q_pe = q if isinstance(q, tuple) else (q, None)
        # vLLM gives a draft's modules the target's buffer after it has built them.
        slots = getattr(layer.indexer, "topk_indices_buffer", self.topk_indices_buffer)
        with _shared.settings():
            out = tt.sparse_attention(
                rows,
                kv_c_and_k_pe_cache,
                slots[: len(rows)],
                q_pe=q_pe,
                index_lens=_indexer.lengths_for(attn_metadata),
                scale=self.scale,
                cache_format=self.cache_format,
            )
        return out, None

    def prove_kernels(self, layer: Any, spec: Any, config: Any, device: torch.device) -> None:
        dim, tokens = LATENT_DIM + ROPE_DIM, config.scheduler_config.max_num_batched_tokens
        width = self.get_fp8_ds_mla_row_bytes() if self.cache_format else dim
        cache = torch.zeros(1, spec.block_size, width, dtype=spec.dtype, device=device)
        q = cache.new_zeros(1, self.num_heads, dim, dtype=config.model_config.dtype)
        unlisted = cache.new_full((1, self.top_k), -1, dtype=torch.int32)
        tt.append_latent(q[:, 0], cache, unlisted[:, 0], cache_format=self.cache_format)
        fixed = {"kv_cache": cache, "scale": self.scale, "cache_format": self.cache_format}
        calls = [
            fixed
            | {"q": q.expand(n, -1, -1), "indices": unlisted.expand(n, -1), "index_lens": lens}
            for n in doublings(tokens)
            for lens in (unlisted.new_zeros(n), None)
        ]
        with _shared.settings():
            prove_kernels((tt.sparse_attention, call) for call in calls)


class Backend(_indexer.Capabilities, MLACommonBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *_shared.Capabilities.supported_kv_cache_dtypes,
        _FP8_NAME,
    ]

    @staticmethod
    def get_name() -> str:
        return "TRUETILE_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT_DIM + ROPE_DIM]

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        if kv_cache_dtype in _shared.FP8_NAMES:
            return f"a cache in {kv_cache_dtype}; the FP8 cache of sparse attention is {_FP8_NAME}"
        if kv_cache_dtype == _FP8_NAME and dtype != torch.float16:
            return None
        return _shared.why_not_cache(dtype, kv_cache_dtype)
