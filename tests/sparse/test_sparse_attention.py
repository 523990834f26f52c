"""What sparse_attention computes, on ordinary and on awkward lists."""

import math

import pytest
import torch

import truetile as tt
from lists import attend, check_sparse, in_each_cache, sparse_problem
from serving import assert_nan_alone, on_each_device, same_bits, with_entry
from support import check_lse, inside, plain_attention
from truetile._dispatch import backend_of
from truetile.testing.sparse import V4, V32

pytestmark = [on_each_device, pytest.mark.usefixtures("dirty_memory")]


@pytest.mark.parametrize("dim", [576, 512])
def test_it_is_attention_under_the_mask_of_its_lists(device, dim):
    problem = sparse_problem(device, dim=dim, lists="distinct", sinks=True, query_gain=3)
    keys = problem["kv_cache"].flatten(0, 1)[None, :, None].double()
    mask = torch.zeros(5, keys.shape[1], dtype=torch.bool, device=device)
    mask.scatter_(1, problem["indices"].long(), True)
    q, sinks = problem["q"][None].double(), problem["sinks"]
    exact, exact_lse = plain_attention(q, keys, keys[..., :512], mask=mask, sinks=sinks)
    out, lse = attend(problem)
    assert (out - exact[0]).abs().max() <= 2**-7 * keys.abs().max()  # roundings of P and of out
    check_lse(lse, exact_lse[0].T, problem)


@in_each_cache
@pytest.mark.parametrize("heads", [1, 16, 64, 100, 128])
def test_any_head_count(device, cache, heads):
    check_sparse(sparse_problem(device, **cache, heads=heads, top_k=90, query_gain=3))


@in_each_cache
def test_an_index_of_minus_one_is_skipped(device, cache):
    problem = sparse_problem(device, **cache, top_k=1, lists="distinct")
    expected = attend(problem)
    for place in (0, 31, 32, 299):
        padded = problem["indices"].new_full((5, 300), -1)
        padded[:, place] = problem["indices"][:, 0]
        out, lse = check_sparse(problem, indices=padded)
        assert torch.equal(out, expected[0])
        check_lse(lse, expected[1], problem)


@in_each_cache
def test_a_repeated_index_counts_again(device, cache):
    problem = sparse_problem(device, **cache, top_k=50, lists="distinct")
    _, lse = check_sparse(problem, indices=problem["indices"].repeat(1, 3))
    check_lse(lse, attend(problem)[1] + math.log(3), problem)


@in_each_cache
@pytest.mark.parametrize("num_splits", [None, 3])
@pytest.mark.parametrize("empty", ["minus ones", "no columns", "no length", "no pool"])
def test_an_empty_list_gives_zeros(device, cache, empty, num_splits):
    problem = sparse_problem(device, **cache, sinks=True, num_splits=num_splits)
    indices, skipped = problem["indices"], torch.full_like(problem["indices"], -1)
    problem |= {
        "minus ones": {"indices": skipped},
        "no columns": {"indices": indices[:, :0]},
        "no length": {"index_lens": indices.new_zeros(5)},
        "no pool": {"indices": skipped, "kv_cache": problem["kv_cache"][:0]},
    }[empty]
    out, lse = attend(problem, sinks=None)
    assert (out == 0).all()
    assert (lse == -math.inf).all()
    out, lse = attend(problem)
    assert (out == 0).all()
    check_lse(lse, problem["sinks"].expand(5, -1), problem)


def test_no_queries(device):
    problem = sparse_problem(device)
    out, lse = attend(problem, q=problem["q"][:0], indices=problem["indices"][:0])
    assert (out.shape, lse.shape) == ((0, 16, 512), (0, 16))


@in_each_cache
def test_nan_in_slots_that_are_not_listed_or_past_a_length(device, cache):
    problem = sparse_problem(device, **cache, queries=12, lens=True)
    assert attend(problem, indices=0 * problem["indices"])[0][0].isnan().all()
    assert check_sparse(problem)[0].isfinite().all()


@in_each_cache
@pytest.mark.parametrize("num_splits", [1, 3])
def test_a_slot_outside_the_pool_gives_nan_for_that_query_alone(device, cache, num_splits):
    problem = sparse_problem(device, **cache, heads=5, sinks=True, num_splits=num_splits)
    expected, pool = attend(problem), math.prod(problem["kv_cache"].shape[:2])
    slots = -2, pool, 2**31 - 1, 1 - 2**31, 2**32 + 1, 2**32 - 1, -(2**32) + 1
    for number, slot in enumerate(slots):
        query, entry = number % 5, (0, 100, 199)[number % 3]
        spoilt = with_entry(problem, "indices", (query, entry), slot)
        assert_nan_alone(attend(spoilt, out=torch.ones_like(expected[0])), expected, query)


def test_automatic_splits_keep_a_bad_slot_to_its_query(device):
    problem = sparse_problem(device, queries=2, heads=2, top_k=2048)
    out, lse = attend(with_entry(problem, "indices", (0, 1500), 10**6))
    assert out[0].isnan().all()
    assert lse[0].isnan().all()
    assert same_bits((out[1], lse[1]), [x[1] for x in attend(problem)])


def test_a_length_beyond_its_list(device):
    problem = sparse_problem(device, lens=True, num_splits=2)
    for length in (-1, 201, 2**32 + 5):
        spoilt = with_entry(problem, "index_lens", 1, length)
        if device == "cuda":  # which cannot raise
            assert_nan_alone(attend(spoilt), attend(problem), 1)
        else:
            with pytest.raises(tt.InvalidArgument, match=r"^index_lens\[1\]"):
                attend(spoilt)


@pytest.mark.parametrize("num_splits", [1, 4])
def test_a_sink_is_one_more_logit(device, num_splits):
    problem = sparse_problem(device, heads=4, lists="distinct", num_splits=num_splits)
    sinks = torch.tensor([-math.inf, 6, -30, 1e4], device=device)
    (out, lse), (bare, bare_lse) = check_sparse(problem, sinks=sinks), attend(problem)
    check_lse(lse, torch.logaddexp(bare_lse, sinks), problem)
    torch.testing.assert_close(out[:, 0], bare[:, 0])
    assert (out[:, 3] == 0).all()
    check_sparse(problem, sinks=sinks.bfloat16().repeat_interleave(2)[::2])


@in_each_cache
def test_strides_and_int64_change_no_bit(device, cache):
    problem = sparse_problem(device, **cache, lens=True, page_size=16)
    expected = attend(problem)
    q, pages, indices = problem["q"], problem["kv_cache"], problem["indices"]
    changes = [
        {"q": q.transpose(0, 1).contiguous().transpose(0, 1)},
        {"q": q.mT.contiguous().mT},
        {"q": inside(q.flatten(), (q.numel() + 1,), slice(1, None)).view(q.shape)},
        {"kv_cache": torch.stack([pages, pages], 1)[:, 1]},
        {"indices": indices.T.contiguous().T},
        {"indices": indices.long().repeat_interleave(2, 1)[:, ::2]},
        {"index_lens": problem["index_lens"].long().repeat_interleave(3)[::3]},
        {"out": q.new_empty(16, 5, 520)[..., 8:].transpose(0, 1)},
    ]
    if problem["cache_format"] != V4:  # whose pages are of one piece
        changes.append({"kv_cache": torch.cat([pages, pages[..., :16]], -1)[..., :-16]})
    if problem["cache_format"]:
        changes.append({"kv_cache": pages.view(torch.float8_e4m3fn)})
    for number, change in enumerate(changes):
        assert same_bits(attend(problem, **change), expected), number


@pytest.mark.parametrize("cache_format", [None, V32])
def test_the_two_parts_of_q_may_lie_apart(device, cache_format):
    problem = sparse_problem(device, cache_format=cache_format)
    q, q_pe = (part.clone() for part in problem["q"].split([512, 64], -1))
    assert same_bits(attend(problem, q=q, q_pe=q_pe), attend(problem))
    with pytest.raises(tt.InvalidArgument, match="q_pe has shape"):
        attend(problem, q=q, q_pe=q_pe[..., :32])
    with pytest.raises(tt.InvalidArgument, match=r"q has shape .* beside q_pe"):
        attend(problem, q_pe=q_pe)


def test_queries_may_share_one_list(device):
    problem = sparse_problem(device)
    check_sparse(problem, indices=problem["indices"][:1].expand(5, -1))


def test_the_scales_of_v32_need_not_be_powers_of_two(device):
    check_sparse(sparse_problem(device, cache_format=V32, any_scales=True, query_gain=3))


@in_each_cache
@pytest.mark.parametrize("fixed_by", ["num_splits", "batch_invariant"])
def test_a_query_has_the_same_bits_in_any_batch(device, cache, fixed_by):
    queries, top_k = (300, 2048) if device == "cuda" else (20, 300)
    problem = sparse_problem(device, **cache, queries=queries, heads=3, top_k=top_k, lens=True)
    problem["num_splits"] = 3 if fixed_by == "num_splits" else None
    with tt.config(batch_invariant=fixed_by == "batch_invariant"):
        whole = attend(problem)
        for own in (slice(0, 1), slice(4, 5), slice(6, 17)):
            part = {name: problem[name][own] for name in ("q", "indices", "index_lens")}
            assert same_bits(attend(problem, **part), [x[own] for x in whole])


@pytest.mark.parametrize("num_splits", [1, 3])
def test_the_form_with_maxima_skips_slots_outside_the_pool(device, num_splits):
    problem = sparse_problem(device, num_splits=num_splits)
    q, indices, maxima = problem["q"], problem["indices"], torch.empty(16, 5, device=device)
    call = problem | {"indices": indices.where(indices >= 0, 10**6), "return_lse": True}
    out, lse = backend_of("q", q).ops.sparse_attention_with_maxima(
        **call, maxima=maxima.fill_(-math.inf)
    )
    assert same_bits((out, lse.T), attend(problem))
    keys = problem["kv_cache"].flatten(0, 1)[indices.long()].double()
    logits = (q.double() @ keys.mT * problem["scale"]).masked_fill(indices[:, None] < 0, -math.inf)
    torch.testing.assert_close(maxima, logits.amax(-1).T.float(), rtol=2e-5, atol=2e-5)


def test_autocast_gives_q_and_new_tokens_the_dtype_of_the_cache(device):
    problem = sparse_problem(device, dtype="float16", lists="distinct")
    kv, slot = torch.randn(1, 576, device=device), torch.tensor([3], device=device)
    with torch.autocast(device, torch.bfloat16):
        tt.append_latent(kv, problem["kv_cache"], slot)
        results = attend(problem, q=problem["q"].float())
    assert torch.equal(problem["kv_cache"][0, 3], kv[0].half())
    assert same_bits(results, attend(problem))
