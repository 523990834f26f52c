"""Models for an engine to serve, and what Transformers makes of its answers."""

import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import truetile as tt
from tiny_models import WORDS, save_tiny_model

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 64}
TINY = {
    "gpt_oss": SIZES
    | {"num_key_value_heads": 2, "head_dim": 64, "sliding_window": 8, "intermediate_size": 64}
    | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": SIZES
    | {"num_key_value_heads": 4, "q_lora_rank": 128, "intermediate_size": 128}
    | {"moe_intermediate_size": 128, "n_routed_experts": 8, "num_experts_per_tok": 2}
    | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "topk_method": "noaux_tc"}
    | {"scoring_func": "sigmoid", "moe_layer_freq": 1, "rope_parameters": YARN},
    "bloom": {"hidden_size": 96, "n_head": 6},
    "qwen3_moe": SIZES
    | {"num_key_value_heads": 2, "head_dim": 32, "moe_intermediate_size": 64, "num_experts": 4}
    | {"num_experts_per_tok": 2, "intermediate_size": 64, "mlp_only_layers": [0]}
    | {"attention_bias": False, "norm_topk_prob": True},
    "llama": SIZES | {"num_key_value_heads": 2, "intermediate_size": 64},
    "gemma2": SIZES
    | {"num_key_value_heads": 2, "head_dim": 32, "sliding_window": 8, "intermediate_size": 64}
    | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
}
INDEXER = {"index_topk": 12, "index_n_heads": 8}
TINY["deepseek_v32"] = TINY["deepseek_v3"] | INDEXER
TINY["glm_moe_dsa"] = TINY["deepseek_v32"] | {
    "rope_parameters": None,
    "index_topk_pattern": "FS",
    "indexer_rope_interleave": True,
}
TINY["gemma4_text"] = (
    SIZES
    | {"num_key_value_heads": 2, "head_dim": 256, "sliding_window": 8, "intermediate_size": 64}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0}
)
NOISE = 0.01
UNQUANTIZED = ["lm_head", "model.layers.1.mlp.gate", "model.layers.0.self_attn.o_proj"]
STORY = "Once upon a time, in a village by the sea, there lived an old fisherman and his cat. " * 2


@dataclass
class Checkpoint:
    folder: Path
    model: torch.nn.Module
    prompts: list[list[int]]  # the last starts with the first

    def log_probabilities(self, prompt, answer):
        tokens = torch.tensor([[*prompt, *answer]])
        with torch.no_grad():
            logits = self.model(tokens, attention_mask=torch.ones_like(tokens)).logits
        return logits[0, len(prompt) - 1 : -1].log_softmax(-1)

    def chosen_log_probabilities(self, prompt, answer):
        """Of each token of the answer, and of the best in its place."""
        table = self.log_probabilities(prompt, answer)
        return table[range(len(answer)), answer], table.amax(-1)

    def rounds(self, prompt, answer, depth, branches=1):
        """Of verification, if this model drafts. A wrong draft shows only in this count."""
        guesses = self.log_probabilities(prompt, answer).topk(branches).indices
        hits = [token in row for token, row in zip(answer, guesses, strict=True)]
        rounds, done = 0, 1
        while done < len(answer):
            rounds, done = rounds + 1, done + [*hits[done : done + depth], False].index(False) + 1
        return rounds

    def assert_greedy(self, prompt, answer, log_probabilities):
        chosen, best = self.chosen_log_probabilities(prompt, answer)
        assert torch.equal(chosen, best)
        torch.testing.assert_close(torch.tensor(log_probabilities), chosen, rtol=0, atol=1e-3)

    def assert_as_near_as(self, format, answers):
        """Rounding may change a token. The error is held to twice that of rounded layer inputs."""

        def of_model():
            return torch.cat([self.chosen_log_probabilities(p, a)[0] for p, a, _ in answers])

        def rounded(layer, inputs):
            if format == "bfloat16":
                return inputs[0].bfloat16().float(), *inputs[1:]
            return tt.dequantize(tt.quantize(inputs[0], format), torch.float32), *inputs[1:]

        given, exact = torch.tensor([x for *_, row in answers for x in row]), of_model()
        for name, layer in self.model.named_modules():
            if "_proj" in name or name.endswith(".experts"):
                layer.register_forward_pre_hook(rounded)
        assert (given - exact).abs().mean() < 2 * (of_model() - exact).abs().mean()


def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    texts = STORY, "The capital of France is", "one two three one two three one", STORY + "One day"
    prompts = transformers.AutoTokenizer.from_pretrained(folder)(list(texts)).input_ids
    return Checkpoint(folder, _eager(folder), prompts)


def tiny(folder, architecture, format=None, **settings):
    torch.manual_seed(0)
    save_tiny_model(folder, architecture, **TINY[architecture] | settings)
    if format is not None:
        tensors = load_file(folder / "model.safetensors")
        stored, config = FORMATS[format](tensors)
        save_file(tensors, folder / "model.safetensors")
    model = _eager(folder)
    if format is not None:
        save_file(stored, folder / "stored")
        (folder / "stored").replace(folder / "model.safetensors")
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    prompts = [torch.randint(WORDS, (length,)).tolist() for length in (45, 3, 18)]
    return Checkpoint(folder, model, [*prompts, [*prompts[0], 1, 2, 3]])


def with_draft(folder, architecture):
    """The draft is a noisy copy, so it is right often but not always."""
    target, draft = tiny(folder, architecture), tiny(folder / "draft", architecture)
    for weight in draft.model.parameters():
        weight.data += NOISE * torch.randn_like(weight)
    draft.model.save_pretrained(draft.folder)
    return target, draft


def with_mtp(folder, architecture="deepseek_v3", **settings):
    """A DeepSeek whose second layer adds nothing. Its layer for multi-token prediction is a noisy
    copy of the first that ignores the hidden states, so Transformers can run it as a model."""
    settings |= {"first_k_dense_replace": 0, "num_nextn_predict_layers": 1}
    target = tiny(folder, architecture, **settings)
    tensors, width = load_file(folder / "model.safetensors"), SIZES["hidden_size"]
    for name, weight in tensors.items():
        if ".layers.1." in name and name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.zero_()
    noisy = {
        name: weight + NOISE * torch.randn_like(weight)
        for name, weight in tensors.items()
        if ".layers.0." in name
    }
    words = tensors["model.embed_tokens.weight"]
    words /= words.square().mean(-1, keepdim=True).sqrt()  # so that their norm changes nothing
    more = {f"{name}.weight": torch.ones(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    more["eh_proj.weight"] = torch.eye(width, 2 * width)
    more["embed_tokens.weight"] = words.clone()
    more["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    more |= {name.removeprefix("model.layers.0."): weight for name, weight in noisy.items()}
    more = {f"model.layers.2.{name}": weight for name, weight in more.items()}
    models = []
    for stored in (tensors | noisy, tensors | more):
        save_file(stored, folder / "stored")
        (folder / "stored").replace(folder / "model.safetensors")
        models.append(_eager(folder))
    return replace(target, model=models[1]), replace(target, model=models[0])


def _eager(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for name, layer in model.named_modules():
        if name.endswith(".indexer"):
            layer.forward = partial(_ScoresInFp8.run, layer.forward)
    return model


class _ScoresInFp8(torch.overrides.TorchFunctionMode):
    """Transformers' indexer leaves out the rounding of its queries and keys, so it would choose
    other keys than an engine. Its first product is theirs."""

    done = False

    @classmethod
    def run(cls, forward, *arguments, **options):
        with cls():
            return forward(*arguments, **options)

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.matmul and not self.done:
            self.done, arguments = True, (_rounded(arguments[0]), _rounded(arguments[1].mT).mT)
        return function(*arguments, **options or {})


def round_latents(model):
    """As a cache in DeepSeek-V3.2's FP8 format does."""

    def expand(original, latents, rotary):
        groups = _rounded(latents.unflatten(-1, (-1, 128)))
        return original(groups.flatten(-2), rotary.bfloat16().float())

    for layer in model.model.layers:
        layer.self_attn.expand_kv = partial(expand, layer.self_attn.expand_kv)


def _rounded(rows):
    scales = (rows.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales


def _as_gpt_oss(tensors):
    """Returns the stored form, and rounds `tensors` to its values."""
    stored = dict(tensors)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = tt.quantize(stored.pop(name).mT, "mxfp4")
        stored[f"{name}_blocks"] = weight.data.view(torch.uint8).unflatten(-1, (-1, 16))
        stored[f"{name}_scales"] = weight.scales.view(torch.uint8)
        tensors[name] = tt.dequantize(weight, torch.float32).mT.contiguous()
    return stored, {"quant_method": "mxfp4"}


def _as_deepseek(tensors):
    stored = dict(tensors)
    for name in [name for name in tensors if "_proj" in name and name.endswith("weight")]:
        weight = tt.quantize(tensors[name], "fp8_128x128")
        stored[name], stored[f"{name}_scale_inv"] = weight.data, weight.scales
        tensors[name] = tt.dequantize(weight, torch.float32)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return stored, config | {"weight_block_size": [128, 128]}


def _layers_to_quantize(tensors):
    """Up projections grow, so that their global scales are far from those of their gates."""
    names = [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]
    for name in names:
        if name.endswith("up_proj"):
            tensors[f"{name}.weight"] *= 1.7
    return [name for name in names if "_proj" in name and name not in UNQUANTIZED]


def _as_modelopt(format, tensors):
    names, stored = _layers_to_quantize(tensors), dict(tensors)
    for name in names:
        weight = tt.quantize(tensors[f"{name}.weight"], format)
        stored[f"{name}.weight"] = weight.data.view(torch.uint8) if "4" in format else weight.data
        stored[f"{name}.weight_scale"] = weight.scales.view(torch.uint8)
        if format == "nvfp4":
            stored[f"{name}.weight_scale"] = weight.scales
            stored[f"{name}.weight_scale_2"] = weight.global_scale.reshape(())
            stored[f"{name}.input_scale"] = torch.tensor(0.01)
        tensors[f"{name}.weight"] = tt.dequantize(weight, torch.float32)
    config = {"quant_method": "modelopt", "producer": {"name": "modelopt"}}
    return stored, config | {"quant_algo": format.upper(), "ignore": UNQUANTIZED}


def _as_compressed_tensors(preset, tensors):
    """That library writes it, from a model with a linear layer for each projection."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    names, model = _layers_to_quantize(tensors), torch.nn.Module()
    for name in (*names, *UNQUANTIZED):
        *path, leaf = name.split(".")
        parent, weight = model, tensors[f"{name}.weight"]
        for step in path:
            parent = parent._modules.setdefault(step, torch.nn.Module())
        parent.add_module(leaf, torch.nn.Linear(*weight.mT.shape, bias=False))
        parent.get_submodule(leaf).weight.data = weight.clone()
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = {"config_groups": {"group_0": scheme}, "ignore": UNQUANTIZED}
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(**config))
    for layer in map(model.get_submodule, names):
        blocks, scale = layer.weight.data.unflatten(1, (-1, scheme.weights.group_size)), None
        if preset == "NVFP4":
            layer.weight_global_scale.data = scale = generate_gparam(*blocks.aminmax())
            layer.input_global_scale.data.fill_(100)
        layer.weight_scale.data, _ = calculate_qparams(
            *blocks.aminmax(dim=2), scheme.weights, scale
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    quantized = {f"{name}.weight" for name in names}
    stored = {key: tensor for key, tensor in tensors.items() if key not in quantized}
    stored |= {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    for name in names:  # its own decompression would round to bfloat16
        weight = tt.BlockScaled.from_checkpoint(stored, f"{name}.")
        tensors[f"{name}.weight"] = tt.dequantize(weight, torch.float32)
    return stored, config


FORMATS = {"mxfp4": _as_gpt_oss, "fp8": _as_deepseek}
for each in ("nvfp4", "mxfp4", "mxfp8"):
    FORMATS[f"modelopt-{each}"] = partial(_as_modelopt, each)
    FORMATS[f"compressed-{each}"] = partial(_as_compressed_tensors, each.upper())
