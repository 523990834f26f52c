"""Checkpoints that their makers' own code has written, against that code's reading of them."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

import truetile as tt
from tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:transformers .* is not tested")


def under(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def modelopt_weight(format, weight):
    """Its tensors as ModelOpt exports them, and its values."""
    kinds = pytest.importorskip("modelopt.torch.quantization.qtensor")
    if format == "nvfp4":
        codes, scale, second = kinds.NVFP4QTensor.quantize(weight, 16)
        values = codes.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
        return {
            "weight": codes._quantized_data,
            "weight_scale": scale,
            "weight_scale_2": second,
        }, values
    if format == "mxfp8":
        codes, scale = kinds.MXFP8QTensor.quantize(weight)
    else:
        codes, scale = kinds.MXFP4QTensor.quantize(weight, 32)
    values = codes.dequantize(scale=scale, block_sizes={-1: 32})
    return {"weight": codes._quantized_data, "weight_scale": scale.view(len(weight), -1)}, values


def compressed_weight(format, weight):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(f"{format.upper()}A16", ["Linear"])
    blocks = weight.unflatten(1, (-1, scheme.weights.group_size))
    state = {"weight": weight}
    if format == "nvfp4":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], _ = calculate_qparams(
        blocks.amin(2), blocks.amax(2), scheme.weights, state.get("weight_global_scale")
    )
    name = f"{format}-quantized" if format == "mxfp8" else f"{format}-pack-quantized"
    compressor = BaseCompressor.get_value_from_registry(name)
    stored = compressor.compress(state, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"].float()


MAKERS = {"modelopt": modelopt_weight, "compressed-tensors": compressed_weight}
from_each_maker = pytest.mark.parametrize("maker", MAKERS)
in_each_format = pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])


@from_each_maker
@in_each_format
def test_the_values_are_the_makers(format, maker):
    stored, values = MAKERS[maker](format, torch.randn(24, 96) / 50)
    weight = tt.BlockScaled.from_checkpoint(under("up.", stored | {"input_scale": 1}), "up.")
    assert weight.format == format
    # compressed-tensors applies NVFP4's scales in bfloat16.
    rtol = 0 if format != "nvfp4" else 1e-6 if maker == "modelopt" else 2**-7
    torch.testing.assert_close(tt.dequantize(weight, "float32"), values, rtol=rtol, atol=0)


@pytest.mark.parametrize("prefix", ["block.0.mlp.mlp1_weight.", "mlp.experts.gate_up_proj_"])
def test_gpt_oss_experts(prefix):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks = torch.randint(256, (3, 10, 5, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 10, 5), dtype=torch.uint8)
    tensors = under(prefix, {"blocks": blocks, "scales": scales, "bias": torch.ones(3, 10)})
    found = tt.dequantize(tt.BlockScaled.from_checkpoint(tensors, prefix), "bfloat16")
    assert torch.equal(found, mxfp4.convert_moe_packed_tensors(blocks, scales).mT.cpu())


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


NVFP4 = {
    "weight": zeros(4, 32),
    "weight_scale": zeros(4, 4, dtype=torch.float8_e4m3fn),
    "weight_scale_2": torch.tensor(0.5),
}


@pytest.mark.parametrize(
    ("tensors", "complaint"),
    [
        ({}, "no key under"),
        ({"qweight": zeros(4, 8), "qzeros": zeros(4)}, r"'qweight' \(uint8, \[4, 8\]\), 'qzeros'"),
        (NVFP4 | {"weight_global_scale": torch.ones(1)}, "'weight_scale_2'.*'weight_global_scale'"),
        (NVFP4 | {"pre_quant_scale": torch.ones(64)}, "pre_quant_scale"),
        (NVFP4 | {"weight_scale_2": torch.ones(3)}, "one positive finite float"),
        (NVFP4 | {"weight_scale_2": torch.tensor(math.inf)}, "one positive finite float"),
        (NVFP4 | {"weight_scale": NVFP4["weight_scale"][:, :2]}, "scales has shape"),
        ({name: NVFP4[name] for name in ("weight", "weight_scale")}, "the dtypes of"),
        ({"weight_packed": zeros(4, 8, dtype=torch.int32), "weight_scale": zeros(4, 2)}, "int32"),
    ],
)
def test_other_layouts_are_refused_with_their_keys(tensors, complaint):
    with pytest.raises(tt.InvalidArgument, match=f"^tensors has .*{complaint}"):
        tt.BlockScaled.from_checkpoint(under("up.", tensors) | {"other.weight": 0}, "up.")


@pytest.mark.parametrize(
    ("key", "dtype"),
    [
        ("weight_scale", torch.float32),
        ("weight_scale_inv", torch.float32),
        ("weight_scale_inv", torch.uint8),
    ],
)
def test_fp8_with_float_scales_is_not_taken_for_mxfp8(key, dtype):
    tensors = {
        "weight": zeros(1, 32, dtype=torch.float8_e4m3fn),
        key: torch.ones(1, 1, dtype=dtype),
    }
    with pytest.raises(tt.Unsupported, match="floating-point scales"):
        tt.BlockScaled.from_checkpoint(tensors, "")


@pytest.fixture
def quantizer(monkeypatch):
    auto = pytest.importorskip("transformers.quantizers.auto")
    from truetile.integrations import quantizer

    monkeypatch.setattr(
        auto, "AUTO_QUANTIZATION_CONFIG_MAPPING", auto.AUTO_QUANTIZATION_CONFIG_MAPPING.copy()
    )
    quantizer.open_checkpoints_of(*MAKERS)
    return quantizer


def publish(folder, store, config, extra=()):
    """Returns a plain model that has the stored values."""
    model = tiny_model("qwen2", num_attention_heads=2, num_key_value_heads=1, intermediate_size=96)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            stored, layer.weight.data = store(tensors.pop(f"{name}.weight"))
            tensors |= under(f"{name}.", stored | {"input_scale": torch.ones(1)})
    save_file(tensors | dict(extra), folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | ({"quantization_config": config} if config else {}))
    )
    return model


def assert_same_model(loaded, plain):
    assert sum(isinstance(each, tt.nn.Linear) for each in loaded.modules()) == 14
    ours, expected = (model(torch.arange(20)[None]).logits for model in (loaded, plain))
    assert (ours - expected).norm() < 0.03 * expected.norm()  # its inputs are rounded to bfloat16


@from_each_maker
@in_each_format
def test_from_pretrained(format, maker, quantizer, tmp_path):
    plain = publish(tmp_path, lambda weight: MAKERS[maker](format, weight), {"quant_method": maker})
    loaded = type(plain).from_pretrained(tmp_path)
    assert_same_model(loaded, plain)
    loaded.save_pretrained(tmp_path / "again")
    assert_same_model(type(plain).from_pretrained(tmp_path / "again"), plain)


def own_nvfp4(weight):
    ours = tt.quantize(weight, "nvfp4")
    parts = ours.data.view(torch.uint8), ours.scales, ours.global_scale
    return dict(zip(NVFP4, parts, strict=True)), tt.dequantize(ours, "float32")


def test_a_checkpoint_whose_config_names_no_method(quantizer, tmp_path):
    plain = publish(tmp_path, own_nvfp4, None)
    config = quantizer.TruetileConfig()
    assert_same_model(type(plain).from_pretrained(tmp_path, quantization_config=config), plain)


@pytest.mark.parametrize(
    ("config", "extra", "complaint"),
    [
        ({"transform_config": {"config_groups": {"u": {}}}}, {}, "transform_config"),
        ({}, {"model.layers.0.mlp.up_proj.rotation": torch.ones(1)}, "rotation"),
        ({}, {"model.layers.0.mlp.experts.0.up_proj.weight_scale": torch.ones(1)}, "experts.0"),
        ({}, {"model.embed_tokens.weight_scale": torch.ones(1)}, "embed_tokens"),
    ],
)
def test_what_a_layer_would_leave_out_is_refused(config, extra, complaint, quantizer, tmp_path):
    plain = publish(tmp_path, own_nvfp4, config | {"quant_method": "compressed-tensors"}, extra)
    with pytest.raises(tt.Unsupported, match=complaint):
        type(plain).from_pretrained(tmp_path)
