"""mla_decode under CUDA graphs and on streams, and the memory that it takes."""

import pytest
import torch

import truetile as tt
from latent import RAGGED, check_mla, decode, in_each_gpu_family, mla_problem
from serving import (
    bytes_taken,
    capture,
    check_calls_wait_for_each_other,
    check_streams_share_nothing,
    same_bits,
)
from support import run_python

pytestmark = pytest.mark.gpu


@in_each_gpu_family
@pytest.mark.parametrize("num_splits", [None, 4])
def test_a_graph_replays_on_other_lengths(device, family, num_splits):
    problem = mla_problem(device, [32768, 1, 1, 77], **family, num_splits=num_splits)
    larger = mla_problem(device, RAGGED * 9, **family)
    kv_lens = problem["kv_lens"].fill_(1)
    graph, results = capture(lambda: decode(problem))
    for lengths in ([32768, 1, 0, 77], [1, 1, 1, 1], [0, 0, 0, 0], [20_001, 0, 1, 5]):
        decode(larger)  # which frees nothing under the graph
        kv_lens.copy_(torch.tensor(lengths))
        graph.replay()
        assert same_bits(results, check_mla(problem)), lengths


def test_a_graph_replays_on_other_pages_and_another_scale():
    problem = mla_problem("cuda", [640] * 4, heads=16, fp8_scales="tensor")
    graph, results = capture(lambda: decode(problem))
    for _ in range(3):
        problem["page_table"].copy_(problem["page_table"].roll(3))
        problem["kv_scale"] /= 2
        graph.replay()
        assert same_bits(results, check_mla(problem))


@in_each_gpu_family
def test_a_call_waits_for_the_call_that_makes_its_queries(device, family):
    # Under a positive scale a value would attend to itself, and every call give the same.
    problem = mla_problem(device, [9000, *RAGGED], **family, scale=-0.3)
    check_calls_wait_for_each_other(tt.mla_decode, problem, "q_nope")


@in_each_gpu_family
def test_calls_on_several_streams_share_no_scratch(device, family):
    problems = [mla_problem(device, [3000 * count, *RAGGED], **family) for count in range(1, 5)]
    check_streams_share_nothing(decode, problems)


def test_first_use_during_graph_capture(tmp_path):
    code = """
        import torch, truetile as tt
        cache = torch.randn(99, 16, 576).half().cuda()
        table, lengths = torch.arange(99).cuda()[None], torch.tensor([1500]).cuda()
        for heads in (16, 128):
            q = torch.randn(1, heads, 576).half().cuda()
            arguments = q[..., :512], q[..., 512:], cache, table, lengths
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                out = tt.mla_decode(*arguments, scale=0.1)
            graph.replay()
            print(torch.equal(out, tt.mla_decode(*arguments, scale=0.1)))
    """
    assert run_python(code, TRUETILE_CACHE_DIR=tmp_path).split() == ["True", "True"]


@in_each_gpu_family
@pytest.mark.parametrize("num_splits", [None, 8])
def test_scratch_does_not_grow_with_the_context(device, family, num_splits):
    problem = mla_problem(device, [64, 64], **family, num_splits=num_splits)
    assert bytes_taken(decode, problem, 2**20) == bytes_taken(decode, problem, 2**17)
