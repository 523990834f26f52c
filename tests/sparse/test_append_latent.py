"""The bytes that append_latent writes."""

import math

import pytest
import torch

import truetile as tt
from lists import FP8
from serving import on_each_device
from truetile.testing.latent_formats import INDEXER_FORMAT
from truetile.testing.sparse import V4, V32

pytestmark = on_each_device

PAGES, PAGE_SIZE, UNTOUCHED = 3, 4, 0xA5
FORMATS = [(V32, 576, 656), (V4, 512, 584), (INDEXER_FORMAT, 128, 132), (INDEXER_FORMAT, 48, 52)]
in_each_format = pytest.mark.parametrize(("format", "dim", "width"), FORMATS)


def quantised(values, group, least_scale):
    """The codes and the scales of one token."""
    groups = values.double().view(-1, group)
    largest = groups.abs().amax(-1).tolist()
    scales = torch.tensor([2.0 ** math.ceil(math.log2(max(x / 448, least_scale))) for x in largest])
    return (groups / scales[:, None]).float().to(FP8).flatten(), scales


def pieces(format, token, place):
    """What a token's page holds of it, by the offset of the first byte."""
    if format == V32:
        codes, scales = quantised(token[:512], 128, 1e-4)
        first = 656 * place
        return {first: codes, first + 512: scales, first + 528: token[512:].bfloat16()}
    if format == V4:
        codes, scales = quantised(token[:448], 64, 1e-4)
        return {
            576 * place: codes,
            576 * place + 448: token[448:].bfloat16(),
            576 * PAGE_SIZE + 8 * place: (scales.log2().round() + 127).to(torch.uint8),
        }
    codes, scales = quantised(token, len(token), 1e-4 / 448)
    return {len(token) * place: codes, len(token) * PAGE_SIZE + 4 * place: scales}


def blank(device, width):
    return torch.full((PAGES, PAGE_SIZE, width), UNTOUCHED, dtype=torch.uint8, device=device)


def written(kv, slots, format, width):
    cache = blank(kv.device, width)
    tt.append_latent(kv, cache, slots, cache_format=format)
    return cache


@in_each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_bytes_of_each_format(device, format, dim, width, dtype):
    kv = torch.randn(9, dim) * 2.0 ** (torch.arange(dim) // 64 - 4)
    kv[1], kv[2], kv[3] = 0, 1e-6 * kv[2], 500 * kv[3]
    kv[4], kv[5] = kv[4].clamp(-1, 1), kv[5].clamp(-1, 1)
    kv[4, ::48], kv[5, ::48] = -448 / 64, 450 / 64  # on the edge of a scale, and just past it
    kv, slots = kv.to(dtype), [7, 0, 11, 4, 5, 2, -1, 9, 7]
    expected = blank("cpu", width)
    for token, slot in zip(kv, slots, strict=True):
        for first, piece in pieces(format, token, slot % PAGE_SIZE).items() if slot >= 0 else ():
            page = expected[slot // PAGE_SIZE].view(-1)
            page[first : first + piece.nbytes] = piece.view(torch.uint8)
    cache = written(kv.to(device), torch.tensor(slots, device=device), format, width)
    assert torch.equal(cache.cpu(), expected)


@in_each_format
def test_strides_and_int32_change_no_byte(device, format, dim, width):
    kv, slots = torch.randn(5, dim).to(device, torch.bfloat16), torch.arange(10, device=device)[::2]
    expected = written(kv, slots.contiguous(), format, width)
    for strided in (kv.T.contiguous().T, torch.cat([kv[:, :1], kv], 1)[:, 1:]):
        assert torch.equal(written(strided, slots, format, width), expected)
    pool = torch.stack([blank(device, width)] * 2, 1)
    tt.append_latent(kv, pool[:, 1].view(FP8), slots.int(), cache_format=format)
    assert torch.equal(pool, torch.stack([blank(device, width), expected], 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_plain_cache_gets_the_values_themselves(device, dtype):
    kv, pool = torch.randn(3, 576).to(device, dtype), torch.randn(2, 4, 640).to(device, dtype)
    kv[0, :2] = torch.tensor([math.inf, -0.0])
    expected = pool.clone()
    expected[1, 2, :576], expected[0, 1, :576] = kv[0], kv[2]
    tt.append_latent(kv, pool[..., :576], torch.tensor([6, -1, 1], device=device))
    assert torch.equal(pool.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize(("format", "dim", "width"), FORMATS[:2])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_only_its_token(device, format, dim, width, bad):
    kv, slots = torch.randn(2, dim).to(device, torch.bfloat16), torch.arange(2, device=device)
    kv[0, 70] = bad
    cache = written(kv, slots, format, width)
    out = tt.sparse_attention(kv[[1, 1], None], cache, slots[:, None], scale=1, cache_format=format)
    assert out[0].isnan().all()
    torch.testing.assert_close(out[1, 0], kv[1, :512], rtol=2**-4, atol=2**-14)


def test_a_slot_outside_the_pool(device):
    kv = torch.randn(2, 576, device=device)
    expected = written(kv[1:], torch.tensor([3], device=device), V32, 656)
    for slot in (-2, PAGES * PAGE_SIZE, 2**32 + 3):
        slots = torch.tensor([slot, 3], device=device)
        if device == "cuda":  # which cannot raise
            assert torch.equal(written(kv, slots, V32, 656), expected)
        else:
            with pytest.raises(tt.InvalidArgument, match=r"^slots\[0\] is"):
                written(kv, slots, V32, 656)


@pytest.mark.parametrize(("format", "dim", "width"), FORMATS[:2])
def test_the_largest_values_stay_finite(device, format, dim, width):
    kv = torch.full((1, dim), torch.finfo(torch.bfloat16).max, device=device).bfloat16()
    cache = torch.zeros(PAGES, PAGE_SIZE, width, dtype=torch.uint8, device=device)
    slots = torch.tensor([5], device=device)
    tt.append_latent(kv, cache, slots, cache_format=format)
    out = tt.sparse_attention(0 * kv[None], cache, slots[None], scale=1.0, cache_format=format)
    assert (out[..., :448] == 240 * 2.0**120).all()


def test_no_tokens(device):
    kv, slots = torch.zeros(0, 576, device=device), torch.arange(0, device=device)
    assert torch.equal(written(kv, slots, V32, 656), blank(device, 656))


@pytest.mark.parametrize("pool", [16, 4096, 65536])
def test_the_last_of_20000_tokens_that_share_a_slot_stays(device, pool):
    """On a GPU, a slot's tokens lie in one CTA, in two, or in two launches."""
    kv, slots = torch.randn(20_000, 16).bfloat16(), torch.randint(-1, pool, (20_000,))
    slots[[1, 9_000, 16_384, 19_999]] = slots[[0, 8_990, 16_383, 2]]
    last = {slot: token for token, slot in enumerate(slots.tolist()) if slot >= 0}
    expected = kv.new_zeros(pool, 16)
    expected[list(last)] = kv[list(last.values())]

    kv, slots = kv.to(device), slots.to(device)
    latent, k_cache, v_cache = (kv.new_zeros(pool // 16, 16, 1, 16) for _ in range(3))
    tt.append_latent(kv, latent[:, :, 0], slots)
    tt.append_kv(kv[:, None], -kv[:, None], k_cache, v_cache, slots)
    for cache in (latent, k_cache, -v_cache):
        assert torch.equal(cache.view(pool, 16).cpu(), expected)
