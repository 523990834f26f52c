"""A whole step, from the cache writes through the indexer to attention, compiled and captured."""

import pytest
import torch

import truetile as tt
from lists import FP8, attend, check_sparse, in_each_cache, sparse_problem
from serving import (
    capture,
    check_calls_wait_for_each_other,
    check_streams_share_nothing,
    on_each_device,
    same_bits,
)
from support import run_python
from truetile.testing.latent_formats import INDEXER_FORMAT
from truetile.testing.sparse import V32

REQUESTS, ROOM, TOP_K = 3, 640, 100


def step(q, index_q, weights, kv, keys, cache, indexed, table, lengths):
    last = (lengths - 1).clamp(min=0).long()
    slots = table.gather(1, last[:, None] // 64)[:, 0] * 64 + last % 64
    tt.append_latent(kv, cache, slots, cache_format=V32)
    tt.append_latent(keys, indexed, slots, cache_format=INDEXER_FORMAT)
    chosen, lens = tt.select_keys(
        index_q, weights, indexed, table, lengths, top_k=TOP_K, return_lens=True
    )
    out = tt.sparse_attention(q, cache, chosen, index_lens=lens, scale=0.1, cache_format=V32)
    return chosen, lens, out


def step_arguments(device):
    def randn(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    def filled(dim, width, format):
        cache = torch.empty(len(slots) // 64, 64, width, dtype=torch.uint8, device=device)
        tt.append_latent(randn(len(slots), dim), cache, slots, cache_format=format)
        return cache

    slots = torch.arange(REQUESTS * ROOM, device=device)
    return {
        "q": randn(REQUESTS, 16, 576),
        "index_q": randn(REQUESTS, 8, 128).to(FP8),
        "weights": randn(REQUESTS, 8).float(),
        "kv": randn(REQUESTS, 576),
        "keys": randn(REQUESTS, 128),
        "cache": filled(576, 656, V32),
        "indexed": filled(128, 132, INDEXER_FORMAT),
        "table": torch.randperm(len(slots) // 64).view(REQUESTS, -1).to(device),
        "lengths": torch.tensor([ROOM, 7, 0], dtype=torch.int32, device=device),
    }


def check_step(results, arguments, before):
    """Against an eager step on copies of the arguments."""
    assert same_bits(results, step(**before))
    assert all(torch.equal(arguments[name], before[name]) for name in ("cache", "indexed"))


def copies(arguments):
    return {name: tensor.clone() for name, tensor in arguments.items()}


@on_each_device
def test_with_fewer_keys_than_k_a_step_is_dense_attention(device):
    arguments = step_arguments(device)
    arguments["lengths"].copy_(torch.tensor([TOP_K, 7, 0]))
    _, lens, out = step(**arguments)
    assert lens.tolist() == [TOP_K, 7, 0]
    slots = (arguments["table"][..., None] * 64 + torch.arange(64, device=device)).flatten(1)
    problem = {"q": arguments["q"], "kv_cache": arguments["cache"], "indices": slots[:, :TOP_K]}
    assert torch.equal(out, check_sparse(problem, index_lens=lens, scale=0.1, cache_format=V32)[0])


@on_each_device
@pytest.mark.usefixtures("fresh_compiler")
def test_a_step_compiles_to_one_graph(device):
    arguments = step_arguments(device)
    arguments["weights"].requires_grad_()  # as a model's are outside torch.no_grad()
    before = copies(arguments)
    results = torch.compile(step, fullgraph=True, backend="aot_eager")(**arguments)
    check_step(results, arguments, before)


@pytest.mark.gpu
def test_a_graph_of_a_step_replays_on_other_lengths_and_tokens():
    arguments = step_arguments("cuda")
    arguments["lengths"].fill_(1)
    graph, results = capture(lambda: step(**arguments))
    for lengths in ([ROOM, 7, 0], [101, 100, 333], [0, 0, 0], [ROOM] * 3):
        for name in ("q", "weights", "kv", "keys"):
            arguments[name].normal_()
        arguments["lengths"].copy_(torch.tensor(lengths))
        before = copies(arguments)
        graph.replay()
        check_step(results, arguments, before)


@pytest.mark.gpu
@in_each_cache
@pytest.mark.parametrize("queries", [3, 300])
def test_a_graph_replays_on_other_lists(cache, queries):
    problem = sparse_problem("cuda", **cache, queries=queries, top_k=1000, lens=True)
    graph, results = capture(lambda: attend(problem))
    for _ in range(3):
        for name in ("indices", "index_lens"):
            problem[name].copy_(problem[name].roll(1, 0))
        graph.replay()
        assert same_bits(results, check_sparse(problem))


@pytest.mark.gpu
def test_a_call_waits_for_the_call_that_makes_its_queries():
    # Under a positive scale a value would attend to itself, and every call give the same.
    problem = sparse_problem("cuda", dim=512, top_k=2048, scale=-0.3)
    check_calls_wait_for_each_other(tt.sparse_attention, problem, "q")


@pytest.mark.gpu
def test_calls_on_several_streams_share_no_scratch():
    problems = [sparse_problem("cuda", top_k=700 * count, lens=True) for count in range(1, 5)]
    check_streams_share_nothing(attend, problems)


@pytest.mark.gpu
def test_first_use_during_graph_capture(tmp_path):
    code = """
        import torch, truetile as tt
        kv, keys = torch.randn(640, 576).half().cuda(), torch.randn(640, 64).cuda()
        slots = torch.arange(640).cuda()
        cache, indexed = kv.new_zeros(1, 640, 576), torch.zeros(1, 640, 68).byte().cuda()
        index_q, weights = keys[None, :4].to(torch.float8_e4m3fn), torch.ones(1, 4).cuda()

        def step():
            tt.append_latent(kv, cache, slots)
            tt.append_latent(keys, indexed, slots, cache_format="deepseek_indexer")
            chosen = tt.select_keys(index_q, weights, indexed, top_k=50)
            return tt.sparse_attention(kv[None, :16], cache, chosen, scale=0.01)

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = step()
        graph.replay()
        print(torch.equal(out, step()))
    """
    assert run_python(code, TRUETILE_CACHE_DIR=tmp_path) == "True"
