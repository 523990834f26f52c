import runpy
from pathlib import Path

import pytest
import torch

import truetile as tt
from tiny_models import WORDS, save_tiny_model, tiny_model

EXAMPLE = Path(__file__).parents[2] / "examples/quantize_language_model.py"
BITS = {"16-bit": 16, "mxfp8": 8.25, "mxfp8_e5m2": 8.25, "mxfp4": 4.25, "nvfp4": 4.5}


def save_model_and_text(folder, architecture):
    """A text that the model itself wrote, which a damaged model finds less likely."""
    sizes = {"intermediate_size": 96} if architecture == "llama" else {}
    model = save_tiny_model(folder, architecture, num_attention_heads=2, **sizes)
    start = torch.ones(1, 1, dtype=torch.long)
    (text,) = model.generate(start, do_sample=True, top_k=0, max_new_tokens=200).tolist()
    (folder / "text").write_text(" ".join(map(str, text)))


def run_example(folder, where, capsys):
    arguments = ["--device", where, "--model", str(folder), "--text", str(folder / "text")]
    runpy.run_path(str(EXAMPLE))["main"](arguments)
    title, _, *lines = capsys.readouterr().out.replace(",", "").splitlines()
    return title, [
        (name, inputs, int(size), float(score))
        for name, inputs, size, score in map(str.split, lines)
    ]


@pytest.mark.parametrize(("architecture", "layers"), [("llama", 14), ("gpt2", 8)])
def test_a_quantised_model_is_smaller_and_nearly_as_good(architecture, layers, tmp_path, capsys):
    save_model_and_text(tmp_path, architecture)
    title, ((*_, full_size, baseline), *quantised) = run_example(tmp_path, "cpu", capsys)
    assert title.endswith(f"{layers} linear layers 200 tokens")
    assert baseline < 0.7 * WORDS
    assert len(quantised) == 8
    for format, _, size, score in quantised:
        assert size == full_size * BITS[format] / 16
        assert score != baseline
        assert score == pytest.approx(baseline, rel=0.03 if format == "mxfp8" else 0.3)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_gpu_scores_a_model_as_the_cpu_does(architecture, tmp_path, capsys):
    save_model_and_text(tmp_path, architecture)
    (_, on_cpu), (_, on_gpu) = (run_example(tmp_path, where, capsys) for where in ("cpu", "cuda"))
    for (format, inputs, size, score), (*_, gpu_size, gpu_score) in zip(
        on_cpu, on_gpu, strict=True
    ):
        assert gpu_size == size
        # A last bit of difference can flip the rounding of a quantised activation.
        assert gpu_score == pytest.approx(score, rel=0.1 if inputs == format else 0.01)


@pytest.fixture
def example():
    pytest.importorskip("transformers")
    return runpy.run_path(str(EXAMPLE))


def small_model(architecture):
    sizes = {"intermediate_size": 96} if architecture == "llama" else {}
    return tiny_model(architecture, num_attention_heads=2, **sizes)


def weights_of(model, example):
    return [each.weight for each in model.modules() if isinstance(each, example["QuantizedLinear"])]


@torch.no_grad()
def logits_of(model):
    return model(torch.arange(20, device=model.device)[None]).logits


@pytest.mark.parametrize(
    ("architecture", "format", "dtype"),
    [("llama", "nvfp4", torch.bfloat16), ("gpt2", "mxfp8_e5m2", torch.float32)],
)
def test_a_quantised_model_is_saved_and_loaded(architecture, format, dtype, example, tmp_path):
    model, _ = example["quantize_model"](small_model(architecture).to(dtype), format, True)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path)
    loaded = example["load_quantized"](tmp_path)
    assert (loaded.dtype, loaded.generation_config.max_new_tokens) == (dtype, 7)
    for ours, theirs in zip(model.buffers(), loaded.buffers(), strict=True):
        theirs.data = ours  # rotary frequencies, which are not saved, and which `to` has rounded
    assert torch.equal(logits_of(loaded), logits_of(model))
    with pytest.raises(RuntimeError, match="mismatch"):
        example["AutoModelForCausalLM"].from_pretrained(tmp_path)


@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quantised_weights_travel_with_the_model_and_leave_the_original(where, example):
    original = small_model("gpt2")
    model, _ = example["quantize_model"](original, "nvfp4", False)
    expected = logits_of(model)
    assert {weight.device.type for weight in weights_of(model.to(where), example)} == {where}
    assert {parameter.device.type for parameter in original.parameters()} == {"cpu"}
    if where == "cuda":
        assert (logits_of(model).cpu() - expected).norm() < 0.02 * expected.norm()


def test_a_change_of_dtype_leaves_quantised_weights_as_they_are(example):
    model, _ = example["quantize_model"](small_model("gpt2"), "nvfp4", False)
    before = [tt.dequantize(weight, "float32") for weight in weights_of(model, example)]
    after = [tt.dequantize(weight, "float32") for weight in weights_of(model.half(), example)]
    assert len(after) == 8
    assert all(map(torch.equal, before, after))


def test_a_text_that_is_not_utf_8_is_refused(example, tmp_path):
    (tmp_path / "text").write_text("caf\xe9", encoding="latin-1")
    with pytest.raises(SystemExit, match="not UTF-8"):
        example["read_text"](tmp_path / "text")
