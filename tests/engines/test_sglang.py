"""SGLang's server on the CPU back end, against Transformers."""

import gc
import multiprocessing
import os
import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import checkpoints
import loopback
import pytest

import truetile as tt

pytestmark = pytest.mark.timeout(600)

CHUNK, TOKENS = 32, 12
FLAGS = [
    *("--attention-backend=truetile", "--device=cpu", "--dtype=float32"),
    *("--grammar-backend=none", "--disable-overlap-schedule", "--skip-server-warmup"),
    *("--max-total-tokens=1024", "--max-running-requests=4", "--context-length=128"),
    *(f"--chunked-prefill-size={CHUNK}", "--cuda-graph-bs-decode", "1", "4"),
]
GRAPHS, DRAFT_GRAPHS = "DecodeCudaGraphRunner", "EAGLEDraftCudaGraphRunner"


@pytest.fixture(scope="module", autouse=True)
def on_cpu():
    with pytest.MonkeyPatch.context() as changes:
        changes.syspath_prepend(loopback.STAND_INS)
        changes.setenv("PYTHONPATH", str(loopback.STAND_INS), prepend=os.pathsep)
        changes.setenv("SGLANG_USE_CPU_ENGINE", "1")
        changes.setenv("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", "0")
        yield


@pytest.fixture
def flags(monkeypatch, tmp_path):
    monkeypatch.setenv("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tmp_path}/store")
    return [*FLAGS, f"--nccl-port={loopback.free_port()}"]


@pytest.fixture
def serve(flags, tmp_path):
    """Most of a start is three processes' imports, so these servers are forked after them."""
    import sglang.srt.entrypoints.http_server
    import sglang.srt.models.registry  # noqa: F401
    import sglang_as_on_gpu
    from sglang import launch_server

    def main(graphs, arguments):
        gc.freeze()
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None
        sglang_as_on_gpu.speculate()
        sglang_as_on_gpu.allow_fp8_caches()
        sglang_as_on_gpu.allow_trees_in_pages()
        if graphs:
            sglang_as_on_gpu.capture_graphs(tmp_path / "replays")
        launch_server.load_plugins()
        launch_server.run_server(launch_server.prepare_server_args(arguments))

    @contextmanager
    def server(checkpoint, *more, graphs=()):
        arguments = f"--model-path={checkpoint.folder}", *flags, *more
        with loopback.server(partial(main, graphs), *arguments) as post:
            yield post
        if graphs:
            assert {*(tmp_path / "replays").read_text().split()} == {*graphs}

    return server


def generate(post, checkpoint):
    """A batch whose first prompt is longer than a step, then a prompt with a cached prefix."""
    greedy = {"temperature": 0, "max_new_tokens": TOKENS, "ignore_eos": True}
    results = [
        result["meta_info"]
        for batch in (checkpoint.prompts[:-1], checkpoint.prompts[-1:])
        for result in post(
            "/generate", input_ids=batch, sampling_params=greedy, return_logprob=True
        )
    ]
    assert len(checkpoint.prompts[0]) > CHUNK
    assert results[-1]["cached_tokens"] > 0
    answers = []
    for prompt, result in zip(checkpoint.prompts, results, strict=True):
        given, answer, _ = zip(*result["output_token_logprobs"], strict=True)
        assert len(answer) == TOKENS
        answers.append((prompt, list(answer), given))
    return answers, [result.get("spec_verify_ct") for result in results]


def test_smollm_matches_transformers(flags):
    checkpoint = checkpoints.smollm()
    command = sys.executable, "-m", "sglang.launch_server", "--model-path", checkpoint.folder
    with loopback.server(*command, *flags) as post:
        answers, _ = generate(post, checkpoint)
    for answer in answers:
        checkpoint.assert_greedy(*answer)


@pytest.mark.parametrize("architecture", ["gpt_oss", "deepseek_v3"])
def test_tiny_models_match_transformers(serve, tmp_path, architecture):
    checkpoint = checkpoints.tiny(tmp_path, architecture)
    with serve(checkpoint, "--page-size=16", graphs=[GRAPHS]) as post:
        answers, _ = generate(post, checkpoint)
    for answer in answers:
        checkpoint.assert_greedy(*answer)


@pytest.mark.parametrize("architecture", ["gpt_oss", "deepseek_v3"])
def test_fp8_caches_are_near_transformers(serve, monkeypatch, tmp_path, architecture):
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")  # the other tests have the usual layout
    monkeypatch.setenv("TRUETILE_FP8_QUERIES", "1")  # which latent attention does without
    checkpoint = checkpoints.tiny(tmp_path, architecture)
    with serve(checkpoint, "--page-size=16", "--kv-cache-dtype=fp8_e4m3") as post:
        answers, _ = generate(post, checkpoint)
    with pytest.raises(AssertionError):  # or the cache is not in FP8
        checkpoint.assert_greedy(*answers[0])
    checkpoint.assert_as_near_as("fp8_1x128", answers)


@pytest.mark.parametrize(
    ("architecture", "page_size", "branches", "depth", "graphs"),
    [
        ("llama", 1, 2, 2, [GRAPHS, DRAFT_GRAPHS]),
        ("gpt_oss", 16, 1, 3, [GRAPHS, DRAFT_GRAPHS]),
        ("deepseek_v3", 16, 1, 3, [GRAPHS, DRAFT_GRAPHS]),
        ("llama", 8, 2, 2, []),
    ],
)
def test_drafts_are_guessed_and_verified(
    serve, tmp_path, architecture, page_size, branches, depth, graphs
):
    if architecture == "deepseek_v3":
        algorithm, (checkpoint, draft) = "EAGLE", checkpoints.with_mtp(tmp_path)
    else:
        algorithm, (checkpoint, draft) = (
            "STANDALONE",
            checkpoints.with_draft(tmp_path, architecture),
        )
    whole_tree = sum(branches**level for level in range(depth + 1))
    with serve(
        checkpoint,
        *(f"--speculative-algorithm={algorithm}", f"--speculative-draft-model-path={draft.folder}"),
        *(f"--speculative-eagle-topk={branches}", f"--speculative-num-steps={depth}"),
        *(f"--speculative-num-draft-tokens={whole_tree}", f"--page-size={page_size}"),
        graphs=graphs,
    ) as post:
        answers, rounds = generate(post, checkpoint)
    for answer in answers:
        checkpoint.assert_greedy(*answer)
    # A draft is not given the first token. After a prefix hit, it sees one of another request.
    assert rounds[:-1] == [draft.rounds(p[1:], a, depth, branches) for p, a, _ in answers[:-1]]


def test_ngrams_are_verified(serve, tmp_path):
    checkpoint = checkpoints.tiny(tmp_path, "llama")
    flags = "--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=5"
    flags += "--speculative-ngram-max-bfs-breadth=1", "--speculative-ngram-capacity=10000"
    with serve(checkpoint, *flags, "--page-size=16", graphs=[GRAPHS]) as post:
        (first, slow), (second, fast) = generate(post, checkpoint), generate(post, checkpoint)
    for answer in (*first, *second):
        checkpoint.assert_greedy(*answer)
    assert sum(fast) < sum(slow)


def obstacles(runner):
    """For each, a change to SGLang's own objects. It could start few of these on a CPU."""
    from sglang.srt.layers.radix_attention import AttentionType
    from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    layer = partial(patch.multiple, runner.model.model.layers[-1].self_attn.attn_mqa)
    draft = partial(patch.multiple, runner, is_draft_worker=True)
    return {
        "a unified memory pool": patch.object(runner.runner_ids, "is_translating", True),
        "context parallelism": get_parallel().override(dcp_size=2),
        "diffusion": get_exec().dllm.override(dllm_algorithm="LowConfidence"),
        "a draft model for DFLASH": draft(spec_algorithm=SpeculativeAlgorithm.DFLASH),
        "a draft model for FROZEN_KV_MTP": draft(spec_algorithm=SpeculativeAlgorithm.FROZEN_KV_MTP),
        "trees of guesses": get_spec().override(
            speculative_eagle_topk=2, speculative_num_draft_tokens=4
        ),
        "full graphs of latent prefills": patch.object(
            get_exec().graph.cuda_graph_config.prefill, "backend", "full"
        ),
        "chunked attention": patch.object(runner, "attention_chunk_size", 8),
        "cross-attention": layer(is_cross_attention=True),
        "attention that is not causal": layer(attn_type=AttentionType.ENCODER_ONLY),
        "a cap other than tanh": layer(logit_capping_method="clamp"),
        "a temperature by position": layer(xai_temperature_len=8),
        "anchored windows": layer(window_anchor_at_start=True),
    }


def test_each_thing_that_it_lacks_is_named(serve, monkeypatch, tmp_path):
    """The checks run in the scheduler's process, whose start fails if one of them does."""
    from sglang.srt.runtime_context import get_spec

    from truetile.integrations.sglang.attention import Backend

    def checked(backend, runner):
        for need, change in obstacles(runner).items():
            with change, pytest.raises(tt.Unsupported, match=f"flags need {need}"):
                make(backend, runner)
        with (
            patch.object(runner, "is_draft_worker", True),
            get_spec().override(enable_multi_layer_eagle=True),
            pytest.raises(tt.Unsupported, match="need a draft model for multi-layer EAGLE"),
        ):
            make(backend, runner)
        (tmp_path / "checked").touch()
        make(backend, runner)

    make = Backend.__init__
    monkeypatch.setattr(Backend, "__init__", checked)
    with serve(checkpoints.tiny(tmp_path, "deepseek_v3")):
        assert (tmp_path / "checked").exists()


def test_a_refusal_ends_the_start(serve, tmp_path, capfd):
    checkpoint = checkpoints.tiny(tmp_path, "gpt_oss")
    flags = "--speculative-algorithm=STANDALONE", f"--speculative-draft-model-path={tmp_path}"
    flags += "--speculative-eagle-topk=2", "--speculative-num-steps=2"
    flags += "--speculative-num-draft-tokens=4", "--kv-cache-dtype=fp8_e5m2"
    with pytest.raises(ChildProcessError), serve(checkpoint, *flags):
        pass
    needs = "a cache in torch.float8_e5m2 and trees of guesses with windows"
    assert f"Unsupported: this model and these flags need {needs}" in capfd.readouterr().err
