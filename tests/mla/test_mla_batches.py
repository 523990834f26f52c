"""mla_decode against the textbook formula, on each kind of batch and on seeded random ones."""

import random

import pytest
import torch

import truetile as tt
from latent import (
    RAGGED,
    check_mla,
    decode,
    in_each_family,
    in_each_gpu_family,
    mla_problem,
    only,
    reference,
)
from serving import same_bits
from support import LAYOUTS, plain_attention
from truetile.testing.mla import CACHE_LAYOUTS, DEEPSEEK_SCALE, QUERY_LAYOUTS

pytestmark = pytest.mark.usefixtures("dirty_memory")

in_each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def test_the_reference_is_attention_whose_values_begin_its_keys():
    problem = mla_problem("cpu", [2, 20], heads=3, queries=4, page_size=32)
    q = torch.cat([problem["q_nope"], problem["q_pe"]], -1).double()
    out, lse = reference(problem)
    for request, length in enumerate(problem["kv_lens"]):
        k = problem["kv_cache"][problem["page_table"][request], :length, None].double()
        plain_out, plain_lse = plain_attention(q[None, request], k, k[..., :512], causal=True)
        torch.testing.assert_close((out[request], lse[request]), (plain_out[0], plain_lse[0].T))


@in_each_family
@in_each_dtype
@pytest.mark.parametrize("page_size", [1, 3, 8, 24, 64, 256])
def test_lengths_around_the_edges_of_blocks(device, family, page_size, dtype):
    lengths = [1, 2, 31, 32, 33, 63, 64, 65, 129, 257]
    check_mla(mla_problem(device, lengths, **family, page_size=page_size, dtype=dtype))


@pytest.mark.parametrize("fp8_scales", [None, "float"], ids=["16-bit", "fp8"])
@pytest.mark.parametrize(
    ("heads", "queries"),
    [(1, 1), (17, 1), (33, 1), (65, 1), (128, 1), (160, 1), (1, 8), (5, 7), (128, 2), (50, 8)],
)
def test_any_number_of_heads_and_queries(device, heads, queries, fp8_scales):
    check_mla(
        mla_problem(device, [130, 3, 66], heads=heads, queries=queries, fp8_scales=fp8_scales)
    )


@in_each_family
@in_each_dtype
@pytest.mark.parametrize("num_splits", [None, 1, 5])
def test_large_scores(device, family, num_splits, dtype):
    options = {"query_gain": 100, "scale": DEEPSEEK_SCALE, "num_splits": num_splits}
    problem = mla_problem(device, RAGGED, **family, **options, dtype=dtype)
    (out, lse), (exact, exact_lse) = decode(problem), reference(problem)
    torch.testing.assert_close(out.double(), exact, atol=1e-2, rtol=1e-2)
    # The usual limit, on scores that are 100 times as large.
    torch.testing.assert_close(lse.double() / 100, exact_lse / 100, atol=2e-5, rtol=2e-5)


@in_each_family
def test_every_layout_of_the_queries_gives_the_same_bits(device, family):
    problem = mla_problem(device, RAGGED, **family, query_layout="fused")
    expected = check_mla(problem)
    for name, arrange in (LAYOUTS | {"contiguous": torch.Tensor.contiguous}).items():
        for part in ("q_nope", "q_pe"):
            results = decode(problem | {part: arrange(problem[part])})
            assert same_bits(results, expected), (name, part)
    shared = problem["q_pe"][:1, :, :1].expand_as(problem["q_pe"])
    assert same_bits(decode(problem, q_pe=shared), decode(problem, q_pe=shared.contiguous()))


@in_each_family
@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_every_layout_of_the_cache_gives_the_same_bits(device, family, page_size):
    problem = mla_problem(device, RAGGED, **family, page_size=page_size)
    expected, cache = decode(problem), problem["kv_cache"]
    raw = cache.view(torch.uint8)
    gaps = torch.full_like(raw, 255)  # NaN in every dtype
    layouts = {
        "gaps between rows": torch.cat([raw, gaps[..., :16]], -1)[..., :-16],
        "one layer of several": torch.stack([gaps, raw, gaps], 1)[:, 1],
        "positions first": raw.transpose(0, 1).contiguous().transpose(0, 1),
    }
    for name, laid_out in layouts.items():
        assert same_bits(decode(problem, kv_cache=laid_out.view(cache.dtype)), expected), name


@in_each_family
def test_tables_and_lengths_may_be_int64_or_slices(device, family):
    problem = mla_problem(device, RAGGED, **family, page_size=16)
    table, lengths, expected = problem["page_table"], problem["kv_lens"], decode(problem)
    assert same_bits(decode(problem, page_table=table.long()), expected)
    assert same_bits(decode(problem, kv_lens=lengths.long()), expected)
    sliced = torch.cat([table, -table], 1)[:, : table.shape[1]]
    assert same_bits(decode(problem, page_table=sliced), expected)


@in_each_family
@pytest.mark.parametrize("num_splits", [1, 4])
def test_the_output_may_be_a_slice_of_a_wider_tensor(device, family, num_splits):
    problem = mla_problem(device, RAGGED, **family, num_splits=num_splits)
    *outer, heads, dim = problem["q_nope"].shape
    wide = problem["q_nope"].new_full((*outer, heads + 2, dim + 64), 7)
    out = wide[..., 1:-1, :dim]
    tt.mla_decode(**problem, out=out)
    assert torch.equal(out, tt.mla_decode(**problem))
    out.fill_(7)
    assert (wide == 7).all()


@in_each_family
@pytest.mark.parametrize("num_splits", [1, 4, 32])
def test_with_fixed_splits_neighbours_change_no_bit(device, family, num_splits):
    problem = mla_problem(device, [1501, 3000, *RAGGED], **family, num_splits=num_splits)
    alone = decode(only(problem, [0]), page_table=problem["page_table"][:1, :24])
    for neighbours in ([1], [2, 4], [4] * 140, [7, 6, 5, 4, 3, 2, 1]):
        results = decode(only(problem, [*neighbours, 0]))
        assert same_bits([result[-1:] for result in results], alone), neighbours


@in_each_gpu_family
@pytest.mark.parametrize(("page_size", "num_splits"), [(64, None), (16, 3), (3, None)])
def test_a_large_batch_is_right_and_its_bits_repeat(device, family, page_size, num_splits):
    lengths = [30_000, *random.Random(0).choices(range(1500), k=150)]
    problem = mla_problem(device, lengths, **family, page_size=page_size, num_splits=num_splits)
    expected = check_mla(problem)
    assert all(same_bits(decode(problem), expected) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("num_splits", [3, 20])
def test_the_merge_of_many_rows_gives_the_bits_of_that_of_few(num_splits):
    lengths = [3000, 400, *random.Random(0).choices(range(400, 900), k=98)]
    problem = mla_problem("cuda", lengths, heads=128, num_splits=num_splits)
    assert same_bits([result[:2] for result in check_mla(problem)], decode(only(problem, [0, 1])))


@pytest.mark.parametrize("seed", range(32))
def test_random_problem(device, seed):
    pick = random.Random(seed)
    lengths = [
        pick.choice([pick.randint(0, 9), pick.randint(0, 600), 32 * pick.randint(1, 12) + edge])
        for edge in pick.choices([-1, 0, 1], k=pick.randint(0, 4))
    ]
    problem = mla_problem(
        device,
        [*lengths, pick.randint(40, 500)],
        heads=pick.choice([pick.randint(1, 16), pick.randint(1, 140)]),
        queries=pick.choice([1, 2, pick.randint(1, 8)]),
        dtype=pick.choice(["bfloat16", "float16"]),
        page_size=pick.choice([1, pick.randint(2, 40), 64, 8 * pick.randint(1, 40)]),
        layout=pick.choice(CACHE_LAYOUTS),
        query_layout=pick.choice(QUERY_LAYOUTS),
        shared_pages=pick.choice([0, pick.randint(1, 9)]),
        fp8_scales=pick.choice([None, None, None, "float", "tensor"]),
        num_splits=pick.choice([None, None, pick.randint(1, 12)]),
        index_dtype=pick.choice(["int32", "int64"]),
        scale=pick.choice([None, DEEPSEEK_SCALE, -0.05]),
    )
    check_mla(problem)
