"""Attention and block-scaled GEMM kernels that prove themselves before they serve."""

import importlib
from types import ModuleType

from truetile import _core
from truetile._block_scaled import BlockScaled
from truetile._config import config
from truetile._core import Plan
from truetile._mask import Mask
from truetile._ops.attention import attention, varlen_attention
from truetile._ops.experts import grouped_mm, moe
from truetile._ops.explain import explain
from truetile._ops.gemm import scaled_mm
from truetile._ops.indexer import select_keys
from truetile._ops.kvcache import kvcache_attention
from truetile._ops.merge import merge_attention
from truetile._ops.mla import mla_decode
from truetile._ops.paged import append_kv, paged_attention
from truetile._ops.quantize import dequantize, quantize
from truetile._ops.sparse import append_latent, sparse_attention
from truetile.errors import Error, InvalidArgument, KernelWarning, Unsupported

__version__ = _core.version()

__all__ = [
    "BlockScaled",
    "Error",
    "InvalidArgument",
    "KernelWarning",
    "Mask",
    "Plan",
    "Unsupported",
    "append_kv",
    "append_latent",
    "attention",
    "config",
    "dequantize",
    "explain",
    "grouped_mm",
    "kvcache_attention",
    "merge_attention",
    "mla_decode",
    "moe",
    "paged_attention",
    "quantize",
    "scaled_mm",
    "select_keys",
    "sparse_attention",
    "varlen_attention",
]


def __getattr__(name: str) -> ModuleType:
    """`nn` needs torch, which NumPy's users should not have to import."""
    if name != "nn":
        raise AttributeError(f"module 'truetile' has no attribute {name!r}")
    return importlib.import_module("truetile.nn")
