"""vLLM's attention layers on `paged_attention`. One call serves a whole step, from vLLM's own
tensors, so there is nothing to plan and a CUDA graph replays on any batch."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
)

import truetile as tt
from truetile.compat._flash import MAX_DIM
from truetile.integrations._engines import prove_kernels, wants_fp8_queries
from truetile.integrations.vllm import _shared


@dataclass
class Metadata:
    """Under vLLM's names, since its drafters read some of them."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.ALWAYS
    metadata_cls = Metadata
    supports_update_block_table = True
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = map(vllm_config.compilation_config.static_forward_context.get, layer_names)
        for layer in {layer.impl.kind: layer for layer in layers}.values():
            layer.impl.prove_kernels(layer, kv_cache_spec, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        step = common_attn_metadata
        if not isinstance(step.causal, bool):
            raise tt.Unsupported(
                "this model is causal in only some requests; truetile's back end takes one mask"
            )
        tables = step.query_start_loc, step.seq_lens, step.block_table_tensor, step.slot_mapping
        return self.metadata_cls(step.num_actual_tokens, *tables, step.causal)

    def update_block_table(
        self, metadata: Metadata, blk_table: Tensor, slot_mapping: Tensor
    ) -> Metadata:
        return replace(metadata, block_table=blk_table, slot_mapping=slot_mapping)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Nothing is derived from the tensors that a drafter advances."""


class Impl(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.reach = None if sliding_window is None else sliding_window - 1
        self.softcap, self.sinks = logits_soft_cap or None, sinks
        self.supports_quant_query_input = (
            kv_cache_dtype in _shared.FP8_NAMES and wants_fp8_queries()
        )
        if self.supports_quant_query_input:  # this table keys vLLM's cache of compiled graphs
            envs.environment_variables["TRUETILE_FP8_QUERIES"] = wants_fp8_queries
        self.alibi_slopes = None
        if alibi_slopes is not None:  # vLLM has made the model's dtype the default
            self.alibi_slopes = torch.tensor(alibi_slopes, dtype=torch.float32)
        # Layers of one kind have the same kernels.
        self.kind = (num_heads, self.reach, self.softcap, sinks is None, alibi_slopes is None)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = len(slot_mapping)  # keys are padded further
        tt.append_kv(
            key[:tokens], value[:tokens], slots=slot_mapping, **self._cache(layer, kv_cache)
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        step = attn_metadata
        if step is None:  # while vLLM measures its memory
            return output.zero_()
        with _shared.settings():
            tt.paged_attention(
                query[: step.num_actual_tokens],
                q_scale=layer._q_scale if query.dtype == torch.float8_e4m3fn else None,
                page_table=step.block_table,
                kv_lens=step.seq_lens,
                cu_seqlens_q=step.query_start_loc,
                out=output[: step.num_actual_tokens],
                **self._cache(layer, kv_cache),
                **self._options(step.causal),
            )
        return output

    def prove_kernels(self, layer: Any, spec: Any, config: Any, device: torch.device) -> None:
        heads, dim = self.num_kv_heads, self.head_size
        cache = torch.zeros(1, heads, spec.block_size, 2 * dim, dtype=spec.dtype, device=device)
        tokens = config.scheduler_config.max_num_batched_tokens
        q = cache.new_zeros(tokens, self.num_heads, dim, dtype=config.model_config.dtype)
        slots = cache.new_full((1,), -1, dtype=torch.int64)
        self.do_kv_cache_update(layer, q[:, :heads], q[:, :heads], cache, slots)
        fixed = self._cache(layer, cache) | self._options(causal=True)
        batches = _shared.sample_batches(config, q, spec.block_size, tokens)
        out = torch.empty_like(q)  # whose dtype chooses the kernel of FP8 queries
        if self.supports_quant_query_input:
            q = q.to(torch.float8_e4m3fn)
        calls = (fixed | step | {"q": q[:n], "out": out[:n]} for n, step in batches)
        with _shared.settings():
            prove_kernels((tt.paged_attention, call) for call in calls)

    def _cache(self, layer: Any, kv_cache: Tensor) -> dict[str, Any]:
        k, v = _shared.as_stored(kv_cache).transpose(1, 2).split(self.head_size, -1)
        if self.kv_cache_dtype not in _shared.FP8_NAMES:
            return {"k_cache": k, "v_cache": v}
        return {"k_cache": k, "v_cache": v, "k_scale": layer._k_scale, "v_scale": layer._v_scale}

    def _options(self, causal: bool) -> dict[str, Any]:
        return {
            "causal": causal,
            "window": (self.reach, self.reach),
            "scale": self.scale,
            "softcap": self.softcap,
            "sinks": self.sinks,
            "alibi_slopes": self.alibi_slopes,
        }


class Backend(_shared.Capabilities, AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "TRUETILE"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, MAX_DIM + 1, 8))

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        *others: Any,
    ) -> str | None:
        if use_mla:
            return f"latent attention, which TRUETILE_MLA{'_SPARSE' if use_sparse else ''} serves"
        if kv_cache_dtype in _shared.FP8_NAMES and head_size % 16 != 0:
            return "an FP8 cache whose head size is not a multiple of 16"
        return _shared.why_not_cache(dtype, kv_cache_dtype)
