"""Packed batches, forward and backward."""

import math

import pytest
import torch

import truetile as tt
from gradients import (
    assert_same,
    check_gradients,
    differentiate,
    explain_backward,
    offsets_of,
    packed_problem,
    rows_of,
)
from support import HALF_DTYPES, MASKS, TUNED_DIMS, has_sm90

pytestmark = pytest.mark.usefixtures("dirty_memory")

QUERY_LENGTHS, KEY_LENGTHS = [130, 1, 0, 64, 259, 7], [77, 3, 9, 128, 300, 0]
LONG_QUERIES, LONG_KEYS = [70, 131, 9], [2900, 4300, 2500]  # for the fused kernel


def assert_blank(results, queries, keys):
    for name, result in results.items():
        blank = -math.inf if name == "lse" else 0
        assert (rows_of(name, result, queries, keys) == blank).all(), name


@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_tuned_dims(device, dims, mask):
    problem = packed_problem(device, QUERY_LENGTHS, KEY_LENGTHS, heads=(2, 1), dims=dims)
    check_gradients(problem, **MASKS[mask])


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("slopes", [(4,), (6, 4)], ids=str)
def test_every_option(device, dtype, slopes):
    check_gradients(
        packed_problem(device, QUERY_LENGTHS, KEY_LENGTHS, unused=(5, 3), dtype=dtype, dlse=True),
        window=(90, 9),
        softcap=8.0,
        sinks=torch.randn(4).to(device),
        alibi_slopes=torch.rand(slopes).to(device) / 8,
    )


@pytest.mark.parametrize("dim", [64, 128])
def test_long_keys_take_the_fused_kernel(device, dim):
    shape = {"unused": (3, 200), "heads": (2, 1), "dims": (dim, dim)}
    problem = packed_problem(device, LONG_QUERIES, LONG_KEYS, **shape)
    check_gradients(problem, causal=True)
    if has_sm90(device):
        assert (
            explain_backward(problem).kernel != explain_backward(problem, deterministic=True).kernel
        )


def test_more_tiles_than_multiprocessors_with_skewed_lengths(device):
    lengths = [1 + 37 * index % 50 for index in range(40)] + [700]
    check_gradients(packed_problem(device, lengths, heads=(8, 4), dims=(16, 16)), causal=True)


@pytest.mark.parametrize("hint", [0, 1, 300, 10**6])
def test_any_hint_is_safe(device, hint):
    problem = packed_problem(device, QUERY_LENGTHS, KEY_LENGTHS)
    check_gradients(problem, causal=True, max_seqlen_q=hint, max_seqlen_k=hint)


def test_offsets_may_be_int64_or_strided(device):
    problem = packed_problem(device, QUERY_LENGTHS, KEY_LENGTHS)
    other = {
        "cu_seqlens_q": problem["cu_seqlens_q"].long(),
        "cu_seqlens_k": problem["cu_seqlens_k"].repeat_interleave(2)[::2],
    }
    assert_same(differentiate(**problem | other), differentiate(**problem))


def test_out_is_written_in_place_and_nothing_around_it(device):
    problem = packed_problem(device, QUERY_LENGTHS, KEY_LENGTHS, unused=(2, 3))
    buffer = torch.full((len(problem.pop("dout")) + 300, 6, 96), 7.0).to(problem["q"])
    out = buffer[100:-200, 1:5, 8:72]
    assert tt.varlen_attention(**problem, out=out) is out
    assert torch.equal(out, tt.varlen_attention(**problem))
    out.fill_(7)
    assert (buffer == 7).all()


@pytest.mark.parametrize(
    ("queries", "keys", "dims"),
    [
        *(([70, 131, 9], [90, 200, 33], dims) for dims in TUNED_DIMS),
        (LONG_QUERIES, LONG_KEYS, (64, 64)),
        (LONG_QUERIES, LONG_KEYS, (128, 128)),
    ],
    ids=str,
)
def test_nan_in_one_sequence_leaves_its_neighbours_untouched(device, queries, keys, dims):
    problem = packed_problem(device, queries, keys, heads=(2, 1), dims=dims, dlse=True)
    expected = differentiate(**problem)
    middle = [slice(lengths[0], lengths[0] + lengths[1]) for lengths in (queries, keys)]
    for name in ("q", "k", "v", "dout", "dlse"):
        rows_of(name, problem[name], *middle).fill_(math.nan)
    results = differentiate(**problem)
    for name, result in results.items():
        assert rows_of(name, result, *middle).isnan().all(), name
        rows_of(name, result, *middle).copy_(rows_of(name, expected[name], *middle))
    assert_same(results, expected, atomic_dq=keys is LONG_KEYS)


@pytest.mark.parametrize("dims", [(64, 64), (192, 128), (256, 256), (512, 512)], ids=str)
@pytest.mark.parametrize("unused", [(0, 2), (150, 300)], ids=str)
def test_rows_outside_every_sequence_are_blank_whatever_they_hold(device, dims, unused):
    problem = packed_problem(
        device, [144, 288, 512], unused=unused, heads=(2, 1), dims=dims, dlse=True
    )
    problem |= {"causal": True, "sinks": torch.ones(2, device=device)}
    expected = check_gradients(problem)
    outside = [slice(unused[0]), slice(-unused[1], None)]
    for rows in outside:
        for name in ("q", "k", "v", "dout", "dlse"):
            rows_of(name, problem[name], rows, rows).fill_(math.nan)
    results = differentiate(**problem)
    assert_same(results, expected)
    del results["dsinks"]
    for rows in outside:
        assert_blank(results, rows, rows)


def test_an_empty_sequence_between_others(device):
    check_gradients(packed_problem(device, [1, 0, 1], [3, 0, 5]), causal=True)


@pytest.mark.parametrize(
    ("queries", "keys", "unused"),
    [([], [], 0), ([], [], 5), ([0, 0], [0, 0], 5), ([0, 0], [4, 200], 0), ([4, 200], [0, 0], 0)],
    ids=str,
)
def test_nothing_to_attend_to(device, queries, keys, unused):
    problem = packed_problem(device, queries, keys, unused=(0, unused))
    results = differentiate(**problem)
    assert [results[f"d{name}"].shape for name in "qkv"] == [problem[name].shape for name in "qkv"]
    assert_blank(results, slice(None), slice(None))


def test_ten_thousand_short_sequences(device):
    dim = 128 if device == "cuda" else 8
    small = packed_problem(device, [4] * 8, heads=(16, 16), dims=(dim, dim))
    expected = check_gradients(small, causal=True)

    def repeat(name, tensor):
        return tensor.repeat(1, 1250) if name == "lse" else tensor.repeat(1250, 1, 1)

    large = {name: repeat(name, small[name]) for name in ("q", "k", "v", "dout")}
    offsets = offsets_of([4] * 10000, device)
    results = differentiate(**large, cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=True)
    assert_same(results, {name: repeat(name, tensor) for name, tensor in expected.items()})


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_graph_replays_with_other_offsets(deterministic):
    lengths = [32768, 1, 0, 77]
    problem = packed_problem("cuda", [1, 1, 1, 1], unused=(0, sum(lengths) - 4), heads=(2, 1))
    problem |= {"causal": True, "deterministic": deterministic}
    differentiate(**problem)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = differentiate(**problem)
    for replayed in (lengths, [0, 300, 5000, 9]):
        for side in ("cu_seqlens_q", "cu_seqlens_k"):
            problem[side].copy_(offsets_of(replayed, "cuda"))
        graph.replay()
        assert_same(captured, differentiate(**problem), atomic_dq=not deterministic)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("longest", [32768, 65536])
def test_scratch_is_linear_in_total_tokens(deterministic, longest):
    problem = packed_problem("cuda", [longest] + [longest // 256] * 255, heads=(2, 2))
    hints = {"max_seqlen_q": longest, "max_seqlen_k": longest}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = differentiate(**problem, **hints, causal=True, deterministic=deterministic)
    kept = sum(result.nbytes for result in results.values())
    # dq in float32 takes 2; a single float for each of batch x longest rows would take 4.
    assert (torch.cuda.max_memory_allocated() - before - kept) / problem["q"].nbytes < 4
