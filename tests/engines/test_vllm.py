"""vLLM itself on the CPU back end, against Transformers."""

import gc
import os
import sys
from pathlib import Path

import checkpoints
import loopback
import pytest

import truetile as tt

pytestmark = pytest.mark.timeout(600)

SMALL = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32}
ON_CPU = {"dtype": "float32", "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.05}
NGRAMS = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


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
def start():
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    def engine(checkpoint, backend="TRUETILE", **options):
        gc.collect()  # or an earlier engine's end would undo this one's start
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
    checkpoint.assert_as_near_as_fp8([*answers(engine, checkpoint)])


def test_what_it_cannot_serve_is_refused_at_the_start(start, tmp_path):
    checkpoint = checkpoints.tiny(tmp_path, "deepseek_v3", "fp8")
    other = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    with pytest.raises((tt.Unsupported, ValueError), match="takes FP8 in blocks of 128"):
        start(checkpoint, quantization="truetile", hf_overrides=other)
    with pytest.raises(ValueError, match="TRUETILE_MLA serves"):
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
