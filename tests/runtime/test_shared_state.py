"""What calls share, and what they find around them: counters, contexts, memory and float modes."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

import truetile as tt
from support import random_qkv, run_python

HELPERS = Path(__file__).parents[1] / "helpers"


@pytest.mark.gpu
def test_another_threads_kernels_may_come_between_any_two_of_a_call(tmp_path):
    hook = tmp_path / "hook.so"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-shared", "-fPIC"]
    subprocess.run([*compiler, HELPERS / "launch_hook.cpp", "-o", hook, "-ldl"], check=True)
    code = (
        f"import sys; sys.path.append({str(HELPERS)!r}); import interleaving; interleaving.main()"
    )
    assert run_python(code, LD_PRELOAD=hook) == ""


@pytest.fixture
def flushing():
    """Calls a function while subnormal numbers are flushed to zero."""

    def call(function):
        assert torch.set_flush_denormal(True)
        try:
            return function()
        finally:
            torch.set_flush_denormal(False)

    return call


def test_the_cpu_keeps_subnormal_numbers_whatever_the_mode(flushing):
    tiny = torch.full((1, 32, 1, 32), 2.0**-130)
    quantized = tt.quantize(tiny, "mxfp8")
    assert torch.equal(flushing(lambda: tt.dequantize(quantized, torch.float32)), tiny)
    again = flushing(lambda: tt.quantize(tiny, "mxfp8"))
    assert torch.equal(again.data.view(torch.uint8), quantized.data.view(torch.uint8))
    assert torch.equal(flushing(lambda: tt.attention(tiny, tiny, tiny)), tiny)


def test_the_mode_is_left_as_it_was(flushing):
    tiny = torch.full((1, 32, 1, 32), 2.0**-130)
    assert not flushing(lambda: tt.attention(tiny, tiny, tiny) * 1.5).any()


@pytest.mark.gpu
def test_a_self_check_passes_whatever_the_mode(tmp_path):
    code = """
        import warnings, torch, truetile as tt
        warnings.simplefilter("error", tt.KernelWarning)
        torch.set_flush_denormal(True)
        x = torch.ones(128, 128, device="cuda")
        t = tt.quantize(x, "mxfp8")
        print(torch.equal(tt.dequantize(t, x.dtype), x), tt.scaled_mm(t, t).unique().item())
    """
    assert run_python(code, TRUETILE_CACHE_DIR=tmp_path) == "True 128.0"


@pytest.mark.gpu
@pytest.mark.skipif(
    "PYTEST_XDIST_WORKER" in os.environ, reason="it takes the whole GPU, which other workers share"
)
def test_a_self_check_finds_memory_when_torch_has_cached_it_all(tmp_path):
    code = """
        import torch, truetile as tt
        q = torch.ones(1, 64, 2, 128, device="cuda").half().requires_grad_()
        torch.equal(q, q)
        torch.empty(torch.cuda.mem_get_info()[0] - 2**24, dtype=torch.uint8, device="cuda")
        out = tt.attention(q, q, q)
        out.backward(q.detach())
        print(torch.equal(out, q))
    """
    assert run_python(code, TRUETILE_CACHE_DIR=tmp_path) == "True"


@pytest.mark.gpu
@pytest.mark.parametrize("whole_stream", [False, True], ids=["set_context", "stream"])
def test_a_call_runs_in_a_green_context(whole_stream):
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    q, k, v = random_qkv("cuda", 1024, 1024, heads=(16, 16))
    x = torch.randn(128, 16384, device="cuda").bfloat16()
    weights = tt.quantize(torch.randn(256, 16384, device="cuda"), "mxfp4")
    expected = tt.attention(q, k, v), tt.scaled_mm(x, weights)
    late = torch.zeros_like(v)
    torch.cuda.synchronize()

    def call():
        for _ in ("first use, which waits", "later"):
            late.zero_()
            torch.cuda._sleep(50_000_000)
            results = tt.attention(q, k, late.copy_(v)), tt.scaled_mm(x, weights)
            torch.cuda.synchronize()
        return results

    green = green_contexts.GreenContext.create(num_sms=8, device_id=0)
    if whole_stream:
        with torch.cuda.stream(green.Stream()):
            found = call()
    else:
        green.set_context()
        try:
            found = call()
        finally:
            green.pop_context()
    assert torch.equal(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], rtol=2**-7, atol=2**-7)
