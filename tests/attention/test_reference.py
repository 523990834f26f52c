"""The reference of `truetile verify` agrees with PyTorch's autograd, in NumPy and in torch."""

from dataclasses import replace

import pytest
import torch

from gradients import differentiate, reference_attention
from truetile.testing.accuracy import acceptable
from truetile.testing.arrays import as_torch
from truetile.testing.attention import Case
from truetile.testing.attention_reference import Expectation, whole
from truetile.testing.machine import Machine

DENSE = Case(2, 40, 31, 6, 2, 16, 24, window=(20, 3), softcap=2.0, sinks=True, alibi=True)


@pytest.mark.parametrize("convert", [lambda array: array, as_torch], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    "case", [DENSE, DENSE.pack([9, 0, 30, 2], [20, 3, 12, 0], margin=2)], ids=str
)
def test_reference_agrees_with_autograd(convert, case):
    case, cpu = replace(case, backward=True, dlse=True), Machine("cpu")
    inputs = case.arguments(cpu) | case.arriving_gradients(cpu)
    tensors = {name: as_torch(value) for name, value in inputs.items()}
    wide = {name: tensors[name].double() for name in ("q", "k", "v", "dout", "sinks")}
    results = differentiate(reference_attention, **tensors | wide)
    if convert is not as_torch:
        results = {name: torch.Tensor.numpy(result) for name, result in results.items()}

    inputs = {name: convert(value) for name, value in inputs.items()}
    errors = Expectation(case, whole(case), inputs).errors(results)
    assert errors.keys() == results.keys()
    assert all(error.found < 1e-12 for error in errors.values()), errors


@pytest.mark.parametrize("dim", [64, 256])
def test_the_limit_of_float32_dsinks_passes_truetile_and_not_a_slightly_wrong_gradient(dim):
    case = Case(2, 331, 523, 2, 2, dim, dim, "float32", window=(130, 17), sinks=True)
    case, cpu = replace(case, backward=True, dlse=True), Machine("cpu")
    arguments, arriving = case.arguments(cpu), case.arriving_gradients(cpu)
    results = case.compute(arguments, arriving)
    expectation = Expectation(case, whole(case), arguments | arriving)
    assert acceptable(expectation.errors(results))
    assert not acceptable(expectation.errors(results | {"dsinks": results["dsinks"] * 1.00002}))
