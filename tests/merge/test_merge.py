import itertools
import math

import numpy as np
import pytest
import torch

import truetile as tt
from support import HALF_DTYPES, largest_error, plain_attention, random_qkv

DTYPES = [*HALF_DTYPES, torch.float32]


def random_part(device, dtype=torch.bfloat16, shape=(2, 37, 3, 64)):
    *batch, queries, heads, _ = shape
    return torch.randn(shape).to(device, dtype), 3 * torch.randn(*batch, heads, queries).to(device)


def random_parts(count, *args, **kwargs):
    outs, lses = zip(*(random_part(*args, **kwargs) for _ in range(count)), strict=True)
    return list(outs), list(lses)


def plain_merge(outs, lses):
    outs, lses = torch.stack(outs), torch.stack(lses)
    absent = lses == -math.inf
    lses = lses.masked_fill(absent.all(0), 0)
    weights = lses.softmax(0).masked_fill(absent, 0).mT[..., None]
    out = (weights * outs.masked_fill(absent.mT[..., None], 0)).sum(0)
    return out, lses.logsumexp(0).masked_fill(absent.all(0), -math.inf)


def differentiate(merge, outs, lses, arriving):
    """(out, lse, *gradients). None in `arriving` leaves that result unused."""
    leaves = [tensor.detach().requires_grad_() for tensor in (*outs, *lses)]
    results = merge(leaves[: len(outs)], leaves[len(outs) :])
    used = [(r, g.to(r.dtype)) for r, g in zip(results, arriving, strict=True) if g is not None]
    roots, seeds = zip(*used, strict=True)
    return *results, *torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)


def check_merge(outs, lses, arriving):
    """Float32 arithmetic, and a single rounding to the dtype of each result."""
    actual = differentiate(tt.merge_attention, outs, lses, arriving)
    wide = ([tensor.double() for tensor in tensors] for tensors in (outs, lses))
    exact = differentiate(plain_merge, *wide, arriving)
    assert (actual[0].dtype, actual[1].dtype) == (outs[0].dtype, torch.float32)
    # The gradient of an LSE is a difference of dot products, which grow with the value dim.
    sizes = [1] * (2 + len(outs)) + [4 * outs[0].shape[-1] ** 0.5] * len(lses)
    for ours, wanted, size in zip(actual, exact, sizes, strict=True):
        rounding = torch.finfo(ours.dtype).eps / 2
        torch.testing.assert_close(ours.double(), wanted, rtol=rounding + 1e-5, atol=2e-6 * size)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(2, 37, 3, 64), (75, 4, 96), (1, 5, 2, 512), (9, 1, 8), (3, 2, 2, 21), (300, 2, 1)]
)
def test_values_and_gradients(device, dtype, shape):
    check_merge(*random_parts(3, device, dtype, shape), random_part(device, dtype, shape))


@pytest.mark.parametrize("count", [1, 2, 16, 17, 260])
def test_any_number_of_parts(device, count):
    sizes = (device, torch.bfloat16, (7, 2, 32))
    check_merge(*random_parts(count, *sizes), random_part(*sizes))


def test_one_part_comes_back_unchanged(device):
    out, lse = random_part(device)
    torch.testing.assert_close(tt.merge_attention([out], [lse]), (out, lse), rtol=0, atol=0)


def test_a_gradient_through_one_result_alone(device):
    parts, (dout, dlse) = random_parts(2, device), random_part(device)
    check_merge(*parts, (dout, None))
    check_merge(*parts, (None, dlse))


def test_merging_split_keys_equals_one_call(device):
    dtype = torch.float32 if device == "cpu" else torch.float16
    qkv, arriving = random_qkv(device, dtype=dtype), random_part(device, dtype, (2, 150, 4, 64))

    def split(q, k, v):
        parts = [
            tt.attention(q, k[:, first:end], v[:, first:end], return_lse=True)
            for first, end in itertools.pairwise((0, 77, 77, 200, 210))
        ]
        return tt.merge_attention(*zip(*parts, strict=True))

    def results(attend, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in qkv]
        out, lse = attend(*leaves)
        seeds = (arriving[0].to(out.dtype), arriving[1].to(lse.dtype))
        return out, lse, *torch.autograd.grad((out, lse), leaves, seeds)

    exact, plain = (results(plain_attention, wide) for wide in (torch.float64, dtype))
    for ours, wanted, theirs in zip(results(split, dtype), exact, plain, strict=True):
        assert largest_error(ours, wanted) <= 3 * largest_error(theirs, wanted)


@pytest.mark.parametrize("count", [2, 20])
def test_absent_rows_may_hold_nan(device, count):
    outs, lses = random_parts(count, device)
    for out, lse in zip(outs, lses, strict=True):
        absent = (torch.rand(lse.shape) < 0.5).to(device)
        lse[absent], out[absent.mT] = -math.inf, math.nan
    check_merge(outs, lses, random_part(device))


def test_rows_absent_from_every_part(device):
    out, lse = (torch.full_like(tensor, math.nan) for tensor in random_part(device))
    absent = torch.full_like(lse, -math.inf)
    merged, merged_lse, *gradients = differentiate(
        tt.merge_attention, [out, torch.zeros_like(out)], [absent, absent], (out, lse)
    )
    assert torch.equal(merged_lse, absent)
    assert all((tensor == 0).all() for tensor in (merged, *gradients))


def test_nan_in_a_present_row_shows_there_alone(device):
    outs, lses = random_parts(2, device, shape=(4, 1, 8))
    outs[0][1], lses[1][0, 2] = math.nan, math.nan
    out, lse = tt.merge_attention(outs, lses)
    assert out.isnan().any(-1).flatten().tolist() == [False, True, True, False]
    assert lse.isnan().flatten().tolist() == [False, False, True, False]


@pytest.mark.parametrize("values", [(1e30, 1e30), (-1e30, -1e30), (3e38, -3e38), (0, 200)])
def test_extreme_lses(device, values):
    outs, lses = random_parts(2, device)
    lses = [torch.full_like(lse, value) for lse, value in zip(lses, values, strict=True)]
    check_merge(outs, lses, (random_part(device)[0], None))


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_layouts(device, layout, dtype):
    (outs, lses), rearrange = random_parts(2, device, dtype), LAYOUTS[layout]
    outs[1], lses[0] = rearrange(outs[1]), rearrange(lses[0])
    check_merge(outs, lses, [rearrange(tensor) for tensor in random_part(device, dtype)])


@pytest.mark.parametrize("shape", [(0, 5, 2, 8), (2, 0, 2, 8), (0, 2, 8)])
def test_no_rows(device, shape):
    check_merge(*random_parts(2, device, shape=shape), random_part(device, shape=shape))


def test_numpy_arrays():
    outs, lses = random_parts(2, "cpu", torch.float16)
    results = tt.merge_attention([out.numpy() for out in outs], [lse.numpy() for lse in lses])
    for result, expected in zip(results, tt.merge_attention(outs, lses), strict=True):
        assert isinstance(result, np.ndarray)
        np.testing.assert_array_equal(result, expected.numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 20])
def test_graph_replay_reads_the_parts_afresh(count):
    outs, lses = random_parts(count, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = tt.merge_attention(outs, lses)
    lses[0].add_(1)
    graph.replay()
    torch.testing.assert_close(captured, tt.merge_attention(outs, lses), rtol=0, atol=0)
