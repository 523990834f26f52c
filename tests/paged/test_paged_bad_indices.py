"""A GPU cannot raise on a bad page id, length or offset. It writes NaN for that request alone."""

import pytest
import torch

from serving import (
    MIXED,
    assert_nan_alone,
    attend,
    in_each_cache_dtype,
    paged_problem,
    query_rows,
    with_entry,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("dirty_memory")]

# With fixed splits, the other requests owe the same bits.
with_fixed_splits = pytest.mark.parametrize("num_splits", [1, 4])
CHUNK, DECODE = 0, 1  # requests of MIXED


def attend_with(problem, name, index, value):
    """Into an output of ones, so that NaN is there only if it was written."""
    return attend(with_entry(problem, name, index, value), out=torch.ones_like(problem["q"]))


@with_fixed_splits
@in_each_cache_dtype
@pytest.mark.parametrize("page_size", [3, 16])
def test_a_page_outside_the_pool(page_size, fp8_scales, num_splits):
    problem = paged_problem(
        "cuda", MIXED, page_size=page_size, fp8_scales=fp8_scales, num_splits=num_splits
    )
    expected = attend(problem)
    for page in (-1, len(problem["k_cache"]), 2**31 - 1, 2**32 + 1):
        for request, position in ((DECODE, 0), (DECODE, 500), (DECODE, 899), (CHUNK, 288)):
            (queries, keys), rows = MIXED[request], query_rows(problem)[request]
            results = attend_with(problem, "page_table", (request, position // page_size), page)
            blind = max(position - (keys - queries), 0)  # the queries before that position
            assert_nan_alone(results, expected, slice(rows.start + blind, rows.stop), rows)


@with_fixed_splits
@pytest.mark.parametrize("spoilt", [CHUNK, DECODE])
def test_a_length_that_is_negative_or_beyond_the_table(spoilt, num_splits):
    problem = paged_problem("cuda", MIXED, num_splits=num_splits)
    slots = problem["page_table"].shape[1] * problem["k_cache"].shape[1]
    for length in (-1, 1 - 2**31, slots + 1, 2**31 - 1, 2**32 + 5):
        results = attend_with(problem, "kv_lens", spoilt, length)
        assert_nan_alone(results, attend(problem), query_rows(problem)[spoilt])


@with_fixed_splits
@pytest.mark.parametrize(
    ("entry", "offset"), [(0, -5), (2, 30), (5, 121), (2, 2**31 - 1), (2, 2**32 + 71)]
)
def test_an_offset_that_is_negative_falls_or_passes_the_end(entry, offset, num_splits):
    problem = paged_problem("cuda", MIXED, num_splits=num_splits)
    fell = offset == 30  # from the entry before, which is then in doubt too
    beside = query_rows(problem)[max(entry - 1 - fell, 0) : entry + 1]
    results = attend_with(problem, "cu_seqlens_q", entry, offset)
    assert_nan_alone(results, attend(problem), slice(beside[0].start, beside[-1].stop))
