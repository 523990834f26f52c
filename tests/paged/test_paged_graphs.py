"""paged_attention under CUDA graphs and on streams, and the memory that it takes."""

import pytest
import torch

import truetile as tt
from serving import (
    MIXED,
    attend,
    bytes_taken,
    capture,
    check_calls_wait_for_each_other,
    check_paged,
    check_streams_share_nothing,
    paged_problem,
    places,
    same_bits,
)
from support import run_python

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("num_splits", [None, 4])
@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
def test_a_graph_replays_on_other_lengths(ragged, num_splits):
    requests = [(1, keys) for keys in (32768, 1, 1, 77)]
    problem = paged_problem("cuda", requests, ragged=ragged, num_splits=num_splits)
    kv_lens = problem["kv_lens"].fill_(1)
    graph, results = capture(lambda: attend(problem))
    for lengths in ([32768, 1, 0, 77], [1, 1, 1, 1], [0, 0, 0, 0], [20_001, 0, 1, 5]):
        attend(paged_problem("cuda", MIXED * 9))  # a larger call frees nothing under the graph
        kv_lens.copy_(torch.tensor(lengths))
        graph.replay()
        assert same_bits(results, check_paged(problem)), lengths


def test_a_graph_replays_on_another_mix_of_requests_and_other_scales():
    problem = paged_problem("cuda", [(50, 900)] * 4, fp8_scales="heads")
    graph, results = capture(lambda: attend(problem))
    for offsets in ([0, 1, 2, 3, 4], [0, 197, 198, 199, 200], [0, 5, 70, 70, 70]):
        problem["cu_seqlens_q"].copy_(torch.tensor(offsets))
        problem["k_scale"] /= 2
        problem["v_scale"] *= 2
        graph.replay()
        assert same_bits(results, check_paged(problem)), offsets


def test_attention_sees_what_was_appended_just_before():
    problem = paged_problem("cuda", [(1, 40)], ragged=False)
    pages, offsets = places(problem, 0, range(40))
    slots = pages * problem["k_cache"].shape[1] + offsets
    k, v = torch.zeros(2, 40, 2, 64).to(problem["q"])

    def step():
        tt.append_kv(k, v, problem["k_cache"], problem["v_cache"], slots)
        return attend(problem)

    graph, results = capture(step)
    for _ in range(5):
        k.normal_()
        v.normal_()
        graph.replay()
        assert torch.equal(problem["v_cache"][pages, offsets], v)
        assert same_bits(results, attend(problem))


def test_a_call_waits_for_the_call_that_makes_its_queries():
    problem = paged_problem("cuda", [(1, 9000), *MIXED], scale=2.0)
    check_calls_wait_for_each_other(tt.paged_attention, problem, "q")


def test_calls_on_several_streams_share_no_scratch():
    problems = [paged_problem("cuda", [(1, 3000 * count), *MIXED]) for count in range(1, 5)]
    check_streams_share_nothing(attend, problems)


def test_first_use_during_graph_capture(tmp_path):
    code = """
        import torch, truetile as tt
        q, cache = (torch.randn(n, rows, 2, 64).half().cuda() for n, rows in ((1, 1), (99, 16)))
        table, lengths = torch.arange(99).cuda()[None], torch.tensor([1500]).cuda()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = tt.paged_attention(q, cache, cache, table, lengths)
        graph.replay()
        print(torch.equal(out, tt.paged_attention(q, cache, cache, table, lengths)))
    """
    assert run_python(code, TRUETILE_CACHE_DIR=tmp_path) == "True"


@pytest.mark.parametrize("num_splits", [None, 8])
def test_scratch_does_not_grow_with_the_context(num_splits):
    problem = paged_problem("cuda", [(1, 16), (70, 16)], num_splits=num_splits)
    assert bytes_taken(attend, problem, 2**20) == bytes_taken(attend, problem, 2**17)
