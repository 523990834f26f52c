"""Equal terms round the same way at every addition, so their errors grow with the length."""

import math

import pytest
import torch

import truetile as tt
from gradients import differentiate

LENGTH = 2**20
VALUE = torch.tensor(1.3).item()
ROUNDING = 2e-6  # of a part of a sum, whatever the length


def filled(value, rows, heads=1):
    return torch.full((1, 1, 1, 8), float(value)).expand(1, rows, heads, 8)


def assert_near(found, expected):
    assert (found.double() / expected - 1).abs().max() < ROUNDING


def test_forward_over_keys():
    assert_near(tt.attention(filled(0, 1), filled(0, LENGTH), filled(VALUE, LENGTH)), VALUE)


def test_a_maximum_that_rises_too_slowly_for_float32():
    scores = torch.linspace(0, 3e-4, LENGTH)
    k = torch.nn.functional.pad(scores.view(1, -1, 1, 1), (0, 7))
    v = (torch.arange(LENGTH) < LENGTH // 2).float().view(1, -1, 1, 1).expand_as(k)
    out, lse = tt.attention(filled(1, 1), k, v, scale=1, return_lse=True)
    assert_near(out, scores.double().softmax(0)[: LENGTH // 2].sum())
    assert_near(lse, scores.double().logsumexp(0))


def test_backward_over_keys():
    """With no dout, dq is dlse times the mean of the keys."""
    zero, keys = filled(0, 1), filled(VALUE, LENGTH)
    found = differentiate(q=zero, k=keys, v=keys, dout=zero, dlse=torch.ones(1, 1, 1), scale=1)
    assert_near(found["dq"], VALUE)


@pytest.mark.parametrize("heads", [1, 1024])
def test_backward_over_queries_and_heads(heads):
    rows = filled(VALUE, LENGTH // heads, heads)
    sinks = torch.zeros(heads)  # which take half of the weight
    found = differentiate(q=rows, k=filled(0, 1), v=filled(1, 1), dout=rows, sinks=sinks, scale=1)
    assert_near(found["dv"], LENGTH * VALUE / 2)
    assert_near(found["dk"], LENGTH * 2 * VALUE**2)
    assert_near(found["dsinks"], -LENGTH // heads * 2 * VALUE)


def test_merging_many_parts():
    parts = 3000
    out, lse = tt.merge_attention([filled(VALUE, 1)] * parts, [torch.zeros(1, 1, 1)] * parts)
    assert_near(out, VALUE)
    assert_near(lse, math.log(parts))


def test_a_product():
    a = torch.full((1, 4 * LENGTH), 1.3, dtype=torch.float16)
    b = tt.quantize(torch.full_like(a, 1.25), "mxfp8")
    assert_near(tt.scaled_mm(a, b, out_dtype=torch.float32), a.double().sum() * 1.25)
