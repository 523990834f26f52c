"""Models that use Transformers' attention interface oddly, or not at all, and old versions."""

import runpy

import pytest
import torch
from packaging.version import Version

import truetile as tt
from against_eager import (
    TOKENS,
    batch_of,
    check_against_eager,
    check_error,
    generation,
    integration,
    model_of,
    ready,
    training,
    transformers,
    variant,
)
from serving import on_each_device
from tiny_models import WORDS
from truetile.integrations import OLDEST_TRANSFORMERS, _models

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4}


@pytest.mark.parametrize("version", ["4.57.6", "5.3.0"])
def test_old_versions_are_refused(version, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(tt.Unsupported, match=f"is {version}; {OLDEST_TRANSFORMERS} and later"):
        runpy.run_path(_models.__file__)


@pytest.mark.parametrize("version", [f"{OLDEST_TRANSFORMERS}.0", "5.10.0.dev0"])
def test_versions_are_compared_as_numbers(version, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    assert runpy.run_path(_models.__file__)["NAME"] == "truetile"


@pytest.mark.parametrize("architecture", ["gpt_neo", "git", "sam", "data2vec-vision"])
def test_a_model_with_a_table_of_its_own_layers_is_refused_at_load(architecture):
    config = transformers.AutoConfig.for_model(architecture)
    with torch.device("meta"):
        with pytest.raises(tt.Unsupported, match=r'Attention has attention code of its .*"eager"'):
            transformers.AutoModel.from_config(config, attn_implementation="truetile")
        transformers.AutoModel.from_config(config, attn_implementation="eager")


@on_each_device
@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.17"), reason="its ready-made masks are refused"
)
def test_is_causal_is_ignored_in_a_model_that_knows_only_eager_attention(device):
    config = transformers.BridgeTowerConfig(
        text_config=SMALL | HEADS | {"vocab_size": WORDS},
        vision_config={"hidden_size": 64, "num_hidden_layers": 2, "image_size": 32},
        hidden_size=64,
        num_hidden_layers=2,
        **HEADS,
    )
    model = transformers.BridgeTowerModel(config).eval()
    for weight in model.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.1)
    tokens, image = torch.randint(3, WORDS, (2, 8)).to(device), torch.randn(2, 3, 32, 32)

    @torch.no_grad()
    def run(model):
        out = model(tokens, pixel_values=image.to(device, model.dtype))
        return {"logits": torch.cat([out.text_features, out.image_features], 1)}

    check_against_eager(model, device, run)


def test_a_decoder_layer_called_with_no_mask_stays_causal():
    model, hidden = ready("llama", "cpu").model, torch.randn(1, 9, 64)
    rotation = model.rotary_emb(hidden, torch.arange(9)[None])
    layer = model.layers[0].self_attn
    masked, _ = layer(hidden, rotation, integration.make_mask(1, 9, 9))
    for call in (layer, torch.compile(layer, fullgraph=True, backend="eager")):
        torch.testing.assert_close(call(hidden, rotation, None)[0], masked)


@on_each_device
def test_the_offsets_of_packed_text_leave_the_vision_tower_alone(device):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SMALL | HEADS, image_size=16, patch_size=4),
        text_config=model_of("llama").config,
        image_token_index=2,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    tokens, image = torch.randint(3, WORDS, (1, 30)).to(device), torch.randn(1, 3, 16, 16)
    tokens[0, 12:28] = 2
    offsets = torch.tensor([0, 10, 30], dtype=torch.int32, device=device)
    positions = torch.tensor([[*range(10), *range(20)]], device=device)

    def run_with(**packing):
        def run(model):
            inputs = {"pixel_values": image.to(device, model.dtype), "position_ids": positions}
            return {"logits": model(tokens, **inputs, **packing, use_cache=False).logits.detach()}

        return run

    run = run_with(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    check_against_eager(model, device, run, run_with())


@pytest.mark.parametrize("compiled", [False, True])
def test_restarts_are_refused_where_recurrent_layers_would_join_the_documents(compiled):
    eager, (tokens, real) = variant(model_of("lfm2"), "eager", "cpu"), batch_of("right", "cpu")
    model = variant(eager, "truetile", "cpu")
    if compiled:
        model.compile(fullgraph=True, backend="eager")
    inputs = {"attention_mask": real, "use_cache": False}
    whole = model(tokens, position_ids=torch.arange(TOKENS)[None], **inputs).logits
    expected = eager(tokens, **inputs).logits
    torch.testing.assert_close(whole[real.bool()], expected[real.bool()], rtol=1e-4, atol=1e-4)
    restarting = torch.arange(TOKENS)[None] % 10
    with pytest.raises(RuntimeError, match="recurrent layers would join the documents"):
        model(tokens, position_ids=restarting, **inputs)
    ours, eagers = (
        each(tokens, position_ids=restarting, use_cache=False) for each in (model, eager)
    )
    torch.testing.assert_close(ours.logits, eagers.logits, rtol=1e-4, atol=1e-4)


def test_offsets_are_refused_beside_cross_attention():
    tokens, offsets = batch_of("unpadded", "cpu")[0], torch.tensor([0, 3 * TOKENS]).int()
    with pytest.raises(tt.Unsupported, match="cu_seq_lens_q is given, in a model with cross"):
        ready("bart", "cpu")(tokens, decoder_input_ids=tokens, cu_seq_lens_q=offsets)


@on_each_device
def test_a_decoders_restarts_do_not_split_the_encoders_keys(device):
    """The two have the same length here, so the mask cannot tell which attention it is for."""
    model = model_of(
        "bert", auto_class="AutoModelForCausalLM", is_decoder=True, add_cross_attention=True
    )
    tokens, real = batch_of("right", device)
    memory = torch.randn(3, TOKENS, 64)
    positions = torch.tensor([[*range(10), *range(14)]], device=device)

    def run_from(start):
        def run(model):
            inputs = {"encoder_hidden_states": memory.to(device, model.dtype)}
            inputs |= {"encoder_attention_mask": real, "position_ids": positions[:, start:]}
            return {"logits": model(tokens[:, start:], **inputs).logits[:, -14:].detach()}

        return run

    check_against_eager(model, device, run_from(0), run_from(10))


@on_each_device
@pytest.mark.parametrize("norms", [("q_norm",), ("q_norm", "k_norm")])
@pytest.mark.parametrize("task", ["generate", "train"])
def test_float32_norms_in_a_bfloat16_model(device, norms, task):
    """A cache takes the dtype of its keys, so the values arrive as float32 too."""
    model, (tokens, real) = model_of("qwen3"), batch_of("left", device)
    run = generation(tokens, real, 4)
    if task == "train":
        run = training(tokens, real, use_cache=True)
    exact = run(variant(model, "eager", device))
    mixed = variant(model, "truetile", device, torch.bfloat16)
    for name, module in mixed.named_modules():
        if name.endswith(norms):
            module.float()
    check_error(run(mixed), run(variant(model, "eager", device, torch.bfloat16)), exact)


def test_float32_activations_on_quantized_weights_take_the_dtype_of_the_config():
    layer = torch.nn.Module()
    layer.codes = torch.nn.Parameter(torch.zeros(8, 8, dtype=torch.uint8), requires_grad=False)
    layer.config = transformers.LlamaConfig(dtype=torch.bfloat16)
    q = torch.ones(1, 2, 4, 8)
    assert integration.attention_forward(layer, q, q, q, None)[0].dtype == torch.float32
    layer.config._is_quantized = True
    assert integration.attention_forward(layer, q, q, q, None)[0].dtype == torch.bfloat16
