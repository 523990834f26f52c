import copy

import pytest
import torch
from torch import nn

import truetile as tt
from tiny_models import tiny_model


def quantized_names(model):
    return [name for name, each in model.named_modules() if isinstance(each, tt.nn.Linear)]


def language_model(architecture="llama", **settings):
    sizes = {"intermediate_size": 96} if architecture == "llama" else {}
    return tiny_model(architecture, num_attention_heads=2, **sizes, **settings)


def logits_of(model):
    return model(torch.arange(20, device=model.device)[None]).logits


def test_which_layers_change():
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("plain", "tied", "twin")})
    model.twin.weight = model.tied.weight
    model.odd, model.attention = nn.Linear(40, 8), nn.MultiheadAttention(64, 2)
    model.head, model.again = nn.Sequential(nn.Linear(64, 8)), model.plain
    assert tt.nn.quantize_(model, "mxfp8", skip="he*") is model
    assert quantized_names(model) == ["plain"]
    assert model.again is model.plain


def test_a_lone_layer_keeps_its_hooks_its_mode_and_its_bias():
    layer, calls = nn.Linear(64, 8).eval(), []
    bias, expected = (
        layer.bias,
        tt.dequantize(tt.quantize(layer.weight.detach(), "mxfp4"), "float32"),
    )
    layer.register_forward_hook(lambda *_: calls.append(1))
    tt.nn.quantize_(layer, "mxfp4")
    torch.testing.assert_close(layer(torch.eye(64)), expected.T + bias)
    assert (calls, layer.training, layer.weight.dtype) == ([1], False, torch.float32)
    assert layer.bias is bias


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"format": "int4"}, "format"),
        ({"activation_format": "nvfp4"}, "activation_format"),
        ({"skip": ["0", "typo"]}, "skip"),
        ({"skip": "*"}, "model"),
        ({}, "model's layer '1'"),
    ],
)
def test_a_refusal_changes_nothing(arguments, name):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32, device="meta"))
    with pytest.raises(tt.InvalidArgument, match=f"^{name} "):
        tt.nn.quantize_(model, **{"format": "mxfp8"} | arguments)
    assert not quantized_names(model)


@pytest.mark.parametrize(
    ("architecture", "format", "activations", "dtype"),
    [("llama", "nvfp4", "nvfp4", torch.bfloat16), ("gpt2", "mxfp8_e5m2", None, torch.float32)],
)
def test_save_pretrained_and_back(device, architecture, format, activations, dtype, tmp_path):
    model = language_model(architecture).to(device, dtype)
    tt.nn.quantize_(model, format, activation_format=activations)
    assert "lm_head" not in quantized_names(model)
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder, max_shard_size="20KB")
        loaded = type(model).from_pretrained(folder).to(device)
        assert (loaded.dtype, quantized_names(loaded)) == (dtype, quantized_names(model))
        for name, buffer in model.named_buffers():
            if "inv_freq" in name:  # which are not saved, and which `to` has rounded
                loaded.get_buffer(name).data = buffer
        assert torch.equal(logits_of(loaded), logits_of(model))
        model = loaded


def test_a_checkpoint_that_does_not_say_it_is_quantised_is_not_misread(tmp_path):
    model = language_model()
    tt.nn.quantize_(model.model.layers[0], "mxfp8")
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


def test_formats_may_be_mixed_but_not_options(tmp_path):
    model = tt.nn.quantize_(language_model(), "mxfp8", skip="*.mlp")
    with pytest.raises(tt.InvalidArgument, match="same activation_format"):
        tt.nn.quantize_(model, "mxfp4", activation_format="mxfp8")
    tt.nn.quantize_(model, "mxfp4").save_pretrained(tmp_path)
    assert torch.equal(logits_of(type(model).from_pretrained(tmp_path)), logits_of(model))


def test_lora_trains_on_it(device):
    peft = pytest.importorskip("peft")
    base = tt.nn.quantize_(language_model().to(device), "nvfp4")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"])
    model = peft.get_peft_model(base, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, tokens, losses = (
        torch.optim.Adam(trained, 1e-2),
        torch.arange(20)[None].to(device),
        [],
    )
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in trained)
    assert losses[-1] < 0.5 * losses[0]
    for safe_merge in (False, True):  # an adapter cannot be added to quantised elements
        with pytest.raises((RuntimeError, AttributeError)):
            copy.deepcopy(model).merge_and_unload(safe_merge=safe_merge)
