"""Latent caches and batches on which decode kernels have given wrong answers."""

import math

import pytest
import torch

from latent import (
    RAGGED,
    check_mla,
    decode,
    in_each_family,
    mla_problem,
    only,
    reference,
    zero_queries,
)
from serving import overwrite, same_bits

pytestmark = [in_each_family, pytest.mark.usefixtures("dirty_memory")]

with_any_splits = pytest.mark.parametrize("num_splits", [None, 1, 4])


def assert_blind(out, lse):
    assert (out == 0).all()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("page_size", [3, 16, 128])
def test_nan_in_spare_slots_is_as_good_as_zero(device, family, page_size):
    problem = mla_problem(device, [32, 64, 96, 48, 77, 1], **family, page_size=page_size)
    cache = problem["kv_cache"]
    assert cache.float().isnan().any()
    zeroed = cache.float().nan_to_num().to(cache.dtype)
    assert same_bits(decode(problem), decode(problem, kv_cache=zeroed))


@pytest.mark.parametrize("page_size", [1, 16])
def test_entries_past_the_length_are_not_followed(device, family, page_size):
    problem = mla_problem(device, RAGGED, **family, page_size=page_size)
    table, expected = problem["page_table"], check_mla(problem)
    assert (table == -1).any()
    for stale in (0, 10**6, -(2**31), 2**31 - 1):
        assert same_bits(decode(problem, page_table=table.where(table >= 0, stale)), expected)


@pytest.mark.parametrize("page_size", [3, 16])
def test_nan_shows_in_its_own_request_and_no_other(device, family, page_size):
    # Enough requests that a block goes on to another with the NaN still in its shared memory.
    lengths = [70, 5] * (150 if device == "cuda" else 2)
    problem = mla_problem(device, lengths, **family, page_size=page_size)
    expected, _ = decode(problem)
    spoilt = problem["page_table"][::7]
    overwrite(problem["kv_cache"], (spoilt[spoilt >= 0].long(),), math.nan)
    out, _ = decode(problem)
    assert out[::7].isnan().all()
    out[::7] = expected[::7]
    assert torch.equal(out, expected)


@with_any_splits
def test_a_request_of_length_zero(device, family, num_splits):
    problem = mla_problem(device, [70, 0], **family, num_splits=num_splits)
    assert (problem["page_table"][1] == -1).all()
    out, lse = check_mla(problem)
    assert_blind(out[1], lse[1])


@with_any_splits
def test_more_queries_than_keys(device, family, num_splits):
    heads = family["heads"] * family.get("queries", 1) // 5 or 1  # so about as many rows
    shape = family | {"heads": heads, "queries": 5}
    out, lse = check_mla(mla_problem(device, [2, 66], **shape, num_splits=num_splits))
    assert_blind(out[0, :3], lse[0, :3])


@with_any_splits
@pytest.mark.parametrize("page_size", [3, 16])
def test_an_empty_pool(device, family, page_size, num_splits):
    problem = mla_problem(device, [0, 0], **family, page_size=page_size, num_splits=num_splits)
    assert_blind(*decode(problem, kv_cache=problem["kv_cache"][:0]))
    assert_blind(*decode(problem, page_table=problem["page_table"][:, :0]))


def test_a_batch_of_no_requests(device, family):
    out, lse = decode(only(mla_problem(device, [5], **family), slice(0)))
    rows = (0, family.get("queries", 1), family["heads"])
    assert (out.shape, lse.shape) == ((*rows, 512), rows)


@pytest.mark.parametrize("keys", [8, 1024])
def test_lse_is_a_natural_logarithm(device, family, keys):
    problem = zero_queries(mla_problem(device, [keys], **family))
    for num_splits in (None, 1, 2, 3, 7, 8, 9, 64, 1024):
        lse = decode(problem, num_splits=num_splits)[1][:, -1]
        torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)), rtol=1e-6, atol=0)


@pytest.mark.parametrize("num_splits", [1, 5])
@pytest.mark.parametrize(("query", "scale"), [(1, 0.1), (-1e30, 0.1), (7, 0), (1, -1.5)])
def test_extreme_equal_scores_give_the_mean(device, family, query, scale, num_splits):
    problem = zero_queries(mla_problem(device, [1000], **family, num_splits=num_splits))
    mean, _ = reference(problem)
    cache = problem["kv_cache"].float()
    cache[..., 512:] = -448  # the columns that are not values, at the end of e4m3's range
    problem["kv_cache"].copy_(cache)
    problem["q_pe"].fill_(query)
    torch.testing.assert_close(
        decode(problem, scale=scale)[0].double(), mean, rtol=2**-8, atol=1e-6
    )


@pytest.mark.parametrize("scale", [0, 1e-30, -0.1])
def test_a_scale_that_is_zero_tiny_or_negative(device, family, scale):
    check_mla(mla_problem(device, RAGGED, **family, scale=scale))


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_queries_beyond_the_range_of_float16(device, family, factor):
    problem = mla_problem(device, RAGGED, **family, query_gain=factor, scale=1 / 24 / factor)
    check_mla(problem)


@pytest.mark.parametrize(
    ("dtype", "num_splits"), [("bfloat16", 1), ("float16", 1), ("bfloat16", None)]
)
def test_long_sums(device, family, dtype, num_splits):
    problem = zero_queries(mla_problem(device, [64], **family, dtype=dtype, num_splits=num_splits))
    problem["kv_cache"].copy_(torch.ones(problem["kv_cache"].shape))
    problem["kv_lens"].fill_(131072)
    out, _ = decode(problem, page_table=problem["page_table"].repeat(1, 2048), kv_scale=None)
    assert (out == 1).all()


@pytest.mark.parametrize("page_size", [1, 16])
def test_pages_more_than_2_to_the_32_elements_into_the_pool(device, family, page_size):
    problem = mla_problem(device, RAGGED, **family, page_size=page_size)
    pages = problem["kv_cache"]
    first = 2**32 // pages[0].numel() + 1
    pool = pages.new_empty(first + len(pages), *pages.shape[1:])  # barely touched
    pool[first:] = pages
    results = decode(problem, kv_cache=pool, page_table=problem["page_table"] + first)
    assert same_bits(results, decode(problem))


def scored_by_rope(device, family, features, weights):
    """One split in float16. A key scores features @ weights, times 1 to 2 for each row of q."""
    problem = mla_problem(device, [len(features)], **family, dtype="float16", num_splits=1)
    problem = zero_queries(problem) | {"kv_scale": None}
    q_pe, cache, pages = problem["q_pe"], problem["kv_cache"], problem["page_table"][0].long()
    gains = (1 + torch.rand(*q_pe.shape[:-1], 1)).half()
    q_pe[..., : len(weights)] = gains * weights
    keys = cache.float()[pages].flatten(0, 1)
    keys[:, 512 : 512 + len(weights)] = features
    overwrite(cache, (pages,), keys.unflatten(0, (len(pages), -1)))
    return problem, keys[:, :512]


@pytest.mark.parametrize("rise_per_key", [2**-11, 2**-7, 2**-3, 1])
def test_scores_that_rise_steadily_under_a_lagging_maximum(device, family, rise_per_key):
    # The kernel walks from the last key down. Digits of base 16 are exact even in e4m3, and the
    # scores end at 0, where the plain formula that sets the limit is at its most accurate.
    powers = 16 ** torch.arange(4)
    problem, _ = scored_by_rope(device, family, torch.arange(8192)[:, None] // powers % 16, -powers)
    check_mla(problem | {"scale": rise_per_key})


@pytest.mark.parametrize("position", [0, 4001, 8190])
def test_a_key_far_above_the_rest_gives_its_value_exactly(device, family, position):
    features = torch.zeros(8192, 1)
    features[position] = 40
    problem, values = scored_by_rope(device, family, features, torch.ones(1))
    out, _ = decode(problem, scale=1)
    assert (out == values[position]).all()


def test_more_requests_than_a_grid_axis_holds(device, family):
    shape = family if device == "cuda" else family | {"heads": 1, "queries": 1}
    lengths = [8, 1, 0, 5, 2, 7, 3]  # each within a block of keys, so that none can be split
    problem = mla_problem(device, lengths, **shape, page_size=8)
    expected = check_mla(problem | {"num_splits": 1})
    repeats = 65536 // len(lengths) + 1
    results = decode(only(problem, torch.arange(len(lengths), device=device).repeat(repeats)))
    for result, wanted in zip(results, expected, strict=True):
        assert (result.unflatten(0, (repeats, -1)) == wanted).all()
