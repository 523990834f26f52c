"""Arguments of paged_attention, the accuracy that it owes, and checks that mla_decode shares."""

import json
import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import truetile as tt
from support import check_lse, largest_error, plain_attention
from truetile.cli import main
from truetile.testing.arrays import as_torch
from truetile.testing.machine import Machine
from truetile.testing.paged import PagedCase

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
        if problem.get("mask") is not None:
            queries, keys = rows.stop - rows.start, len(index[0])
            visible = torch.nn.functional.pad(
                problem["mask"][rows, :queries], (keys - queries, 0), value=True
            )
            options |= {"causal": False, "mask": visible}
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


def with_entry(problem, name, index, value):
    indices = problem[name].to(torch.int32 if abs(value) < 2**31 else torch.int64, copy=True)
    indices[index] = value
    return problem | {name: indices}


def assert_nan_alone(results, expected, rows, may_be_nan=slice(0)):
    for result, wanted in zip(results, expected, strict=True):
        assert result[rows].isnan().all()
        result[rows] = wanted[rows]
        either = result[may_be_nan]
        either.copy_(wanted[may_be_nan].where(either.isnan(), either))
        assert torch.equal(result, wanted)


def capture(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return graph, results


def check_calls_wait_for_each_other(operation, problem, name):
    """Each output is the next call's argument of that name."""

    def chain(between):
        q = problem[name]
        for _ in range(8):
            between()
            q = operation(**problem | {name: q})
        return q

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)
    assert torch.equal(chain(lambda: None), expected)


def check_streams_share_nothing(call, problems):
    expected = [call(problem) for problem in problems]
    torch.cuda.synchronize()
    results = []
    for problem in problems:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            results.append([call(problem) for _ in range(10)])
    torch.cuda.synchronize()
    for repeats, wanted in zip(results, expected, strict=True):
        assert all(same_bits(found, wanted) for found in repeats)


def bytes_taken(call, problem, keys):
    """By a call on requests of one full page each, which is repeated up to this many keys."""
    table = problem["page_table"].repeat(1, keys // int(problem["kv_lens"][0]))
    longer = problem | {"page_table": table, "kv_lens": torch.full_like(problem["kv_lens"], keys)}
    call(longer)  # a first use checks the kernel, in memory of its own
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call(longer)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def bench(device, folder, *flags):
    assert main(["bench", "--device", device, *flags, "--json", str(folder / "out.json")]) == 0
    (results,) = json.loads((folder / "out.json").read_text())["suites"].values()
    return results
