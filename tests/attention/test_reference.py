"""The reference of `truetile verify` agrees with PyTorch's autograd, in NumPy and in torch."""

from dataclasses import replace

import pytest
import torch

from gradients import differentiate, reference_attention
from truetile.testing.case import Case
from truetile.testing.conformance import parts
from truetile.testing.conformance.accuracy import Expectation
from truetile.testing.machine import Machine, as_torch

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
    errors = Expectation(case, parts.whole(case), inputs).errors(results)
    assert errors.keys() == results.keys()
    assert all(error.found < 1e-12 for error in errors.values()), errors
