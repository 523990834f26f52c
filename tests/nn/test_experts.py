"""Transformers' experts on truetile: plain, quantised in place, and from checkpoints."""

import copy
import io
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import truetile as tt
from tiny_models import WORDS, tiny_model

transformers = pytest.importorskip("transformers")
from truetile.integrations import _experts, quantizer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:transformers .* is not tested")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
SIZES = {
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 96, "head_dim": 32},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 128},
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "q_lora_rank": 32}
    | {"first_k_dense_replace": 1, "moe_intermediate_size": 128, "intermediate_size": 64}
    | {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32},
}
IDS = torch.arange(40).view(2, 20) * 7 % WORDS


def eager_model(architecture, **settings):
    return tiny_model(
        architecture, experts_implementation="eager", **HEADS | SIZES[architecture] | settings
    )


def experts_of(model):
    return [module for module in model.modules() if _experts.is_experts(module)]


def logits(model):
    with torch.no_grad():
        return model(IDS.to(model.device)).logits


def assert_same_logits(model, eager):
    torch.testing.assert_close(logits(model), logits(eager), atol=2e-4, rtol=1e-4)


def give_values_of(model, eager):
    """The quantised experts' values."""
    for ours, theirs in zip(experts_of(model), experts_of(eager), strict=True):
        for name in _experts.projections_of(ours):
            values = tt.dequantize(getattr(ours, name).weight, "float32")
            _experts.weight_of(theirs, name).detach().copy_(values)


def quantize_experts(model, format, **options):
    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    return tt.nn.quantize_(model, format, skip=linear, **options)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [(name, {}) for name in SIZES]
    + [("qwen3_moe", {"hidden_act": name}) for name in ("gelu_pytorch_tanh", "relu")],
)
def test_results_and_gradients_are_those_of_eager(architecture, settings):
    eager = eager_model(architecture, **settings)
    model = copy.deepcopy(eager)
    model.set_experts_implementation("truetile")
    assert_same_logits(model, eager)
    for each in (model, eager):
        each(IDS, labels=IDS).loss.backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe", "deepseek_v3"])
def test_inference_is_one_fused_call(architecture, monkeypatch):
    monkeypatch.setattr(_experts, "_in_steps", lambda *_: pytest.fail("not fused"))
    model = eager_model(architecture)
    model.set_experts_implementation("truetile")
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_128x128"])
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe", "deepseek_v3"])
def test_quantised_experts_are_saved_and_opened(architecture, format, tmp_path, preparing):
    eager = eager_model(architecture)
    model = quantize_experts(copy.deepcopy(eager).to(preparing), format)
    assert experts_of(model)[0].down_proj.weight.prepared == (format != "fp8_128x128")
    model.save_pretrained(tmp_path)
    torch.save(model.cpu(), file := io.BytesIO())
    file.seek(0)
    opened, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    give_values_of(model, eager)
    for each in (model, opened, copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_same_logits(each, eager)


@pytest.mark.parametrize("activation_format", [None, "mxfp8"])
def test_gradients_pass_through_quantised_experts(activation_format):
    eager = eager_model("gpt_oss", num_hidden_layers=1)
    model = quantize_experts(copy.deepcopy(eager), "mxfp4", activation_format=activation_format)
    give_values_of(model, eager)
    for each in (model, eager):
        each(IDS, labels=IDS).loss.backward()
    ours, theirs = (each.get_input_embeddings().weight.grad for each in (model, eager))
    assert (ours - theirs).norm() <= (0.1 if activation_format else 1e-4) * theirs.norm()
    torch.testing.assert_close(model(IDS).logits, logits(model), atol=1e-3, rtol=1e-3)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Saves a model in its makers' layout, with `store` of each tensor, and opens that."""
    from transformers.quantizers import auto

    mapping = auto.AUTO_QUANTIZATION_CONFIG_MAPPING.copy()
    monkeypatch.setattr(auto, "AUTO_QUANTIZATION_CONFIG_MAPPING", mapping)
    monkeypatch.setattr(quantizer, "_options", {})

    def run(model, method, store):
        quantizer.open_checkpoints_of(method)
        model.save_pretrained(tmp_path / "plain")
        plain, tensors = load_file(tmp_path / "plain/model.safetensors"), {}
        for key, tensor in plain.items():
            stored, plain[key] = store(key, tensor) or ({key: tensor}, tensor)
            tensors |= {name: each.contiguous() for name, each in stored.items()}
        plain = {
            key: tensor.clone(memory_format=torch.contiguous_format)
            for key, tensor in plain.items()
        }
        save_file(plain, tmp_path / "plain/values", {"format": "pt"})
        (tmp_path / "plain/values").replace(tmp_path / "plain/model.safetensors")
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
        config = json.loads((tmp_path / "plain/config.json").read_text())
        config["quantization_config"] = {"quant_method": method}
        (tmp_path / "config.json").write_text(json.dumps(config))
        opened, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        return opened, type(model).from_pretrained(
            tmp_path / "plain", experts_implementation="eager"
        )

    return run


def test_gpt_oss_stays_in_mxfp4(publish):
    def store(key, tensor):
        if not key.endswith("_proj"):
            return None
        weight = tt.quantize(tensor.mT, "mxfp4")
        blocks = weight.data.view(torch.uint8).unflatten(-1, (-1, 16))
        stored = {f"{key}_blocks": blocks, f"{key}_scales": weight.scales.view(torch.uint8)}
        return stored, tt.dequantize(weight, "float32").mT

    model, eager = publish(eager_model("gpt_oss"), "mxfp4", store)
    assert_same_logits(model, eager)
    held = sum(buffer.nbytes for buffer in experts_of(model)[0].buffers())
    assert held == 4 * 3 * 64 * 96 * 17 // 32


def one_by_one(format, spoil=lambda key, stored: stored):
    def store(key, tensor):
        if not (found := re.search(r"experts\.(\d+)\.", key)):
            return None
        scale = 1e-3 * (1 + int(found[1])) if format == "nvfp4" else None
        weight = tt.quantize(tensor, format, global_scale=scale)
        if format == "nvfp4":
            stored = {key: weight.data.view(torch.uint8), f"{key}_scale": weight.scales}
            stored[f"{key}_scale_2"] = weight.global_scale
        else:
            stored = {key: weight.data, f"{key}_scale_inv": weight.scales}
        return spoil(key, stored), tt.dequantize(weight, "float32")

    return store


@pytest.mark.parametrize(("method", "format"), [("fp8", "fp8_128x128"), ("modelopt", "nvfp4")])
@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v3", "mixtral"])
def test_experts_that_are_stored_one_by_one(publish, architecture, method, format):
    model, eager = publish(eager_model(architecture), method, one_by_one(format))
    assert experts_of(model)[0].gate_up_proj.format == format
    assert_same_logits(model, eager)


@pytest.mark.parametrize(
    ("format", "inner", "spoil", "complaint"),
    [
        ("fp8_128x128", 64, lambda key, x: x, "whole blocks of rows"),
        ("fp8_128x128", 128, lambda key, x: {} if ".2.up" in key else x, "7 quantised weights"),
        ("fp8_128x128", 128, lambda key, x: {} if "down" in key else x, "are both quantised"),
        ("fp8_128x128", 128, lambda key, x: x | {f"{key}_zero_point": torch.ones(1)}, "zero_point"),
        ("nvfp4", 128, lambda key, x: x | {f"{key}_scale_2": torch.rand(())}, "global scale"),
    ],
)
def test_experts_that_cannot_be_joined_are_refused(publish, format, inner, spoil, complaint):
    model = eager_model("qwen3_moe", moe_intermediate_size=inner)
    with pytest.raises(tt.Error, match=complaint):
        publish(model, "fp8", one_by_one(format, spoil))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe", "deepseek_v3"])
def test_experts_in_bfloat16_are_as_accurate_as_eagers(device, architecture):
    exact = experts_of(eager_model(architecture))[0].to(device).bfloat16().double()
    eager, ours = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    ours.config._experts_implementation = "truetile"
    x = torch.randn(300, 64, device=device).bfloat16()
    weights, ids = torch.rand(300, 4, device=device).bfloat16().topk(2)
    wanted = exact(x.double(), ids, weights.double())
    for trains in (False, True):
        with torch.set_grad_enabled(trains):
            errors = [(each(x, ids, weights) - wanted).norm() for each in (ours, eager)]
        assert errors[0] <= 1.1 * errors[1]


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
def test_generate_under_a_cuda_graph():
    from torch._dynamo.utils import counters

    model = quantize_experts(eager_model("qwen3_moe").to("cuda", torch.bfloat16), "mxfp4")
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    plain = model.generate(IDS.cuda(), disable_compile=True, **options)
    graphed = transformers.CompileConfig(backend="cudagraphs", mode=None, fullgraph=True)
    assert torch.equal(model.generate(IDS.cuda(), compile_config=graphed, **options), plain)
    assert counters["stats"]["unique_graphs"] > 0
