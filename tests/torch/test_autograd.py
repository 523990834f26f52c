"""Backward as a citizen of torch's autograd, and without it."""

import contextvars

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import truetile as tt
from gradients import assert_same, dense_problem, differentiate, packed_problem, truetile_attention
from support import random_qkv, run_python
from truetile._ops.attention import attention_backward, attention_forward


@pytest.fixture(params=["dense", "packed"])
def problem(request, device):
    if request.param == "dense":
        return dense_problem(device)
    return packed_problem(device, [70, 0, 130], unused=(0, 2))


@pytest.mark.parametrize("wanted", ["q", "k", "v", "sinks"])
def test_one_argument_alone_requires_grad(problem, wanted):
    problem["sinks"] = torch.randn(4).to(problem["q"].device)
    expected = differentiate(**problem)[f"d{wanted}"]
    dout, leaf = problem.pop("dout"), problem[wanted].requires_grad_()
    truetile_attention(**problem)[0].backward(dout)
    assert torch.equal(leaf.grad, expected)


def test_a_second_derivative_is_refused(problem):
    dout, q = problem.pop("dout"), problem["q"].requires_grad_()

    def second_derivative():
        (dq,) = torch.autograd.grad(truetile_attention(**problem)[0], q, dout, create_graph=True)
        dq.sum().backward()

    with pytest.raises(tt.Unsupported, match="second derivative"):
        second_derivative()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(problem, reentrant):
    # On a GPU the layer is run again on autograd's thread, which plans without our tt.config.
    expected = contextvars.Context().run(differentiate, **problem)
    dout, qkv = problem.pop("dout"), [problem.pop(name).requires_grad_() for name in "qkv"]

    def layer(q, k, v):
        return truetile_attention(q=q, k=k, v=v, **problem)[0]

    checkpoint(layer, *qkv, use_reentrant=reentrant).backward(dout)
    for name, leaf in zip("qkv", qkv, strict=True):
        torch.testing.assert_close(leaf.grad, expected[f"d{name}"])


def test_a_retained_graph_gives_the_same_gradients_again(problem):
    dout, qkv = problem.pop("dout"), [problem[name].requires_grad_() for name in "qkv"]
    out, _ = truetile_attention(**problem)
    first, second = (torch.autograd.grad(out, qkv, dout, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_one_tensor_as_q_k_and_v(device):
    problem = dense_problem(device, 90, 90, heads=(2, 2))
    x = problem["q"]
    parts = differentiate(**problem | {"k": x, "v": x})
    tt.attention(x.requires_grad_(), x, x).backward(problem["dout"])
    assert torch.equal(x.grad, parts["dq"] + parts["dk"] + parts["dv"])


def test_a_change_to_a_saved_tensor_is_noticed():
    q, k, v = random_qkv("cpu")
    out = tt.attention(q.requires_grad_(), k, v)
    k.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.gpu
def test_the_config_at_forward_governs_backward():
    problem = dense_problem("cuda")
    expected = differentiate(**problem)
    dout, q = problem.pop("dout"), problem["q"].requires_grad_()
    out = tt.attention(**problem)
    # The portable kernels sum in another order. With one thread, backward would see the setting.
    with tt.config(kernels="portable"), torch.autograd.set_multithreading_enabled(False):
        out.backward(dout)
    assert torch.equal(q.grad, expected["dq"])


def test_numpy_arrays_have_a_backward_function():
    problem = dense_problem("cpu", dtype=torch.float16, dlse=True) | {"sinks": torch.randn(4)}
    expected = differentiate(**problem, causal=True)
    saved = {name: expected.pop(name) for name in ("out", "lse")}
    arrays = {name: tensor.numpy() for name, tensor in (problem | saved).items()}
    *_, residual = attention_forward(
        *map(arrays.get, "qkv"), sinks=arrays["sinks"], causal=True, return_residual=True
    )
    found = attention_backward(**arrays, residual=residual, causal=True)
    assert all(type(gradient) is np.ndarray for gradient in found)
    assert_same(dict(zip(expected, map(torch.from_numpy, found), strict=True)), expected)


@pytest.mark.gpu
def test_backward_as_the_first_cuda_work_of_autograds_thread(tmp_path):
    code = """
        import torch, truetile as tt
        q, dout = torch.randn(2, 1, 200, 2, 64).half()
        def gradient(q, dout):
            return torch.autograd.grad(tt.attention(q.requires_grad_(), q, q), q, dout)[0].cpu()
        print(torch.allclose(gradient(q.cuda(), dout.cuda()), gradient(q, dout), atol=2e-2))
    """
    for _ in ("cold cache", "warm cache"):
        assert run_python(code, TRUETILE_CACHE_DIR=tmp_path) == "True"


def test_forward_mode_is_refused(device):
    q, k, v = random_qkv(device)
    with forward_ad.dual_level():
        assert tt.attention(q, k, v).shape == q.shape
        with pytest.raises(tt.Unsupported, match="dual tensor"):
            tt.attention(q, forward_ad.make_dual(k, k), v)


def test_gradients_may_arrive_sparse_or_without_memory(device):
    q, k, v = random_qkv(device)
    out, lse = tt.attention(q.requires_grad_(), k, v, return_lse=True)

    def dq(loss):
        return torch.autograd.grad(loss.sum(), q, retain_graph=True)[0]

    assert (dq(out.sgn()) == 0).all()
    assert (dq(lse.sgn()) == 0).all()
    index = torch.zeros(2, 1, 4, 64, dtype=torch.int64, device=device)
    assert torch.equal(dq(out.gather(1, index, sparse_grad=True)), dq(out.gather(1, index)))
