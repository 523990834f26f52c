"""Models with an indexer, and with heads of dim 512, against eager attention."""

import pytest
import torch

import truetile as tt
from against_eager import (
    batch_of,
    check_against_eager,
    generation,
    integration,
    training,
    transformers,
)
from serving import on_each_device
from tiny_models import tiny_model

pytestmark = pytest.mark.skipif(
    not hasattr(transformers.masking_utils, "build_attention_mask_from_topk"),
    reason="this version lacks these models, or they work on their masks",
)

COMMON = {
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
}
SPARSE = COMMON | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 16}
SPARSE |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
SPARSE |= {"index_topk": 6, "index_n_heads": 16, "index_head_dim": 16, "first_k_dense_replace": 2}
SETTINGS = {
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE | {"index_topk_pattern": "FS"},
    "gemma4_text": COMMON
    | {"num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 512, "sliding_window": 7}
    | {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0},
}
# In bfloat16 an indexer may choose other keys, so there only the first layer has one.
ON_GPU = {"deepseek_v32": {"num_hidden_layers": 1}}
each_model = pytest.mark.parametrize("architecture", SETTINGS)


def model_for(architecture, device):
    changes = ON_GPU.get(architecture, {}) if device != "cpu" else {}
    return tiny_model(architecture, **SETTINGS[architecture] | changes)


@on_each_device
@each_model
@pytest.mark.parametrize("padding", ["unpadded", "both"])
def test_logits_and_gradients(device, architecture, padding):
    model = model_for(architecture, device)
    check_against_eager(model, device, training(*batch_of(padding, device)))


@on_each_device
@each_model
@pytest.mark.parametrize(
    ("padding", "cache"), [("unpadded", None), ("left", None), ("left", "static")]
)
def test_generation(device, architecture, padding, cache):
    run = generation(*batch_of(padding, device), new_tokens=4, cache_implementation=cache)
    check_against_eager(model_for(architecture, device), device, run)


def test_a_selection_without_its_mask_is_refused():
    q = torch.randn(1, 2, 4, 16)
    with pytest.raises(tt.Unsupported, match=r"^indices is given without a mask"):
        integration.attention_forward(None, q, q, q, None, indices=torch.zeros(1, 4, 2).int())
