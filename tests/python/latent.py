"""Arguments of mla_decode, and the accuracy that it owes."""

import math

import pytest
import torch

import truetile as tt
from serving import TorchMachine
from support import check_lse, largest_error
from truetile._mla_case import MlaCase

# A shape for each GPU kernel, as the `device` fixture and the options of mla_problem.
_GPU_FAMILIES = {
    "few": ("cuda", {"heads": 16}),
    "few-causal": ("cuda", {"heads": 20, "queries": 2}),
    "many": ("cuda", {"heads": 136}),
    "cluster": ("cuda-2cta", {"heads": 36, "queries": 2}),
    "fp8": ("cuda", {"heads": 5, "fp8_scales": "float"}),
    "fp8-many": ("cuda", {"heads": 36, "queries": 2, "fp8_scales": "tensor"}),
}
_ON_GPU = [
    pytest.param(*each, id=name, marks=pytest.mark.gpu) for name, each in _GPU_FAMILIES.items()
]
_ON_CPU = [
    pytest.param("cpu", {"heads": 3, "queries": 2}, id="cpu"),
    pytest.param("cpu", {"heads": 2, "fp8_scales": "tensor"}, id="cpu-fp8"),
]
in_each_gpu_family = pytest.mark.parametrize(("device", "family"), _ON_GPU, indirect=["device"])
in_each_family = pytest.mark.parametrize(
    ("device", "family"), _ON_CPU + _ON_GPU, indirect=["device"]
)
RAGGED = [300, 900, 45, 0, 1, 257]


def mla_problem(device, lengths, *, queries=1, **fields):
    """Requests of these many keys in shuffled pages, with NaN in every other slot."""
    return MlaCase(**fields).decode(lengths, queries).arguments(TorchMachine(device))


def _with_query_axis(tensor):
    return tensor if tensor.ndim == 4 else tensor[:, None]


def decode(problem, **changes):
    """Output and LSE, both as (requests, queries, heads, ...)."""
    out, lse = tt.mla_decode(**problem | changes, return_lse=True)
    return _with_query_axis(out), lse.mT if out.ndim == 4 else lse[:, None]


def zero_queries(problem):
    return problem | {name: torch.zeros_like(problem[name]) for name in ("q_nope", "q_pe")}


def only(problem, requests):
    """The batch of these requests."""
    per_request = ("q_nope", "q_pe", "page_table", "kv_lens")
    return problem | {name: problem[name][requests] for name in per_request}


def reference(problem, dtype=torch.float64):
    """The textbook formula with each matrix rounded to `dtype`, shaped as by decode()."""

    def rounded(matrix):
        return matrix.to(dtype).double()

    q = _with_query_axis(torch.cat([problem["q_nope"], problem["q_pe"]], -1)).double()
    cache, kv_scale, queries = problem["kv_cache"], problem.get("kv_scale"), q.shape[1]
    out, lse = q.new_empty(*q.shape[:3], 512), q.new_empty(q.shape[:3])
    for request, length in enumerate(problem["kv_lens"].tolist()):
        pages = problem["page_table"][request, : -(-length // cache.shape[1])].long()
        k = cache.view(torch.uint8)[pages].view(cache.dtype).flatten(0, 1)[:length].double()
        k = k if kv_scale is None else rounded(k * kv_scale)
        scores = rounded(rounded(q[request] @ k.T) * problem["scale"])
        ahead = q.new_ones(queries, length, dtype=torch.bool).triu(length - queries + 1)
        scores = scores.masked_fill(ahead[:, None], -math.inf)
        lse[request] = scores.logsumexp(-1)
        weights = scores.softmax(-1).masked_fill(ahead[:, None], 0)
        out[request] = rounded(rounded(weights) @ k[:, :512])
    return out, lse


def check_mla(problem):
    """At most twice the error of the plain formula in the same dtype, against float64."""
    out, lse = decode(problem)
    (exact, exact_lse), (plain, _) = reference(problem), reference(problem, out.dtype)
    assert largest_error(out, exact) <= 2 * largest_error(plain, exact)
    check_lse(lse, exact_lse, problem)
    return out, lse
