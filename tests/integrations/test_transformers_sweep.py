"""Every type of model that can be made tiny, against eager attention."""

import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import truetile as tt
from against_eager import transformers
from shrunk_models import TYPES, build, logits_of

COUNTED_VERSION = "5.27"
DOCS = Path(__file__).parents[2] / "docs/transformers.md"
REFUSALS = {
    "own attention code": "attention code of its own|works on the attention mask itself",
}
# Its recurrence reads padding that sees no key, where eager attention averages all values.
BY_SDPA = {"recurrent_gemma"}
# Their indexers give no key to padding on the right, whose logits are compared.
BY_SDPA |= {"axk2", "deepseek_v32", "glm_moe_dsa", "qwen4", "qwen4_text"}
BY_SDPA |= {"qwen4_moe", "qwen4_moe_text"}


def outcome_of(model_type):
    try:
        model = build(model_type, "sdpa" if model_type in BY_SDPA else "eager")
        expected = logits_of(model_type, model)
    except Exception:  # whatever a configuration's own checks raise
        return "not built"
    try:
        found = logits_of(model_type, build(model_type, "truetile"))
    except tt.Error as error:
        causes = (cause for cause, words in REFUSALS.items() if re.search(words, str(error)))
        return next(causes, str(error))
    return "equal" if (found - expected).norm() <= 1e-4 * expected.norm() else "different"


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@torch.no_grad()
def test_no_type_of_model_differs(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    types = defaultdict(list)
    for model_type in sorted(TYPES):
        types[outcome_of(model_type)].append(model_type)
    assert {key: types[key] for key in types.keys() - {"not built", "equal", *REFUSALS}} == {}
    assert {"gemma3", "llama4", "paligemma", "swin", "t5"} <= set(types["equal"])
    if transformers.__version__.startswith(COUNTED_VERSION):
        assert {"deepseek_v32", "gemma4", "glm_moe_dsa"} <= set(types["equal"])
        rows = re.findall(r"^\| (?:refused: )?([a-z 0-9]+).* \| (\d+) \|$", DOCS.read_text(), re.M)
        assert {key.strip(): int(count) for key, count in rows} == {
            k: len(v) for k, v in types.items()
        }
