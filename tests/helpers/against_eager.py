"""Tiny models of each kind, and the accuracy that they owe with attn_implementation="truetile"."""

import copy
import importlib
import inspect

import pytest
import torch

from tiny_models import WORDS, tiny_model

transformers = pytest.importorskip("transformers")
integration = importlib.import_module("truetile.integrations.transformers")

_MASK_PARAMETERS = inspect.signature(transformers.masking_utils.create_causal_mask).parameters
CACHE = "cache" if "cache" in _MASK_PARAMETERS else "past_key_values"  # by the version
HAS_BLOCKS = "block_sequence_ids" in _MASK_PARAMETERS

WINDOW = 7
_DECODER = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
}
# Every token takes every expert, so that rounding cannot change its route.
SETTINGS = {
    "llama": _DECODER,
    "qwen3": _DECODER,
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
    "gpt_bigcode": {"n_head": 4, "bos_token_id": None},
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "gemma2": _DECODER
    | {"sliding_window": WINDOW, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 12},
    "gpt_oss": _DECODER
    | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2}
    | {"experts_implementation": "eager"},
    "deepseek_v3": {name: value for name, value in _DECODER.items() if name != "head_dim"}
    | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 16, "first_k_dense_replace": 2}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16},
    "modernbert": {"auto_class": "AutoModelForMaskedLM", "num_attention_heads": 4}
    | {"intermediate_size": 64, "local_attention": 8, "pad_token_id": 0}
    | dict.fromkeys(["bos_token_id", "cls_token_id", "sep_token_id"]),
    "bert": {"auto_class": "AutoModelForMaskedLM", "num_attention_heads": 4}
    | {"intermediate_size": 64},
    "bart": {"auto_class": "AutoModelForSeq2SeqLM", "init_std": 0.15, "dropout": 0.0}
    | {"decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    | {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "forced_eos_token_id": None},
}
DECODERS = ["llama", "gemma2", "gpt_oss", "deepseek_v3"]

TOKENS = 24
PADDINGS = {
    "unpadded": ["1" * 24] * 3,
    "left": ["1" * 24, "0" * 5 + "1" * 19, "0" * 21 + "111"],
    "right": ["1" * 19 + "0" * 5, "1" * 24, "111" + "0" * 21],
    "both": ["00" + "1" * 19 + "000", "1" * 23 + "0", "0" * 9 + "1" * 15],
    "holes": ["1" * 8 + "000" + "1" * 13, "00" + "110" * 7 + "1", "1" * 24],
}


def model_of(architecture, **settings):
    return tiny_model(architecture, **SETTINGS[architecture] | settings)


def batch_of(padding, device):
    """Tokens, and their attention mask."""
    real = torch.tensor([list(map(int, row)) for row in PADDINGS[padding]])
    return torch.randint(3, WORDS, real.shape).to(device), real.to(device)


def variant(model, implementation, device, dtype=torch.float32):
    model = copy.deepcopy(model)
    model.set_attn_implementation(implementation)
    if model.config._attn_implementation != implementation:  # 5.4 will not switch ModernBERT
        loaded = type(model)._from_config(model.config, attn_implementation=implementation)
        loaded.load_state_dict(model.state_dict())
        model = loaded.train(model.training)
    assert model.config._attn_implementation == implementation
    return model.to(device, dtype)


def ready(architecture, device, **settings):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return variant(model_of(architecture, **settings), "truetile", device, dtype)


def check_against_eager(model, device, run, run_eager=None):
    """`run` takes a model and returns tensors by name.

    In float32 they agree to rounding. In bfloat16 their error is at most twice eager attention's.
    """
    run_eager = run_eager or run
    exact = run_eager(variant(model, "eager", device))
    if device == "cpu":
        found = run(variant(model, "truetile", device))
        assert found.keys() == exact.keys()
        for name, tensor in exact.items():
            assert (found[name] - tensor).norm() <= 1e-4 * tensor.norm() + 1e-6, name
        return
    found = run(variant(model, "truetile", device, torch.bfloat16))
    check_error(found, run_eager(variant(model, "eager", device, torch.bfloat16)), exact)


def check_error(found, plain, exact):
    """The gradients are taken together: the error of a few numbers is a matter of luck."""
    for names in (["logits"], exact.keys() - {"logits"}):
        ours, eagers = (
            sum((result[name].float() - exact[name]).square().sum() for name in names) ** 0.5
            for result in (found, plain)
        )
        assert ours <= 2 * eagers, names


def with_gradients(model, logits):
    logits = logits.float()
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    (logits * weights.to(logits.device)).mean().backward()
    named = model.named_parameters()
    return {"logits": logits.detach()} | {name: p.grad for name, p in named if p.grad is not None}


def training(tokens, real, **inputs):
    def run(model):
        logits = model(tokens, attention_mask=real, **{"use_cache": False} | inputs).logits
        assert logits.isfinite().all()
        return with_gradients(model, logits if real is None else logits[real.bool()])

    return run


def generation(tokens, real, new_tokens=10, **options):
    """Greedy. Later runs are held to the tokens of the first, so that near ties part nothing."""
    chosen = []

    def run(model):
        def follow(so_far, scores):
            forced = chosen[0][:, so_far.shape[1], None]
            return torch.full_like(scores, -torch.inf).scatter(1, forced, 0)

        result = model.generate(
            tokens,
            attention_mask=real,
            max_new_tokens=new_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            logits_processor=[follow] if chosen else [],
            **{"disable_compile": True} | options,
        )
        chosen.append(result.sequences)
        logits = torch.stack(result.logits, 1)
        if model.dtype == torch.float32:
            assert torch.equal(logits.argmax(2), chosen[0][:, -logits.shape[1] :])
        return {"logits": logits}

    return run
