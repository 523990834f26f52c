"""Decodes that a GPU serves with the kernel whose warps divide the keys."""

import math
import random

import pytest
import torch

import truetile as tt
from serving import attend, check_paged, paged_problem, same_bits

pytestmark = pytest.mark.usefixtures("dirty_memory")

WINDOW = {"window": (127, None), "sinks": True}
FP8 = {"fp8_scales": "heads"}


def kernel_of(problem):
    return tt.explain(tt.paged_attention, **problem, arch="sm_90").kernel


@pytest.mark.parametrize(
    ("requests", "fields", "tile"),
    [
        ([(1, 400)] * 9, WINDOW, "bf16_d64_16x64"),
        ([(1, 140)] * 300, WINDOW, "bf16_d64_16x32"),
        ([(7, 400)] * 9, WINDOW, "bf16_d64_32x48"),
        ([(2, 3000)], {"dims": (128, 128)}, "bf16_d128_16x64"),
        ([(1, 400)] * 9, FP8, "bf16_e4m3_d64_16x128"),
    ],
)
def test_the_tile_suits_the_call(requests, fields, tile):
    assert kernel_of(paged_problem("cpu", requests, **fields)) == f"sm80_paged_decode_{tile}"


@pytest.mark.parametrize(
    ("requests", "fields"),
    [
        ([(1, 400)] * 9, {}),
        ([(10, 400), *[(1, 400)] * 8], FP8),
        ([(1, 400)] * 9, WINDOW | {"num_splits": 2}),
    ],
)
def test_calls_that_may_be_uneven_or_have_fixed_splits_take_the_general_kernel(requests, fields):
    assert "decode" not in kernel_of(paged_problem("cpu", requests, **fields))


def test_long_decodes_keep_to_a_margin():
    problem = paged_problem("cpu", [(1, 400)] * 9, **FP8)
    with tt.config(sm_margin=8):
        assert "decode" not in kernel_of(problem)


def test_rows_without_any_request(device):
    problem = paged_problem(device, [(1, 400)], heads=(8, 1), margin=2)
    problem |= {name: problem[name][:0] for name in ("page_table", "kv_lens")}
    problem["cu_seqlens_q"] = problem["cu_seqlens_q"][:1]
    assert kernel_of(problem)
    assert not attend(problem)[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [{}, FP8], ids=["16-bit", "e4m3"])
@pytest.mark.parametrize("dims", [(16, 48), (64, 64), (96, 112), (128, 128)], ids=str)
@pytest.mark.parametrize("page_size", [1, 16, 48])
@pytest.mark.parametrize("count", [1, 33, 290])
def test_short_requests(count, page_size, dims, fp8):
    requests = [(2, length) for length in random.Random(count).choices(range(200), k=count)]
    problem = paged_problem("cuda", requests, dims=dims, page_size=page_size, **WINDOW, **fp8)
    assert "decode" in kernel_of(problem)
    check_paged(problem)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 5, 40, 290])
@pytest.mark.parametrize("ragged", [False, True])
def test_an_e4m3_cache_under_each_schedule(ragged, count):
    lengths = [20_001, *random.Random(count).choices(range(500), k=count - 1)]
    problem = paged_problem("cuda", [(1, each) for each in lengths], ragged=ragged, **FP8)
    assert "decode" in kernel_of(problem)
    check_paged(problem)


@pytest.mark.gpu
def test_a_prefill_that_hides_among_decodes():
    problem = paged_problem("cuda", [(1, 90)] * 39 + [(0, 7), (81, 333)], **WINDOW)
    problem["q"] = torch.cat([problem["q"], problem["q"][:3]])
    assert "decode" in kernel_of(problem)
    assert not attend(problem)[0][-3:].any()
    out, _ = check_paged(problem)
    problem["page_table"][40, 20] = -1  # which only its last 13 queries need
    spoiled, _ = attend(problem)
    assert spoiled[107:120].isnan().all()
    assert torch.equal(spoiled[:100], out[:100])


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [-1, 10**6])
@pytest.mark.parametrize("name", ["cu_seqlens_q", "kv_lens", "page_table"])
def test_a_bad_index_spoils_only_the_requests_that_have_it(name, bad):
    problem = paged_problem("cuda", [(1, 100)] * 70, **WINDOW)
    out, lse = attend(problem)
    spoiled = slice(39, 41) if name == "cu_seqlens_q" else slice(40, 41)
    out[spoiled] = lse[spoiled] = math.nan
    problem[name][40] = bad
    torch.testing.assert_close(attend(problem), (out, lse), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_calls_repeat_their_bits():
    problem = paged_problem("cuda", [(1, 30_000)], dims=(128, 128))
    expected = attend(problem)
    assert all(same_bits(attend(problem), expected) for _ in range(20))
