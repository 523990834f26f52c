"""Inputs on which attention libraries have given wrong answers."""

import math

import pytest
import torch

import truetile as tt
from support import HALF_DTYPES, check_attention, random_qkv, run_python


@pytest.mark.parametrize("dim", [56, 128, 256, 504])
def test_memory_around_the_inputs_does_not_leak_in(device, dim):
    qkv = random_qkv(device, 48, 96, dims=(dim, dim))
    surrounded = []
    for tensor in qkv:
        buffer = torch.full((2, 300, 5, dim + 16), math.nan, dtype=tensor.dtype, device=device)
        view = buffer[:, 70 : 70 + tensor.shape[1], : tensor.shape[2], 8:-8]
        surrounded.append(view.copy_(tensor))
    assert torch.equal(tt.attention(*surrounded), tt.attention(*qkv))


def test_keys_left_of_every_window_do_not_leak_in(device):
    q, k, v = random_qkv(device, 70, 500)
    expected = tt.attention(q, k, v, causal=True, window=(33, None))
    k[:, : 500 - 70 - 33] = v[:, : 500 - 70 - 33] = math.nan
    assert torch.equal(tt.attention(q, k, v, causal=True, window=(33, None)), expected)


def test_nan_shows_in_its_own_sequence_and_no_other(device):
    q, k, v = random_qkv(device, batch=70)
    expected = tt.attention(q, k, v)
    k[1, 5] = math.nan
    out = tt.attention(q, k, v)
    assert out[1].isnan().all()
    out[1] = expected[1]
    assert torch.equal(out, expected)


@pytest.mark.parametrize("dims", [(64, 64), (256, 256), (512, 512)], ids=str)
def test_rows_that_see_no_key(device, dims):
    out, lse = check_attention(*random_qkv(device, 5, 2, dims=dims), causal=True)
    assert (out[:, :3] == 0).all()
    assert (lse[:, :, :3] == -math.inf).all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (90, 300, 0)])
def test_empty_tensors(device, batch, queries, keys):
    out, lse = tt.attention(*random_qkv(device, queries, keys, batch=batch), return_lse=True)
    assert torch.equal(out, torch.zeros(batch, queries, 4, 64).to(out))
    assert torch.equal(lse, torch.full((batch, 4, queries), -math.inf).to(lse))


def test_lse_is_a_natural_logarithm(device):
    q, k, v = random_qkv(device, 3, 8)
    _, lse = tt.attention(0 * q, k, v, return_lse=True)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(8)), rtol=1e-6, atol=0)


@pytest.mark.parametrize("keys", [64, 1000])
@pytest.mark.parametrize(
    ("key", "scale"), [(-512, None), (3e4, None), (1e30, None), (-1e30, 0.3), (7, 0), (-512, -1.5)]
)
def test_extreme_equal_scores_give_the_mean(device, keys, key, scale):
    q, k, v = random_qkv(device, 9, keys, heads=(2, 2), dims=(128, 128))
    out = tt.attention(q.fill_(1), k.fill_(key), v, scale=scale)
    mean = v.double().mean(1, keepdim=True).expand_as(out)
    torch.testing.assert_close(out.double(), mean, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("scale", [1e3, 1e12, -1e12])
def test_huge_scores_pick_one_key(device, dtype, scale):
    q, k, v = random_qkv(device, 40, 700, heads=(1, 1), dtype=dtype)
    k.zero_()[:, :, 0, 0] = torch.randperm(700) % 200
    k[:, 333, 0, 0] = math.copysign(1000, scale)
    out = tt.attention(q.fill_(3), k, v, scale=scale)
    assert torch.equal(out, v[:, 333:334].expand_as(out))


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-42])
def test_unusual_scales_under_a_mask(device, scale):
    check_attention(*random_qkv(device, 210, 150), scale=scale, causal=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_long_sums(device, dtype):
    q, k, v = random_qkv(device, 2, 131072, batch=1, heads=(1, 1), dtype=dtype)
    assert (tt.attention(0 * q, k, v.fill_(1)) == 1).all()


@pytest.mark.parametrize("window", [(-1, 0), (2**31 - 1, 0), (2**63 - 1, 0), (10**30, 0)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(150, 210), (210, 150)])
def test_windows_that_are_plain_causal(device, window, queries, keys):
    qkv = random_qkv(device, queries, keys)
    assert torch.equal(tt.attention(*qkv, window=window), tt.attention(*qkv, causal=True))
    assert torch.equal(tt.attention(*qkv, window=(None, window[0])), tt.attention(*qkv))


@pytest.mark.parametrize("queries", [8, 1])
def test_window_counts_the_query_itself(device, queries):
    q, k, v = random_qkv(device, queries, 8)
    v[:] = torch.arange(8)[:, None, None]
    assert (tt.attention(0 * q, k, v, causal=True, window=(3, None))[:, -1] == 5.5).all()


def test_window_longer_than_the_sequence(device):
    check_attention(*random_qkv(device, 257, 257), causal=True, window=(511, None))


@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 70000), (300, 300)])
def test_more_heads_than_a_grid_axis_holds(device, batch, heads):
    check_attention(*random_qkv(device, 2, 3, batch=batch, heads=(heads, heads), dims=(8, 8)))


@pytest.mark.parametrize("dim", [64, 256])
def test_offsets_beyond_32_bits(device, dim):
    q, k, v = random_qkv(device, 20, 1700, heads=(2, 2), dims=(dim, dim))
    stride = 2**32 + 64
    pool = torch.empty(stride + 8 * k[0].numel(), dtype=q.dtype, device=device)  # barely touched
    far_q, far_k, far_v, out = (
        pool.as_strided(like.shape, (stride, *like.stride()[1:]), index * k[0].numel()).copy_(like)
        for index, like in enumerate((q, k, v, q))
    )
    expected = tt.attention(q, k, v)
    assert torch.equal(tt.attention(far_q, far_k, far_v), expected)
    assert torch.equal(tt.attention(q, k, v, out=out), expected)


def test_cpu_memory_is_linear_in_length():
    growth_kib = run_python("""
        import resource, numpy as np, truetile as tt
        q = np.ones((1, 16384, 1, 8), np.float32)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tt.attention(q, q, q)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    assert int(growth_kib) < 128 * 1024  # the scores would take 1 GiB
