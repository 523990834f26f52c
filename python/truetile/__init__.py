"""Attention and block-scaled GEMM kernels that prove themselves before they serve."""

from truetile import _core
from truetile._attention import attention, varlen_attention
from truetile._block_scaled import BlockScaled, dequantize, quantize
from truetile._config import config
from truetile._core import Plan
from truetile._explain import explain
from truetile._kvcache import kvcache_attention
from truetile._merge import merge_attention
from truetile._mla import mla_decode
from truetile._paged import append_kv, paged_attention
from truetile._scaled_mm import scaled_mm
from truetile.errors import Error, InvalidArgument, KernelWarning, Unsupported

__version__ = _core.version()

__all__ = [
    "BlockScaled",
    "Error",
    "InvalidArgument",
    "KernelWarning",
    "Plan",
    "Unsupported",
    "append_kv",
    "attention",
    "config",
    "dequantize",
    "explain",
    "kvcache_attention",
    "merge_attention",
    "mla_decode",
    "paged_attention",
    "quantize",
    "scaled_mm",
    "varlen_attention",
]
