"""Attention kernels that prove themselves before they serve."""

from truetile import _core
from truetile._attention import attention, varlen_attention
from truetile._config import config
from truetile._core import Plan
from truetile._explain import explain
from truetile._merge import merge_attention
from truetile.errors import Error, InvalidArgument, KernelWarning, Unsupported

__version__ = _core.version()

__all__ = [
    "Error",
    "InvalidArgument",
    "KernelWarning",
    "Plan",
    "Unsupported",
    "attention",
    "config",
    "explain",
    "merge_attention",
    "varlen_attention",
]
