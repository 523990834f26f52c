"""Caches and batches on which serving kernels have given wrong answers."""

import math

import pytest
import torch

from serving import (
    MIXED,
    attend,
    check_paged,
    in_each_cache_dtype,
    on_each_device,
    overwrite,
    paged_problem,
    places,
    query_rows,
    same_bits,
)
from support import largest_error, plain_attention

pytestmark = [on_each_device, pytest.mark.usefixtures("dirty_memory")]

CACHES = ("k_cache", "v_cache")


@in_each_cache_dtype
@pytest.mark.parametrize("page_size", [3, 16, 128])
@pytest.mark.parametrize("queries", [1, 31])
def test_nan_in_spare_slots_is_as_good_as_zero(device, queries, page_size, fp8_scales):
    requests = [(queries, keys) for keys in (32, 64, 96, 48, 77)]
    problem = paged_problem(device, requests, page_size=page_size, fp8_scales=fp8_scales)
    assert all(problem[name].float().isnan().any() for name in CACHES)
    zeroed = {name: problem[name].float().nan_to_num().to(problem[name].dtype) for name in CACHES}
    assert same_bits(attend(problem), attend(problem | zeroed))


@in_each_cache_dtype
@pytest.mark.parametrize("page_size", [3, 16, 256])
@pytest.mark.parametrize("left", [33, 500])
def test_what_lies_left_of_the_window_is_not_needed(device, left, page_size, fp8_scales):
    requests = [(1, 1000), (70, 901)]
    problem = paged_problem(
        device, requests, window=(left, None), page_size=page_size, fp8_scales=fp8_scales
    )
    expected = check_paged(problem)
    unseen = [keys - queries - left for queries, keys in requests]
    for request, count in enumerate(unseen):
        for name in CACHES:
            overwrite(problem[name], places(problem, request, range(count)), math.nan)
    assert same_bits(attend(problem), expected), "NaN in the slots"
    for request, count in enumerate(unseen):
        problem["page_table"][request, : count // page_size] = -1
    assert same_bits(attend(problem), expected), "the pages given back"


@pytest.mark.parametrize("stale", [0, 10**6, -(2**31), 2**31 - 1])
@pytest.mark.parametrize("page_size", [1, 16])
def test_entries_past_the_length_are_not_followed(device, page_size, stale):
    problem = paged_problem(device, MIXED, page_size=page_size)
    table = problem["page_table"]
    assert same_bits(attend(problem, page_table=table.where(table >= 0, stale)), attend(problem))


def test_nan_shows_in_its_own_request_and_no_other(device):
    problem = paged_problem(device, MIXED)
    expected, _ = attend(problem)
    overwrite(problem["k_cache"], places(problem, 1, range(5, 6)), math.nan)
    (out, _), rows = attend(problem), query_rows(problem)[1]
    assert out[rows].isnan().all()
    out[rows] = expected[rows]
    assert torch.equal(out, expected)


@pytest.mark.parametrize("num_splits", [None, 1, 4])
@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
def test_a_request_of_length_zero(device, ragged, num_splits):
    problem = paged_problem(device, [(1, 70), (1, 0)], ragged=ragged, num_splits=num_splits)
    assert (problem["page_table"][1] == -1).all()
    out, lse = check_paged(problem)
    assert (out[1] == 0).all()
    assert (lse[1] == -math.inf).all()


@pytest.mark.parametrize(
    "requests", [[(1, 3), (0, 0), (1, 5)], [(5, 2)], [(300, 20)], [(0, 9)], [(2, 0)]], ids=str
)
def test_requests_that_lack_queries_or_keys(device, requests):
    check_paged(paged_problem(device, requests))


def test_a_batch_of_no_requests(device):
    problem = paged_problem(device, [(1, 5)], ragged=False)
    out, lse = attend(problem | {key: problem[key][:0] for key in ("q", "page_table", "kv_lens")})
    assert (out.shape, lse.shape) == ((0, 8, 64), (0, 8))


@pytest.mark.parametrize("margin", [2, 300])
def test_rows_outside_every_request_are_zero(device, margin):
    problem = paged_problem(device, MIXED, margin=margin, sinks=True)
    problem["q"][:margin] = problem["q"][-margin:] = math.nan
    out, lse = check_paged(problem)
    for rows in (slice(margin), slice(-margin, None)):
        assert (out[rows] == 0).all()
        assert (lse[rows] == -math.inf).all()


@pytest.mark.parametrize("num_splits", [None, 1, 2, 3, 7, 8, 9, 64])
@pytest.mark.parametrize("keys", [8, 4096])
def test_lse_is_a_natural_logarithm(device, keys, num_splits):
    problem = paged_problem(device, [(1, keys)], num_splits=num_splits)
    _, lse = attend(problem, q=0 * problem["q"])
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)), rtol=1e-6, atol=0)


@pytest.mark.parametrize("num_splits", [1, 5])
@pytest.mark.parametrize(("key", "scale"), [(-512, None), (1e30, None), (7, 0), (-512, -1.5)])
def test_extreme_equal_scores_give_the_mean(device, key, scale, num_splits):
    problem = paged_problem(device, [(1, 1000)], heads=(2, 2), scale=scale, num_splits=num_splits)
    problem["q"].fill_(1)
    problem["k_cache"].fill_(key)
    mean = problem["v_cache"].double().nanmean((0, 1))[None]
    torch.testing.assert_close(attend(problem)[0].double(), mean, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("key", [1e30, -1e30])
def test_splits_whose_logits_overflow_give_the_mean(device, key):
    if device == "cpu":
        pytest.skip("the CPU does not split")
    problem = paged_problem(device, [(1, 1000)], heads=(2, 2), scale=1e7, num_splits=5)
    problem["q"].fill_(1)
    problem["k_cache"].fill_(key)
    mean = problem["v_cache"].double().nanmean((0, 1))[None]
    torch.testing.assert_close(attend(problem)[0].double(), mean, rtol=2**-8, atol=1e-6)


@in_each_cache_dtype
def test_a_tiny_scale_is_as_good_as_zero(device, fp8_scales):
    problem = paged_problem(device, [(1, 100)], fp8_scales=fp8_scales)
    problem["q"].zero_()
    assert torch.equal(attend(problem, scale=1e-30)[0], attend(problem, scale=0)[0])


@pytest.mark.parametrize("num_splits", [1, 5])
def test_a_sink_that_is_nan_shows(device, num_splits):
    problem = paged_problem(device, [(1, 1000)], heads=(2, 2), num_splits=num_splits)
    out = attend(problem, sinks=torch.tensor([math.nan, 0], device=device))[0]
    assert out[:, 0].isnan().all()
    assert out[:, 1].isfinite().all()


@pytest.mark.parametrize("num_splits", [1, None])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_long_sums(device, dtype, num_splits):
    problem = paged_problem(device, [(1, 131072)], heads=(2, 1), dtype=dtype, num_splits=num_splits)
    problem["v_cache"].fill_(1)
    assert (attend(problem, q=0 * problem["q"])[0] == 1).all()


@pytest.mark.parametrize("window", [(-1, 0), (2**31 - 1, 0), (2**63 - 1, 0)], ids=str)
def test_windows_that_are_plain_causal(device, window):
    problem = paged_problem(device, [*MIXED, (210, 150)], num_splits=3)
    assert same_bits(attend(problem, causal=False, window=window), attend(problem))


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("queries", [8, 1])
def test_window_counts_the_query_itself(device, queries, page_size):
    problem = paged_problem(device, [(queries, 8)], window=(3, None), page_size=page_size)
    overwrite(problem["v_cache"], places(problem, 0, range(8)), torch.arange(8)[:, None, None])
    assert (attend(problem, q=0 * problem["q"])[0][-1] == 5.5).all()


@pytest.mark.parametrize("queries", [257, 1])
def test_window_longer_than_the_request(device, queries):
    check_paged(paged_problem(device, [(queries, 257)], window=(511, None), page_size=32))


@pytest.mark.parametrize("page_size", [1, 16])
def test_pages_more_than_2_to_the_32_elements_into_the_pool(device, page_size):
    problem = paged_problem(device, MIXED, page_size=page_size)
    pages = torch.stack([problem[name] for name in CACHES], 1)
    first = 2**32 // pages[0].numel() + 1
    pool = pages.new_empty(first + len(pages), *pages.shape[1:])  # barely touched
    pool[first:] = pages
    table = problem["page_table"] + first
    results = attend(problem, k_cache=pool[:, 0], v_cache=pool[:, 1], page_table=table)
    assert same_bits(results, attend(problem))


@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
def test_more_requests_than_a_grid_axis_holds(device, ragged):
    batch = 65536 + 3
    problem = paged_problem(
        device, [(1, 8)] * batch, heads=(2, 1), dims=(8, 8), page_size=8, ragged=ragged
    )
    qkv = [problem["q"].view(batch, 1, 2, 8)]
    qkv += [problem[name][problem["page_table"][:, 0]] for name in CACHES]
    exact = plain_attention(*(tensor.double() for tensor in qkv))[0][:, 0]
    plain = plain_attention(*qkv)[0][:, 0]
    assert largest_error(attend(problem)[0], exact) <= 2 * largest_error(plain, exact)


@pytest.mark.parametrize("heads", [(28, 4), (40, 8), (24, 4), (64, 4), (71, 1), (200, 1)], ids=str)
def test_any_whole_ratio_of_heads(device, heads):
    check_paged(paged_problem(device, [(1, 700), (37, 90), (2, 300)], heads=heads, sinks=True))


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_an_fp8_cache_takes_queries_beyond_the_range_of_float16(device, factor):
    problem = paged_problem(device, MIXED, fp8_scales="float")
    check_paged(problem | {"q": factor * problem["q"], "scale": 0.125 / factor})
