"""Inputs on which attention libraries have given wrong gradients."""

import math

import numpy as np
import pytest
import torch

import truetile as tt
from gradients import assert_same, check_gradients, dense_problem, differentiate
from support import LAYOUTS, inside, run_python
from truetile._ops.attention import attention_backward

pytestmark = pytest.mark.usefixtures("dirty_memory")

GRADIENTS = ("dq", "dk", "dv")


@pytest.mark.parametrize("dim", [56, 128, 256, 504])
def test_memory_around_the_inputs_does_not_leak_in(device, dim):
    problem = dense_problem(device, 48, 96, dims=(dim, dim))
    surrounded = {
        name: inside(t, (2, 300, 5, dim + 16), np.s_[:, 70 : 70 + t.shape[1], : t.shape[2], 8:-8])
        for name, t in problem.items()
    }
    assert_same(differentiate(**surrounded), differentiate(**problem))


def test_nan_shows_in_its_own_sequence_and_no_other(device):
    problem = dense_problem(device, 70, 90, batch=40)
    expected = differentiate(**problem)
    problem["k"][1, 5] = math.nan
    results = differentiate(**problem)
    for name, result in results.items():
        assert result[1].isnan().any(), name
        result[1] = expected[name][1]
    assert_same(results, expected)


@pytest.mark.parametrize("dims", [(64, 64), (256, 256), (512, 512)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(5, 2), (400, 20)])
def test_rows_that_see_no_key(device, dims, queries, keys):
    results = check_gradients(
        dense_problem(device, queries, keys, dims=dims, dlse=True), causal=True
    )
    assert (results["dq"][:, : queries - keys] == 0).all()


@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_nan_in_rows_that_see_no_key_changes_nothing(device, dims, softcap):
    problem = dense_problem(device, 150, 61, dims=dims)
    expected = differentiate(**problem, causal=True, softcap=softcap)
    for name in ("q", "dout"):
        problem[name][:, : 150 - 61] = math.nan
    assert_same(differentiate(**problem, causal=True, softcap=softcap), expected)


def test_a_row_with_an_lse_of_minus_infinity_adds_nothing(device):
    q, k, v, dout = dense_problem(device).values()
    out, lse = tt.attention(q, k, v, return_lse=True)
    kept = dout.clone()
    kept[:, 40:50] = 0
    expected = attention_backward(q, k, v, out, lse, kept)[:3]
    lse[:, :, 40:50] = -math.inf
    assert all(map(torch.equal, attention_backward(q, k, v, out, lse, dout)[:3], expected))


@pytest.mark.parametrize("sink", [1e30, torch.finfo().max, math.inf])
def test_a_huge_sink_takes_all_the_weight(device, sink):
    results = differentiate(**dense_problem(device), sinks=torch.full((4,), sink, device=device))
    for name in ("out", *GRADIENTS, "dsinks"):
        assert (results[name] == 0).all(), name


@pytest.mark.parametrize("dims", [(64, 64), (192, 192)], ids=str)
def test_keys_that_no_query_sees(device, dims):
    results = check_gradients(dense_problem(device, 30, 700, dims=dims), window=(33, 0))
    for name in ("dk", "dv"):
        assert (results[name][:, : 700 - 30 - 33] == 0).all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (9, 300, 0)])
def test_empty_tensors(device, batch, queries, keys):
    problem = dense_problem(device, queries, keys, batch=batch)
    problem["sinks"] = torch.ones(4, device=device)
    results = differentiate(**problem)
    for name in ("q", "k", "v", "sinks"):
        assert torch.equal(results[f"d{name}"], torch.zeros_like(problem[name])), name


@pytest.mark.parametrize("keys", [64, 2500])
@pytest.mark.parametrize(
    ("key", "scale"), [(-512, None), (3e4, None), (1e30, None), (-1e30, 0.3), (7, 0), (-512, -1.5)]
)
def test_extreme_equal_scores_give_finite_gradients(device, keys, key, scale):
    problem = dense_problem(device, 9, keys, batch=1, heads=(2, 2), dims=(128, 128))
    problem["q"].fill_(1)
    problem["k"].fill_(key)
    results = differentiate(**problem, scale=scale)
    assert all(results[name].isfinite().all() for name in GRADIENTS)
    if results["lse"].abs().max() < 2**13:  # beyond, a float32 LSE cannot tell the weights
        even = (problem["dout"].double().sum(1, keepdim=True) / keys).expand_as(results["dv"])
        torch.testing.assert_close(results["dv"].double(), even, rtol=2**-6, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float16, 1e3), (torch.bfloat16, 1e12), (torch.bfloat16, -1e12)],
    ids=str,
)
def test_huge_scores_give_finite_gradients(device, dtype, scale):
    results = differentiate(**dense_problem(device, 40, 300, dtype=dtype), scale=scale)
    assert all(results[name].isfinite().all() for name in GRADIENTS)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_unusual_scales_under_a_mask(device, scale):
    check_gradients(dense_problem(device, 210, 150), scale=scale, causal=True)


@pytest.mark.parametrize("keys", [150, 2500])
@pytest.mark.parametrize("power", [-110, -58, -56, 40])
def test_a_scale_that_makes_up_for_the_size_of_the_queries(device, keys, power):
    """Some of Hopper's kernels divide the LSE by the scale."""
    problem = dense_problem(device, 90, keys, batch=1, dims=(64, 64), dtype=torch.bfloat16)
    expected = differentiate(**problem, scale=0.125)["dv"]
    problem["q"] *= 2.0**-power
    found = differentiate(**problem, scale=0.125 * 2.0**power)["dv"]
    assert (found - expected).float().norm() < 2e-3 * expected.float().norm()


def test_long_sums(device):
    problem = dense_problem(device, 131072, 2, batch=1, heads=(1, 1), dims=(8, 8))
    problem["q"].zero_()
    problem["dout"].fill_(1)
    assert (differentiate(**problem)["dv"] == 65536).all()


@pytest.mark.parametrize("window", [(-1, 0), (2**31 - 1, 0), (10**30, 0)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(150, 210), (210, 150)])
def test_windows_that_are_plain_causal(device, window, queries, keys):
    problem = dense_problem(device, queries, keys)
    assert_same(differentiate(**problem, window=window), differentiate(**problem, causal=True))


def test_window_longer_than_the_sequence(device):
    check_gradients(dense_problem(device, 257, 257), causal=True, window=(511, None))


@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 70000)])
def test_more_heads_than_a_grid_axis_holds(device, batch, heads):
    check_gradients(dense_problem(device, 2, 3, batch=batch, heads=(heads, heads), dims=(8, 8)))


def test_offsets_beyond_32_bits(device):
    problem = dense_problem(device, 20, 170, heads=(2, 2))
    stride, room = 2**32 + 64, problem["k"][0].numel()
    pool = problem["q"].new_empty(stride + 4 * room)  # barely touched
    far = {
        name: pool.as_strided(like.shape, (stride, *like.stride()[1:]), index * room).copy_(like)
        for index, (name, like) in enumerate(problem.items())
    }
    assert_same(differentiate(**far), differentiate(**problem))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("changed", [["dout"], ["q", "k", "v", "dout"]], ids="-".join)
def test_layouts(device, layout, changed):
    problem = dense_problem(device)
    laid_out = problem | {name: LAYOUTS[layout](problem[name]) for name in changed}
    assert_same(differentiate(**laid_out, causal=True), differentiate(**problem, causal=True))


@pytest.mark.parametrize("axes", [[0], [1], [2], [3], [0, 1, 2, 3]], ids=str)
def test_expanded_tensors(device, axes):
    """The gradient of a sum is expanded along every axis."""

    def expand(tensor):
        first = tuple(slice(1 if axis in axes else None) for axis in range(tensor.ndim))
        return tensor[first].expand_as(tensor)

    expanded = {name: expand(t) for name, t in dense_problem(device, dlse=True).items()}
    copies = {name: tensor.contiguous() for name, tensor in expanded.items()}
    assert_same(differentiate(**expanded), differentiate(**copies))


def test_odd_strides_on_axes_of_size_one(device):
    problem = dense_problem(device, batch=1, heads=(1, 1))
    odd = {name: t.as_strided(t.shape, (3, 64, 7, 1)) for name, t in problem.items()}
    assert_same(differentiate(**odd), differentiate(**problem))


def test_cpu_memory_is_linear_in_length():
    growth_kib = run_python("""
        import resource, numpy as np, truetile as tt
        from truetile._ops.attention import attention_backward
        q = np.ones((1, 8192, 1, 8), np.float32)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        attention_backward(q, q, q, *tt.attention(q, q, q, return_lse=True), q)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    assert int(growth_kib) < 64 * 1024  # the scores would take 256 MiB
