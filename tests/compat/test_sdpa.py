import inspect

import pytest
import torch
from torch.nn import attention, functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode

import truetile as tt
from serving import on_each_device
from support import largest_error
from truetile.compat.sdpa import scaled_dot_product_attention as sdpa

torch_sdpa = functional.scaled_dot_product_attention
BASE = {"query": (2, 4, 30, 16), "key": (2, 4, 50, 16), "value": (2, 4, 50, 16)}
GROUPED = {"key": (2, 2, 50, 16), "value": (2, 2, 50, 16), "enable_gqa": True}
CALLS = [
    {},
    {"is_causal": True},
    {"is_causal": True, "query": (2, 4, 70, 16), "scale": 0.1},
    {"attn_mask": (30, 50)},
    {"attn_mask": (2, 1, 1, 50), **GROUPED},
    GROUPED | {"value": (2, 1, 50, 16)},
    {"key": (1, 1, 50, 16), "value": (50, 24)},
    {"query": (2, 1, 30, 16)},
    {"query": (30, 12), "key": (50, 12), "value": (50, 5), "attn_mask": (30, 50)},
    {"query": (3, 30, 16), "key": (3, 50, 16), "value": (3, 50, 16), "attn_mask": (3, 1, 50)},
    {"query": (3, 2, 4, 30, 16), "attn_mask": (3, 1, 1, 30, 50)},
]


def results_of(attend, call, dtype):
    leaves = {
        name: value.to(dtype).requires_grad_()
        for name, value in call.items()
        if type(value) is torch.Tensor and value.is_floating_point()
    }
    out = attend(**call | leaves)
    dout = torch.arange(out.numel(), device=out.device).view(out.shape) % 7 - 3
    return out, *torch.autograd.grad((out * dout).sum(), list(leaves.values()))


def check_like_torch(call, dtype):
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        exact = results_of(torch_sdpa, call, torch.float64)
    for ours, wanted in zip(results_of(sdpa, call, dtype), exact, strict=True):
        assert ours.shape == wanted.shape
        bound = 1e-5 if dtype == torch.float32 else 2e-2
        assert largest_error(ours, wanted) <= bound * wanted.abs().max()


def tensors_of(call, device="cpu"):
    return {
        name: torch.randn(value).half().float().to(device) if isinstance(value, tuple) else value
        for name, value in (BASE | call).items()
    }


@on_each_device
@pytest.mark.parametrize("call", CALLS, ids=str)
def test_results_and_gradients_are_torchs(device, call):
    call, dtype = tensors_of(call, device), torch.float32 if device == "cpu" else torch.float16
    check_like_torch(call, dtype)
    if "attn_mask" in call:
        check_like_torch(call | {"attn_mask": call["attn_mask"] > 0}, dtype)


@pytest.mark.parametrize("shape", [(0, 9, 8), (2, 0, 9, 8), (0, 2, 9, 8)])
def test_no_sequences_or_heads(shape):
    q = torch.ones(shape)
    assert sdpa(q, q, q, attn_mask=torch.ones(*shape[:-1], 9)).shape == shape


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_causal_biases(make):
    call = tensors_of({}) | {"attn_mask": make(30, 50)}
    torch.testing.assert_close(sdpa(**call), torch_sdpa(**call))


def test_the_signature_is_torchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    ours = inspect.signature(sdpa).parameters.values()
    assert [each.name for each in ours] == [each.name for each in schema.arguments]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (GROUPED | {"enable_gqa": False}, "key has shape"),
        ({"value": (2, 4, 49, 16), "is_causal": True}, "value has shape"),
        ({"query": (2, 4, 30, 15)}, "key has shape"),
        ({"attn_mask": (30, 49), "is_causal": True}, r"attn_mask has shape.*\(2, 4, 30, 50\)"),
        ({"query": (16,)}, "query has shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tt.InvalidArgument, match=f"^{message}"):
        sdpa(**tensors_of(call))


def test_compiled(fresh_compiler):
    call = tensors_of({"attn_mask": (30, 50), "is_causal": True} | GROUPED)
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(results_of(f, call, torch.float32) for f in (compiled, sdpa)))


@pytest.fixture
def activated():
    if not hasattr(attention, "restore_flash_attention_impl"):
        pytest.skip("this version of torch has no registry of attention")
    attention.activate_flash_attention_impl("truetile")
    yield
    attention.restore_flash_attention_impl()
    assert not any("truetile" in op for op in ops_of(lambda: torch_sdpa(**tensors_of({}))))


def ops_of(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return [str(op) for op in counter.get_flop_counts().get("Global", {})]


@on_each_device
def test_activation_serves_unchanged_calls(device, activated):
    call = tensors_of({"attn_mask": (30, 50)}, device)
    found, expected = (results_of(f, call, torch.bfloat16) for f in (torch_sdpa, sdpa))
    assert all(map(torch.equal, found, expected))
    assert "truetile.masked_attention_backward" in ops_of(
        lambda: results_of(torch_sdpa, call, torch.bfloat16)
    )
    with torch.inference_mode():
        call = {name: tensor.bfloat16() for name, tensor in call.items()}
        assert torch.equal(torch_sdpa(**call), expected[0])


def test_activation_serves_compiled_calls(activated, fresh_compiler):
    call = tensors_of({"is_causal": True})
    compiled = torch.compile(lambda **call: torch_sdpa(**call), fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, *(results_of(f, call, torch.float32) for f in (compiled, sdpa))))


def test_activation_says_what_it_leaves_to_torch(activated):
    call = tensors_of({})
    with pytest.warns(tt.KernelWarning, match="query is torch.float64 on cpu"):
        found = results_of(torch_sdpa, call, torch.float64)
    torch.testing.assert_close(
        found, results_of(sdpa, call, torch.float32), check_dtype=False, atol=1e-4, rtol=1e-4
    )


def test_a_row_of_very_low_biases_attends_to_the_highest():
    q, k, v = torch.randn(3, 1, 1, 4, 16)
    bias = torch.tensor([-1e7, -1e9, -1e9, -1e9]).expand(4, 4)
    out = sdpa(q, k, v, bias)
    torch.testing.assert_close(out, v[:, :, :1].expand_as(out))
