"""A GPU cannot raise on a bad page id or length. mla_decode writes NaN for that request alone."""

import pytest
import torch

from latent import RAGGED, decode, in_each_gpu_family, mla_problem
from serving import assert_nan_alone, with_entry

pytestmark = [in_each_gpu_family, pytest.mark.usefixtures("dirty_memory")]

# With fixed splits, the other requests owe the same bits.
with_fixed_splits = pytest.mark.parametrize("num_splits", [1, 4])
LONGEST = RAGGED.index(900)


def decode_over_ones(problem):
    """So that NaN is there only if it was written."""
    return decode(problem, out=torch.ones_like(problem["q_nope"]))


@with_fixed_splits
@pytest.mark.parametrize("page_size", [3, 8, 64])
def test_a_page_outside_the_pool(device, family, page_size, num_splits):
    problem = mla_problem(device, RAGGED, **family, page_size=page_size, num_splits=num_splits)
    expected = decode(problem)
    for page in (-1, len(problem["kv_cache"]), 2**31 - 1, 2**32 + 1):
        for position in (0, 500, 898):  # which every query sees
            spoilt = with_entry(problem, "page_table", (LONGEST, position // page_size), page)
            assert_nan_alone(decode_over_ones(spoilt), expected, LONGEST)


@with_fixed_splits
@pytest.mark.parametrize("spoilt", [0, LONGEST, len(RAGGED) - 1])
def test_a_length_that_is_negative_or_beyond_the_table(device, family, spoilt, num_splits):
    problem = mla_problem(device, RAGGED, **family, num_splits=num_splits)
    expected = decode(problem)
    slots = problem["page_table"].shape[1] * problem["kv_cache"].shape[1]
    for length in (-1, 1 - 2**31, slots + 1, 2**31 - 1, 2**32 + 5):
        results = decode_over_ones(with_entry(problem, "kv_lens", spoilt, length))
        assert_nan_alone(results, expected, spoilt)


@pytest.mark.parametrize(
    ("name", "index", "value"), [("kv_lens", 0, 2**31 - 1), ("page_table", (0, 200), -1)], ids=str
)
def test_automatic_splits_keep_a_fault_to_its_request(device, family, name, index, value):
    problem = mla_problem(device, [20_000, 30, 1, 17], **family)
    expected = decode(problem, num_splits=1)  # the others are too short to be split
    assert_nan_alone(decode_over_ones(with_entry(problem, name, index, value)), expected, 0)


@pytest.mark.parametrize("page_size", [3, 16])
def test_keys_in_an_empty_pool(device, family, page_size):
    problem = mla_problem(device, [40, 0], **family, page_size=page_size)
    problem["page_table"].zero_()
    expected = decode(problem, kv_lens=0 * problem["kv_lens"])
    results = decode_over_ones(problem | {"kv_cache": problem["kv_cache"][:0]})
    assert_nan_alone(results, expected, 0)
