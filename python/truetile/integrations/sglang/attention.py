"""SGLang's attention layers on `paged_attention`, and its latent ones on `mla_decode`."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_spec
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode, per_step_draft_out_cache_loc
from torch import Tensor

import truetile as tt
from truetile._ops.mla import LATENT_DIM, ROPE_DIM
from truetile.integrations._engines import (
    Call,
    doublings,
    empty_batches,
    prove_kernels,
    wants_fp8_queries,
)
from truetile.integrations.sglang._step import Step

_E4M3 = torch.float8_e4m3fn
_WINDOW = IdSpaceKind.SLIDING_WINDOW
_DRAFTERS = ("EAGLE", "EAGLE3", "STANDALONE")


class Backend(AttentionBackend):  # type: ignore[misc]
    extend_dummy_seqs_capped_by_req_pool = True

    def __init__(self, runner: Any, branches: int = 1, depths: int = 1) -> None:
        super().__init__()
        self.branches, self.depths, self.depth = branches, depths, 0
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.page_size, self.use_mla = runner.page_size, runner.use_mla_backend
        self.dtype, self.has_window_pool = runner.dtype, self.kv_layers.routes_to(_WINDOW)
        self.in_window_pool = partial(self.runner_ids.ids_in, _WINDOW)
        self.fp8_queries = runner.kv_cache_dtype == _E4M3 and wants_fp8_queries()
        spec = get_spec()
        trees = runner.spec_algorithm.is_ngram() or (spec.speculative_eagle_topk or 1) > 1
        verifies_trees = trees and not runner.is_draft_worker
        self.guesses = spec.speculative_num_draft_tokens if verifies_trees else 0
        self.step = self._make_step(len(self.req_to_token_pool.req_to_token))
        layers = {
            layer: getattr(parent, "sinks", None)
            for parent in runner.model.modules()
            for layer in parent.children()
            if isinstance(layer, RadixAttention)
        }
        if lacking := self._lacking(runner, [*layers]):
            raise tt.Unsupported(
                f"this model and these flags need {' and '.join(lacking)}, which "
                "--attention-backend truetile lacks"
            )
        kinds = {(x.tp_q_head_num, x.qk_head_dim, x.sliding_window_size): x for x in layers}
        prove_kernels(call for x in kinds.values() for call in self._sample_calls(x, layers[x]))

    def _lacking(self, runner: Any, layers: list[Any]) -> list[str]:
        def some(name: str, usual: Any) -> bool:
            return any(getattr(layer, name) != usual for layer in layers)

        windows, drafter = some("sliding_window_size", -1), runner.spec_algorithm.name
        if get_spec().enable_multi_layer_eagle:
            drafter = "multi-layer EAGLE"
        needs = {
            f"a cache in {runner.kv_cache_dtype}": runner.kv_cache_dtype not in (self.dtype, _E4M3),
            "a unified memory pool": self.runner_ids.is_translating,
            "context parallelism": get_parallel().dcp_size > 1,
            "diffusion": get_exec().dllm.dllm_algorithm is not None,
            f"a draft model for {drafter} (set --speculative-draft-attention-backend)": (
                runner.is_draft_worker and drafter not in _DRAFTERS
            ),
            "trees of guesses with windows or latent attention": self.guesses
            and (windows or self.use_mla),
            # Its graph would expand the latents, as if no request had a cached prefix.
            "full graphs of latent prefills": self.use_mla
            and get_exec().graph.cuda_graph_config.prefill.backend == "full",
            "chunked attention": runner.attention_chunk_size is not None,
            "cross-attention": some("is_cross_attention", False),
            "attention that is not causal": some("attn_type", AttentionType.DECODER),
            "a cap other than tanh": some("logit_capping_method", "tanh"),
            "a temperature by position": some("xai_temperature_len", -1),
            "anchored windows": some("window_anchor_at_start", False),
        }
        return [need for need, applies in needs.items() if applies]

    def _make_step(self, requests: int) -> Step:
        slots, tables = self.req_to_token_pool.req_to_token, 1 + self.has_window_pool
        rows = requests * self.branches
        return Step(slots, self.page_size, rows, tables, self.guesses, self.depths)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if max_bs * self.branches > self.step.kv_lens.shape[1]:
            self.step = self._make_step(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        batch, mode = forward_batch, forward_batch.forward_mode
        if mode.is_idle():
            return
        # The lengths leave out the guesses that are to be verified.
        guesses = batch.spec_info.draft_token_num if mode.is_target_verify() else 0
        lengths = batch.seq_lens + guesses if guesses else batch.seq_lens
        longest = int(batch.seq_lens_cpu.max()) + guesses
        self.step.place_keys(batch.req_pool_indices, lengths, longest, self.in_window_pool)
        self.step.place_queries(guesses or (1 if mode.is_decode() else batch.extend_seq_lens))
        if guesses:
            self.update_verify_buffers_to_fill_after_draft(batch.spec_info, None)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if self.has_window_pool and forward_batch.out_cache_loc is not None:
            self.window_slots = self.in_window_pool(forward_batch.out_cache_loc)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        if self.guesses:
            covers_cache = default_tree_mask_mode() == TreeMaskMode.FULL_MASK
            self.step.place_trees(spec_info.custom_mask, covers_cache)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if given := [name for name, value in others.items() if value is not None]:
            raise tt.Unsupported(f"the model passes {given[0]}, which truetile's back end lacks")
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        windowed = self.has_window_pool and self.kv_layers.plays(layer.layer_id, _WINDOW)
        indices = self.step.indices(int(windowed), self.depth)
        if self._is_expanded(layer):
            most = max(forward_batch.extend_seq_lens_cpu)
            operation, arguments = _prefill(q, k, v, indices["cu_seqlens_q"], most, layer)
        else:
            if save_kv_cache and k is not None and v is not None:
                slots = self.window_slots if windowed else forward_batch.out_cache_loc
                self._store(layer, k, v, slots)
            operation, arguments = self._cached(q, layer, sinks, indices)
        out: Tensor = operation(**arguments)
        return out.flatten(1)

    forward_decode = forward_extend

    def _is_expanded(self, layer: Any) -> bool:
        """Where no request has a cached prefix, SGLang expands the latents, and stores them."""
        return bool(self.use_mla and layer.qk_head_dim != LATENT_DIM + ROPE_DIM)

    def _caches(self, layer: Any) -> dict[str, Any]:
        held = self.kv_layers.read(layer.layer_id)
        k = self._in_pages(held.key())
        if self.use_mla:  # whose latents SGLang stores without a scale
            return {"k_cache": k[..., :LATENT_DIM], "v_cache": k[..., LATENT_DIM:]}
        caches = {"k_cache": k, "v_cache": self._in_pages(held.value())}
        scales = {"k_scale": layer.k_scale_float, "v_scale": layer.v_scale_float}
        return caches if k.dtype == self.dtype else caches | scales

    def _in_pages(self, cache: Tensor) -> Tensor:
        """With SGLANG_USE_HND_KVCACHE it has pages already, whose heads come first."""
        return (
            cache.transpose(1, 2) if cache.ndim == 4 else cache.unflatten(0, (-1, self.page_size))
        )

    def _store(self, layer: Any, k: Tensor, v: Tensor, slots: Tensor) -> None:
        if self.use_mla:
            k, v = k.split([LATENT_DIM, ROPE_DIM], -1)
        tt.append_kv(k, v, slots=slots, **self._caches(layer))

    def _cached(self, q: Tensor, layer: Any, sinks: Tensor | None, indices: Any) -> Call:
        if self.use_mla:
            latents = self.kv_layers.read(layer.layer_id).key()[:, 0]
            return tt.mla_decode, indices | {
                "q_nope": q[..., :LATENT_DIM],
                "q_pe": q[..., LATENT_DIM:],
                "kv_cache": latents.unflatten(0, (-1, self.page_size)),
                "scale": layer.scaling,
            }
        reach = None if layer.sliding_window_size < 0 else layer.sliding_window_size
        options = {"window": (reach, None), "softcap": layer.logit_cap or None, "sinks": sinks}
        fixed = self._caches(layer) | options | {"q": q, "scale": layer.scaling}
        if self.fp8_queries:  # without a scale, as in SGLang's own back end
            limit = torch.finfo(_E4M3).max
            fixed["q"] = q.clamp(-limit, limit).to(_E4M3)
            fixed["out"] = q.new_empty(*q.shape[:2], layer.v_head_dim)
        return tt.paged_attention, fixed | indices

    def _sample_calls(self, layer: Any, sinks: Tensor | None) -> Iterator[Call]:
        (requests, pages), schedule = self.step.tables.shape[1:], get_schedule()
        tokens = max(schedule.chunked_prefill_size or 0, schedule.max_prefill_tokens)
        shape = 1, layer.tp_q_head_num, layer.qk_head_dim
        q = self.step.tables.new_zeros(shape, dtype=self.dtype).expand(tokens, -1, -1)
        if self._is_expanded(layer):
            v, offsets = q[..., : layer.v_head_dim], self.step.offsets[:2]
            yield from (_prefill(q[:n], q[:n], v[:n], offsets, n, layer) for n in doublings(tokens))
            return
        k = q[:1, : layer.tp_k_head_num]
        self._store(layer, k, k[..., : layer.v_head_dim], self.step.offsets[:1].long() - 1)
        for count, indices in empty_batches(q, requests, tokens, pages):
            yield self._cached(q[:count], layer, sinks, indices)
            if self.guesses:
                trees = self.step.trees[: len(indices["kv_lens"])].flatten(0, 1)
                rows = q[:1].expand(len(trees), -1, -1)
                yield self._cached(rows, layer, sinks, indices | {"mask": trees})


class Drafts(AttentionBackend):  # type: ignore[misc]
    """A draft model's decodes, which share their tables. SGLang wants a back end for each."""

    def __init__(self, runner: Any, branches: int, steps: int) -> None:
        super().__init__()
        self.first = Backend(runner, branches, steps - 1)  # the last step only samples
        self.attn_backends = [self.first, *(copy(self.first) for _ in range(steps - 2))]
        for depth, backend in enumerate(self.attn_backends):
            backend.depth = depth

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self.first.init_cuda_graph_state(max_bs, max_num_tokens)
        for backend in self.attn_backends:
            backend.step = self.first.step

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        batch, first = forward_batch, self.first
        if batch.forward_mode.is_idle():
            return
        keys = batch.req_pool_indices, batch.seq_lens, int(batch.seq_lens_cpu.max())
        first.step.place_branches(*keys, first.in_window_pool, first.branches)
        first.step.place_queries(1)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        batch, first = forward_batch, self.first
        if first.has_window_pool and not batch.forward_mode.is_idle():
            sizes = batch.batch_size, first.branches, first.depths + 1
            slots = per_step_draft_out_cache_loc(first.in_window_pool(batch.out_cache_loc), *sizes)
            for backend in self.attn_backends:
                backend.window_slots = slots[backend.depth]


def _prefill(q: Tensor, k: Any, v: Any, offsets: Tensor, most: int, layer: Any) -> Call:
    lengths = {"max_seqlen_q": most, "max_seqlen_k": most}
    packed = {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    return tt.varlen_attention, packed | lengths | {"causal": True, "scale": layer.scaling}
