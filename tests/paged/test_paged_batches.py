"""paged_attention against plain PyTorch, on each kind of batch and on seeded random ones."""

import random

import pytest
import torch

import truetile as tt
from serving import (
    MIXED,
    attend,
    check_paged,
    in_each_cache_dtype,
    on_each_device,
    paged_problem,
    query_rows,
    same_bits,
)
from support import TUNED_DIMS
from truetile.testing.paged import LAYOUTS, SCALE_KINDS, lay_out

pytestmark = [on_each_device, pytest.mark.usefixtures("dirty_memory")]

BATCHES = {
    "prefill": [(200, 200)] * 2,
    "chunked prefill": [(130, 700), (130, 131)],
    "speculative": [(5, 1027), (5, 5), (5, 130)],
    "decode": [(1, 2100), (1, 1), (1, 128)],
}


@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
@pytest.mark.parametrize("batch", BATCHES)
def test_each_kind_of_batch(device, batch, ragged):
    check_paged(paged_problem(device, BATCHES[batch], ragged=ragged))


@in_each_cache_dtype
@pytest.mark.parametrize("page_size", [1, 3, 8, 48, 256, 672])
def test_every_layout_gives_the_same_bits(device, page_size, fp8_scales):
    problem = paged_problem(device, MIXED, page_size=page_size, fp8_scales=fp8_scales)
    expected = check_paged(problem)
    for layout in LAYOUTS:
        k_cache, v_cache = lay_out(layout, problem["k_cache"], problem["v_cache"])
        assert same_bits(attend(problem, k_cache=k_cache, v_cache=v_cache), expected), layout


def test_queries_and_output_may_be_slices_of_wider_tensors(device):
    problem = paged_problem(device, MIXED)
    q = problem["q"]
    wide_q, wide_out = q.new_full((2, len(q), 3, *q.shape[1:]), 7)
    tt.paged_attention(**problem | {"q": wide_q[:, 1].copy_(q)}, out=wide_out[:, 1])
    assert torch.equal(wide_out[:, 1], attend(problem)[0])
    assert (wide_out[:, ::2] == 7).all()


def test_each_request_may_have_its_own_slopes(device):
    slopes = torch.rand(len(MIXED), 8, device=device) / 8
    check_paged(paged_problem(device, MIXED) | {"alibi_slopes": slopes})


@pytest.mark.parametrize("num_splits", [None, 5])
def test_bits_repeat(device, num_splits):
    problem = paged_problem(device, MIXED * 3 + [(1, 9000)], num_splits=num_splits)
    expected = attend(problem)
    assert all(same_bits(attend(problem), expected) for _ in range(20 if device == "cuda" else 3))


def only(problem, requests):
    """The batch of these requests, with a table no wider than they need."""
    queries = [problem["q"][query_rows(problem)[request]] for request in requests]
    kv_lens = problem["kv_lens"][requests]
    pages = -(-int(kv_lens.max()) // problem["k_cache"].shape[1])
    return problem | {
        "q": torch.cat(queries),
        "cu_seqlens_q": kv_lens.new_tensor([0, *map(len, queries)]).cumsum(0),
        "page_table": problem["page_table"][requests, :pages],
        "kv_lens": kv_lens,
    }


@pytest.mark.parametrize("num_splits", [1, 4, 32])
@pytest.mark.parametrize("queries", [1, 4, 70])
def test_with_fixed_splits_neighbours_change_no_bit(device, queries, num_splits):
    problem = paged_problem(device, [(queries, 3001), (1, 9000), *MIXED], num_splits=num_splits)
    alone = attend(only(problem, [0]))
    for neighbours in ([1], [2, 4], [3] * 80, [6, 5, 4, 3, 2, 1]):
        results = attend(only(problem, [*neighbours, 0]))
        assert same_bits([result[-queries:] for result in results], alone), neighbours


def draw_request(pick):
    queries = pick.choice([1, 1, pick.randint(0, 8), pick.randint(1, 200)])
    beside_a_tile_edge = 64 * pick.randint(1, 12) + pick.randint(-1, 1)
    return queries, pick.choice([queries, pick.randint(0, 1200), beside_a_tile_edge])


@pytest.mark.parametrize("seed", range(48))
def test_random_problem(device, seed):
    pick = random.Random(seed)
    requests = [draw_request(pick) for _ in range(pick.randint(0, 5))]
    requests.append((pick.randint(1, 40), pick.randint(40, 700)))
    ragged, kv_heads = pick.random() < 0.7, pick.randint(1, 3)
    problem = paged_problem(
        device,
        requests if ragged else [(requests[-1][0], keys) for _, keys in requests],
        ragged=ragged,
        margin=pick.choice([0, pick.randint(1, 150)]) if ragged else 0,
        heads=(kv_heads * pick.choice([1, 2, 3, 4, 7]), kv_heads),
        dims=pick.choice([*TUNED_DIMS, (48, 16), (144, 208)]),
        dtype=pick.choice(["bfloat16", "float16"]),
        page_size=pick.choice([1, pick.randint(2, 40), 16, 8 * pick.randint(1, 40)]),
        layout=pick.choice(LAYOUTS),
        shared_pages=pick.choice([0, pick.randint(1, 9)]),
        fp8_scales=pick.choice([None, pick.choice(SCALE_KINDS)]),
        num_splits=pick.choice([None, None, pick.randint(1, 12)]),
        index_dtype=pick.choice(["int32", "int64"]),
        causal=pick.random() < 0.7,
        window=tuple(pick.choice([None, -1, pick.randint(0, 400)]) for _ in range(2)),
        scale=pick.choice([None, 0.05]),
        softcap=pick.choice([None, None, None, 10.0]),
        sinks=pick.random() < 0.3,
        alibi=pick.random() < 0.2,
    )
    check_paged(problem)


def test_the_tables_of_other_engines_convert_as_documented(device):
    problem = paged_problem(device, MIXED)
    table, lengths, size = problem["page_table"], problem["kv_lens"], problem["k_cache"].shape[1]
    expected = attend(problem)

    req_to_token = (table[..., None] * size + torch.arange(size, device=device)).flatten(1)
    assert same_bits(attend(problem, page_table=req_to_token[:, ::size] // size), expected)

    indices, last_page_len = table[table >= 0], (lengths - 1) % size + 1
    indptr = torch.cat([table.new_zeros(1), (table >= 0).sum(1).cumsum(0)])
    entries = indptr[:-1, None] + torch.arange(table.shape[1], device=device)
    page_table = indices[entries.clamp(max=len(indices) - 1)]
    kv_lens = ((indptr.diff() - 1) * size + last_page_len).clamp(min=0)
    assert same_bits(attend(problem, page_table=page_table, kv_lens=kv_lens), expected)
