"""What a call costs the host: every time, and the first time."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import truetile as tt
from truetile._case import Case
from truetile._machine import Machine
from truetile.bench.timing import time_on_host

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


def measure_latency(machine: Machine) -> dict[str, float]:
    """Microseconds, by what they were spent on."""
    if not machine.on_gpu:
        raise tt.Unsupported("the latency suite times GPU calls, and this run is on the CPU")
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    arguments = Case(4, 512, 512, 16, 16, 128, 128).arguments(machine)
    tensors = [arguments[name] for name in "qkv"]
    q, k, v = (tensor.transpose(1, 2) for tensor in tensors)
    with tempfile.TemporaryDirectory() as cache:
        seconds = {
            "eager call": time_on_host(partial(tt.attention, *tensors, causal=True)),
            "eager call of SDPA": time_on_host(partial(sdpa, q, k, v, is_causal=True)),
            "import and first call, empty cache": _first_call_seconds(cache),
            "import and first call, from the cache": _first_call_seconds(cache),
        }
    return {name: value * 1e6 for name, value in seconds.items()}
