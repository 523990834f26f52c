import runpy
from pathlib import Path

import pytest
import torch

from tiny_models import WORDS, save_tiny_model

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


def test_a_text_that_is_not_utf_8_is_refused(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "text").write_text("caf\xe9", encoding="latin-1")
    with pytest.raises(SystemExit, match="not UTF-8"):
        runpy.run_path(str(EXAMPLE))["read_text"](tmp_path / "text")
