"""Offsets that are negative, fall or pass the end."""

import math
from itertools import pairwise

import pytest
import torch

import truetile as tt
from gradients import assert_same, check_gradients, differentiate, packed_problem, rows_of
from support import run_python

pytestmark = pytest.mark.usefixtures("dirty_memory")

SIDES = ("cu_seqlens_q", "cu_seqlens_k")
LENGTHS = [70, 130, 50, 150]  # offsets 0, 70, 200, 250, 400
BAD_OFFSETS = {
    "negative": [-5, 70, 200, 250, 400],
    "falling": [0, 70, 30, 250, 400],
    "past the end": [0, 70, 200, 250, 401],
    "far past the end": [0, 70, 2**31 - 1, 250, 400],
    "beyond 32 bits": [0, 70, 200, 2**32 + 250, 400],
}
# Which rows each sequence gets. Only those beside the bad entry differ from the good offsets.
MENDED_OFFSETS = {
    "negative": [0, 70, 200, 250, 400],
    "falling": [0, 70, 70, 250, 400],
    "past the end": [0, 70, 200, 250, 400],
    "far past the end": [0, 70, 70, 250, 400],
    "beyond 32 bits": [0, 70, 200, 200, 400],
}


def problem_with(device, side, fault):
    offsets = BAD_OFFSETS[fault]
    dtype = torch.int64 if max(offsets) >= 2**31 else torch.int32
    problem = packed_problem(device, LENGTHS)
    return problem | {side: torch.tensor(offsets, dtype=dtype, device=device)}


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_the_cpu_names_the_entry(side, fault):
    with pytest.raises(tt.InvalidArgument, match=rf"{side}\[\d\]"):
        differentiate(**problem_with("cpu", side, fault))


@pytest.mark.gpu
@pytest.mark.parametrize("two_cta", ["off", "on"])
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_a_gpu_writes_nan_for_those_sequences_alone(two_cta, side, fault):
    problem = problem_with("cuda", side, fault)
    mended = problem | {side: problem[side].new_tensor(MENDED_OFFSETS[fault])}
    with tt.config(two_cta=two_cta):
        expected, results = check_gradients(mended), differentiate(**problem)
    wrong = (problem[side] != mended[side]).tolist()
    wrong[1] |= fault == "falling"  # either side of a fall may be the wrong one
    bounds = (pairwise(mended[each].tolist()) for each in SIDES)
    for ends, queries, keys in zip(pairwise(wrong), *bounds, strict=True):
        if any(ends):
            for name, result in results.items():
                rows = slice(*queries), slice(*keys)
                assert rows_of(name, result, *rows).isnan().all(), name
                rows_of(name, result, *rows).fill_(math.pi)
                rows_of(name, expected[name], *rows).fill_(math.pi)
    assert_same(results, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("before", [0, 5, 1021, 3000])
def test_no_sequence_is_given_rows_that_a_later_one_claims(before):
    """One-token sequences, so that a right row is the sequence's own value."""
    count = before + 3 + 4
    v = torch.arange(count, device="cuda").remainder(100).half().view(-1, 1, 1).repeat(1, 1, 64)
    good = torch.arange(count + 1, device="cuda")
    bad = good.clone()
    bad[before + 1] += 2
    expected = v.clone()
    expected[before : before + 3] = math.nan
    cache, lengths = v[:, None], torch.ones_like(good[1:])
    table = good[:-1, None]
    for out in (
        tt.varlen_attention(v, v, v, bad, bad),
        tt.varlen_attention(v, v, v, good, bad),
        tt.paged_attention(v, cache, cache, table, lengths, cu_seqlens_q=bad),
        tt.kvcache_attention(v, cache, cache, cache_seqlens=lengths, cu_seqlens_q=bad),
    ):
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_gpu_names_the_entry_on_request():
    code = """
        import torch, truetile as tt
        q = torch.ones(9, 2, 64, device="cuda").half()
        good, bad = torch.tensor([[0, 4, 9], [0, 4, 10]], dtype=torch.int32, device="cuda")
        print(torch.equal(tt.varlen_attention(q, q, q, good, good), q))
        try:
            tt.varlen_attention(q, q, q, good, bad)
        except tt.InvalidArgument as error:
            print(error)
    """
    right, message = run_python(code, TRUETILE_CHECK_INDICES=1).splitlines()
    assert right == "True"
    assert "cu_seqlens_k[2]" in message
