import runpy
from pathlib import Path

import pytest
import torch

import truetile as tt
from serving import on_each_device
from tiny_models import WORDS, save_tiny_model

EXAMPLE = Path(__file__).parents[2] / "examples/generate.py"
SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
# Too few pages for all the requests at once, so that they wait and reuse the pages of others.
FLAGS = ["--new-tokens", "10", "--step-tokens", "8", "--page-size", "4", "--pages", "16"]


def generate(folder, device, architecture="llama", flags=FLAGS, **settings):
    save_tiny_model(folder, architecture, **SIZES, **settings)
    prompts = [" ".join(map(str, torch.randint(WORDS, (n,)).tolist())) for n in (3, 21, 1, 13, 30)]
    runpy.run_path(str(EXAMPLE))["main"](
        [*prompts, "--device", device, "--model", str(folder), *flags]
    )


@on_each_device
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {"eos_token_id": list(range(8))}), ("mistral", {"sliding_window": 6})],
    ids=["ending early", "window"],
)
def test_batched_answers_are_the_models_own(device, architecture, settings, tmp_path, capsys):
    generate(tmp_path, device, architecture, **settings)
    summary, *answers = capsys.readouterr().out.splitlines()
    assert int(summary.split()[2]) > 0, "no step mixed prefill with decode"
    assert len(answers) == 5
    assert all(line.startswith("same" if device == "cpu" else ("same", "tied")) for line in answers)


def test_a_wrong_answer_is_noticed(monkeypatch, tmp_path):
    real = tt.paged_attention
    monkeypatch.setattr(tt, "paged_attention", lambda *a, **k: real(*a, **k | {"window": (2, 0)}))
    with pytest.raises(SystemExit, match="not the model's own"):
        generate(tmp_path, "cpu")


def test_a_request_that_can_never_fit_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="needs 2 pages, and --pages is 1"):
        generate(tmp_path, "cpu", flags=["--pages", "1"])
