"""vLLM itself on the CPU back end, against Transformers."""

import gc
import json
import os
import sys
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from unittest.mock import patch

import checkpoints
import loopback
import pytest
import torch
from safetensors.torch import load, save_file

import truetile as tt
from truetile import _prepare

pytestmark = pytest.mark.timeout(600)

SMALL = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32}
ON_CPU = {"dtype": "float32", "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.05}
NGRAMS = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
SPARSE = {"backend": "TRUETILE_MLA_SPARSE", "tokenizer_mode": "hf"}


@pytest.fixture(scope="module", autouse=True)
def on_cpu(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (package := site / "vllm_on_cpu-0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: vllm-on-cpu\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.platform_plugins]\ntests=vllm_on_cpu:platform")
    with pytest.MonkeyPatch.context() as patch:
        for folder in (site, loopback.STAND_INS):
            patch.syspath_prepend(folder)
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        yield


@pytest.fixture
def start(monkeypatch):
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    monkeypatch.setattr(gc, "unfreeze", lambda: None)

    def engine(checkpoint, backend="TRUETILE", **options):
        gc.collect()  # or an earlier engine's end would undo this one's start
        gc.freeze()  # vLLM collects often, and what it has imported takes half a second to visit
        return vllm.LLM(
            str(checkpoint.folder),
            attention_backend=backend,
            enforce_eager=True,
            compilation_config={"custom_ops": ["none"]},
            **SMALL | ON_CPU | options,
        )

    yield engine
    cleanup_dist_env_and_memory()


def answers(engine, checkpoint, tokens=12):
    """A batch whose first prompt is longer than a step, then a prompt with a cached prefix."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    *batch, last = ({"prompt_token_ids": prompt} for prompt in checkpoint.prompts)
    results = [*engine.generate(batch, greedy), *engine.generate(last, greedy)]
    assert len(checkpoint.prompts[0]) > SMALL["max_num_batched_tokens"]
    assert results[-1].num_cached_tokens > 0
    for result in results:
        answer = result.outputs[0]
        assert len(answer.token_ids) == tokens
        given = zip(answer.token_ids, answer.logprobs, strict=True)
        yield result.prompt_token_ids, list(answer.token_ids), [row[t].logprob for t, row in given]


def test_smollm_matches_transformers(start):
    checkpoint = checkpoints.smollm()
    for answer in answers(start(checkpoint, block_size=16), checkpoint):
        checkpoint.assert_greedy(*answer)


@pytest.mark.parametrize(
    ("architecture", "format", "options"),
    [
        ("gpt_oss", "mxfp4", {"speculative_config": NGRAMS}),
        ("deepseek_v3", None, {"backend": "TRUETILE_MLA", "speculative_config": NGRAMS}),
    ],
)
def test_tiny_models_match_transformers(start, tmp_path, architecture, format, options):
    checkpoint = checkpoints.tiny(tmp_path, architecture, format)
    engine = start(checkpoint, quantization="truetile", block_size=16, **options)
    for answer in answers(engine, checkpoint):
        checkpoint.assert_greedy(*answer)


@pytest.mark.parametrize(
    ("architecture", "format", "options"),
    [
        ("deepseek_v3", "fp8", {"backend": "TRUETILE_MLA"}),
        ("gpt_oss", None, {"kv_cache_dtype": "fp8"}),
    ],
)
def test_fp8_is_near_transformers(start, tmp_path, architecture, format, options):
    checkpoint = checkpoints.tiny(tmp_path, architecture, format)
    engine = start(checkpoint, quantization="truetile", block_size=16, **options)
    checkpoint.assert_as_near_as("fp8_1x128", [*answers(engine, checkpoint)])


def test_fp8_queries(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETILE_FP8_QUERIES", "1")
    checkpoint, dtypes, attend = checkpoints.tiny(tmp_path, "gpt_oss"), set(), tt.paged_attention
    engine = start(checkpoint, quantization="truetile", block_size=16, kv_cache_dtype="fp8")
    monkeypatch.setattr(
        tt, "paged_attention", lambda q, **rest: dtypes.add(q.dtype) or attend(q, **rest)
    )
    checkpoint.assert_as_near_as("fp8_1x128", [*answers(engine, checkpoint)])
    assert dtypes == {torch.float8_e4m3fn}
    assert import_module("vllm.envs").compile_factors()["TRUETILE_FP8_QUERIES"]


@pytest.mark.parametrize(
    ("architecture", "format", "prepared"),
    [
        ("deepseek_v3", "modelopt-nvfp4", True),
        ("qwen3_moe", "modelopt-nvfp4", False),
        ("qwen3_moe", "modelopt-mxfp8", False),
        ("qwen3_moe", "modelopt-mxfp4", False),
        ("qwen3_moe", "compressed-mxfp8", False),
        ("deepseek_v3", "compressed-mxfp4", True),
    ],
)
def test_checkpoints_of_other_makers(start, monkeypatch, tmp_path, architecture, format, prepared):
    """Each part of a fused layer has its own global scale. Hopper has its weights prepared."""
    checkpoint = checkpoints.tiny(tmp_path, architecture, format)
    monkeypatch.setattr(_prepare, "helps_on", lambda device: prepared)
    backend = "TRUETILE_MLA" if architecture == "deepseek_v3" else "TRUETILE"
    engine = start(checkpoint, backend, quantization="truetile", block_size=16)
    (dtypes,) = engine.apply_model(lambda model: {each.dtype for each in model.parameters()})
    assert (torch.int32 in dtypes) == prepared
    checkpoint.assert_as_near_as("bfloat16", [*answers(engine, checkpoint, 6)])


@pytest.mark.parametrize(
    ("format", "key"), [("modelopt-nvfp4", "{0}_proj.{0}_scale"), ("compressed-mxfp4", "{0}_scale")]
)
def test_a_checkpoint_brings_its_fp8_cache(start, tmp_path, format, key):
    checkpoint, scales = checkpoints.tiny(tmp_path, "qwen3_moe", format), {"k": 0.03, "v": 0.05}
    tensors = load((file := tmp_path / "model.safetensors").read_bytes())
    for layer, (name, scale) in product(range(2), scales.items()):
        tensors[f"model.layers.{layer}.self_attn.{key.format(name)}"] = torch.tensor([scale])
    save_file(tensors, file)
    config = json.loads((file := tmp_path / "config.json").read_text())
    scheme = {"dynamic": False, "num_bits": 8, "type": "float"}
    if format.startswith("compressed"):
        scheme |= {"strategy": "tensor", "symmetric": True}
    config["quantization_config"]["kv_cache_scheme"] = scheme
    file.write_text(json.dumps(config))
    engine = start(checkpoint, quantization="truetile", block_size=16)
    (layer,) = engine.apply_model(lambda model: model.model.layers[1].self_attn.attn)
    assert layer.kv_cache_dtype.startswith("fp8")
    assert {"k": layer._k_scale.item(), "v": layer._v_scale.item()} == pytest.approx(scales)
    checkpoint.assert_as_near_as("fp8_1x128", [*answers(engine, checkpoint)])


def use_models(monkeypatch, fused=False):
    """On an NVIDIA GPU, vLLM has other classes for its sparse models, with fused Triton kernels.

    Given a class, vLLM also starts no process to inspect it, which would take ten seconds.
    """
    from vllm import ModelRegistry
    from vllm.model_executor.models.gemma4 import Gemma4ForCausalLM
    from vllm.models import deepseek_v32 as plain
    from vllm.models.deepseek_v32.nvidia import model, mtp

    classes = {
        "Gemma4ForCausalLM": Gemma4ForCausalLM,
        "DeepseekV32ForCausalLM": (model if fused else plain).DeepseekV32ForCausalLM,
        "GlmMoeDsaForCausalLM": model.DeepseekV32ForCausalLM
        if fused
        else plain.GlmMoeDsaForCausalLM,
        "DeepseekV32MTPModel": (mtp if fused else plain).DeepseekV32MTP,
    }
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    for name, chosen in classes.items():
        ModelRegistry.register_model(name, chosen)


def test_gemma_4_matches_transformers(start, monkeypatch, tmp_path):
    use_models(monkeypatch)
    checkpoint = checkpoints.tiny(tmp_path, "gemma4_text")
    engine = start(checkpoint, block_size=16)
    (dims,) = engine.apply_model(lambda x: [y.self_attn.attn.head_size for y in x.model.layers])
    assert dims == [256, 512] * 2
    for answer in answers(engine, checkpoint, 4):
        checkpoint.assert_greedy(*answer)


@pytest.mark.parametrize(
    ("architecture", "cache", "fused"),
    [
        ("deepseek_v32", "fp8_ds_mla", False),
        ("glm_moe_dsa", "auto", False),
        ("glm_moe_dsa", "fp8_ds_mla", True),
    ],
)
def test_sparse_models_match_transformers(start, monkeypatch, tmp_path, architecture, cache, fused):
    """Prompts are longer than the top k. GLM's second layer reuses the first one's choice."""

    def spy(q, pool, slots, *, index_lens, real=tt.sparse_attention, **options):
        assert torch.equal(index_lens, (slots >= 0).sum(1).int())
        lengths.update(index_lens.tolist())
        return real(q, pool, slots, index_lens=index_lens, **options)

    checkpoint, lengths = checkpoints.tiny(tmp_path, architecture), set()
    if cache != "auto":
        checkpoints.round_latents(checkpoint.model)
    use_models(monkeypatch, fused)
    engine = start(
        checkpoint, **SPARSE, quantization="truetile", block_size=16, kv_cache_dtype=cache
    )
    assert engine.apply_model(lambda model: "nvidia" in type(model).__module__) == [fused]
    monkeypatch.setattr(tt, "sparse_attention", spy)
    for answer in answers(engine, checkpoint, 4):
        checkpoint.assert_greedy(*answer)
    assert lengths == set(range(1, checkpoints.INDEXER["index_topk"] + 1))


@pytest.mark.parametrize(
    ("backend", "changes", "cause"),
    [
        ("attention", {}, "which TRUETILE_MLA_SPARSE serves"),
        ("mla", {}, "which TRUETILE_MLA_SPARSE serves"),
        ("sparse", {"kv_cache_dtype": "fp8"}, "is fp8_ds_mla"),
        ("sparse", {"kv_cache_dtype": "nvfp4_ds_mla"}, "kv_cache_dtype not supported"),
        ("sparse", {"kv_cache_dtype": "fp8_ds_mla", "dtype": torch.float16}, "beside a model in"),
        ("sparse", {"device_capability": (10, 0)}, "compute capability not supported"),
        ("sparse", {"use_dcp": True}, "DCP not supported"),
    ],
)
def test_what_sparse_attention_lacks_is_declared(backend, changes, cause):
    from vllm.platforms.interface import DeviceCapability

    needs = {"head_size": 576, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 64}
    needs |= dict.fromkeys(["has_sink", "use_mm_prefix", "use_per_head_quant_scales"], False)
    needs |= {"use_mla": True, "use_sparse": True, "attn_type": "decoder"} | changes
    needs["device_capability"] = DeviceCapability(*needs.get("device_capability", (9, 0)))
    module = import_module(f"truetile.integrations.vllm.{backend}")
    assert cause in str(module.Backend.validate_configuration(**needs))


def test_batch_invariance(start, monkeypatch, tmp_path):
    """On a CPU the bits agree anyway, so each call's setting is checked too."""
    from vllm import SamplingParams
    from vllm.model_executor.determinism import batch_invariant

    @contextmanager
    def config(real=tt.config, **settings):
        with real(**settings), patch.dict(current, settings):
            yield

    def spy(name, operation, *arguments, **options):
        seen.add((name, current.get("batch_invariant")))
        return operation(*arguments, **options)

    def last_states(prompts):
        states.clear()
        engine.reset_prefix_cache()
        greedy = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
        engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy)
        return {tuple(row) for each in states for row in each.tolist()}

    def row_by_row(x, weight, bias=None):
        """For the layers that are not quantised, since torch's products follow the batch."""
        return (x[..., None, :] * weight).sum(-1)

    def watch(model):
        model.logits_processor.register_forward_pre_hook(lambda _, x: states.append(x[1].clone()))

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # For the rest of the process, vLLM would swap torch's kernels for Triton's, and tune NCCL.
    for name in ("enable_batch_invariant_mode", "override_envs_for_invariance"):
        monkeypatch.setattr(batch_invariant, name, lambda: None)
    current, seen, states = {}, set(), []
    checkpoint = checkpoints.tiny(tmp_path, "qwen3_moe", "compressed-nvfp4")
    engine = start(checkpoint, quantization="truetile", block_size=16)
    checkpoint.assert_as_near_as("bfloat16", [*answers(engine, checkpoint, 6)])
    engine.apply_model(watch)
    names = "paged_attention", "scaled_mm", "moe"
    monkeypatch.setattr(torch.nn.functional, "linear", row_by_row)
    monkeypatch.setattr(tt, "config", config)
    for name in names:
        monkeypatch.setattr(tt, name, partial(spy, name, getattr(tt, name)))
    alone = last_states(checkpoint.prompts[2:3])
    assert len(alone) == 4
    assert alone < last_states(checkpoint.prompts)
    assert seen == {(name, True) for name in names}


@pytest.mark.parametrize(
    ("method", "architecture", "options"),
    [
        ("draft_model", "bloom", {}),
        ("mtp", "deepseek_v3", {"backend": "TRUETILE_MLA"}),
        ("mtp", "deepseek_v32", SPARSE),
    ],
)
def test_drafts_are_guessed_and_verified(
    start, monkeypatch, tmp_path, method, architecture, options
):
    """Bloom has ALiBi, and a number of heads that is no power of 2."""
    use_models(monkeypatch)
    speculation = {"method": method, "num_speculative_tokens": 3}
    if method == "mtp":
        checkpoint, draft = checkpoints.with_mtp(tmp_path, architecture)
    else:
        checkpoint, draft = checkpoints.with_draft(tmp_path, architecture)
        speculation["model"] = str(draft.folder)
    fixed = {"speculative_config": speculation, "disable_log_stats": False, "block_size": 16}
    engine = start(checkpoint, quantization="truetile", **fixed | options)
    results = [*answers(engine, checkpoint, 8)]
    for answer in results:
        checkpoint.assert_greedy(*answer)
    (rounds,) = (x.value for x in engine.get_metrics() if x.name == "vllm:spec_decode_num_drafts")
    shift = method == "mtp"
    if shift:  # that layer is not given the first token, and gets zeros for the second
        words = draft.model.get_input_embeddings()
        words.register_forward_hook(lambda _, x, out: out.index_fill(1, torch.tensor(0), 0))
    assert rounds == sum(draft.rounds(prompt[shift:], answer, 3) for prompt, answer, _ in results)


def test_slopes_keep_their_precision():
    from vllm.utils.torch_utils import set_default_torch_dtype

    from truetile.integrations.vllm.attention import Impl

    with set_default_torch_dtype(torch.bfloat16):  # as while vLLM builds a model
        slopes = Impl(1, 64, 0.125, 1, [0.5**0.5], None, "auto").alibi_slopes
    assert slopes.item() == pytest.approx(0.5**0.5, rel=1e-7)


def test_what_it_cannot_serve_is_refused_at_the_start(start, tmp_path):
    checkpoint = checkpoints.tiny(tmp_path, "deepseek_v3", "fp8")
    other = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    with pytest.raises((tt.Unsupported, ValueError), match="takes FP8 in blocks of 128"):
        start(checkpoint, quantization="truetile", hf_overrides=other)
    with pytest.raises(ValueError, match="TRUETILE_MLA serves"):
        start(checkpoint, quantization="truetile")


def compressed(format, group_size=16):
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": group_size}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        (NVFP4 | {"quant_algo": "MIXED_PRECISION"}, "ModelOpt's MIXED_PRECISION"),
        (NVFP4 | {"group_size": 32}, "NVFP4 in blocks of 32"),
        (NVFP4 | {"pre_quant_scale": True}, "a pre_quant_scale"),
        (NVFP4 | {"weight_scale_encoding": "other"}, "a weight_scale_encoding"),
        (compressed("pack-quantized"), "the format pack-quantized for Linear"),
        (compressed("mxfp4-pack-quantized"), "mxfp4-pack-quantized in blocks of 16"),
        (compressed("nvfp4-pack-quantized") | {"transform_config": {"a": 1}}, "a transform_config"),
    ],
)
def test_other_quantization_is_refused_by_name(tmp_path, config, cause):
    from vllm.engine.arg_utils import EngineArgs

    checkpoints.tiny(tmp_path, "llama")
    options = {"quantization": "truetile", "hf_overrides": {"quantization_config": config}}
    with pytest.raises((tt.Unsupported, ValueError), match=f"the checkpoint has {cause};"):
        EngineArgs(model=str(tmp_path), **options, **SMALL).create_engine_config()


@pytest.mark.parametrize(
    ("architecture", "sizes", "config", "cause"),
    [
        ("llama", {}, NVFP4, "quantises lm_head"),
        ("llama", {"intermediate_size": 48}, NVFP4, "down_proj has 48 inputs"),
        ("gpt_oss", {}, NVFP4, "biases or gpt-oss's activation"),
        (
            "qwen3_moe",
            {},
            compressed("nvfp4-pack-quantized") | {"ignore": ["re:.*experts.*down_proj"]},
            "several formats in model.layers.1.mlp.experts",
        ),
    ],
)
def test_layers_are_refused_by_name(start, tmp_path, architecture, sizes, config, cause):
    checkpoint = checkpoints.tiny(tmp_path, architecture, **sizes)
    with pytest.raises(tt.Unsupported, match=cause):
        start(checkpoint, quantization="truetile", hf_overrides={"quantization_config": config})


def test_a_missing_global_scale_is_refused(start, tmp_path):
    checkpoint = checkpoints.tiny(tmp_path, "qwen3_moe", "modelopt-nvfp4")
    tensors = load((file := tmp_path / "model.safetensors").read_bytes())
    del tensors["model.layers.1.self_attn.k_proj.weight_scale_2"]
    save_file(tensors, file)
    with pytest.raises(tt.InvalidArgument, match="lacks a weight_scale_2"):
        start(checkpoint, quantization="truetile")


def test_nothing_is_chosen_unless_it_is_asked_for(tmp_path):
    from vllm.engine.arg_utils import EngineArgs

    folder = checkpoints.tiny(tmp_path, "deepseek_v3", "fp8").folder
    config = EngineArgs(model=str(folder), **SMALL).create_engine_config()
    assert (config.model_config.quantization, config.attention_config.backend) == ("fp8", None)


def test_the_server_answers(tmp_path):
    checkpoint = checkpoints.tiny(tmp_path, "gemma2")
    flags = [f"--{name}={value}" for name, value in (SMALL | ON_CPU).items()]
    flags += ["--enforce-eager", '--compilation-config={"custom_ops": ["none"]}']
    vllm, prompt = Path(sys.executable).with_name("vllm"), checkpoint.prompts[0]
    with loopback.server(vllm, "serve", tmp_path, "--attention-backend=TRUETILE", *flags) as post:
        request = {"max_tokens": 12, "temperature": 0, "logprobs": 0, "return_token_ids": True}
        (choice,) = post("/v1/completions", prompt=prompt, **request)["choices"]
    checkpoint.assert_greedy(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
