import math

import pytest
import torch

import truetile as tt
from support import HALF_DTYPES, MASKS, TUNED_DIMS, check_attention, random_qkv
from truetile.testing.machine import Machine


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_tuned_dims(device, dtype, dims, mask):
    check_attention(*random_qkv(device, 391, 455, batch=1, dims=dims, dtype=dtype), **MASKS[mask])


@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
def test_long_keys(device, dims):
    check_attention(*random_qkv(device, 40, 6300, batch=1, heads=(2, 1), dims=dims), causal=True)


@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_every_head_dim(device, dim):
    check_attention(*random_qkv(device, 70, 90, dims=(dim, dim)), causal=True)
    check_attention(*random_qkv(device, 70, 90, dims=(dim, 264 - dim)))


@pytest.mark.parametrize("mask", MASKS)
def test_float32_on_the_cpu(mask):
    check_attention(*random_qkv("cpu", 300, 333, dtype=torch.float32), **MASKS[mask])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 500), (500, 1), (64, 64), (128, 129), (257, 127), (385, 384)]
)
def test_lengths(device, queries, keys, causal):
    check_attention(*random_qkv(device, queries, keys, dims=(128, 128)), causal=causal)


@pytest.mark.parametrize("heads", [(28, 4), (40, 8), (24, 4), (64, 4), (71, 1)], ids=str)
def test_head_ratios(device, heads):
    check_attention(*random_qkv(device, 33, 70, batch=3, heads=heads), causal=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("softcap", [0.5, 50.0])
def test_softcap(device, dtype, softcap):
    q, k, v = random_qkv(device, dtype=dtype)
    check_attention(4 * q, k, v, softcap=softcap, causal=True)


def test_softcap_of_zero_is_off(device):
    qkv = random_qkv(device)
    assert torch.equal(tt.attention(*qkv, softcap=0.0), tt.attention(*qkv))


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=str)
def test_sinks(device, dtype):
    sinks = torch.tensor([-math.inf, -3, 4, 200], dtype=dtype, device=device)
    _, lse = check_attention(*random_qkv(device, 210, 150), sinks=sinks, causal=True)
    assert lse[0, :, 0].tolist() == sinks.tolist()  # a row with no key has only its sink


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_alibi(device, shape, mask):
    slopes = torch.rand(shape, device=device) / 4
    check_attention(*random_qkv(device), alibi_slopes=slopes, **MASKS[mask])


@pytest.mark.gpu
@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_many_tiles_give_the_same_bits_every_time(dims, mask):
    qkv = random_qkv("cuda", 2100, 3333, heads=(12, 4), dims=dims)
    for two_cta in Machine("cuda").cluster_settings:
        with tt.config(two_cta=two_cta):
            assert tt.explain(tt.attention, *qkv, **MASKS[mask]).two_cta == (two_cta == "on")
            first, _ = check_attention(*qkv, **MASKS[mask])
            for out in [tt.attention(*qkv, **MASKS[mask]) for _ in range(20)]:
                assert torch.equal(out, first)


def test_calls_that_differ_in_one_argument_each_get_their_own_result(device):
    qkv = random_qkv(device)
    changes = {
        "causal": True,
        "window": (20, 5),
        "scale": 0.3,
        "softcap": 2.0,
        "sinks": torch.randn(4, device=device),
        "alibi_slopes": torch.rand(4, device=device),
    }
    plain, _ = check_attention(*qkv)
    for name, value in changes.items():
        assert not torch.equal(check_attention(*qkv, **{name: value})[0], plain)
        assert torch.equal(tt.attention(*qkv), plain)
