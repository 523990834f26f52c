"""Inputs, a plain PyTorch reference, and the accuracy that truetile owes."""

import math
import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import truetile as tt
from truetile.testing.machine import Machine

HALF_DTYPES = [torch.bfloat16, torch.float16]
TUNED_DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "left": {"causal": True, "window": (100, None)},
    "band": {"window": (37, 140)},
}


def inside(tensor, padded_shape, index):
    return tensor.new_full(padded_shape, math.nan)[index].copy_(tensor)


LAYOUTS = {
    "heads first": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "batch inside": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "packed": lambda t: inside(t, (*t.shape[:2], 3, *t.shape[2:]), np.s_[:, :, 1]),
    "misaligned": lambda t: inside(t.flatten(), (t.numel() + 1,), np.s_[1:]).view(t.shape),
    "odd rows": lambda t: inside(t, (*t.shape[:3], t.shape[3] + 3), np.s_[..., :-3]),
    "columns apart": lambda t: t.mT.contiguous().mT,
}


def random_qkv(
    device, queries=150, keys=210, *, batch=2, heads=(4, 2), dims=(64, 64), dtype=torch.bfloat16
):
    shapes = [(queries, heads[0], dims[0]), (keys, heads[1], dims[0]), (keys, heads[1], dims[1])]
    return [torch.randn(batch, *shape).to(device, dtype) for shape in shapes]


def einsum(equation, a, b):
    """Sums in float32 and rounds once, as torch does in 16 bits, but many times faster on a CPU."""
    if a.is_cuda or a.dtype not in HALF_DTYPES:
        return torch.einsum(equation, a, b)
    return torch.einsum(equation, a.float(), b.float()).to(a.dtype)


def plain_attention(
    q,
    k,
    v,
    causal=False,
    window=(None, None),
    scale=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    mask=None,
    bias=None,
    relative_bias=None,
):
    """The textbook formula in the dtype of q."""
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    k, v = (tensor.repeat_interleave(heads // k.shape[2], dim=2) for tensor in (k, v))
    scores = einsum("bqhd,bkhd->bhqk", q, k) * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    positions = torch.arange(queries, device=q.device)[:, None] + keys - queries
    ahead = torch.arange(keys, device=q.device) - positions
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * ahead.abs()).to(q.dtype)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
    if relative_bias is not None:
        scores = scores + relative_bias.to(q.dtype)[:, ahead + keys - 1]
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    left, right = (math.inf if bound in (None, -1) else bound for bound in window)
    scores = scores.masked_fill((-ahead > left) | (ahead > (0 if causal else right)), -math.inf)
    if sinks is not None:
        column = sinks.to(q.dtype)[:, None, None].expand(batch, heads, queries, 1)
        scores = torch.cat([scores, column], dim=-1)
    blind = (scores == -math.inf).all(-1)
    scores = scores.masked_fill(blind[..., None], 0)
    weights = scores.softmax(-1).masked_fill(blind[..., None], 0)[..., :keys]
    lse = scores.logsumexp(-1).masked_fill(blind, -math.inf)
    return einsum("bhqk,bkhd->bqhd", weights, v), lse


def largest_error(actual, exact):
    return (actual.double() - exact).abs().max().item() if exact.numel() else 0


def check_attention(q, k, v, **options):
    """At most twice the error of plain PyTorch in the same dtype, against float64."""
    out = torch.full((*q.shape[:3], v.shape[3]), math.nan, dtype=q.dtype, device=q.device)
    _, lse = tt.attention(q, k, v, **options, return_lse=True, out=out)
    exact, exact_lse = plain_attention(q.double(), k.double(), v.double(), **options)
    plain, _ = plain_attention(q, k, v, **options)
    assert largest_error(out, exact) <= 2 * largest_error(plain, exact)
    check_lse(lse, exact_lse, options)
    return out, lse


def check_lse(lse, exact, options):
    tolerance = 2**-11 if options.get("softcap") else 2e-5  # the GPU's tanh is that accurate
    torch.testing.assert_close(lse, exact.float(), rtol=tolerance, atol=tolerance)


def check_refusal(function, arguments, message, spoil):
    """Replaces the argument with which `message` starts by what `spoil` makes of it."""
    name = re.match(r"\w+", message)[0]
    with pytest.raises(tt.InvalidArgument, match="^" + re.escape(message)):
        function(**arguments | {name: spoil(arguments.get(name))})


def has_sm90(device="cuda"):
    """Whether that family serves, with its clusters, fused backward pass and fast route."""
    return "sm90" in Machine(device).families


def start_python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    return stdout.strip()


def run_python(code, **environment):
    """For what is decided once in a process. Returns what the code prints."""
    return output_of(start_python(code, **environment))
