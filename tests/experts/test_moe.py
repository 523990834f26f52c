import re

import pytest
import torch

import truetile as tt
from truetile.testing.accuracy import acceptable
from truetile.testing.experts import activated, moe_errors

pytestmark = pytest.mark.usefixtures("dirty_memory")


def arguments(device, tokens=21, experts=5, choices=3, width=64, inner=32, format=None):
    def weights(*shape):
        values = (torch.randn(experts, *shape) / 6).to(device, torch.bfloat16)
        return values if format is None else tt.quantize(values, format)

    return {
        "x": torch.randn(tokens, width).to(device, torch.bfloat16),
        "up": weights(2 * inner, width),
        "down": weights(width, inner),
        "expert_ids": torch.randint(-1, experts, (tokens, choices)).to(device),
        "expert_weights": torch.rand(tokens, choices).to(device),
        "down_bias": torch.randn(experts, width).to(device),
    }


def check(call):
    errors = moe_errors(call, tt.moe(**call))
    assert acceptable(errors), errors


def test_the_reference_has_torchs_activations():
    features = 5 * torch.randn(9, 16, dtype=torch.float64)
    gate, up = features.chunk(2, -1)
    torch.testing.assert_close(activated(features, "swiglu"), torch.nn.functional.silu(gate) * up)
    gelu = torch.nn.functional.gelu(gate, approximate="tanh")
    torch.testing.assert_close(activated(features, "geglu"), gelu * up)


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("empty", ["tokens", "experts", "choices", "width", "inner"])
def test_empty_sizes(device, format, empty):
    check(arguments(device, format=format, **{empty: 0}) | {"activation_format": format})


def test_arguments_may_be_views(device):
    call = arguments(device)
    for name in ("x", "expert_ids", "expert_weights", "down_bias"):
        call[name] = call[name].T.contiguous().T
    check(call | {"out": torch.zeros(21, 67, device=device, dtype=torch.bfloat16)[:, 1:65]})


def test_a_token_does_not_depend_on_the_others(device):
    call = arguments(device, tokens=1000, format="mxfp4")
    right = tt.moe(**call)
    call["x"][1::2] = torch.nan
    call["expert_ids"][1::2] = 0
    call["expert_weights"][call["expert_ids"] == -1] = torch.nan
    assert torch.equal(tt.moe(**call)[::2], right[::2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"expert_ids": torch.full((21, 3), 5)}, "expert_ids[0, 0] is 5; -1 to 4"),
        ({"expert_ids": torch.full((21, 3), -2)}, "expert_ids[0, 0] is -2"),
        ({"expert_ids": torch.zeros(20, 3).int()}, "expert_ids has shape (20, 3)"),
        ({"expert_weights": torch.zeros(21, 2)}, "expert_weights has shape (21, 2)"),
        ({"up": torch.zeros(5, 64, 32).bfloat16()}, "up has shape (5, 64, 32)"),
        ({"down": torch.zeros(5, 32, 64).bfloat16()}, "down has shape (5, 32, 64)"),
        ({"up_bias": torch.zeros(5, 32)}, "up_bias has shape (5, 32)"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"activation_format": "int8"}, "activation_format is 'int8'"),
        ({"activation_format": "fp8_128x128"}, "activation_format is fp8_128x128"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(tt.InvalidArgument, match=re.escape(message)):
        tt.moe(**arguments("cpu") | change)


def test_a_gradient_is_refused():
    call = arguments("cpu")
    call["expert_weights"].requires_grad_()
    with pytest.raises(tt.Unsupported, match="moe has no derivative"):
        tt.moe(**call)


def test_scratch_is_linear_in_the_choices():
    def scratch(tokens):
        return tt.explain(tt.moe, **arguments("cpu", tokens), arch="sm_90").scratch_bytes

    assert 0 < scratch(8000) <= 8.1 * scratch(1000)


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [-2, 5, 2**32])
def test_a_bad_id_gives_nan_for_its_token_alone(bad):
    call = arguments("cuda")
    right = tt.moe(**call)
    call["expert_ids"][0, 1] = bad
    out = tt.moe(**call)
    assert out[0].isnan().all()
    assert torch.equal(out[1:], right[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [21, 2000])
def test_a_graph_follows_new_routes(tokens):
    call = arguments("cuda", tokens, format="mxfp4")
    tt.moe(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tt.moe(**call)
    for _ in range(2):
        call["expert_ids"].random_(-1, 5)
        graph.replay()
        assert torch.equal(out, tt.moe(**call))
