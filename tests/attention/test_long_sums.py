"""Sums over millions of keys or queries stay within the rounding of their result.

Equal terms are the worst case, since every addition then errs the same way. Long tensors repeat a
few rows, so that the exact result is that of a short problem.
"""

import math

import pytest
import torch

import truetile as tt
from gradients import differentiate, reference_attention
from support import HALF_DTYPES, TUNED_DIMS

pytestmark = pytest.mark.gpu

in_each_dtype = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
VALUE = 1.2998
PERIOD = 16


@pytest.fixture(params=["auto", "on"])
def split_or_not(request):
    """With so few queries, only forcing clusters keeps a call on the dense kernel."""
    with tt.config(two_cta=request.param):
        yield


def assert_rounded(found, exact, dtype, places=1):
    error = (found.double() - exact).abs().max().item()
    assert error <= places * torch.finfo(dtype).eps * exact.abs().max().item()


def full(*shape, value, dtype):
    return torch.full(shape, value, dtype=dtype, device="cuda")


def repeated(rows, length):
    return rows.repeat(1, length // rows.shape[1], 1, 1)


@in_each_dtype
@pytest.mark.parametrize(
    ("keys", "dims"), [(2**26, (8, 8)), *((2**21 + 77, dims) for dims in TUNED_DIMS)], ids=str
)
@pytest.mark.usefixtures("split_or_not")
def test_the_mean_of_equal_values_is_that_value(keys, dims, dtype):
    k, v = (full(1, keys, 1, dim, value=VALUE, dtype=dtype) for dim in dims)
    out, lse = tt.attention(torch.zeros_like(k[:, :130]), k, v, return_lse=True)
    assert torch.equal(out, v[:, :130])
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)))


@in_each_dtype
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("num_splits", [None, 1, 3])
def test_so_it_is_in_a_cache(num_splits, fp8, dtype):
    keys, page_size = 2**23, 256
    page = full(1, page_size, 576, value=1.375, dtype=dtype)
    cache = page.to(torch.float8_e4m3fn) if fp8 else page
    table = torch.zeros(1, keys // page_size, dtype=torch.int32, device="cuda")
    paging = {"page_table": table, "kv_lens": table.new_tensor([keys]), "num_splits": num_splits}
    for heads in (16, 128):
        q = page.new_zeros(1, 1, heads, 576)
        out = tt.mla_decode(q[..., :512], q[..., 512:], cache, scale=1, **paging)
        assert (out == 1.375).all()
    kv = cache[:, :, None, :128]
    assert (tt.paged_attention(q[..., :128], kv, kv, **paging) == 1.375).all()


@in_each_dtype
@pytest.mark.parametrize("heavy", [0, 2**20 + 5, 2**22 - 1])
@pytest.mark.usefixtures("split_or_not")
def test_many_light_keys_count_beside_a_heavy_one(heavy, dtype):
    keys, logit = 2**22, 18.0
    k, v = (
        full(1, keys, 1, 64, value=0, dtype=dtype),
        full(1, keys, 1, 64, value=1, dtype=dtype),
    )
    k[:, heavy, :, 0], v[:, heavy] = logit, 0
    out = tt.attention(torch.ones_like(k[:, :1]), k, v, scale=1)
    exact = torch.tensor((keys - 1) / (keys - 1 + math.exp(logit)), dtype=torch.float64)
    assert_rounded(out, exact, dtype, places=4)


@in_each_dtype
@pytest.mark.parametrize("slope", [-1e-4, 1e-4])
def test_the_maximum_may_move_between_parts(slope, dtype):
    keys = 100_000
    q, k, v = (torch.randn(1, rows, 1, 64, device="cuda").to(dtype) for rows in (70, keys, keys))
    q[..., 0], k[0, :, 0, 0] = 8, slope * torch.arange(keys, device="cuda")
    exact, exact_lse = reference_attention(q.double(), k.double(), v.double() + 1)
    out, lse = tt.attention(q, k, v + 1, return_lse=True)
    assert_rounded(out, exact, dtype)
    torch.testing.assert_close(lse, exact_lse.float())


def short_problem(dims, dtype, queries, keys):
    q, k, v, dout = (
        torch.randn(1, rows, 1, dim, device="cuda").to(dtype)
        for rows, dim in ((queries, dims[0]), (keys, dims[0]), (keys, dims[1]), (queries, dims[1]))
    )
    return {"q": q / 4, "k": k, "v": v, "dout": dout}


def exact_gradients(problem):
    return differentiate(reference_attention, **{n: t.double() for n, t in problem.items()})


@in_each_dtype
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
@pytest.mark.parametrize("keys", [3 * 2**18, 3 * 2**21])
def test_gradients_over_many_keys(keys, dims, deterministic, dtype):
    problem = short_problem(dims, dtype, 64, PERIOD)
    problem["dout"] *= 64  # which keeps dk and dv clear of float16's smallest numbers
    exact = exact_gradients(problem)
    long = problem | {name: repeated(problem[name], keys) for name in "kv"}
    found = differentiate(**long, deterministic=deterministic)
    assert_rounded(found["dq"], exact["dq"], dtype, places=2)
    for name in ("dk", "dv"):
        assert_rounded(found[name][:, -PERIOD:], exact[name] * PERIOD / keys, dtype, places=2)


@in_each_dtype
@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
@pytest.mark.parametrize("keys", [64, 2048])
def test_gradients_over_many_queries(keys, dims, dtype):
    queries = 2**22
    problem = short_problem(dims, dtype, PERIOD, keys)
    problem["dout"] /= 64
    exact = exact_gradients(problem)
    long = problem | {name: repeated(problem[name], queries) for name in ("q", "dout")}
    found = differentiate(**long)
    for name in ("dk", "dv"):
        assert_rounded(found[name], exact[name] * queries / PERIOD, dtype, places=2)
