"""Dense and relative biases, and their gradients."""

import math
from itertools import cycle

import pytest
import torch

import truetile as tt
from gradients import assert_same, check_gradients, dense_problem, differentiate
from serving import on_each_device
from support import largest_error, random_qkv
from truetile._ops.attention import attention_backward


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "shape", [(2, 4, 300, 210), (4, 300, 210), (2, 1, 300, 210), (2, 1, 1, 210), (300, 1), ()]
)
def test_a_bias_broadcasts(device, shape, dtype, dirty_memory):
    bias = torch.randn(shape).to(device, dtype)
    found = check_gradients(dense_problem(device, 300, 210, dlse=True), bias=bias, causal=True)
    assert found["dbias"].dtype == dtype


@on_each_device
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_bias_that_a_large_batch_shares(device, dtype, dims, dirty_memory):
    problem = dense_problem(device, 140, 264, batch=7, dims=dims, dlse=True)
    check_gradients(problem, bias=torch.randn(4, 140, 264).to(device, dtype))


@on_each_device
@pytest.mark.parametrize("name", ["bias", "relative_bias"])
@pytest.mark.parametrize("dim", [64, 128])
def test_long_rows(device, name, dim):
    problem = dense_problem(device, 200, 1700, batch=1, heads=(2, 1), dims=(dim, dim))
    bias = 3 * torch.randn((2, 200, 1700) if name == "bias" else (2, 1899), device=device)
    check_gradients(problem, **{name: bias}, mask=torch.rand(200, 1700, device=device) < 0.9)


@on_each_device
@pytest.mark.parametrize(("heads", "queries", "keys"), [(4, 300, 210), (1, 1, 130), (4, 70, 1)])
def test_a_relative_bias(device, heads, queries, keys, dirty_memory):
    table = torch.randn(queries + keys - 1, heads, device=device).T
    check_gradients(dense_problem(device, queries, keys, dlse=True), relative_bias=table)


@on_each_device
def test_biases_come_after_softcap_and_repeat_their_bits(device):
    problem = dense_problem(device, dtype=torch.float16) | {
        "bias": torch.randn(210, 150, 4, device=device).permute(2, 1, 0),
        "relative_bias": torch.randn(4, 359, device=device),
        "mask": torch.rand(150, 210, device=device) < 0.7,
        "alibi_slopes": torch.rand(4, device=device) / 16,
        "softcap": 2.0,
        "deterministic": True,
    }
    assert_same(check_gradients(problem), differentiate(**problem))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("keys", [208, 210])
@pytest.mark.parametrize("lowest", [-math.inf, torch.finfo(torch.bfloat16).min, -1e9])
def test_a_very_low_bias_hides_its_key_beside_others(device, lowest, keys, dtype):
    visible = torch.rand(150, keys, device=device) < 0.5
    visible[7] = lowest > -math.inf
    problem = dense_problem(device, 150, keys) | {"deterministic": True}
    bias = torch.where(visible, 0, lowest).to(dtype)
    found = differentiate(**problem, bias=bias)
    assert not found["dbias"][~visible].any()
    assert_same(found, differentiate(**problem, bias=torch.zeros_like(bias), mask=visible))


def assert_alike(found, expected, levels):
    """As if each row had never been shifted by its level."""
    torch.testing.assert_close(found.pop("lse"), expected.pop("lse") + levels, atol=1e-4, rtol=1e-6)
    for name, result in expected.items():
        assert largest_error(found[name], result.double()) <= result.abs().max() / 100, name


HUGE = [-1e4, -1e7, -1e9, torch.finfo(torch.bfloat16).min, 1e9]
ROUTES = {
    "plain": {},
    "causal": {"causal": True},
    "dropout": {"dropout_p": 0.2},
    "softcap": {"softcap": 5.0},
    "relative": {"relative_bias": torch.linspace(-2, 2, 509)[None]},
}


@on_each_device
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("huge", "dtype"), list(zip(HUGE, cycle([torch.float32, torch.bfloat16]))))
def test_rows_that_see_only_huge_biases(device, huge, dtype, route, dim, dirty_memory):
    """A mask hides keys that have a higher bias, and others lie far below the row's highest."""
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in ROUTES[route].items()}
    problem = dense_problem(device, 300, 210, dims=(dim, dim), dlse=True) | options
    problem["mask"] = torch.rand(300, 210, device=device) < 0.8
    problem["mask"][:, 0] = True
    levels = torch.where(torch.rand(2, 1, 300, 1, device=device) < 0.3, huge, 0).to(dtype)
    lower = (torch.arange(210, device=device) % 3 == 1) & (levels != 0)
    bias = torch.where(lower, levels - levels.abs() / 2, levels).where(problem["mask"], 0)
    unshifted = torch.where(lower, -math.inf, 0).to(dtype)

    def run(bias):
        torch.manual_seed(0)
        return differentiate(**problem, bias=bias)

    found, expected = run(bias), run(unshifted)
    assert_alike(found, expected, levels[..., 0].float())


@on_each_device
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("huge", [1e6, 1e9, torch.finfo(torch.float32).max])
def test_keys_that_share_a_huge_positive_bias(device, huge, route, dim, dirty_memory):
    """Beside them lie plain biases, and a smaller huge one."""
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in ROUTES[route].items()}
    problem = dense_problem(device, 300, 210, dims=(dim, dim), dlse=True) | options
    forced = (torch.arange(300, device=device) >= 150)[:, None] & (torch.rand(300, 1) < 0.3).to(
        device
    )
    chosen = torch.zeros(210, dtype=torch.bool, device=device)
    chosen[17:60:8] = True
    bias = torch.where(forced & chosen, huge, 0.0)
    bias[:, 2:3] = forced * huge / 2

    def run(bias):
        torch.manual_seed(0)
        return differentiate(**problem, bias=bias)

    expected = run(torch.where(forced & ~chosen, -math.inf, 0))
    out = tt.attention(*(problem[name] for name in "qkv"), bias=bias, **options)  # with no LSE
    assert route == "dropout" or largest_error(out, expected["out"].double()) < 0.03
    assert_alike(run(bias), expected, forced[:, 0] * huge)


@on_each_device
@pytest.mark.parametrize("huge", HUGE)
def test_a_huge_relative_bias_beside_a_plain_dense_one(device, huge):
    problem = dense_problem(device, dlse=True) | {"bias": torch.randn(150, 210, device=device)}
    table = torch.zeros(1, 359, device=device)
    found = differentiate(**problem, relative_bias=table + huge)
    assert_alike(found, differentiate(**problem, relative_bias=table), huge)


@on_each_device
@pytest.mark.parametrize("huge", HUGE[:3] + HUGE[4:])
def test_two_biases_that_are_huge_at_different_keys(device, huge):
    problem = dense_problem(device, dlse=True)
    table = huge * (torch.arange(359, device=device) % 3 == 0)[None]
    diagonals = torch.arange(210, device=device) - torch.arange(150, device=device)[:, None] + 149
    bias = huge - table[0, diagonals]
    found = differentiate(**problem, bias=bias, relative_bias=table)
    assert_alike(found, differentiate(**problem, bias=0 * bias, relative_bias=0 * table), huge)


@on_each_device
@pytest.mark.parametrize("keys", [300, 1700])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("huge", HUGE)
def test_a_huge_relative_bias(device, huge, dim, keys):
    problem = dense_problem(device, 200, keys, batch=1, dims=(dim, dim), dlse=True)
    levels = torch.tensor([0, huge, 0, huge], device=device)[:, None]
    table = torch.zeros(4, 199 + keys, device=device)
    found = differentiate(**problem, relative_bias=table + levels)
    assert_alike(found, differentiate(**problem, relative_bias=table), levels)


@on_each_device
@pytest.mark.parametrize(
    ("level", "sink"), [(-2048, -2046), (4096, 1), (-1e9, 1), (-1e9, -math.inf)]
)
def test_sinks_beside_huge_biases(device, level, sink):
    problem = dense_problem(device)
    sinks, bias = torch.full((4,), float(sink), device=device), torch.zeros(210, device=device)
    found = differentiate(**problem, bias=bias + level, sinks=sinks)
    expected = differentiate(**problem, bias=bias, sinks=sinks - level)
    if sink - level > 1e6:  # the LSE is the sink, which float32 loses beside the level
        expected["lse"], level = torch.zeros_like(found["lse"]), sink
    assert_alike(found, expected, level)


@on_each_device
def test_backward_takes_an_lse_of_more_keys_beside_a_huge_bias(device):
    problem = dense_problem(device, 70, 256)
    dout, bias = problem.pop("dout"), torch.full((256,), -2048.0, device=device)
    whole = differentiate(**problem, dout=dout, bias=bias)
    half = problem | {"k": problem["k"][:, :128], "v": problem["v"][:, :128], "bias": bias[:128]}
    _, _, dv, *_ = attention_backward(**half, out=whole["out"], lse=whole["lse"], dout=dout)
    assert largest_error(dv, whole["dv"][:, :128].double()) <= dv.abs().max() / 100


def test_only_the_wanted_gradient_is_computed():
    q, k, v = random_qkv("cpu")
    biases = {"bias": torch.randn(210), "relative_bias": torch.randn(1, 359)}
    both = differentiate(q=q, k=k, v=v, dout=torch.ones_like(q), **biases)
    for name, bias in biases.items():
        leaf = bias.clone().requires_grad_()
        tt.attention(q, k, v, **biases | {name: leaf}).sum().backward()
        assert torch.equal(leaf.grad, both[f"d{name}"])
    plan = tt.explain("attention_backward", q, k, v, **biases, arch="sm_80")
    assert not any("bias_gradient" in kernel for kernel in plan.helpers)


def test_function_transforms():
    q, k, v = random_qkv("cpu", 9, 11, dtype=torch.float32)
    biases, mask = torch.randn(3, 9, 11), torch.rand(9, 11) < 0.8
    found = torch.vmap(torch.func.grad(lambda b: tt.attention(q, k, v, bias=b, mask=mask).sum()))(
        biases
    )
    for bias, gradient in zip(biases, found, strict=True):
        expected = differentiate(q=q, k=k, v=v, dout=torch.ones_like(q), bias=bias, mask=mask)
        assert torch.equal(gradient, expected["dbias"])


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("bias", torch.ones(2, 150, 210), r"shape \(2, 150, 210\).*= \(2, 4, 150, 210\)"),
        ("bias", torch.ones(1, 1, 1, 1, 1), r"shape \(1, 1, 1, 1, 1\)"),
        ("bias", torch.ones(210, dtype=torch.bool), "dtype torch.bool"),
        ("bias", torch.ones(210, dtype=torch.float64), "dtype torch.float64"),
        ("relative_bias", torch.ones(4, 360), r"shape \(4, 360\).*= \(4, 359\)"),
        ("relative_bias", torch.ones(359), r"shape \(359,\)"),
    ],
)
def test_refusals(name, tensor, message):
    with pytest.raises(tt.InvalidArgument, match=f"^{name} has {message}"):
        tt.attention(*random_qkv("cpu"), **{name: tensor})


def test_out_may_not_overlap_a_bias():
    q, k, v = random_qkv("cpu", 8, 8, dims=(8, 8))
    out = torch.zeros_like(q)
    with pytest.raises(tt.InvalidArgument, match=r"^out overlaps the memory of bias"):
        tt.attention(q, k, v, bias=out.transpose(1, 2), out=out)
