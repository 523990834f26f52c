"""MXFP4 experts on FP8 tensor cores, which must hand the call to the exact kernel where they
would lose something."""

import pytest
import torch

import truetile as tt
from support import has_sm90
from truetile.testing.accuracy import acceptable
from truetile.testing.experts import grouped_errors

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("dirty_memory")]


@pytest.fixture
def operands():
    if not has_sm90():
        pytest.skip("only the sm90 family has the fast route")
    return torch.randn(700, 448, device="cuda"), torch.randn(3, 200, 448, device="cuda") / 64


def is_served_fast(a, b):
    """The result must be right either way."""
    call = {
        "a": tt.quantize(a, "mxfp8"),
        "b": tt.quantize(b, "mxfp4").prepare(),
        "offsets": torch.tensor([0, 280, 281, 700], device="cuda"),
        "out_dtype": torch.float32,
    }
    assert "folding" in str(tt.explain(tt.grouped_mm, **call, fast=True))
    out = tt.grouped_mm(**call, fast=True)
    assert acceptable(grouped_errors(call | {"fast": True}, out))
    return not torch.equal(out, tt.grouped_mm(**call))


def test_blocks_of_zeros_and_shallow_blocks_are_folded(operands):
    a, b = operands
    b[:, :, 32:64] = 0
    b[:, :, 64:96] /= 2**9
    assert is_served_fast(a, b)


@pytest.mark.parametrize("place", [(0, 0, 0), (1, 77, 160), (2, 199, 416)], ids=str)
def test_one_deep_block_of_weights_is_noticed(operands, place):
    (a, b), (expert, feature, column) = operands, place
    b[expert, feature, column : column + 32] /= 2**14
    assert not is_served_fast(a, b)


@pytest.mark.parametrize("factor", [2**-14, 2**14])
def test_steep_activations_are_noticed(operands, factor):
    a, b = operands
    a[650, 32:64] *= factor
    assert not is_served_fast(a, b)


@pytest.mark.parametrize(("of_a", "of_b"), [(2**40, 2**-115), (2**-35, 2**-60), (2**40, 2**7)])
def test_extreme_scales(operands, of_a, of_b):
    a, b = operands
    assert is_served_fast(a * of_a, b * of_b)
