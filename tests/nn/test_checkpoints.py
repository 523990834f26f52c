"""Checkpoints that their makers' own code has written, against that code's reading of them."""

import itertools
import json
import math
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import truetile as tt
from tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:transformers .* is not tested")


def under(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


# How other libraries' FP8 weights are scaled, and the format that each becomes.
FP8_FORMATS = {"tensor": "fp8_rowwise", "channel": "fp8_rowwise", "block": "fp8_128x128"}


def modelopt_fp8_weight(strategy, weight, kind):
    from modelopt.torch.export import quant_utils

    blocks = {-1: 128, -2: 128} if strategy == "block" else None
    axis = 0 if strategy == "channel" else None
    codes, scale = kind.quantize(weight, axis=axis, block_sizes=blocks)
    values = codes.dequantize(scale=scale, block_sizes=blocks)
    name, exported = {
        "tensor": ("QUANTIZATION_FP8", scale),
        "channel": ("QUANTIZATION_FP8_PC_PT", scale.flatten()),
        "block": ("QUANTIZATION_FP8_PB_WO", scale.view(*scale.shape[:1], 1, -1, 1)),
    }[strategy]
    data = quant_utils.to_quantized_weight(weight, exported, getattr(quant_utils, name), None, 128)
    return {"weight": data, "weight_scale": exported}, values


def compressed_fp8_weight(strategy, weight):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    preset = {"tensor": "FP8", "channel": "FP8_DYNAMIC", "block": "FP8_BLOCK"}[strategy]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if strategy == "block":
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
    else:
        peaks = weight.abs().amax(1, True) if strategy == "channel" else weight.abs().max()[None]
    scale, _ = calculate_qparams(-peaks, peaks, scheme.weights)
    compressor = BaseCompressor.get_value_from_registry("float-quantized")
    stored = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"].float()


def deepseek_weight(weight, **settings):
    """As Transformers writes and reads DeepSeek's layout."""
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    from transformers import FineGrainedFP8Config

    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
    written = fp8.Fp8Quantize(owner).convert({"up.weight": [weight]})
    data, scales = written["up.weight"], written["up.weight_scale_inv"]
    values = data.float() * torch.kron(scales.float(), torch.ones(128, 128))
    assert (values - weight).norm() < 0.04 * weight.norm()
    return {"weight": data, "weight_scale_inv": scales}, values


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
    if format in FP8_FORMATS:
        return modelopt_fp8_weight(format, weight, kinds.FP8QTensor)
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

    if format in FP8_FORMATS:
        return compressed_fp8_weight(format, weight)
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


@from_each_maker
@pytest.mark.parametrize("strategy", FP8_FORMATS)
@pytest.mark.parametrize("shape", [(256, 384), (200, 336)], ids=str)
def test_fp8_values_are_the_makers(shape, strategy, maker):
    if (maker, strategy, shape) == ("compressed-tensors", "block", (200, 336)):
        shape = (384, 128)  # its reader infers the blocks by dividing the shapes
    stored, values = MAKERS[maker](strategy, torch.randn(shape) * torch.rand(shape[0], 1))
    weight = tt.BlockScaled.from_checkpoint(under("up.", stored), "up.")
    assert weight.format == FP8_FORMATS[strategy]
    assert weight.data is stored["weight"]
    assert torch.equal(tt.dequantize(weight, "float32"), values)


def test_deepseeks_values():
    stored, values = deepseek_weight(torch.randn(256, 384))
    weight = tt.BlockScaled.from_checkpoint(under("up.", stored), "up.")
    assert (weight.format, weight.scales is stored["weight_scale_inv"]) == ("fp8_128x128", True)
    assert torch.equal(tt.dequantize(weight, "float32"), values)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e8m0fnu"])
@pytest.mark.parametrize("format", ["fp8_128x128", "fp8_1x128"])
def test_partial_blocks_and_narrow_scales(device, format, dtype):
    if not hasattr(torch, dtype):
        pytest.skip(f"this torch lacks {dtype}")
    own = tt.quantize(torch.randn(2, 576, 208, device=device), format)
    scales = own.scales.to(getattr(torch, dtype))
    found = tt.BlockScaled.from_checkpoint({"weight": own.data, "weight_scale_inv": scales}, "")
    assert found.format == format
    assert torch.equal(found.scales, scales.float())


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
    ("dtype", "key", "scales"),
    [
        (torch.float8_e4m3fn, "weight_scale", torch.ones(256, 8)),  # not to be taken for MXFP8
        (torch.float8_e4m3fn, "weight_scale_inv", zeros(2, 2)),
        (torch.float8_e4m3fn, "weight_scale_inv", torch.ones(4, 4)),
        (torch.float8_e4m3fn, "weight_scale", torch.ones(1, 256)),
        (torch.float8_e5m2, "weight_scale", torch.ones(1)),
        (torch.int8, "weight_scale_inv", torch.ones(2, 2)),
    ],
)
def test_other_kinds_of_fp8_are_refused(dtype, key, scales):
    with pytest.raises(tt.Unsupported, match=f"^tensors has .*{key}.*floating-point scales"):
        tt.BlockScaled.from_checkpoint({"weight": zeros(256, 256, dtype=dtype), key: scales}, "")


def modelopt_calibration(x):
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.nn import TensorQuantizer
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    blocks = {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}
    config = QuantizerAttributeConfig(num_bits=(2, 1), block_sizes=blocks)
    quantizer = TensorQuantizer(config, amax=x.abs().max())
    return {"input_scale": NVFP4QTensor.get_activation_scaling_factor(quantizer)}


def compressed_calibration(x):
    from compressed_tensors.quantization.utils import generate_gparam

    return {"input_global_scale": generate_gparam(x.min(), x.max())}


@from_each_maker
def test_nvfp4_activations_take_the_calibrated_scale(maker):
    stored, _ = MAKERS[maker]("nvfp4", torch.randn(24, 96))
    x, bias = torch.randn(5, 96), torch.randn(24)
    calibrate = modelopt_calibration if maker == "modelopt" else compressed_calibration
    tensors = under("up.", stored | calibrate(0.7 * x) | {"bias": bias})
    layer = tt.nn.Linear.from_checkpoint(tensors, "up.", activation_format="nvfp4")
    assert layer.input_scale.item() == pytest.approx(0.7 * x.abs().max().item() / 2688)
    a = tt.quantize(x, "nvfp4", global_scale=layer.input_scale)
    assert torch.equal(layer(x), tt.scaled_mm(a, layer.weight, bias=bias, out_dtype=x.dtype))
    assert tt.nn.Linear.from_checkpoint(tensors, "up.").input_scale is None


@pytest.fixture
def quantizer(monkeypatch):
    auto = pytest.importorskip("transformers.quantizers.auto")
    from truetile.integrations import quantizer

    monkeypatch.setattr(
        auto, "AUTO_QUANTIZATION_CONFIG_MAPPING", auto.AUTO_QUANTIZATION_CONFIG_MAPPING.copy()
    )
    monkeypatch.setattr(quantizer, "_options", {})
    quantizer.open_checkpoints_of(*MAKERS, "fp8")
    return quantizer


def publish(folder, store, config, extra=(), **sizes):
    """Returns a plain model that has the stored values."""
    sizes = {"num_key_value_heads": 1, "intermediate_size": 96} | sizes
    model = tiny_model("qwen2", num_attention_heads=2, **sizes)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            stored, layer.weight.data = store(tensors.pop(f"{name}.weight"))
            tensors |= under(f"{name}.", stored | {"input_scale": torch.ones(1)})
    save_checkpoint(folder, tensors | dict(extra), config)
    return model


def save_checkpoint(folder, tensors, config):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | ({"quantization_config": config} if config else {}))
    )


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


WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 384, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("method", "strategy"), [("fp8", "block"), *itertools.product(MAKERS, FP8_FORMATS)]
)
def test_from_pretrained_with_float_scales(method, strategy, quantizer, tmp_path):
    def store(weight):
        weight = weight / 3  # which keeps this wider model as tame as the others
        return deepseek_weight(weight) if method == "fp8" else MAKERS[method](strategy, weight)

    config = {"quant_method": method, "weight_block_size": [128, 128] if method == "fp8" else None}
    plain = publish(tmp_path, store, config, **WHOLE_BLOCKS)
    assert_same_model(type(plain).from_pretrained(tmp_path), plain)
    narrow = type(plain).from_pretrained(tmp_path, dtype=torch.bfloat16)
    narrow.save_pretrained(tmp_path / "again")
    for loaded in (narrow, type(plain).from_pretrained(tmp_path / "again")):
        ours, theirs = (each.model.layers[1].mlp.up_proj.weight for each in (loaded, plain))
        assert ours.format == FP8_FORMATS[strategy]
        assert torch.equal(tt.dequantize(ours, "float32"), theirs)


def test_from_pretrained_with_calibrated_activations(quantizer, tmp_path):
    name = "model.layers.1.mlp.up_proj"
    extra = {f"{name}.input_scale": torch.tensor(0.125)}
    plain = publish(tmp_path, own_nvfp4, {"quant_method": "modelopt"}, extra)
    quantizer.open_checkpoints_of("modelopt", activation_format="nvfp4")
    loaded = type(plain).from_pretrained(tmp_path)
    loaded.save_pretrained(tmp_path / "again")
    for model in (loaded, type(plain).from_pretrained(tmp_path / "again")):
        layer = model.get_submodule(name)
        assert (layer.activation_format, layer.input_scale.item()) == ("nvfp4", 0.125)


def publish_under_former_names(folder, model, suffixes):
    """Quantises the layers that have such names in the checkpoint. Returns a plain model."""
    model.save_pretrained(folder / "plain")
    model.config.save_pretrained(folder)
    plain = load_file(folder / "plain/model.safetensors")
    tensors = dict(plain)
    for key in plain:
        if key.removesuffix(".weight").endswith(suffixes):
            stored, plain[key] = own_nvfp4(plain[key])
            tensors |= under(key.removesuffix("weight"), stored)
    save_checkpoint(folder / "plain", plain, None)
    save_checkpoint(folder, tensors, {"quant_method": "modelopt"})
    return type(model).from_pretrained(folder / "plain")


def with_rules(monkeypatch, make_rules):
    """Gives Qwen2 these rules for loading. Returns such a model."""
    from transformers import conversion_mapping, core_model_loading

    model = tiny_model("qwen2", num_attention_heads=2, num_key_value_heads=2, intermediate_size=96)
    real = conversion_mapping.get_checkpoint_conversion_mapping
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda kind: make_rules(core_model_loading) if kind == "qwen2" else real(kind),
    )
    model._weight_conversions = []
    return model


def test_layers_that_transformers_renames(quantizer, tmp_path):
    sizes = {"num_attention_heads": 2, "intermediate_size": 96, "image_size": 32}
    model = tiny_model("vit", "AutoModelForImageClassification", **sizes)
    plain = publish_under_former_names(tmp_path, model, ("query", "value", "output.dense"))
    loaded, image = type(model).from_pretrained(tmp_path), torch.randn(1, 3, 32, 32)
    loaded.save_pretrained(tmp_path / "again")
    for each in (loaded, type(model).from_pretrained(tmp_path / "again")):
        assert sum(isinstance(layer, tt.nn.Linear) for layer in each.modules()) == 8
        ours, expected = each.vit(image)[0], plain.vit(image)[0]
        assert (ours - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("make_rules", "complaint"),
    [
        (
            lambda hf: [
                hf.WeightConverter(
                    "q_proj.weight", "q_proj.weight", operations=[hf.Transpose(0, 1)]
                )
            ],
            "merges, splits or reorders",
        ),
        (lambda hf: [hf.WeightRenaming("q_proj.weight$", "k_proj.weight")], "renames only some"),
    ],
)
def test_layers_that_transformers_changes(make_rules, complaint, quantizer, monkeypatch, tmp_path):
    model = with_rules(monkeypatch, make_rules)
    publish_under_former_names(tmp_path, model, "q_proj")
    with pytest.raises(tt.Unsupported, match=f"q_proj.*{complaint}"):
        type(model).from_pretrained(tmp_path)


def own_nvfp4(weight):
    ours = tt.quantize(weight, "nvfp4")
    parts = ours.data.view(torch.uint8), ours.scales, ours.global_scale
    return dict(zip(NVFP4, parts, strict=True)), tt.dequantize(ours, "float32")


def test_a_checkpoint_whose_config_names_no_method(quantizer, tmp_path):
    plain = publish(tmp_path, own_nvfp4, None)
    config = quantizer.TruetileConfig()
    assert_same_model(type(plain).from_pretrained(tmp_path, quantization_config=config), plain)


FP8_GROUPS_OF_96 = {"type": "float", "num_bits": 8, "group_size": 96}


@pytest.mark.parametrize(
    ("config", "extra", "complaint"),
    [
        ({"transform_config": {"config_groups": {"u": {}}}}, {}, "transform_config"),
        ({"weight_block_size": [96, 96]}, {}, r"FP8 blocks of \[96, 96\]"),
        ({"config_groups": {"0": {"weights": FP8_GROUPS_OF_96}}}, {}, r"blocks of \[1, 96\]"),
        ({}, {"model.layers.0.mlp.up_proj.rotation": torch.ones(1)}, "rotation"),
        ({}, {"model.layers.0.mlp.experts.0.up_proj.weight_scale": torch.ones(1)}, "experts.0"),
        ({}, {"model.embed_tokens.weight_scale": torch.ones(1)}, "embed_tokens"),
        ({}, {"model.layers.2.mlp.up_proj.weight_scale": torch.ones(1)}, "layers.2"),
    ],
)
def test_what_a_layer_would_leave_out_is_refused(config, extra, complaint, quantizer, tmp_path):
    plain = publish(tmp_path, own_nvfp4, config | {"quant_method": "compressed-tensors"}, extra)
    with pytest.raises(tt.Unsupported, match=complaint):
        type(plain).from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        (torch.float8_e4m3fn, "_scale_inv"),
        (torch.float8_e4m3fn, "_factors"),
        (torch.int8, "_factors"),
        (torch.float32, "_scale"),
    ],
    ids=str,
)
def test_fused_experts_are_not_loaded_without_their_scales(dtype, scales, quantizer, tmp_path):
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
    model = tiny_model("qwen3_moe", num_attention_heads=2, num_key_value_heads=1, **sizes)
    model.config.save_pretrained(tmp_path)
    tensors, key = model.state_dict(), "model.layers.0.mlp.experts.down_proj"
    tensors |= {key: (100 * tensors[key]).to(dtype), key + scales: torch.full((2, 1, 1), 0.01)}
    save_checkpoint(tmp_path, tensors, {"quant_method": "fp8"})
    with pytest.raises(tt.Unsupported, match=r"quantises 'model\.layers\.0\.mlp\.experts'"):
        type(model).from_pretrained(tmp_path)


def test_a_state_dict_is_not_loaded_without_its_scales(quantizer, tmp_path):
    plain = publish(tmp_path, deepseek_weight, {"quant_method": "fp8"}, **WHOLE_BLOCKS)
    config = plain.config.from_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    with pytest.raises(tt.Unsupported, match="state_dict"):
        type(plain).from_pretrained(None, config=config, state_dict=tensors)


def test_layers_that_the_model_leaves_out_on_purpose(quantizer, monkeypatch, tmp_path):
    extra = under("mtp.layers.0.mlp.up_proj.", own_nvfp4(torch.randn(96, 64))[0])
    plain = publish(tmp_path, own_nvfp4, {"quant_method": "modelopt"}, extra)
    patterns = ["^mtp.*", "up_proj"]  # the second fits layers that the model has, too
    monkeypatch.setattr(type(plain), "_keys_to_ignore_on_load_unexpected", patterns)
    assert_same_model(type(plain).from_pretrained(tmp_path), plain)


@pytest.mark.parametrize("stored", [{}, {"bias": torch.ones(3)}], ids=["missing", "mismatched"])
def test_a_bias_that_is_not_loaded_is_zero(stored, quantizer, monkeypatch, tmp_path):
    name = "model.layers.0.self_attn.q_proj."
    plain = publish(tmp_path, own_nvfp4, {"quant_method": "modelopt"})
    tensors = {
        key: torch.ones_like(tensor) if key.endswith(".bias") else tensor
        for key, tensor in load_file(tmp_path / "model.safetensors").items()
        if key != name + "bias"
    }
    save_checkpoint(tmp_path, tensors | under(name, stored), None)
    monkeypatch.setattr(torch, "empty_like", lambda x, **how: torch.full_like(x, 7, **how))
    if stored and version("transformers").startswith("5.4."):  # which loads it whatever is asked
        with pytest.raises(tt.InvalidArgument, match=rf"\(3,\) for '{name}bias'"):
            type(plain).from_pretrained(tmp_path, ignore_mismatched_sizes=True)
        return
    loaded = type(plain).from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    attention = loaded.model.layers[0].self_attn
    assert (attention.q_proj.bias.any(), (attention.k_proj.bias == 1).all()) == (False, True)


@pytest.mark.parametrize("key", ["model.norm.weight", "model.layers.0.self_attn.q_proj.bias"])
def test_a_plain_tensor_of_another_shape_is_refused(key, quantizer, tmp_path):
    plain = publish(tmp_path, own_nvfp4, {"quant_method": "modelopt"}, {key: torch.ones(1)})
    # Where Transformers checks shapes itself, the error is its own.
    with pytest.raises((tt.InvalidArgument, RuntimeError), match=f"{key}|ignore_mismatched_sizes"):
        type(plain).from_pretrained(tmp_path)


def test_a_quantised_head_that_the_model_ties(quantizer, tmp_path):
    stored, values = own_nvfp4(torch.randn(tiny_model("qwen2").lm_head.weight.shape))
    plain = publish(tmp_path, own_nvfp4, {"quant_method": "modelopt"}, under("lm_head.", stored))
    with pytest.raises(tt.Unsupported, match=r"'lm_head'.*tie_word_embeddings=False"):
        type(plain).from_pretrained(tmp_path, tie_word_embeddings=True)
    loaded = type(plain).from_pretrained(tmp_path, tie_word_embeddings=False)
    assert torch.equal(tt.dequantize(loaded.lm_head.weight, "float32"), values)


@pytest.mark.parametrize(
    ("block", "as_bytes", "format"),
    [([128, 128], False, "fp8_128x128"), ([1, 32], False, "mxfp8"), ([1, 32], True, "mxfp8")],
    ids=str,
)
def test_transformers_own_e8m0_scales(block, as_bytes, format, quantizer, tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt="ue8m0")
    if not hasattr(config, "scale_fmt") or not hasattr(torch, "float8_e8m0fnu"):
        pytest.skip("this Transformers or torch lacks E8M0 scales")

    def store(weight):
        writer = Fp8Quantize(SimpleNamespace(quantization_config=config))
        codes, scales = writer.convert({"up.weight": [weight / 3]}).values()
        values = codes.float() * torch.kron(scales.float(), torch.ones(block))
        assert scales.dtype == torch.float8_e8m0fnu
        scales = scales.view(torch.uint8) if as_bytes else scales
        return {"weight": codes, "weight_scale_inv": scales}, values

    settings = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": "ue8m0"}
    plain = publish(tmp_path, store, settings, **WHOLE_BLOCKS)
    loaded = type(plain).from_pretrained(tmp_path)
    ours, theirs = (each.model.layers[1].mlp.up_proj.weight for each in (loaded, plain))
    assert ours.format == format
    assert torch.equal(tt.dequantize(ours, "float32"), theirs)


@pytest.mark.parametrize(("shape", "scales"), [((192, 288), (2, 3)), ((40, 192), (40, 2))])
def test_blocks_that_may_be_of_96_are_refused(shape, scales):
    weight = torch.ones(shape).to(torch.float8_e4m3fn)
    with pytest.raises(tt.InvalidArgument, match="blocks of 96 fit as well"):
        tt.BlockScaled.from_checkpoint({"weight": weight, "weight_scale": torch.ones(scales)}, "")
