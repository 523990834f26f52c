"""A tiny random model of any type that Transformers has, from its default configuration."""

import torch
import transformers
from transformers.models.auto import modeling_auto

from tiny_models import WORDS

TOKENS, IMAGE_SIDE, MOST_PARAMETERS = 20, 32, 2e7
KINDS = {
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
TYPES = {name: kind for kind, names in KINDS.items() for name in names}

_SIZES = {
    64: """hidden_size d_model n_embd n_embed embed_dim emb_dim dim embedding_size intermediate_size
        ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size
        intermediate_size_mlp shared_expert_intermediate_size shared_intermediate_size
        ffn_hidden_size expert_ffn_hidden_size word_embed_proj_dim out_hidden_size lru_width
        projection_dim pooler_hidden_size mamba_d_ssm""",
    16: """head_dim d_kv d_head global_head_dim kv_channels kv_lora_rank q_lora_rank v_head_dim
        qk_nope_head_dim hidden_size_per_layer_input mamba_d_state mamba_d_head mamba_chunk_size
        linear_key_head_dim linear_value_head_dim""",
    8: "qk_rope_head_dim rotary_dim patch_size mamba_n_heads",
    7: "sliding_window attention_chunk_size",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads
        decoder_attention_heads num_key_value_heads num_kv_heads num_hidden_layers n_layer n_layers
        num_layers encoder_layers decoder_layers num_decoder_layers depth num_experts moe_topk
        num_local_experts n_routed_experts num_experts_per_tok moe_num_experts moe_k""",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
    IMAGE_SIDE: "image_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "decoder_vocab_size"], WORDS)

_NEEDED = ("head_dim", "num_key_value_heads", "vocab_size")


def _shrunk(settings):
    """Lists with an entry for each layer are cut too."""
    layers = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = _shrunk(value)
        elif name in _SMALL and (type(value) is int or (value is None and name in _NEEDED)):
            value = _SMALL[name]
        elif type(value) is int and name.endswith(("token_id", "token_index")):
            value = (
                min(value, 2) if name.startswith(("pad", "bos", "eos", "decoder")) else WORDS - 1
            )
        elif isinstance(value, list) and len(value) == layers and layers > 4:
            value = value[:3] + value[-1:]
        small[name] = value
    for derived in ("qk_head_dim", "per_layer_config", "out_features", "out_indices"):
        small.pop(derived, None)
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    if "initializer_range" in small:
        small["initializer_range"] = 0.15
    return small


def build(model_type, implementation):
    """Raises if this type cannot be made tiny by these rules."""
    auto = getattr(transformers, TYPES[model_type])
    default = transformers.AutoConfig.for_model(model_type)
    settings = _shrunk(default.to_dict())
    if hasattr(default, "depths"):  # stages of growing width, whose sizes depend on each other
        settings = default.to_dict() | {"depths": [2] * len(default.depths)}
    config = type(default).from_dict(settings)
    with torch.device("meta"):
        size = auto.from_config(config, attn_implementation="eager").num_parameters()
    if size > MOST_PARAMETERS * (2 if hasattr(default, "depths") else 1):
        raise ValueError(f"{size} parameters")
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "dtype": torch.float32}
    model = auto.from_config(type(default).from_dict(settings), **options).eval()
    for name, parameter in model.named_parameters():
        if any(word in name for word in ("bias_table", "sinks")):
            torch.nn.init.normal_(parameter)
    return model


def logits_of(model_type, model):
    """Of an image, or of text that is padded on each side: all that see a key."""
    generator = torch.Generator().manual_seed(1)
    torch.manual_seed(0)
    if TYPES[model_type] == "AutoModelForImageClassification":
        config = getattr(model.config, "vision_config", model.config)
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        return model(pixel_values=torch.randn(2, 3, *sides, generator=generator)).logits
    tokens = torch.randint(3, WORDS - 1, (3, TOKENS), generator=generator)
    real = torch.ones_like(tokens)
    real[1, :4] = real[2, -2:] = 0
    inputs = {"input_ids": tokens, "attention_mask": real}
    if model.config.is_encoder_decoder:
        return model(**inputs, decoder_input_ids=tokens[:, :9]).logits
    return model(**inputs).logits[real.cumsum(1) > 0]
