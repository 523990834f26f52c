import copy
import importlib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import truetile as tt
from serving import on_each_device

diffusers = pytest.importorskip("diffusers")
integration = importlib.import_module("truetile.integrations.diffusers")

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2, "in_channels": 4, "num_layers": 1}


def flux(mask=None):
    model = diffusers.FluxTransformer2DModel(
        **HEADS,
        num_single_layers=1,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = {
        "hidden_states": torch.randn(2, 36, 4),
        "encoder_hidden_states": torch.randn(2, 12, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.rand(2),
        "img_ids": torch.randint(6, (36, 3)).float(),
        "txt_ids": torch.zeros(12, 3),
    }
    return model, inputs, mask


def masked_flux():
    return flux(torch.rand(2, 48) < 0.7)


def wan():
    model = diffusers.WanTransformer3DModel(
        **HEADS, out_channels=4, text_dim=16, freq_dim=32, ffn_dim=32, rope_max_seq_len=32
    )
    inputs = {
        "hidden_states": torch.randn(2, 4, 2, 8, 8),
        "encoder_hidden_states": torch.randn(2, 12, 16),
        "timestep": torch.rand(2),
    }
    return model, inputs, None


def run(model, inputs, mask, backend, device, dtype, wrap=lambda model: model):
    """The output and all gradients, as one vector."""
    model = torch.nn.Module.to(copy.deepcopy(model), device, dtype)
    model.set_attention_backend(backend)
    inputs = {name: tensor.to(device, dtype) for name, tensor in inputs.items()}
    if mask is not None:
        inputs["joint_attention_kwargs"] = {"attention_mask": mask.to(device)}
    out = wrap(model)(**inputs).sample.float()
    out.square().mean().backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    return torch.cat([each.float().flatten() for each in (out.detach(), *gradients)])


@on_each_device
@pytest.mark.parametrize("make", [flux, masked_flux, wan])
def test_a_model_matches_the_native_back_end(device, make):
    case = make()
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    exact = run(*case, "native", device, torch.float32)
    with FlopCounterMode(display=False) as counter:
        found = run(*case, "truetile", device, dtype)
    ops = [str(op) for op in counter.get_flop_counts()["Global"] if "attention" in str(op)]
    assert {op.partition(".")[0] for op in ops} == {"truetile"}
    limit = 2 * (run(*case, "native", device, dtype) - exact).norm()
    assert (found - exact).norm() <= max(limit, 1e-5 * exact.norm())


def test_compiled(fresh_compiler):
    call = (*masked_flux(), "truetile", "cpu", torch.float32)
    compiled = run(*call, lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(compiled, run(*call))


def test_context_parallelism_is_refused():
    q = torch.ones(1, 4, 2, 8)
    with pytest.raises(tt.Unsupported, match=r"^context parallelism"):
        integration.attention(q, q, q, _parallel_config=object())
