"""Batches of decodes that the GPU cuts into equal shares, one for each team of workers."""

import random

import pytest

import truetile as tt
from latent import GPU_FAMILIES, check_mla, check_results, mla_problem, only
from serving import check_paged, on_each_device, paged_problem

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
@pytest.mark.parametrize("left", [None, 100, 2500])
@pytest.mark.parametrize(
    ("count", "queries", "heads"), [(1, 1, (7, 1)), (5, 3, (15, 3)), (16, 1, (24, 8))], ids=str
)
def test_paged_attention_on_uneven_requests(device, count, queries, heads, left):
    requests = [(queries, keys) for keys in uneven_lengths(count, 4001)]
    options = {"heads": heads, "dims": (128, 72), "window": (left, None)}
    check_paged(paged_problem(device, requests, **options, ragged=False))
