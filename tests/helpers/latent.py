"""Arguments of mla_decode, and the accuracy that it owes."""

import math

import pytest
import torch

import truetile as tt
from serving import TorchMachine, capture
from support import check_lse, largest_error
from truetile.testing.mla import DEEPSEEK_SCALE, MlaCase

# A shape for each GPU kernel, as the `device` fixture and the options of mla_problem.
GPU_FAMILIES = {
    "few": ("cuda", {"heads": 16}),
    "few-causal": ("cuda", {"heads": 20, "queries": 2}),
    "many": ("cuda", {"heads": 136}),
    "cluster": ("cuda-2cta", {"heads": 36, "queries": 2}),
    "fp8": ("cuda", {"heads": 5, "fp8_scales": "float"}),
    "fp8-many": ("cuda", {"heads": 36, "queries": 2, "fp8_scales": "tensor"}),
}
_ON_GPU = [
    pytest.param(*each, id=name, marks=pytest.mark.gpu) for name, each in GPU_FAMILIES.items()
]
_ON_CPU = [
    pytest.param("cpu", {"heads": 3, "queries": 2}, id="cpu"),
    pytest.param("cpu", {"heads": 2, "fp8_scales": "tensor"}, id="cpu-fp8"),
]
in_each_gpu_family = pytest.mark.parametrize(("device", "family"), _ON_GPU, indirect=["device"])
in_each_family = pytest.mark.parametrize(
    ("device", "family"), _ON_CPU + _ON_GPU, indirect=["device"]
)
FP8 = torch.float8_e4m3fn
RAGGED = [300, 900, 45, 0, 1, 257]


def mla_problem(device, lengths, *, queries=1, **fields):
    """Requests of these many keys in shuffled pages, with NaN in every other slot."""
    return MlaCase(**fields).decode(lengths, queries).arguments(TorchMachine(device))


def with_rows(device, lengths, rows=(16,), *, page_size=16, dtype=torch.bfloat16):
    """An mla_problem with DeepSeek's scale, where `rows` is (heads,) or (queries, heads)."""
    queries, heads = (1, *rows)[-2:]
    fields = {"page_size": page_size, "dtype": str(dtype).removeprefix("torch.")}
    problem = mla_problem(
        device, lengths, queries=queries, heads=heads, scale=DEEPSEEK_SCALE, **fields
    )
    for name, dim in (("q_nope", 512), ("q_pe", 64)):
        problem[name] = problem[name].view(len(lengths), *rows, dim)
    return problem


def _with_query_axis(tensor):
    return tensor if tensor.ndim == 4 else tensor[:, None]


def by_query(out, lse):
    """The results of mla_decode, both as (requests, queries, heads, ...)."""
    return _with_query_axis(out), lse.mT if out.ndim == 4 else lse[:, None]


def decode(problem, **changes):
    return by_query(*tt.mla_decode(**problem | changes, return_lse=True))


def zero_queries(problem):
    return problem | {name: torch.zeros_like(problem[name]) for name in ("q_nope", "q_pe")}


def only(problem, requests):
    """The batch of these requests."""
    per_request = ("q_nope", "q_pe", "page_table", "kv_lens")
    return problem | {name: problem[name][requests] for name in per_request}


def reference(problem, dtype=torch.float64, causal=True):
    """The textbook formula with each matrix rounded to `dtype`, shaped as by by_query()."""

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
        ahead = q.new_ones(queries, length, dtype=torch.bool).triu(length - queries + 1) & causal
        scores = scores.masked_fill(ahead[:, None], -math.inf)
        lse[request] = scores.logsumexp(-1)
        weights = scores.softmax(-1).masked_fill(ahead[:, None], 0)
        out[request] = rounded(rounded(weights) @ k[:, :512])
    return out, lse


def check_results(problem, out, lse=None, causal=True):
    """At most twice the error of the plain formula in the same dtype, against float64."""
    assert (out.shape, out.dtype) == (problem["q_nope"].shape, problem["q_nope"].dtype)
    exact, exact_lse = reference(problem, causal=causal)
    plain, _ = reference(problem, out.dtype, causal)
    assert largest_error(_with_query_axis(out), exact) <= 2 * largest_error(plain, exact)
    if lse is not None:
        check_lse(by_query(out, lse)[1], exact_lse, problem)


def check_mla(problem):
    results = tt.mla_decode(**problem, return_lse=True)
    check_results(problem, *results)
    return by_query(*results)


def replayed(call, kv_lens):
    """Captures `call` with lengths of at most 1, and replays it with the real ones."""
    real = kv_lens.clone()
    kv_lens.clamp_(max=1)
    graph, results = capture(call)
    kv_lens.copy_(real)
    graph.replay()
    torch.cuda.synchronize()
    return results
