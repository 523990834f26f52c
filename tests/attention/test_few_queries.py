"""Dense and packed calls that a GPU serves with the paged kernels."""

import math

import pytest
import torch

import truetile as tt
from gradients import check_gradients, dense_problem, packed_problem, rows_of
from support import HALF_DTYPES, MASKS, TUNED_DIMS, check_attention, random_qkv
from truetile._ops.attention import attention_forward

pytestmark = pytest.mark.usefixtures("dirty_memory")

QUERIES, KEYS = [1, 0, 5, 2, 1, 3], [2300, 7, 1500, 0, 3000, 1]


def plan(batch, queries, keys, heads, **options):
    q = torch.empty(batch, queries, heads[0], 128, dtype=torch.bfloat16)
    k = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16).expand(batch, keys, heads[1], 128)
    return tt.explain(tt.attention, q, k, k, arch="sm_90", **options)


def forward_of(problem):
    return {name: value for name, value in problem.items() if name != "dout"}


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 32768, (8, 1)), (64, 1, 4096, (32, 8)), (1, 256, 32768, (8, 8))],
    ids=str,
)
def test_heads_are_packed_or_keys_split(shape):
    assert "paged" in plan(*shape).kernel
    assert "paged" not in plan(*shape, dropout_p=0.1).kernel


@pytest.mark.parametrize("shape", [(1, 4096, 4096, (8, 1)), (33, 256, 4096, (32, 32))], ids=str)
def test_calls_that_fill_the_gpu_keep_the_dense_kernel(shape):
    assert "paged" not in plan(*shape).kernel


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("dims", [*TUNED_DIMS, (40, 72)], ids=str)
@pytest.mark.parametrize(("queries", "heads"), [(1, (8, 1)), (3, (28, 4)), (150, (2, 2))], ids=str)
def test_results_and_gradients(queries, heads, dims, dtype):
    problem = dense_problem("cuda", queries, 3001, heads=heads, dims=dims, dtype=dtype, dlse=True)
    qkv = [problem[name] for name in "qkv"]
    assert "paged" in tt.explain(tt.attention, *qkv, causal=True).kernel
    check_attention(*qkv, causal=True)
    check_gradients(problem, causal=True, sinks=torch.randn(heads[0], device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
def test_a_packed_batch_with_gaps(mask):
    problem = packed_problem("cuda", QUERIES, KEYS, unused=(2, 3), heads=(8, 2))
    options = MASKS[mask] | {"sinks": torch.randn(8, device="cuda")}
    results = check_gradients(problem, **options)
    out, lse = tt.varlen_attention(**forward_of(problem), **options, return_lse=True)
    torch.testing.assert_close((out, lse), (results["out"], results["lse"]))


@pytest.mark.gpu
def test_a_packed_neighbours_nan_stays_there():
    problem = forward_of(packed_problem("cuda", QUERIES, KEYS, heads=(8, 2)))
    assert "paged" in tt.explain(tt.varlen_attention, **problem).kernel
    expected = tt.varlen_attention(**problem)
    for name in "kv":
        rows_of(name, problem[name], None, slice(2300, 2307)).fill_(math.nan)
    assert torch.equal(tt.varlen_attention(**problem), expected)


@pytest.mark.gpu
def test_bad_key_offsets_give_nan_to_their_sequences_alone():
    problem = forward_of(packed_problem("cuda", [1] * 4, [2000] * 4, heads=(8, 2)))
    expected = tt.varlen_attention(**problem)
    expected[1:3] = math.nan
    problem["cu_seqlens_k"][2] = 9000
    torch.testing.assert_close(tt.varlen_attention(**problem), expected, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 40])
def test_a_float32_output_rounds_to_the_usual_one(batch):
    q, k, v = random_qkv("cuda", 2, 2000, batch=batch, heads=(16, 4))
    wide = torch.full(q.shape, math.nan, device="cuda")
    attention_forward(q, k, v, out=wide)
    assert not torch.equal(wide, wide.to(q.dtype).float())
    torch.testing.assert_close(wide.to(q.dtype), check_attention(q, k, v)[0])
