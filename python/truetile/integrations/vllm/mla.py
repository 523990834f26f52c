"""vLLM's latent attention. Decodes and speculative steps go to `mla_decode`. For prefills, vLLM
expands the keys and values, and those go to `varlen_attention`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import truetile as tt
from truetile._ops.mla import LATENT_DIM, ROPE_DIM
from truetile.integrations._engines import Call, doublings, prove_kernels
from truetile.integrations.vllm import _shared


class Prefill(MLAPrefillBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "TRUETILE"

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, **unused: None
    ) -> Any:
        step = self._prefill_metadata
        offsets, most = step.query_start_loc, step.max_query_len
        return self._attend(q, k, v, (offsets, offsets), (most, most), True, return_softmax_lse)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor) -> Any:
        offsets = chunk.query_start_loc, chunk.cu_seq_lens
        return self._attend(q, k, v, offsets, (chunk.max_query_len, chunk.max_seq_len), False, True)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: Any, most: Any, causal: bool, lse: Any
    ) -> Any:
        with _shared.settings():
            return tt.varlen_attention(
                *(q, k, v, *offsets),
                max_seqlen_q=most[0],
                max_seqlen_k=most[1],
                causal=causal,
                scale=self.scale,
                return_lse=lse,
            )

    def sample_calls(self, like: Tensor, most_queries: int, most_keys: int) -> list[Call]:
        """Their sequences are empty, and a row repeats, so they take no time or memory."""
        dim = self.qk_nope_head_dim + self.qk_rope_head_dim
        rows = like.new_zeros(1, self.num_heads, dim).expand(max(most_queries, most_keys), -1, -1)
        offsets = like.new_zeros(2, dtype=torch.int32)
        fixed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "scale": self.scale}
        return [
            (
                tt.varlen_attention,
                fixed
                | {"q": rows[:queries], "k": rows[:keys], "v": rows[:keys, :, : self.v_head_dim]}
                | {"max_seqlen_q": queries, "max_seqlen_k": keys, "causal": causal},
            )
            for queries in doublings(most_queries)
            for keys, causal in [(queries, True), *((n, False) for n in doublings(most_keys))]
        ]


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):  # type: ignore[misc]
    query_start_loc: Tensor


class Builder(MLACommonMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # prefills are planned on the host
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = 1  # which vLLM raises for speculation

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if self.q_data_type != self.model_config.dtype:
            raise tt.Unsupported("use_prefill_query_quantization is set; truetile takes 16 bits")
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        sizes = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim
        self._prefill_backend = Prefill(layer.num_heads, layer.scale, *sizes, vllm_config)
        self._prove_kernels(layer)

    def _prove_kernels(self, layer: Any) -> None:
        scheduler, impl = self.vllm_config.scheduler_config, layer.impl
        shape = 1, self.page_size, LATENT_DIM + ROPE_DIM
        cache = torch.zeros(shape, dtype=self.kv_cache_spec.dtype, device=self.device)
        tokens = scheduler.max_num_seqs * self.reorder_batch_threshold
        q = cache.new_zeros(tokens, layer.num_heads, shape[2], dtype=self.model_config.dtype)
        slots = cache.new_full((1,), -1, dtype=torch.int64)
        impl.do_kv_cache_update(
            q[:, 0, :LATENT_DIM], q[:, :1, LATENT_DIM:], cache, slots, "", layer._k_scale
        )
        calls = self._prefill_backend.sample_calls(
            q, scheduler.max_num_batched_tokens, self.chunked_prefill_workspace_size
        )
        for count, step in _shared.sample_batches(self.vllm_config, q, self.page_size, tokens):
            queries = {"q_nope": q[:count, :, :LATENT_DIM], "q_pe": q[:count, :, LATENT_DIM:]}
            calls.append((tt.mla_decode, queries | step | impl.decode_options(layer, cache)))
        with _shared.settings():
            prove_kernels(calls)

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, **others: Any
    ) -> DecodeMetadata:
        offsets = others["query_start_loc_device"]
        return DecodeMetadata(block_table_tensor, seq_lens_device, None, offsets)


class Impl(MLACommonImpl):  # type: ignore[misc]
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.supports_quant_query_input = False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:  # while vLLM measures its memory
            return
        slots, scale = slot_mapping.flatten(), None if skip_scale else self._scale(k_scale)
        latent, rope = _shared.as_stored(kv_cache)[:, :, None].split([LATENT_DIM, ROPE_DIM], -1)
        parts = kv_c_normed[: len(slots), None], k_pe[: len(slots)]
        tt.append_kv(*parts, latent, rope, slots, k_scale=scale, v_scale=scale)

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        step = attn_metadata.decode
        with _shared.settings():
            out = tt.mla_decode(
                *q,
                page_table=step.block_table,
                kv_lens=step.seq_lens,
                cu_seqlens_q=step.query_start_loc,
                **self.decode_options(layer, kv_c_and_k_pe_cache),
            )
        return out, None

    def decode_options(self, layer: Any, cache: Tensor) -> dict[str, Any]:
        scale = self._scale(layer._k_scale)
        return {"kv_cache": _shared.as_stored(cache), "kv_scale": scale, "scale": self.scale}

    def _scale(self, scale: Tensor) -> Tensor | None:
        return scale if self.kv_cache_dtype in _shared.FP8_NAMES else None


class Backend(_shared.Capabilities, MLACommonBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "TRUETILE_MLA"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT_DIM + ROPE_DIM]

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
        if use_sparse:
            return "sparse attention, which TRUETILE_MLA_SPARSE serves"
        return _shared.why_not_cache(dtype, kv_cache_dtype)
