"""Random Hugging Face models that need no network."""

import pytest
import torch

WORDS = 64


def tiny_model(architecture, auto_class="AutoModelForCausalLM", **settings):
    transformers = pytest.importorskip("transformers")
    defaults = {"hidden_size": 64, "num_hidden_layers": 2, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=WORDS, initializer_range=0.15, **defaults | settings
    )
    model = getattr(transformers, auto_class).from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "sinks")):
            torch.nn.init.normal_(parameter, std=0.5)
    return model


def save_tiny_model(folder, architecture, **settings):
    """With a tokenizer whose words are the numbers below WORDS. Returns the model."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    model = tiny_model(architecture, **settings)
    model.save_pretrained(folder)

    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model
