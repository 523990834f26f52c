"""Batches of decodes that the GPU cuts into equal shares, one for each team of workers."""

import math
import random
from functools import partial

import pytest
import torch

import truetile as tt
from latent import GPU_FAMILIES, check_mla, check_results, mla_problem, only
from serving import attend, check_paged, on_each_device, paged_problem, with_entry
from support import random_qkv

pytestmark = pytest.mark.usefixtures("dirty_memory")

FAMILIES = {name: GPU_FAMILIES[name] for name in ("few", "cluster", "fp8")}
FAMILIES["odd"] = ("cuda", {"heads": 67})
# Around a warp's 32 lanes, an H100's 66 or 132 teams, and the 256 beyond which the queue serves.
COUNTS = [1, 33, 65, 131, 133, 256, 257]


def batches(names, counts):
    on_gpu = [
        pytest.param(*FAMILIES[name], count, id=f"{name}-{count}", marks=pytest.mark.gpu)
        for name in names
        for count in counts
    ]
    cases = [pytest.param("cpu", {"heads": 3}, 33, id="cpu"), *on_gpu]
    return pytest.mark.parametrize(("device", "family", "count"), cases, indirect=["device"])


def uneven_lengths(count, longest):
    """About one in five is 0, and one is very long."""
    pick = random.Random(count)
    lengths = [0 if index % 5 == 0 else pick.randint(1, 500) for index in range(count - 1)]
    lengths.append(longest)
    pick.shuffle(lengths)
    return lengths


@batches(FAMILIES, COUNTS)
def test_mla_on_uneven_requests(device, family, count):
    lengths = uneven_lengths(count, 20_001)
    problem = mla_problem(device, lengths, **family)
    out, lse = tt.mla_decode(**problem, return_lse=True)
    check_results(problem, out, lse)
    # The errors of short requests are larger, and would hide those of the long one.
    longest = [lengths.index(max(lengths))]
    check_results(only(problem, longest), out[longest])


@batches(["few", "cluster"], [33, 65, 256])
def test_mla_on_requests_so_alike_that_teams_stay_whole(device, family, count):
    lengths = random.Random(count).choices(range(610, 641), k=count)
    check_mla(mla_problem(device, lengths, **family))


@on_each_device
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("left", [None, 100, 2500])
@pytest.mark.parametrize(
    ("count", "queries", "heads"), [(1, 1, (7, 1)), (5, 3, (15, 3)), (16, 1, (24, 8))], ids=str
)
def test_paged_attention_on_uneven_requests(device, count, queries, heads, left, ragged):
    requests = [(queries, keys) for keys in uneven_lengths(count, 4001)]
    options = {"heads": heads, "dims": (128, 72), "window": (left, None)}
    check_paged(paged_problem(device, requests, **options, ragged=ragged))


@on_each_device
@pytest.mark.parametrize("left", [None, 127])
@pytest.mark.parametrize("count", [4, 30, 31, 70])
def test_ragged_queries_that_only_add_up_like_those_of_decodes(device, count, left):
    """One request has most of them, and two lie in the gaps."""
    queries = [0] * (count - 2) + [2 * count - 3, 1]
    requests = list(zip(queries, uneven_lengths(count, 3001), strict=True))
    check_paged(paged_problem(device, requests, heads=(8, 1), margin=1, window=(left, None)))


@on_each_device
@pytest.mark.parametrize("dims", [(64, 64), (128, 96), (192, 128)], ids=str)
@pytest.mark.parametrize(("count", "queries"), [(20, 1), (64, 4), (256, 1), (300, 1)])
def test_many_decodes_under_a_short_window(device, count, queries, dims):
    requests = [(queries, keys) for keys in uneven_lengths(count, 900)]
    options = {"heads": (24, 12), "dims": dims, "window": (127, None), "sinks": True}
    check_paged(paged_problem(device, requests, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("left", [None, 127])
@pytest.mark.parametrize(("count", "entry"), [(8, 3), (60, 40), (60, 31)])
def test_a_bad_offset_among_decodes(count, entry, left):
    problem = paged_problem("cuda", [(1, 700)] * count, window=(left, None))
    expected = attend(problem)[0]
    expected[entry - 1 : entry + 1] = math.nan
    for offset in (-1, count + 1, 2**32 + entry):
        out = attend(with_entry(problem, "cu_seqlens_q", entry, offset))[0]
        torch.testing.assert_close(out, expected, equal_nan=True, atol=2e-3, rtol=2e-2)


@pytest.mark.gpu
def test_lengths_that_the_kernel_before_writes_are_not_guessed():
    """kvcache_attention writes them to scratch, which still holds those of the last call."""
    q, cache, _ = random_qkv("cuda", 1, 2000, batch=4)
    lengths = [torch.randint(2000, (4,), device="cuda") for _ in range(20)]
    call = partial(tt.kvcache_attention, q, cache, cache)
    expected = [call(cache_seqlens=each).cpu() for each in lengths]
    torch.cuda._sleep(20_000_000)
    found = [call(cache_seqlens=each) for each in lengths]
    assert torch.equal(torch.stack(found).cpu(), torch.stack(expected))
