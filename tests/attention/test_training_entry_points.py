"""What every way into the backward pass owes: an accurate dq, and the same bits on request."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import truetile as tt
import truetile.ops
from gradients import deterministic_algorithms, tied_maxima_error
from programs import Module, half, ints
from truetile._ops.attention import attention_backward, attention_forward
from truetile.compat import flash_attn, flash_attn_cute, flash_attn_interface

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def native(q, k, v):
    return tt.attention(q, k, v, causal=True)


def packed(attend, q, k, v, **keywords):
    batch, length = q.shape[:2]
    offsets = ints(q.device, [length * index for index in range(batch + 1)])
    keywords |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": True}
    rows = [x.flatten(0, 1) for x in (q, k, v)]
    return first(attend(*rows, max_seqlen_q=length, max_seqlen_k=length, **keywords)).view(q.shape)


def first(results):
    return results[0] if isinstance(results, tuple) else results


def registered(q, k, v):
    options = (True, None, None, None, None, False, 0.0, None)
    return torch.ops.truetile.attention(q, k, v, None, None, *options)[0]


def exported(q, k, v):
    """Traced with no gradient in sight."""
    program = torch.export.export(Module(native), (q.detach(), k.detach(), v.detach()))
    return program.module()(q, k, v)


ENTRY_POINTS = {
    "native": native,
    "varlen": partial(packed, tt.varlen_attention),
    "op": registered,
    "compiled": torch.compile(native, fullgraph=True, backend="aot_eager"),
    "exported": exported,
    "checkpointed": partial(checkpoint, native, use_reentrant=False),
    "vmap": lambda *qkv: torch.vmap(native)(*[x[None] for x in qkv])[0],
    "FA2": partial(flash_attn.flash_attn_func, causal=True),
    "FA2 varlen": partial(packed, flash_attn.flash_attn_varlen_func),
    "FA2 qkv": lambda *qkv: flash_attn.flash_attn_qkvpacked_func(torch.stack(qkv, 2), causal=True),
    "FA3": partial(flash_attn_interface.flash_attn_func, causal=True),
    "FA3 varlen": partial(packed, flash_attn_interface.flash_attn_varlen_func),
    "FA4": lambda *qkv: first(flash_attn_cute.flash_attn_func(*qkv, causal=True)),
    "FA4 varlen": partial(packed, flash_attn_cute.flash_attn_varlen_func),
}


def dq_by(attend):
    def dq(q, k, v, dout):
        return torch.autograd.grad(attend(q.requires_grad_(), k, v), q, dout)[0]

    return dq


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_dq_is_accurate_on_tied_maxima(name, where):
    assert tied_maxima_error(dq_by(ENTRY_POINTS[name]), where) < 0.03


@pytest.mark.parametrize("where", DEVICES)
def test_it_is_the_residual_that_makes_it_so(where):
    def dq(q, k, v, dout, keep):
        out, lse, residual = attention_forward(q, k, v, causal=True, return_residual=True)
        assert residual.nbytes == out.numel()
        residual = residual if keep else None
        return attention_backward(q, k, v, out, lse, dout, residual=residual, causal=True)[0]

    assert tied_maxima_error(partial(dq, keep=True), where) < 0.03
    assert tied_maxima_error(partial(dq, keep=False), where) > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("value_dim", [64, 128, 264])
def test_the_residual_of_values_that_are_narrower_than_wide_keys(kernels, value_dim):
    """Half of such a kernel then has few columns to write, or none."""
    q, k = torch.zeros(2, 1, 300, 2, 504, dtype=torch.bfloat16, device="cuda")
    v = torch.rand(1, 300, 2, value_dim, device="cuda").bfloat16()
    with tt.config(kernels=kernels):
        found = attention_forward(q, k, v, return_residual=True)[2]
        expected = attention_forward(q[..., :8], k[..., :8], v[..., :64], return_residual=True)[2]
    assert expected.any()
    assert (found[..., :64] == expected).float().mean() > 0.99


def test_torchs_switch_chooses_the_deterministic_backward():
    q = torch.empty(2, 4096, 8, 128, dtype=torch.bfloat16)

    def kernel(**keywords):
        target = {"arch": "sm_90", "compiler": "12.9"}
        return tt.explain("attention_backward", q, q, q, **target, **keywords).kernel

    with deterministic_algorithms():
        switched = kernel()
    assert switched == kernel(deterministic=True) != kernel()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_torchs_switch_is_read_when_backward_runs(name):
    q, k, v, dout = half("cuda", 4, 2, 4096, 8, 128)

    def gradient():
        # torch refuses to change the switch between a compiled forward and its backward.
        with deterministic_algorithms() if name == "compiled" else nullcontext():
            out = ENTRY_POINTS[name](q.requires_grad_(), k, v)
        with deterministic_algorithms():
            return torch.autograd.grad(out, q, dout)[0]

    runs = [gradient() for _ in range(4)]
    assert all(torch.equal(run, runs[0]) for run in runs[1:])
