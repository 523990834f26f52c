"""Threads, streams, graphs and processes."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
import torch

import truetile as tt
from gradients import assert_same, dense_problem, differentiate, packed_problem
from support import random_qkv, run_python


def busy_qkv(length=512):
    """More tiles than multiprocessors, so that the kernel draws from a counter."""
    return random_qkv("cuda", length, length, batch=8, heads=(16, 4))


def test_eight_threads_at_once(device):
    problems = [random_qkv(device, 100 + index, batch=20) for index in range(8)]
    expected = [tt.attention(*qkv, causal=True) for qkv in problems]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda qkv: tt.attention(*qkv, causal=True), problems * 4)
        assert all(map(torch.equal, results, expected * 4))


def test_eight_threads_differentiate_at_once(device):
    problems = [dense_problem(device, 100 + index) for index in range(4)]
    problems += [packed_problem(device, [30, 100 + index, 7]) for index in range(4)]
    expected = [differentiate(**problem) for problem in problems]
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(copy_context().run, differentiate, **each) for each in problems * 4]
    for future, wanted in zip(futures, expected * 4, strict=True):
        assert_same(future.result(), wanted)


@pytest.mark.gpu
def test_backward_follows_the_stream_of_its_forward():
    problem = packed_problem("cuda", [300, 1000, 77] * 4, heads=(16, 4))
    problem["deterministic"] = True
    expected = differentiate(**problem)
    results = []
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            late_dout = torch.zeros_like(problem["dout"])
            torch.cuda._sleep(20_000_000)
            results.append(differentiate(**problem | {"dout": late_dout.copy_(problem["dout"])}))
    torch.cuda.synchronize()
    for found in results:
        assert_same(found, expected)


@pytest.mark.gpu
def test_calls_follow_the_current_stream_and_run_side_by_side():
    q, k, v = busy_qkv()
    expected = tt.attention(q, k, v, causal=True)
    results = []
    for stream in [torch.cuda.Stream() for _ in range(8)]:
        late_q = torch.zeros_like(q)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            late_q.copy_(q).record_stream(stream)
            results += [tt.attention(late_q, k, v, causal=True) for _ in range(10)]
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [64, 512])
def test_a_call_waits_for_the_call_that_makes_its_input(length):
    q, k, v = random_qkv("cuda", length, 4096, batch=4, heads=(16, 4))

    def chain(between):
        result = q
        for _ in range(8):
            between()
            result = tt.attention(result, k, v, scale=20.0)
        return result

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)
    assert torch.equal(chain(lambda: None), expected)


@pytest.mark.gpu
def test_graph_replays_on_new_data_after_larger_calls():
    q, k, v = busy_qkv()
    k = k.mT.contiguous().mT  # needs scratch
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tt.attention(tt.attention(q, k, v), k, v, causal=True)
    for _ in range(3):
        tt.attention(*busy_qkv(1024))
        q.normal_()
        graph.replay()
        assert torch.equal(out, tt.attention(tt.attention(q, k, v), k, v, causal=True))


@pytest.mark.gpu
def test_first_use_during_graph_capture(tmp_path):
    code = """
        import torch, truetile as tt
        q = torch.randn(8, 512, 16, 64, device="cuda").half()
        def step():
            leaf = q.detach().requires_grad_()
            out = tt.attention(leaf, q, q, deterministic=True)
            return out, *torch.autograd.grad(out, leaf, q)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step()
        graph.replay()
        print(all(map(torch.equal, captured, step())))
    """
    assert run_python(code, TRUETILE_CACHE_DIR=tmp_path) == "True"


@pytest.mark.gpu
def test_a_call_runs_on_the_device_of_its_tensors():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    qkv = random_qkv("cpu", dtype=torch.float16)
    found = tt.attention(*(tensor.to("cuda:1") for tensor in qkv))
    assert (found.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(found.cpu(), tt.attention(*qkv), atol=4e-3, rtol=1e-2)


@pytest.mark.gpu
def test_import_then_fork_then_use_the_gpu():
    code = """
        import os, torch, truetile as tt
        q = torch.ones(1, 64, 2, 64).half()
        tt.attention(q, q, q)
        if os.fork() == 0:
            q = q.cuda()
            print(torch.equal(tt.attention(q, q, q), q), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == "True"


@pytest.mark.gpu
def test_no_memory_is_taken_beyond_the_output():
    q, k, v = busy_qkv(1024)
    k = k[:1].expand_as(k)
    tt.attention(q, k, v)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = tt.attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes
