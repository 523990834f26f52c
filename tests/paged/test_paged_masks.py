"""Trees of guesses and image prefixes."""

import pytest
import torch

import truetile as tt
from serving import (
    MIXED,
    assert_nan_alone,
    attend,
    check_paged,
    in_each_cache_dtype,
    on_each_device,
    paged_problem,
    query_rows,
    same_bits,
)


@on_each_device
@in_each_cache_dtype
@pytest.mark.parametrize(
    ("requests", "options"),
    [
        (MIXED, {"margin": 2}),
        (MIXED, {"window": (50, None), "softcap": 4.0, "sinks": True}),
        ([(7, 900), (7, 7), (7, 130)], {"ragged": False, "num_splits": 3}),
        ([(9, 4), (2, 300)], {"dims": (128, 128)}),
    ],
)
def test_the_mask_replaces_the_causal_rule(device, fp8_scales, requests, options):
    problem = paged_problem(device, requests, masked=True, fp8_scales=fp8_scales, **options)
    results = check_paged(problem)
    wider = torch.cat([problem["mask"], ~problem["mask"]], 1).T.contiguous().T
    assert same_bits(attend(problem, mask=wider), results)


def test_bad_masks_are_refused():
    problem = paged_problem("cpu", MIXED, masked=True)
    for mask, message in [
        (
            problem["mask"][1:],
            r"shape \(119, 70\); \(total_queries, most_new_tokens\) = \(120, 70\)",
        ),
        (problem["mask"][:, :0], r"shape \(120, 0\)"),
        (problem["mask"][:, :69], "69 columns, and request 0 has 70 queries"),
        (problem["mask"].float(), "dtype torch.float32; bool is accepted"),
    ]:
        with pytest.raises(tt.InvalidArgument, match=f"^mask has {message}"):
            attend(problem, mask=mask)


@pytest.mark.gpu
def test_a_request_with_more_tokens_than_columns_gets_nan():
    problem = paged_problem("cuda", MIXED, masked=True)
    found = attend(problem, mask=problem["mask"][:, :69])
    assert_nan_alone(found, attend(problem), query_rows(problem)[0])


@on_each_device
def test_compiled(device, fresh_compiler):
    problem = paged_problem(device, MIXED, masked=True)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(problem), attend(problem))
