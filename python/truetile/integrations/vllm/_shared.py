"""What both of the attention back ends need of vLLM."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import MultipleOf

import truetile as tt
from truetile.integrations._engines import empty_batches

DTYPES = [torch.float16, torch.bfloat16, *([torch.float32] if current_platform.is_cpu() else [])]
FP8_NAMES = ("fp8", "fp8_e4m3")


class Capabilities:
    supported_dtypes = DTYPES
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_NAMES]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(8)]  # Hopper loads smaller pages row by row

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def why_not_cache(dtype: torch.dtype, kv_cache_dtype: str | None) -> str | None:
    if kv_cache_dtype in (None, "auto", *FP8_NAMES, str(dtype).removeprefix("torch.")):
        return None
    return f"a cache in {kv_cache_dtype} beside a model in {dtype}"


def settings() -> AbstractContextManager[None]:
    return tt.config(batch_invariant=True) if envs.VLLM_BATCH_INVARIANT else nullcontext()


def as_stored(cache: torch.Tensor) -> torch.Tensor:
    """vLLM keeps FP8 as bytes."""
    return cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache


def sample_batches(
    config: Any, like: torch.Tensor, page_size: int, most_tokens: int
) -> Iterator[tuple[int, dict[str, torch.Tensor]]]:
    pages = -(-config.model_config.max_model_len // page_size)
    return empty_batches(like, config.scheduler_config.max_num_seqs, most_tokens, pages)
