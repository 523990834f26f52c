"""What a call costs the host: every time, and the first time."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import truetile as tt
from truetile.testing.attention import Case
from truetile.testing.machine import Machine
from truetile.testing.timing import Work, time_on_host

_FIRST_CALL = """
import time, torch
q = torch.randn(1, 256, 4, 128, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
import truetile
truetile.attention(q, q, q, causal=True)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def _first_call_seconds(cache: str) -> float:
    # NVRTC keeps a cache of its own, which would hide the compilation.
    environment = os.environ | {"TRUETILE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    return float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment))


def compat_calls(q: Any, k: Any, v: Any) -> dict[str, Work]:
    """FlashAttention's functions on a dense batch, each after the native call that it makes."""
    import torch

    from truetile.compat import flash_attn, flash_attn_cute, flash_attn_interface

    batch, length = q.shape[:2]
    offsets = length * torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    flat = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
    packed: Any = (*flat, offsets, offsets)
    token = [tensor[:, :1].clone() for tensor in (q, k, v)]
    decode: Any = (token[0], k.clone(), v.clone(), *token[1:])
    qkv = torch.stack((k, k, v), 2)  # q may have more heads
    hints = {"max_seqlen_q": length, "max_seqlen_k": length}
    cached = {"cache_seqlens": offsets.diff() - 1}
    calls: dict[str, Callable[..., object]] = {
        "eager call": partial(tt.attention, q, k, v),
        "through FA2's flash_attn_func": partial(flash_attn.flash_attn_func, q, k, v),
        "through FA3's flash_attn_func": partial(flash_attn_interface.flash_attn_func, q, k, v),
        "through FA4's flash_attn_func": partial(flash_attn_cute.flash_attn_func, q, k, v),
        "eager call on qkv.unbind(2)": lambda **options: tt.attention(*qkv.unbind(2), **options),
        "through FA2's flash_attn_qkvpacked_func": partial(
            flash_attn.flash_attn_qkvpacked_func, qkv
        ),
        "eager call of varlen_attention": partial(tt.varlen_attention, *packed, **hints),
        "through FA2's flash_attn_varlen_func": partial(
            flash_attn.flash_attn_varlen_func, *packed, **hints
        ),
        "through FA3's flash_attn_varlen_func": partial(
            flash_attn_interface.flash_attn_varlen_func, *packed, **hints
        ),
        "through FA4's flash_attn_varlen_func": partial(
            flash_attn_cute.flash_attn_varlen_func,
            *flat,
            cu_seqlens_q=offsets,
            cu_seqlens_k=offsets,
            max_seqlen_q=length,
            max_seqlen_k=length,
        ),
        "eager call of kvcache_attention": partial(tt.kvcache_attention, *decode, **cached),
        "through FA2's flash_attn_with_kvcache": partial(
            flash_attn.flash_attn_with_kvcache, *decode, **cached
        ),
        "through FA3's flash_attn_with_kvcache": partial(
            flash_attn_interface.flash_attn_with_kvcache, *decode, **cached
        ),
    }
    return {name: partial(call, causal=True) for name, call in calls.items()}


def measure_latency(machine: Machine) -> dict[str, float]:
    """Microseconds, by what they were spent on."""
    if not machine.on_gpu:
        raise tt.Unsupported("the latency suite times GPU calls, and this run is on the CPU")
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    arguments = Case(4, 512, 512, 16, 16, 128, 128).arguments(machine)
    tensors = [arguments[name] for name in "qkv"]
    q, k, v = (tensor.transpose(1, 2) for tensor in tensors)
    with tempfile.TemporaryDirectory() as cache:
        seconds = {name: time_on_host(call) for name, call in compat_calls(*tensors).items()}
        seconds |= {
            "eager call of SDPA": time_on_host(partial(sdpa, q, k, v, is_causal=True)),
            "import and first call, empty cache": _first_call_seconds(cache),
            "import and first call, from the cache": _first_call_seconds(cache),
        }
    return {name: value * 1e6 for name, value in seconds.items()}
