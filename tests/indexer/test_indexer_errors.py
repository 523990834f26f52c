"""select_keys names the argument that it refuses."""

import pytest
import torch

import truetile as tt
from lists import indexer_problem
from serving import on_each_device
from support import check_refusal

REQUESTS = [(3, 100), (1, 70)]
IN_ONE_CACHE = {
    "q has shape (4, 32)": lambda q: q[0],
    "q has dtype": lambda q: q.bfloat16(),
    "q has 65 heads": lambda q: q.new_empty(4, 65, 32),
    "q has dim 24": lambda q: q[..., :24],
    "q has dim 256": lambda q: q.new_empty(4, 4, 256),
    "weights has shape (4, 3)": lambda weights: weights[:, :3],
    "weights has dtype": lambda weights: weights.bfloat16(),
    "k_cache has shape (6, 64, 1, 36)": lambda cache: cache[:, :, None],
    "k_cache has shape (6, 64, 32)": lambda cache: cache[..., :32],
    "k_cache has strides": lambda cache: cache[:, ::2],
    "k_cache has dtype": lambda cache: cache.bfloat16(),
    "page_table has shape (2,)": lambda table: table[0],
    "page_table has dtype": lambda table: table.float(),
    "page_table has room for": lambda table: table[:, :1].expand(2, 2**18 + 1),
    "kv_lens has shape (1,)": lambda lens: lens[:1],
    "cu_seqlens_q has shape (2,)": lambda offsets: offsets[:2],
    "starts has shape (2,)": lambda starts: starts[:2],
    "ends has dtype": lambda ends: ends.float(),
    "top_k is 0": lambda _: 0,
    "top_k is 16777217": lambda _: 2**24 + 1,
    "top_k is": lambda _: None,
    "top_k is 1.5": lambda _: 1.5,
    "positions is": lambda _: "yes",
    "out has shape (4, 19)": lambda out: out[:, :19],
    "out has dtype": lambda out: out.long(),
    "out has strides": lambda out: out.T.contiguous().T,
}
BESIDE_SCALES = {
    "k_scales has shape (6, 63)": lambda scales: scales[:, :63],
    "k_scales has dtype": lambda scales: scales.half(),
    "k_cache has shape (6, 64, 16)": lambda cache: cache[..., :16],
    "k_cache has strides": lambda cache: cache.mT.contiguous().mT,
}


@on_each_device
@pytest.mark.parametrize("message", IN_ONE_CACHE)
def test_a_bad_argument(device, message):
    problem = indexer_problem(device, REQUESTS, ranges=True)
    problem["out"] = problem["kv_lens"].new_empty(4, 20)
    check_refusal(tt.select_keys, problem, message, IN_ONE_CACHE[message])


@on_each_device
@pytest.mark.parametrize("message", BESIDE_SCALES)
def test_a_bad_argument_with_the_scales_apart(device, message):
    problem = indexer_problem(device, REQUESTS, scales_apart=True)
    check_refusal(tt.select_keys, problem, message, BESIDE_SCALES[message])


def test_queries_that_the_requests_cannot_share():
    problem = indexer_problem("cpu", [(3, 100), (2, 70)])
    with pytest.raises(tt.InvalidArgument, match=r"^q has 5 queries.*without cu_seqlens_q"):
        tt.select_keys(**problem | {"cu_seqlens_q": None})
    check_refusal(tt.select_keys, problem, "cu_seqlens_q", lambda offsets: offsets.flip(0))


@pytest.mark.gpu
def test_on_a_gpu_bad_offsets_give_slots_outside_every_pool():
    problem = indexer_problem("cuda", REQUESTS)
    for offsets in ([4, 3, 0], [0, 3, 5], [-1, 3, 4]):
        chosen = tt.select_keys(**problem | {"cu_seqlens_q": torch.tensor(offsets).cuda()})
        assert (chosen == 2**31 - 1).all(), offsets


@pytest.mark.parametrize("top_k", [None, -1, "8"])
def test_a_traced_call_refuses_a_top_k_that_gives_no_shape(top_k):
    q, cache = (torch.empty(1, 4, width, dtype=torch.uint8, device="meta") for width in (32, 36))
    with pytest.raises(tt.InvalidArgument, match=r"^top_k is"):
        tt.select_keys(q, torch.empty(1, 4, device="meta"), cache, top_k=top_k)
