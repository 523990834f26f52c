"""Arguments of sparse_attention and select_keys, and what they owe."""

import math

import pytest
import torch

import truetile as tt
from serving import TorchMachine
from truetile.testing.accuracy import acceptable
from truetile.testing.indexer import IndexerCase
from truetile.testing.sparse import V4, V32, SparseCase, errors_of

CACHES = {
    "bfloat16": {},
    "float16-512": {"dtype": "float16", "dim": 512},
    V32: {"cache_format": V32},
    V4: {"cache_format": V4, "dim": 512},
}
in_each_cache = pytest.mark.parametrize("cache", CACHES.values(), ids=CACHES)
FP8 = torch.float8_e4m3fn


def sparse_problem(device, **fields):
    """By default its lists have repeats and -1, the third is empty, and slot 0 is NaN."""
    return SparseCase(**fields).arguments(TorchMachine(device))


def attend(problem, **changes):
    """The output and the LSE, both with the queries first."""
    out, lse = tt.sparse_attention(**problem | changes, return_lse=True)
    return out, lse.T


def check_sparse(problem, **changes):
    out, lse = attend(problem, **changes)
    errors = errors_of(problem | changes, out, lse.T)
    assert acceptable(errors), errors
    return out, lse


def indexer_problem(device, requests, **fields):
    """Requests of (queries, keys), whose scores are exact and often equal."""
    fields = {"heads": 4, "dim": 32, "top_k": 20} | fields
    return IndexerCase(tuple(requests), **fields).arguments(TorchMachine(device))


def with_scores(device, scores):
    """A query of one head that gives its request's keys these scores, by way of their scales."""
    unit = torch.zeros(16, device=device).index_fill_(0, torch.tensor(0, device=device), 1)
    scores = torch.as_tensor(scores, dtype=torch.float32).to(device)
    return {
        "q": unit.to(FP8)[None, None],
        "weights": torch.ones(1, 1, device=device),
        "k_cache": unit.repeat(1, len(scores), 1).to(FP8),
        "k_scales": scores[None],
    }


def best_of(scores, top_k):
    """The keys that stay, in their own order."""
    ranked = sorted(
        range(len(scores)),
        key=lambda key: (0, 0, key) if math.isnan(scores[key]) else (1, -scores[key], key),
    )
    return sorted(ranked[:top_k]) + [-1] * (top_k - len(scores))
