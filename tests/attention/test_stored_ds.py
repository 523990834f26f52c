"""Above dim 128, Hopper's dKdV kernel may store dS for the dQ kernel."""

import math

import pytest
import torch

import truetile as tt
from gradients import check_gradients, dense_problem, differentiate, explain_backward
from support import HALF_DTYPES

pytestmark = pytest.mark.usefixtures("dirty_memory")


def plan_of(batch, queries, keys, heads=(16, 16), dim=192, **options):
    def rows(length, count):
        return torch.empty(dim, dtype=torch.bfloat16).expand(batch, length, count, dim)

    q, k = rows(queries, heads[0]), rows(keys, heads[1])
    return tt.explain("attention_backward", q, k, k, arch="sm_90", **options), q.numel() * 2


def stores(plan):
    return any("dq_from_ds" in helper for helper in plan.helpers)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (1024, 0)}], ids=str)
@pytest.mark.parametrize(("batch", "length"), [(16, 1024), (4, 4096), (1, 16384), (300, 4096)])
def test_scratch_is_bounded_by_the_queries(batch, length, options):
    plan, query_bytes = plan_of(batch, length, length, **options)
    statistics = 8 * (batch * length * 16 + 1)
    assert stores(plan)
    assert plan.scratch_bytes <= min(6 * query_bytes, 520 * 2**20) + statistics
    assert plan.kernel not in plan.helpers


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 65536, 65536), {}),  # one head's would not fit
        ((1, 256, 256), {}),  # the two kernels run side by side
        ((16, 1021, 1024), {"causal": True}),  # its blocks would start anywhere
        ((16, 1024, 2048), {"window": (512, 0)}),  # no query sees the first keys
        ((16, 1024, 1024), {"dim": 128}),
        ((16, 1024, 1024), {"dropout_p": 0.1}),
    ],
    ids=str,
)
def test_other_calls_recompute_it(shape, options):
    assert not stores(plan_of(*shape, **options)[0])


def require_stored(problem, **options):
    plan = explain_backward(problem, **options)
    if not plan.kernel.startswith("sm90"):
        pytest.skip("only Hopper's kernels store dS")
    assert stores(plan)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("dims", [(192, 128), (136, 184), (256, 256), (512, 512)], ids=str)
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((301, 301), {"causal": True, "softcap": 20.0}),
        ((77, 333), {}),
        ((397, 277), {"causal": True}),
        ((197, 325), {"causal": True}),
        ((421, 421), {"window": (100, 16)}),
        ((421, 421), {"window": (0, 0)}),
    ],
    ids=str,
)
def test_gradients(lengths, options, dims, dtype):
    shape = {"batch": 21, "heads": (32, 16), "dims": dims, "dtype": dtype}
    problem = dense_problem("cuda", *lengths, **shape, dlse=True)
    require_stored(problem, **options)
    check_gradients(problem, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("two_cta", ["off", "on"])
@pytest.mark.parametrize("causal", [False, True])
def test_rounds_give_the_recomputed_gradients_and_keep_a_nan_in_its_head(causal, two_cta):
    problem = dense_problem("cuda", 4100, 4100, batch=3, heads=(7, 7), dims=(192, 192))
    problem["v"][0, 9, 2] = math.nan
    with tt.config(two_cta=two_cta):
        require_stored(problem, causal=causal)
        found, again = (differentiate(**problem, causal=causal) for _ in range(2))
        with tt.config(batch_invariant=True):
            expected = differentiate(**problem, causal=causal)
    for name in ("dq", "dk", "dv"):
        for results in (found, again, expected):
            results[name][0, :, 2] = 0
        assert torch.equal(found[name], again[name])
        torch.testing.assert_close(found[name], expected[name], rtol=2**-7, atol=1e-3)
