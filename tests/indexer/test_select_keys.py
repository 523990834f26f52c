"""Which keys select_keys keeps."""

import math

import pytest
import torch

import truetile as tt
from lists import FP8, best_of, indexer_problem, with_scores
from serving import TorchMachine, on_each_device, same_bits, with_entry
from truetile._dispatch import backend_of
from truetile.testing.indexer import IndexerCase

pytestmark = [on_each_device, pytest.mark.usefixtures("dirty_memory")]

RAGGED = ((5, 300), (0, 40), (1, 900), (7, 4), (2, 0))
BAD_SLOT = 2**31 - 1


def select(problem, **changes):
    return tt.select_keys(**problem | changes, return_lens=True)


def check_scores(device, scores, top_k):
    chosen = tt.select_keys(**with_scores(device, scores), top_k=top_k)
    assert chosen[0].tolist() == best_of(torch.as_tensor(scores).tolist(), top_k)


def test_it_is_the_formula_and_a_stable_sort(device):
    q, keys = (torch.randint(-3, 4, shape).float() for shape in [(6, 5, 32), (400, 32)])
    weights, scales = torch.randint(-2, 3, (6, 5)).float(), 2.0 ** torch.randint(-1, 2, (400,))
    scores = ((q @ keys.T).relu() * weights[..., None]).sum(1) * scales
    inputs = [x.to(device) for x in (q.to(FP8), weights, keys[None].to(FP8), scales[None])]
    chosen = tt.select_keys(*inputs[:3], k_scales=inputs[3], top_k=50)
    assert chosen.dtype == torch.int32
    assert chosen.tolist() == [best_of(scores[n, : 395 + n].tolist(), 50) for n in range(6)]


@pytest.mark.parametrize("page_size", [None, 4, 24, 64])
@pytest.mark.parametrize(
    "fields",
    [{}, {"integers": False}, {"ranges": True, "positions": True}, {"scales_apart": True}],
    ids=str,
)
def test_ragged_requests_with_nan_in_the_other_slots(device, page_size, fields):
    case = IndexerCase(RAGGED, 20, heads=16, dim=64, page_size=page_size, **fields)
    (outcome,) = case.check(TorchMachine(device))
    assert outcome.passed, outcome


@pytest.mark.parametrize("top_k", [1, 127, 2048])
def test_of_equal_scores_the_first_keys_stay(device, top_k):
    check_scores(device, torch.ones(5000), top_k)
    check_scores(device, torch.randint(-1, 2, (5000,)), top_k)
    check_scores(device, [-0.0, 0.0, -1.0] * 1500, top_k)


@pytest.mark.parametrize("top_k", [1, 2048, 9999])
def test_scores_that_differ_only_in_their_last_bits(device, top_k):
    near_one = (torch.randint(3000, (10_000,), dtype=torch.int32) + 0x3F800000).view(torch.float32)
    check_scores(device, near_one, top_k)
    check_scores(device, -near_one, top_k)


@pytest.mark.parametrize("top_k", [1, 3, 5, 9, 12])
def test_nan_is_the_highest_score_and_infinities_are_in_order(device, top_k):
    finite = [1, -3e38, 3e38, 1e-30, -1e-30, 0]
    scores = [-math.inf, math.inf, math.nan, *finite, -math.nan, math.inf, -math.inf, -math.inf]
    check_scores(device, scores, top_k)


def test_nan_in_a_key_or_a_query(device):
    problem = with_scores(device, range(300))
    problem["k_cache"].view(torch.uint8)[0, 7, 3] = 0x7F
    assert tt.select_keys(**problem, top_k=3).tolist() == [[7, 298, 299]]
    problem["q"].view(torch.uint8)[0, 0, 9] = 0xFF
    assert tt.select_keys(**problem, top_k=3).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("top_k", [4, 5, 2048])
def test_fewer_keys_than_k(device, top_k):
    problem = indexer_problem(device, [(6, 4)], page_size=16, top_k=top_k)
    chosen, lens = select(problem)
    first, counts = 16 * problem["page_table"].item(), [0, 0, 1, 2, 3, 4]
    assert lens.tolist() == counts
    assert chosen.tolist() == [[*range(first, first + n)] + [-1] * (top_k - n) for n in counts]


def test_no_queries_no_keys_and_queries_of_no_request(device):
    problem = indexer_problem(device, RAGGED)
    offsets, table = problem["cu_seqlens_q"], problem["page_table"]
    none = {name: problem[name][:0] for name in ("q", "weights")}
    assert select(problem, **none, cu_seqlens_q=0 * offsets)[0].shape == (0, 20)
    for change in (
        {"kv_lens": 0 * problem["kv_lens"], "k_cache": problem["k_cache"][:0]},
        {"kv_lens": None, "page_table": table[:, :0]},
        {"cu_seqlens_q": 0 * offsets + 3},
    ):
        chosen, lens = select(problem, **change)
        assert (chosen == -1).all()
        assert (lens == 0).all()


def test_slots_are_the_positions_looked_up_in_the_table(device):
    problem = indexer_problem(device, [(2, 300)] * 3, page_size=16)
    positions = tt.select_keys(**problem | {"positions": True}).long()
    pages = problem["page_table"].repeat_interleave(2, 0).gather(1, positions // 16)
    assert torch.equal(tt.select_keys(**problem).long(), pages * 16 + positions % 16)


@pytest.mark.parametrize("scales_apart", [False, True])
def test_strides_and_int64_change_nothing(device, scales_apart):
    problem = indexer_problem(device, RAGGED, scales_apart=scales_apart, ranges=True)
    expected, q = select(problem), problem["q"].view(torch.uint8)
    indices = "kv_lens", "cu_seqlens_q", "starts", "ends"
    changes = [
        {"q": q.transpose(0, 1).contiguous().transpose(0, 1)},
        {"q": q.mT.contiguous().mT},
        {"q": torch.cat([q[..., :1], q], -1)[..., 1:]},
        {"k_cache": torch.stack([problem["k_cache"]] * 2, 1)[:, 1]},
        {"weights": problem["weights"].T.contiguous().T},
        {"page_table": problem["page_table"].long().T.contiguous().T},
        {name: problem[name].long().repeat_interleave(2)[::2] for name in indices},
        {"out": expected[0].new_empty(15, 23)[:, 3:]},
    ]
    if scales_apart:
        changes.append({"k_scales": problem["k_scales"].T.contiguous().T})
    for number, change in enumerate(changes):
        assert same_bits(select(problem, **change), expected), number


def test_a_query_keeps_the_same_keys_in_any_batch(device):
    """Random scores are rounded, and on a GPU a lone query takes another kernel."""
    queries, keys, top_k = (1100, 9000, 2048) if device == "cuda" else (9, 500, 100)
    fields = {"heads": 64, "dim": 128, "top_k": top_k, "integers": False, "ranges": True}
    problem = indexer_problem(device, [(queries, keys)], **fields)
    whole = select(problem)
    for own in (slice(0, 1), slice(3, 8), slice(-2, None)):
        part = {name: problem[name][own] for name in ("q", "weights", "starts", "ends")}
        assert same_bits(select(problem, **part), [x[own] for x in whole])


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("page_table", (1, 2), -1),
        ("page_table", (1, 0), 2**32 + 1),
        ("kv_lens", 1, -1),
        ("kv_lens", 1, 10**6),
        ("ends", 1, 301),
    ],
    ids=str,
)
def test_a_bad_page_or_length_spoils_only_its_query(device, name, index, value):
    problem = indexer_problem(device, [(1, 300)] * 3)
    problem["ends"] = problem["kv_lens"].clone()
    spoilt = with_entry(problem, name, index, value)
    if device == "cuda":  # which cannot raise, and lists a slot that is in no pool
        chosen, expected = select(spoilt)[0], select(problem)[0]
        assert (chosen[1] == BAD_SLOT).any()
        assert torch.equal(chosen[::2], expected[::2])
    else:
        with pytest.raises(tt.InvalidArgument, match=rf"^{name}\[1"):
            select(spoilt)


def test_scores_from_each_querys_start_and_in_fewer_columns(device):
    problem = with_scores(device, range(300))
    problem |= {
        "starts": torch.tensor([130], device=device),
        "ends": torch.tensor([290]).to(device),
    }
    score_keys = backend_of("q", problem["q"]).ops.score_keys
    for from_start, expected in (
        (False, [-1] * 130 + [*range(130, 200)]),
        (True, [*range(130, 290)] + [-1] * 40),
    ):
        scores = torch.full((1, 210), -1.0, device=device)
        score_keys(**problem, scores=scores[:, :200], from_start=from_start)
        assert scores[0].tolist() == expected + [-1] * 10
