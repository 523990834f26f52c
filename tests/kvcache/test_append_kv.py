import math

import ml_dtypes
import numpy as np
import pytest
import torch

import truetile as tt
from serving import on_each_device
from support import HALF_DTYPES, LAYOUTS

FP8 = torch.float8_e4m3fn
SLOTS = [14, -1, 0, 7, 8, -1, 3]
in_each_cache_dtype = pytest.mark.parametrize("stored", [torch.bfloat16, FP8], ids=["bf16", "fp8"])

# Each makes (pages, page_size, heads, dim) = (5, 3, 2, 32) caches that share one buffer.
INTERLEAVED = {
    "by page": lambda zeros: zeros(5, 2, 3, 2, 32).unbind(1),
    "by page, heads first": lambda zeros: zeros(5, 2, 2, 3, 32).transpose(2, 3).unbind(1),
    "by slot": lambda zeros: zeros(5, 3, 2, 2, 32).unbind(2),
    "by row": lambda zeros: zeros(5, 2, 3, 64).transpose(1, 2).chunk(2, -1),
    "by row, values first": lambda zeros: zeros(5, 3, 2, 64).chunk(2, -1)[::-1],
    "by row, unequal dims": lambda zeros: zeros(5, 3, 2, 48).split([32, 16], -1),
    "by page, unequal dims": lambda zeros: [
        part.view(5, 3, 2, -1) for part in zeros(5, 6 * 48).split([6 * 32, 6 * 16], -1)
    ],
}


def append_problem(device, stored, dims=(32, 32), dtype=torch.bfloat16):
    k, v = (torch.randn(len(SLOTS), 2, dim).to(device, dtype) for dim in dims)
    k_cache, v_cache = (torch.randn(5, 3, 2, dim).to(device, stored) for dim in dims)
    slots = torch.tensor(SLOTS, dtype=torch.int32, device=device)
    return {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}


def expected_cache(problem, name, skipped):
    """On the CPU, where torch divides by a scalar and does not multiply by its reciprocal."""
    cache, slots = problem[f"{name}_cache"], problem["slots"].cpu().long()
    scale = torch.as_tensor(problem.get(f"{name}_scale", 1)).cpu().float().reshape(-1, 1)
    rows = problem[name].cpu().float() / scale
    if cache.dtype == FP8:
        rows = rows.clamp(-448, 448)
    kept = ~torch.isin(slots, torch.tensor([-1, *skipped]))
    flat = cache.cpu().float().flatten(0, 1).index_put((slots[kept],), rows[kept])
    return flat.view(cache.shape).to(cache.dtype)


def check_append(problem, skipped=()):
    expected = {name: expected_cache(problem, name, skipped) for name in "kv"}
    assert tt.append_kv(**problem) is None
    for name, wanted in expected.items():
        assert torch.equal(
            problem[f"{name}_cache"].view(torch.uint8).cpu(), wanted.view(torch.uint8)
        )


@on_each_device
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("scale", [1.0, 0.37])
def test_every_16_bit_value_rounds_to_nearest_even_or_saturates(device, dtype, scale):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 1, 256)
    k_cache, v_cache = torch.zeros(2, 1, 256, 1, 256, dtype=FP8, device=device)
    k, slots = values.to(device), torch.arange(256, device=device)
    tt.append_kv(k, k, k_cache, v_cache, slots, k_scale=scale)
    expected = (values.float() / torch.tensor([scale])).clamp(-448, 448).to(FP8).view(torch.uint8)
    expected[values.isnan()] = 0x7F
    assert torch.equal(k_cache[0].view(torch.uint8).cpu(), expected)


@on_each_device
@in_each_cache_dtype
def test_each_form_of_scale(device, stored):
    table = torch.tensor([[0.3, 9.0], [0.004, 9.0]], device=device)
    per_head = table[:, 0]
    for scale in (0.3, 2, np.float32(0.7), table[0, 0], table[:1, :1], per_head, per_head.half()):
        check_append(append_problem(device, stored) | {"k_scale": scale, "v_scale": 0.5})
    check_append(append_problem(device, stored) | {"v_scale": table[1, 0].expand(2)})


@on_each_device
@in_each_cache_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_may_have_any_strides(device, stored, layout):
    problem = append_problem(device, stored, dims=(48, 16))
    check_append(problem | {name: LAYOUTS[layout](problem[name][None])[0] for name in "kv"})


@on_each_device
def test_tokens_may_be_expanded_and_slots_strided(device):
    problem = append_problem(device, torch.bfloat16)
    slots = problem["slots"].long().repeat_interleave(3)[::3]
    check_append(problem | {"k": problem["k"][:1, :1].expand(7, 2, 32), "slots": slots})


@on_each_device
@in_each_cache_dtype
@pytest.mark.parametrize("layout", INTERLEAVED)
def test_caches_may_interleave(device, stored, layout):
    k_cache, v_cache = INTERLEAVED[layout](
        lambda *shape: torch.zeros(shape, dtype=stored, device=device)
    )
    problem = append_problem(device, stored, dims=(32, v_cache.shape[-1]))
    check_append(problem | {"k_cache": k_cache, "v_cache": v_cache})


@on_each_device
def test_float32_tokens_go_to_an_fp8_cache_with_one_rounding(device):
    check_append(append_problem(device, FP8, dtype=torch.float32) | {"k_scale": 0.01})


@on_each_device
def test_no_tokens_and_no_pages(device):
    problem = append_problem(device, torch.bfloat16)
    check_append(problem | {name: problem[name][:0] for name in ("k", "v", "slots")})
    problem["slots"].fill_(-1)
    check_append(problem | {name: problem[name][:0] for name in ("k_cache", "v_cache")})


@on_each_device
def test_tokens_that_share_a_slot_harm_no_other(device):
    """Engines send all padding to one reserved slot."""
    problem = append_problem(device, torch.bfloat16)
    expected = expected_cache(problem, "k", skipped=()).flatten(0, 1)
    tt.append_kv(**problem | {"slots": problem["slots"].clamp(min=0)})
    assert torch.equal(problem["k_cache"].flatten(0, 1)[1:].cpu(), expected[1:])


@on_each_device
@pytest.mark.parametrize("tokens", [7, 10_000])
def test_of_tokens_that_share_a_slot_the_last_stays(device, tokens):
    k, v = torch.randn(2, tokens, 8, 128).to(device, torch.bfloat16)
    k_cache, v_cache = k.new_zeros(2, 1, 3, 8, 128)
    slots = (torch.arange(tokens, device=device) - tokens) % 3
    tt.append_kv(k, v, k_cache, v_cache, slots)
    assert torch.equal(k_cache[0], k[-3:])
    assert torch.equal(v_cache[0], v[-3:])


@pytest.mark.gpu
def test_a_slot_more_than_2_to_the_32_elements_into_the_pool():
    pages = 2**32 // (16 * 2 * 2 * 128) + 2
    k_cache, v_cache = torch.zeros(pages, 2, 16, 2, 128, dtype=FP8, device="cuda").unbind(1)
    k = torch.ones(1, 2, 128, dtype=torch.bfloat16, device="cuda")
    tt.append_kv(k, 2 * k, k_cache, v_cache, torch.tensor([16 * pages - 1], device="cuda"))
    assert (k_cache[-1, -1].float() == 1).all()
    assert (v_cache[-1, -1].float() == 2).all()
    assert not k_cache[:2].float().any()


@pytest.mark.gpu
@pytest.mark.parametrize("slot", [-2, 15, 2**31 - 1, 2**32 + 1])
def test_a_gpu_skips_a_slot_outside_the_pool(slot):
    problem = append_problem("cuda", torch.bfloat16)
    problem["slots"] = torch.tensor([*SLOTS[:-1], slot], device="cuda")
    check_append(problem, skipped=[slot])


@pytest.mark.parametrize("stored", [np.float32, ml_dtypes.float8_e4m3fn])
def test_numpy_appends_and_attends(stored):
    k_cache, v_cache = np.full((2, 3, 2, 1, 8), math.nan, stored)[:, ::-1]
    v = np.arange(3, dtype=np.float32).repeat(8).reshape(3, 1, 8)
    tt.append_kv(0 * v, v, k_cache, v_cache, np.array([4, 5, 0]), v_scale=np.full(1, 0.5, "f4"))
    out = tt.paged_attention(
        v[None], k_cache, v_cache, np.array([[2, 0]]), np.array([3]), v_scale=0.5
    )
    assert isinstance(out, np.ndarray)
    assert out[0, :, 0, 0].tolist() == [0, 0.5, 1]


def test_a_read_only_cache_is_read_but_not_written():
    k, (k_cache, v_cache) = np.ones((1, 1, 8), "f4"), np.ones((2, 1, 1, 1, 8), "f4")
    v_cache.flags.writeable = False
    with pytest.raises(tt.InvalidArgument, match=r"^v_cache is read-only"):
        tt.append_kv(k, k, k_cache, v_cache, np.array([0]))
    out = tt.paged_attention(k[None], k_cache, v_cache, np.array([[0]]), np.array([1]))
    assert (out == 1).all()


def test_autograd_learns_that_the_caches_changed():
    problem = append_problem("cpu", torch.float32, dtype=torch.float32)
    weight = torch.ones((), requires_grad=True)
    losses = [(weight * problem[name]).sum() for name in ("k_cache", "v_cache")]
    check_append(problem)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
