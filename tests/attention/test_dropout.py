import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import truetile as tt
from support import HALF_DTYPES, TUNED_DIMS, largest_error, plain_attention, random_qkv
from truetile._ops.attention import attention_backward, attention_forward
from truetile.testing.attention_reference import dropout_mask, philox


def weights_of(device, queries, keys, *, batch=2, heads=3, **options):
    """With one-hot values the output is the weights, (batch, heads, queries, keys)."""
    q, k, _ = random_qkv(device, queries, keys, batch=batch, heads=(heads, 1))
    v = torch.eye(keys, 256, dtype=q.dtype, device=device)[:, None].expand(batch, -1, -1, -1)
    if "dropout_seed" in options:
        return attention_forward(q, k, v, **options)[0][..., :keys].transpose(1, 2)
    return tt.attention(q, k, v, **options)[..., :keys].transpose(1, 2)


def with_gradients(attend, tensors, dout):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = attend(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))


def test_the_reference_generator_gives_the_published_answers():
    """From Random123's known-answer tests, for 10 rounds."""
    zeros = philox((0, 0, 0, 0), 0, rounds=10)
    assert [int(word) for word in zeros] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    digits = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)
    words = philox(digits, 0x299F31D0_A4093822, rounds=10)
    assert [int(word) for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("left", [None, 37, 90])
def test_a_seed_drops_the_same_weights_on_every_back_end(device, kernels, left):
    seed = torch.tensor([-77 << 40], device=device)
    with tt.config(kernels=kernels):
        weights = weights_of(device, 150, 253, window=(left, 3), dropout_p=0.3, dropout_seed=seed)
    visible = weights_of(device, 150, 253, window=(left, 3)) > 0
    kept = dropout_mask(0.3, -77 << 40, range(2), range(3), range(150), 253)
    assert torch.equal(weights > 0, visible & torch.from_numpy(kept).to(device))


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5, 0.97])
def test_weights_are_dropped_independently_at_the_rate_asked_for(device, probability):
    dropped = (weights_of(device, 512, 256, dropout_p=probability) == 0).double()
    variance = probability * (1 - probability)
    noise = (dropped - probability) / math.sqrt(variance)
    assert abs(noise.mean()) < 5 / math.sqrt(noise.numel())
    for axis, distance in ((0, 1), (1, 1), (2, 1), (2, 8), (2, 16), (3, 1), (3, 8), (3, 16)):
        correlation = (noise * noise.roll(distance, axis)).mean()
        assert abs(correlation) < 8 / math.sqrt(noise.numel()), (axis, distance)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("dims", TUNED_DIMS)
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (41, 6), "softcap": 4.0}])
def test_output_and_gradients_are_those_of_the_mask_that_was_drawn(device, dims, dtype, options):
    tensors = random_qkv(device, 131, 176, heads=(2, 1), dims=dims, dtype=dtype)
    dout = torch.randn(2, 131, 2, dims[1]).to(device, dtype)

    def ours(q, k, v):
        torch.manual_seed(5)
        return tt.attention(q, k, v, dropout_p=0.25, **options)

    one_hot = torch.eye(176, dtype=dtype, device=device)[:, None].expand(2, -1, -1, -1)
    kept = ours(torch.zeros_like(tensors[0]), tensors[1], one_hot) > 0

    def plain(q, k, v):
        weights, _ = plain_attention(q, k, one_hot.to(q.dtype), **options)
        return torch.einsum("bqhk,bkd->bqhd", weights * kept / 0.75, v[:, :, 0])

    exact = with_gradients(plain, [tensor.double() for tensor in tensors], dout)
    found = zip(
        with_gradients(ours, tensors, dout), with_gradients(plain, tensors, dout), strict=True
    )
    for (actual, rough), wanted in zip(found, exact, strict=True):
        assert largest_error(actual, wanted) <= 2 * largest_error(rough, wanted)


def test_the_lse_is_that_without_dropout(device):
    q, k, v = random_qkv(device)
    _, lse = tt.attention(q, k, v, dropout_p=0.5, return_lse=True)
    torch.testing.assert_close(lse, tt.attention(q, k, v, return_lse=True)[1])


def test_packed_sequences_drop_what_the_entries_of_a_batch_do(device):
    q, k, v = random_qkv(device, 70, 70, batch=3)
    offsets = torch.arange(0, 211, 70, device=device)
    torch.manual_seed(1)
    dense = tt.attention(q, k, v, dropout_p=0.4)
    torch.manual_seed(1)
    rows = (tensor.flatten(0, 1) for tensor in (q, k, v))
    packed = tt.varlen_attention(*rows, offsets, offsets, dropout_p=0.4)
    assert torch.equal(packed, dense.flatten(0, 1))


def test_each_call_draws_from_torchs_generator_unless_dropout_is_off(device):
    q, k, v = random_qkv(device)
    torch.manual_seed(3)
    first, second = (tt.attention(q, k, v, dropout_p=0.1) for _ in range(2))
    torch.manual_seed(3)
    assert torch.equal(tt.attention(q, k, v, dropout_p=0.0), tt.attention(q, k, v))
    assert torch.equal(tt.attention(q, k, v, dropout_p=0.1), first)
    assert not torch.equal(first, second)


def test_numpy_arrays_follow_numpys_seed():
    q, k, v = (tensor.numpy() for tensor in random_qkv("cpu", dtype=torch.float32))
    results = []
    for seed in (1, 1, 2):
        np.random.seed(seed)
        results.append(tt.attention(q, k, v, dropout_p=0.1))
    assert np.array_equal(*results[:2])
    assert not np.array_equal(*results[1:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_mask(device, reentrant):
    tensors = random_qkv(device)

    def gradients(attend):
        torch.manual_seed(2)
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        attend(*leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    def block(q, k, v):
        return tt.attention(q, k, v, dropout_p=0.2)

    recomputed = gradients(lambda *qkv: checkpoint(block, *qkv, use_reentrant=reentrant))
    assert all(map(torch.equal, recomputed, gradients(block)))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_what_an_eager_call_would():
    tensors = random_qkv("cuda")
    dout = torch.randn_like(tensors[0])

    def step():
        return with_gradients(lambda *qkv: tt.attention(*qkv, dropout_p=0.2), tensors, dout)

    torch.manual_seed(4)
    expected = [step(), step()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    torch.manual_seed(4)
    for eager in expected:
        graph.replay()
        assert all(map(torch.equal, results, eager))
    assert not torch.equal(expected[0][0], expected[1][0])


def test_a_query_that_sees_nothing_adds_nothing_whatever_it_holds(device):
    q, k, v = random_qkv(device, 75, 70)
    dout = torch.randn_like(q)
    q[:, :5] = dout[:, :5] = math.nan
    results = with_gradients(
        lambda *qkv: tt.attention(*qkv, causal=True, dropout_p=0.2), (q, k, v), dout
    )
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("probability", [-0.1, 1, 1.5, math.nan, "0.1", True])
def test_a_bad_probability_is_refused(probability):
    with pytest.raises(tt.InvalidArgument, match=r"^dropout_p is"):
        tt.attention(*random_qkv("cpu"), dropout_p=probability)


@pytest.mark.parametrize("seed", [None, torch.zeros(2, dtype=torch.int64), torch.zeros(1)])
def test_backward_refuses_a_missing_or_bad_seed(seed):
    q, k, v = random_qkv("cpu")
    out, lse = tt.attention(q, k, v, return_lse=True)
    with pytest.raises(tt.InvalidArgument, match=r"^dropout_seed"):
        attention_backward(q, k, v, out, lse, out, dropout_p=0.1, dropout_seed=seed)


@pytest.mark.parametrize("operation", ["attention", "attention_backward"])
def test_only_calls_with_dropout_get_its_kernels(operation):
    def kernel(**options):
        return tt.explain(operation, *random_qkv("cpu"), arch="sm_90", **options).kernel

    assert kernel(dropout_p=0.0) == kernel()
    assert "dropout" not in kernel()
    assert kernel(dropout_p=0.1).startswith("sm90_")
    assert kernel(dropout_p=0.1).endswith("_dropout")
    assert kernel(dropout_p=0.1, softcap=5.0).startswith("sm80_")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (521, 6)}], ids=str)
def test_the_fused_backward_agrees_with_the_deterministic_one(options, dim):
    tensors = random_qkv("cuda", 907, 1100, dims=(dim, dim), dtype=torch.float16)
    dout = torch.randn_like(tensors[0])

    def gradients(deterministic):
        torch.manual_seed(3)
        attend = partial(tt.attention, dropout_p=0.2, deterministic=deterministic, **options)
        return with_gradients(attend, tensors, dout)

    repeatable = gradients(True)
    assert all(map(torch.equal, repeatable, gradients(True)))
    torch.testing.assert_close(gradients(False), repeatable, atol=1e-3, rtol=2e-3)


def test_a_gpu_refuses_it_above_dim_256():
    q = torch.zeros(1, 8, 1, 264, dtype=torch.bfloat16)
    with pytest.raises(tt.Unsupported, match=r"dropout_p .* up to 256"):
        tt.explain(tt.attention, q, q, q, dropout_p=0.1, arch="sm_90")
