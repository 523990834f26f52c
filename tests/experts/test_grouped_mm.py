import pickle
import re

import pytest
import torch

import truetile as tt
from truetile.testing.accuracy import acceptable
from truetile.testing.experts import GroupedCase, cases, grouped_errors
from truetile.testing.formats import decode
from truetile.testing.machine import Machine

pytestmark = pytest.mark.usefixtures("dirty_memory")


def arguments(device, offsets=(2, 9, 9, 80), rows=83, n=24, k=64, format=None):
    a, b = torch.randn(rows, k), torch.randn(len(offsets) - 1, n, k)
    b = b.to(device, torch.bfloat16)
    return {
        "a": a.to(device, torch.bfloat16),
        "b": b if format is None else tt.quantize(b, format),
        "offsets": torch.tensor(offsets, device=device),
        "bias": torch.randn(len(offsets) - 1, n).to(device),
    }


def check(call):
    errors = grouped_errors(call, tt.grouped_mm(**call))
    assert acceptable(errors), errors


@pytest.mark.parametrize("case", cases(Machine("cpu")), ids=str)
def test_the_conformance_cases(case):
    assert all(outcome.passed for outcome in case.check(Machine("cpu")))


def test_the_reference_notices_the_wrong_expert():
    call = GroupedCase((3, 4), 8, 32).arguments(Machine("cpu"))
    out = tt.grouped_mm(**call | {"b": call["b"][::-1]})
    assert not acceptable(grouped_errors(call, out))


@pytest.mark.parametrize("format", [None, "mxfp4", "fp8_128x128"])
@pytest.mark.parametrize(
    "sizes",
    [{"offsets": (0, 0, 0), "rows": 0}, {"offsets": (4,)}, {"offsets": (7, 7)}, {"n": 0}, {"k": 0}],
    ids=str,
)
def test_empty_sizes(device, format, sizes):
    check(arguments(device, format=format, **sizes))


def test_operands_and_results_may_be_views(device):
    call = arguments(device, n=48, k=128)
    call["a"], call["b"], call["bias"] = (
        call["a"][:, 1:65],
        call["b"][:, ::2, ::2],
        call["bias"][:, ::2],
    )
    call["offsets"] = call["offsets"].repeat_interleave(2)[::2]
    whole = torch.full((83, 27), 5.0, device=device, dtype=torch.float16)
    check(call | {"out": whole[:, 1:25]})
    assert (whole[:, 0] == 5).all()
    assert (whole[:, 25:] == 5).all()


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_nan_stays_in_its_row_and_its_expert(device, format):
    call = arguments(device, format=format)
    call["a"][[0, 8, 82]] = torch.nan
    assert tt.grouped_mm(**call).isnan().any(1).nonzero().flatten().tolist() == [8]


@pytest.mark.parametrize("format", [None, "mxfp4", "fp8_128x128"])
@pytest.mark.parametrize("offsets", [(2, 9, 9, 80), (0, 300, 301, 700)])
def test_gradients(device, format, offsets):
    call = arguments(device, offsets, offsets[-1] + 3, format=format)
    names = ["a", "bias", *([] if format else ["b"])]
    leaves = [call[name].requires_grad_() for name in names]
    out = tt.grouped_mm(**call)
    dout = torch.randn_like(out)
    found = torch.autograd.grad(out, leaves, dout)

    exact = {name: decode(call[name]).detach().requires_grad_() for name in ("a", "b", "bias")}
    loss = 0
    for expert, rows in enumerate(map(slice, offsets, offsets[1:])):
        product = exact["a"][rows] @ exact["b"][expert].T + exact["bias"][expert]
        loss = loss + (product * dout[rows]).sum()
    for ours, wanted in zip(
        found, torch.autograd.grad(loss, [exact[name] for name in names]), strict=True
    ):
        assert (ours - wanted).norm() <= 2**-8 * wanted.norm()
        assert not ours[wanted == 0].any()


def test_a_second_derivative_is_refused():
    call = arguments("cpu")
    a = call["a"].requires_grad_()
    (da,) = torch.autograd.grad(tt.grouped_mm(**call).square().sum(), a, create_graph=True)
    with pytest.raises(tt.Unsupported, match="second derivative"):
        da.sum().backward()


def test_each_expert_may_have_its_own_global_scale(device):
    plain = arguments(device, format="nvfp4")["b"]
    scales = torch.tensor([0.5, 1.0, 4.0], device=device)
    b = tt.BlockScaled(plain.data, plain.scales, "nvfp4", global_scale=scales)
    values = decode(tt.BlockScaled(plain.data, plain.scales, "nvfp4")) * scales[:, None, None]
    stored = tt.BlockScaled.from_state_dict(b.state_dict())
    for each in (b, b.to_swizzled(), b._repacked(), stored, pickle.loads(pickle.dumps(b))):
        assert torch.equal(tt.dequantize(each, "float32").double(), values)
    for index in (2, slice(1, None), (slice(2, 3), slice(8)), (slice(None), 3), slice(0)):
        if index == (slice(None), 3):
            with pytest.raises(tt.InvalidArgument, match="global_scale"):
                b[index]
        else:
            assert torch.equal(tt.dequantize(b[index], "float32").double(), values[index])
    check(arguments(device) | {"b": b})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": torch.tensor([0, 9, 8, 80])}, "offsets[2] is 8"),
        ({"offsets": torch.tensor([0, 9, 9, 84])}, "offsets[3] is 84"),
        ({"offsets": torch.tensor([0, 9, 9])}, "offsets has shape (3,)"),
        ({"offsets": torch.zeros(4)}, "offsets has dtype"),
        ({"a": torch.zeros(83, 32).bfloat16()}, "a has shape (83, 32)"),
        ({"a": torch.zeros(83, 64).half()}, "b has dtype bfloat16"),
        ({"b": torch.zeros(24, 64).bfloat16()}, "b has shape (24, 64)"),
        ({"b": torch.zeros(3, 20, 64).bfloat16()}, "a multiple of 8 rows"),
        ({"bias": torch.zeros(24)}, "bias has shape (24,)"),
        ({"out": torch.zeros(24, 83).T}, "out has strides"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(tt.InvalidArgument, match=re.escape(message)):
        tt.grouped_mm(**arguments("cpu") | change)


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [-1, 2, 84, 2**31, -(2**40)])
def test_a_bad_offset_gives_nan_for_the_rows_concerned(bad):
    call = arguments("cuda", (0, 5, 9, 40, 60, 83))
    right = tt.grouped_mm(**call)
    call["offsets"][3] = bad
    out = tt.grouped_mm(**call)
    assert out[9:60].isnan().all()
    assert torch.equal(out[60:], right[60:])
