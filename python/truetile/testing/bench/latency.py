"""What a call costs the host: every time, and the first time."""

import os
import subprocess
import sys
import tempfile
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
    flat = [tensor.flatten(0, 1) for tensor in (q, k, v)]
    packing = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets)
    packing |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), length)
    new_q, new_k, new_v = (tensor[:, :1].clone() for tensor in (q, k, v))
    decode = new_q, k.clone(), v.clone(), new_k, new_v
    qkv = torch.stack((k, k, v), 2)  # q may have more heads
    versions = {"FA2": flash_attn, "FA3": flash_attn_interface, "FA4": flash_attn_cute}

    def on_qkv(qkv: Any, causal: bool) -> object:
        return tt.attention(*qkv.unbind(2), causal=causal)

    varlen = partial(tt.varlen_attention, *flat, **packing)
    kvcache = partial(tt.kvcache_attention, *decode, cache_seqlens=offsets.diff() - 1)
    natives: dict[str, tuple[str, Any]] = {
        "flash_attn_func": ("eager call", partial(tt.attention, q, k, v)),
        "flash_attn_qkvpacked_func": ("eager call on qkv.unbind(2)", partial(on_qkv, qkv)),
        "flash_attn_varlen_func": ("eager call of varlen_attention", varlen),
        "flash_attn_with_kvcache": ("eager call of kvcache_attention", kvcache),
    }
    calls: dict[str, Work] = {}
    for name, (label, native) in natives.items():
        calls[label] = native = partial(native, causal=True)
        for version, module in versions.items():
            if stand_in := getattr(module, name, None):
                same_call = partial(stand_in, *native.args, **native.keywords)
                calls[f"through {version}'s {name}"] = same_call
    return calls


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
