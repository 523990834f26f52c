"""Forward and backward, dense or packed, through truetile and through plain PyTorch autograd."""

import math
from contextlib import contextmanager
from itertools import accumulate, pairwise

import torch

import truetile as tt
from support import check_lse, largest_error, plain_attention, random_qkv

LEARNED = ("sinks", "bias", "relative_bias")
PER_QUERY = ("q", "out", "dout", "dq")


def dense_problem(device, *lengths, dlse=False, **shape):
    """Keyword arguments for `differentiate`."""
    q, k, v = random_qkv(device, *lengths, **shape)
    problem = {"q": q, "k": k, "v": v, "dout": torch.randn(*q.shape[:3], v.shape[3]).to(q)}
    if dlse:  # as large as the share of dout in a score's gradient
        problem["dlse"] = 8 * torch.randn(q.transpose(1, 2).shape[:3]).to(q).float()
    return problem


def offsets_of(lengths, device, first=0):
    return torch.tensor(list(accumulate(lengths, initial=first)), dtype=torch.int32, device=device)


def packed_problem(device, query_lengths, key_lengths=None, *, unused=(0, 0), **shape):
    """`unused` counts the rows before the first sequence and after the last."""
    sides = {"cu_seqlens_q": query_lengths, "cu_seqlens_k": key_lengths or query_lengths}
    rows = (sum(lengths) + sum(unused) for lengths in sides.values())
    problem = {
        name: each[0] for name, each in dense_problem(device, *rows, batch=1, **shape).items()
    }
    return problem | {name: offsets_of(each, device, unused[0]) for name, each in sides.items()}


def rows_of(name, tensor, queries, keys):
    """The given slices of rows, of a packed argument or result."""
    if name in ("lse", "dlse"):
        return tensor[:, queries]
    return tensor[queries if name in PER_QUERY else keys]


def truetile_attention(**arguments):
    attend = tt.varlen_attention if "cu_seqlens_q" in arguments else tt.attention
    return attend(**arguments, return_lse=True)


def reference_attention(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    for ignored in ("deterministic", "max_seqlen_q", "max_seqlen_k"):
        options.pop(ignored, None)
    if cu_seqlens_q is None:
        return plain_attention(q, k, v, **options)
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    lse = q.new_full((q.shape[1], len(q)), -math.inf)
    slopes = options.get("alibi_slopes")
    bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for index, (queries, keys) in enumerate(bounds):
        queries, keys = slice(*queries), slice(*keys)
        if slopes is not None and slopes.ndim == 2:
            options["alibi_slopes"] = slopes[index]
        found = plain_attention(q[None, queries], k[None, keys], v[None, keys], **options)
        out[queries], lse[:, queries] = (each[0] for each in found)
    return out, lse


def differentiate(attend=truetile_attention, *, dout, dlse=None, **arguments):
    """out, lse and the gradients, by name."""
    leaves = {
        name: arguments[name].detach().requires_grad_()
        for name in ("q", "k", "v", *LEARNED)
        if arguments.get(name) is not None
    }
    out, lse = attend(**arguments | leaves)
    ends, arriving = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse.to(lse)])
    found = torch.autograd.grad(ends, list(leaves.values()), arriving)
    gradients = {f"d{name}": gradient for name, gradient in zip(leaves, found, strict=True)}
    return {"out": out.detach(), "lse": lse.detach(), **gradients}


def _typical_dsinks_error(problem, exact, rounding):
    """In so few sums, plain PyTorch's errors often cancel by luck. What it typically does is to
    round each row's term twice, and independent roundings add in quadrature."""
    shift = problem.get("dlse", 0) - (problem["dout"] * exact["out"]).sum(-1).mT
    terms = (problem["sinks"][:, None] - exact["lse"]).exp().nan_to_num(0, posinf=0) * shift
    return 2 * rounding * terms.movedim(-2, 0).flatten(1).norm(dim=1).max().item()


def check_gradients(problem, **options):
    """At most twice the error of plain PyTorch in the same dtype, against float64."""
    problem = problem | options
    ours = differentiate(**problem)
    plain = differentiate(reference_attention, **problem)
    wide = {name: problem[name].double() for name in ("q", "k", "v", "dout")}
    wide |= {name: problem[name].double() for name in LEARNED if problem.get(name) is not None}
    exact = differentiate(reference_attention, **problem | wide)

    check_lse(ours["lse"], exact["lse"], problem)
    rounding = torch.finfo(problem["q"].dtype).eps / 2
    for name in sorted(exact.keys() - {"lse"}):
        # Plain PyTorch may happen to be exact. With one key to a query, dq and dk are 0, but only
        # because terms of about 1 cancel.
        floor = (
            0 if name == "out" else rounding * (largest_error(0 * exact[name], exact[name]) or 1)
        )
        if name == "dsinks":
            floor = max(floor, 2 * _typical_dsinks_error(problem, exact, rounding))
        limit = max(2 * largest_error(plain[name], exact[name]), floor)
        assert ours[name].shape == exact[name].shape, name
        assert largest_error(ours[name], exact[name]) <= limit, name
    return ours


def tied_maxima_error(find_dq, device):
    """The relative error of `find_dq(q, k, v, dout)`, which is causal.

    Two keys share each row's weight, and the values have a large common part. dP - delta then
    cancels, and a delta from the rounded output leaves dq 25% off.
    """
    q, k, v, dout = torch.randn(4, 1, 1024, 4, 64)
    k[:, :2] = 1.2
    q, k, v, dout = (x.to(device, torch.bfloat16) for x in (q + 1, k, 0.3 * v - 2.4, dout))
    wide = {"q": q.double(), "k": k.double(), "v": v.double(), "dout": dout.double()}
    exact = differentiate(reference_attention, **wide, causal=True)["dq"]
    return ((find_dq(q, k, v, dout) - exact).norm() / exact.norm()).item()


@contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_same(results, expected, atomic_dq=False):
    """The same bits. Adding dq in another order may change its final rounding."""
    assert results.keys() == expected.keys()
    for name, result in results.items():
        if name == "dq" and atomic_dq:
            torch.testing.assert_close(
                result, expected[name], rtol=torch.finfo(result.dtype).eps, atol=1e-6
            )
        else:
            assert torch.equal(result, expected[name]), name


def explain_backward(problem, **options):
    arguments = {name: value for name, value in problem.items() if name not in ("dout", "dlse")}
    packed = "cu_seqlens_q" in problem
    return tt.explain(f"{'varlen_' if packed else ''}attention_backward", **arguments, **options)
