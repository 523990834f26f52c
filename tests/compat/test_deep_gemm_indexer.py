"""The stand-ins for DeepGEMM's indexer, in the spellings of 2.6.1 and 2.9.4."""

import math

import pytest
import torch

import truetile as tt
from serving import on_each_device
from support import check_refusal
from truetile.compat import deep_gemm

QUERIES, HEADS, DIM, KEYS = 6, 32, 128, 192
STARTS, ENDS = [0, 0, 50, 70, 9, 150], [1, 130, 50, 192, 3, 300]


def problem(device):
    """Small integers and powers of two, whose sums are exact in any order."""
    q, k = torch.randint(-2, 3, (QUERIES, HEADS, DIM)), torch.randint(-2, 3, (KEYS, DIM))
    weights, scales = torch.randint(-3, 4, (QUERIES, HEADS)), 2.0 ** torch.randint(-3, 3, (KEYS,))
    scores = ((q @ k.T).relu() * weights[..., None]).sum(1) * scales
    q, k = (each.to(torch.float8_e4m3fn) for each in (q, k))
    return [each.to(device) for each in (q, k, scales, weights.float(), scores)]


def packed(device):
    q, k, scales, weights, scores = problem(device)
    starts, ends = torch.tensor([STARTS, ENDS], dtype=torch.int32, device=device)
    call = {"q": q, "kv": (k, scales), "weights": weights}
    return call | {"cu_seq_len_k_start": starts, "cu_seq_len_k_end": ends}, scores


def paged(device):
    """Three requests of two queries, which hold the same pages in other orders."""
    q, k, scales, weights, scores = problem(device)
    cache = torch.cat([each.view(torch.uint8).view(3, -1) for each in (k, scales)], 1)
    table = torch.tensor([[0, 1, 2], [2, 0, 1], [1, 2, 0]], dtype=torch.int32, device=device)
    lengths = table.new_tensor([[191, 192], [0, 1], [69, 70]])
    call = {"q": q.unflatten(0, (3, 2)), "kv_cache": cache.view(3, 64, 1, DIM + 4)}
    call |= {"weights": weights, "context_lens": lengths, "block_table": table}
    call["schedule_meta"] = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 132)
    keys = (table[..., None] * 64 + torch.arange(64, device=device)).flatten(1)
    return call | {"max_context_len": KEYS}, scores.gather(1, keys.repeat_interleave(2, 0))


def with_pair(call):
    q, *rest = call.values()
    return (q, None), *rest


@on_each_device
def test_ranges_are_scored_and_the_rest_is_cleaned(device):
    call, scores = packed(device)
    for row, start, end in zip(scores, STARTS, ENDS, strict=True):
        row[:start] = row[end:] = -math.inf
    assert torch.equal(deep_gemm.fp8_mqa_logits(**call), scores)
    assert torch.equal(deep_gemm.fp8_fp4_mqa_logits(*with_pair(call)), scores)
    rounded = deep_gemm.fp8_fp4_mqa_logits(*with_pair(call), True, 0, torch.bfloat16)
    assert torch.equal(rounded, scores.bfloat16())


@on_each_device
@pytest.mark.parametrize("width", [130, 40])
def test_columns_count_from_the_start_of_each_range(device, width):
    call, scores = packed(device)
    for found in (
        deep_gemm.fp8_mqa_logits(*call.values(), False, width),
        deep_gemm.fp8_fp4_mqa_logits(*with_pair(call), False, width),
        deep_gemm.fp8_fp4_mqa_logits(*with_pair(call), width, torch.float32, None),
        deep_gemm.fp8_fp4_mqa_logits(*with_pair(call), max_seqlen_k=width),
    ):
        assert (found.shape, found.stride(0) * 4 % 1024) == ((QUERIES, width), 0)
        for ours, row, start, end in zip(found, scores, STARTS, ENDS, strict=True):
            expected = row[start:end][:width]
            assert torch.equal(ours[: len(expected)], expected)


@on_each_device
def test_pages(device):
    call, scores = paged(device)
    lengths = call["context_lens"]
    assert (call["schedule_meta"].shape, call["schedule_meta"].dtype) == ((133, 2), torch.int32)
    seen = torch.arange(KEYS, device=device) < lengths.view(-1, 1)
    for found in (
        deep_gemm.fp8_paged_mqa_logits(**call),
        deep_gemm.fp8_paged_mqa_logits(**call | {"context_lens": lengths[:, 1]}),
        deep_gemm.fp8_fp4_paged_mqa_logits(*with_pair(call), False, torch.float32),
        deep_gemm.fp8_fp4_paged_mqa_logits(*with_pair(call), torch.float32, None),
    ):
        assert torch.equal(found[seen], scores[seen])
    cleaned = deep_gemm.fp8_fp4_paged_mqa_logits(*with_pair(call), clean_logits=True)
    assert torch.equal(cleaned, scores.masked_fill(~seen, -math.inf))


def test_what_is_for_blackwell_is_refused():
    call, _ = paged("cpu")
    with pytest.raises(tt.Unsupported, match=r"^q has scales, which are for MXFP4"):
        deep_gemm.fp8_fp4_paged_mqa_logits(**call | {"q": (call["q"], torch.ones(1))})
    with pytest.raises(tt.Unsupported, match=r"^indices is given"):
        deep_gemm.fp8_paged_mqa_logits(**call, indices=torch.arange(3))


@pytest.mark.parametrize(
    ("make", "message", "spoil"),
    [
        (packed, "kv has type Tensor", lambda kv: kv[0]),
        (packed, "kv[1] has shape (5,); (192,)", lambda kv: (kv[0], kv[1][:5])),
        (packed, "kv[0] has dtype", lambda kv: (kv[0].float(), kv[1])),
        (packed, "cu_seq_len_k_end has shape (2,); (6,)", lambda ends: ends[:2]),
        (packed, "logits_dtype is torch.float16", lambda _: torch.float16),
        (paged, "weights has shape (3, 32)", lambda weights: weights[:3]),
        (paged, "block_table[0, 2] is 3", lambda table: table + 1),
        (paged, "context_lens[1] is 193", lambda lengths: lengths + 1),
    ],
)
def test_a_bad_argument_is_named(make, message, spoil):
    function = deep_gemm.fp8_mqa_logits if make is packed else deep_gemm.fp8_paged_mqa_logits
    check_refusal(function, make("cpu")[0], message, spoil)
