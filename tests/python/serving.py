"""Arguments of paged_attention, and the accuracy that it owes."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import truetile as tt
from support import check_lse, largest_error, plain_attention
from truetile._machine import Machine, as_torch
from truetile._paged_case import PagedCase

# No paged kernel has a 2-CTA variant.
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
in_each_cache_dtype = pytest.mark.parametrize("fp8_scales", [None, "heads"], ids=["16-bit", "fp8"])
SCORE_OPTIONS = ("causal", "window", "scale", "softcap", "sinks", "alibi_slopes")
# As (queries, keys): a chunk of a prefill, a decode, a prefill, padding, and a speculative step.
MIXED = [(70, 300), (1, 900), (45, 45), (0, 0), (4, 257)]


class TorchMachine(Machine):
    def place(self, array):
        return as_torch(array).to(self.device)

    def randn(self, shape, dtype, seed):
        return torch.randn(shape, device=self.device).to(getattr(torch, dtype))


def paged_problem(device, requests, *, heads=(8, 2), dims=(64, 64), margin=0, **fields):
    """Requests of (queries, keys) in shuffled pages, with NaN in every other slot."""
    case = replace(PagedCase(1, 0, 0, *heads, *dims), **fields).serve(requests, margin)
    return case.arguments(TorchMachine(device))


def attend(problem, **changes):
    """Output and LSE, both with the packed rows first."""
    out, lse = tt.paged_attention(**problem | changes, return_lse=True)
    return out.flatten(0, -3), lse.mT.flatten(0, -2)


def same_bits(results, expected):
    return all(torch.equal(a, b) for a, b in zip(results, expected, strict=True))


def query_rows(problem):
    """The packed rows of each request."""
    if problem["cu_seqlens_q"] is not None:
        return [slice(*ends) for ends in pairwise(problem["cu_seqlens_q"].tolist())]
    requests, queries = problem["q"].shape[:2]
    return [slice(index * queries, (index + 1) * queries) for index in range(requests)]


def places(problem, request, positions):
    """An index into the caches."""
    page_size = problem["k_cache"].shape[1]
    positions = torch.arange(positions.start, positions.stop, device=problem["q"].device)
    return problem["page_table"][request, positions // page_size].long(), positions % page_size


def overwrite(cache, index, values):
    cache.copy_(cache.float().index_put(index, torch.as_tensor(values).to(cache.device).float()))


def reference(problem, dtype):
    """Plain attention on each request's own keys, in the shape that attend() gives."""
    q = problem["q"].flatten(0, -3).to(dtype)
    caches = []
    for name in "kv":
        scale = problem[f"{name}_scale"] if problem[f"{name}_scale"] is not None else 1
        scale = torch.as_tensor(scale, device=q.device).reshape(-1, 1)
        caches.append((problem[f"{name}_cache"].double() * scale).to(dtype))
    out = q.new_zeros(*q.shape[:2], caches[1].shape[-1])
    lse = q.new_full(q.shape[:2], -math.inf)
    options = {name: problem[name] for name in SCORE_OPTIONS}
    for request, rows in enumerate(query_rows(problem)):
        index = places(problem, request, range(problem["kv_lens"][request]))
        if (slopes := problem["alibi_slopes"]) is not None and slopes.ndim == 2:
            options["alibi_slopes"] = slopes[request]
        found = plain_attention(q[None, rows], *(cache[index][None] for cache in caches), **options)
        out[rows], lse[rows] = found[0][0], found[1][0].T
    return out, lse


def check_paged(problem):
    """At most twice the error of plain PyTorch in the same dtype, against float64."""
    out, lse = attend(problem)
    exact, exact_lse = reference(problem, torch.float64)
    plain, _ = reference(problem, out.dtype)
    assert largest_error(out, exact) <= 2 * largest_error(plain, exact)
    check_lse(lse, exact_lse, problem)
    return out, lse
