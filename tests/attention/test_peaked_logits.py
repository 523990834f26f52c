"""The softmax's reference lags behind a row's maximum, which must not show in any result."""

import pytest
import torch

import truetile as tt
from gradients import differentiate, reference_attention
from support import HALF_DTYPES, check_attention, random_qkv

in_each_dtype = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)


def with_logits(device, logits, dtype, queries=200):
    """For a scale of 1. Every query has these logits."""
    q, k, v = random_qkv(device, queries, len(logits), dtype=dtype)
    q.zero_()[..., 0] = 1
    k[..., 0] = logits[:, None]
    return q, k, v


@in_each_dtype
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("offset", [0, -40])
@pytest.mark.parametrize("gain", [3, 16, 100])
def test_random_logits(device, gain, offset, dim, dtype):
    q, k, v = random_qkv(device, 300, 900, dims=(dim, dim), dtype=dtype)
    q *= gain
    q[..., 0], k[..., 0] = offset, 8
    check_attention(q, k, v, causal=True)


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("floor", [0.0, -50.0])
@pytest.mark.parametrize("lead", [23.0, 26.5, 30.25, 33.0, 36.0])
def test_a_dominant_key_gives_its_own_value(device, lead, floor, queries):
    logits = torch.full((700,), floor)
    logits[3] += lead
    q, k, v = with_logits(device, logits, torch.bfloat16, queries)
    v += 8 * v.sign()  # so that the other keys' share is far below one rounding
    out = tt.attention(q, k, v, scale=1)
    assert torch.equal(out, v[:, 3:4].repeat_interleave(2, 2).expand_as(out))


@in_each_dtype
def test_logits_that_turn_negative_and_back(device, dtype):
    logits = torch.tensor([60.0, -9, -200, 31, -1, 2, -70, -80]).repeat_interleave(128)
    check_attention(*with_logits(device, logits + torch.randn(1024), dtype), scale=1.0)


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("size", [2.0**-126, 2.0**-99, 2.0**109])
@pytest.mark.parametrize("gain", [1, 16])
def test_the_smallest_and_huge_values(device, gain, size, queries):
    q, k, v = random_qkv(device, queries, 700)
    v = 1 + v.abs() / 4
    expected = tt.attention(gain * q, k, v).double()
    found = tt.attention(gain * q, k, (v.double() * size).to(v.dtype)).double() / size
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=0)


def dq_from_16_bit_ds(q, k, v, dout):
    """Exact, but for the one rounding that tensor cores need."""
    q, k, v, dout = (each.transpose(1, 2) for each in (q, k, v, dout))
    p, dp = (q @ k.mT / 8).softmax(-1), dout @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True))
    return (ds.bfloat16().double() @ k / 8).transpose(1, 2)


@pytest.mark.parametrize("tied", [[0, 1], [0, 300], [5, 130, 131, 500]], ids=str)
@pytest.mark.parametrize("offset", [0, -30])
@pytest.mark.parametrize("height", [1.2, 1.5])
def test_dq_is_accurate_wherever_maxima_tie(device, height, offset, tied):
    q, k, v, dout = torch.randn(4, 1, 640, 2, 64)
    k[:, tied] = height
    q, v = q + 1, 0.3 * v - 2.4
    q[..., 0], k[..., 0] = offset, 8
    problem = {"q": q, "k": k, "v": v, "dout": dout}
    problem = {name: each.to(device, torch.bfloat16) for name, each in problem.items()}
    wide = {name: each.double() for name, each in problem.items()}
    exact = differentiate(reference_attention, **wide)["dq"][..., 1:]
    limit = 0.03 * exact.norm()
    # The higher the tied keys, the more their terms cancel, until only their rounding is left.
    if height > 1.2 and problem["q"].is_cuda:
        limit = max(limit, 1.2 * (dq_from_16_bit_ds(**wide)[..., 1:] - exact).norm())
    assert (differentiate(**problem)["dq"][..., 1:] - exact).norm() < limit
