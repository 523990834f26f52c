"""SGLang's server on the CPU back end, against Transformers."""

import os
import sys
from contextlib import contextmanager

import checkpoints
import loopback
import pytest

pytestmark = pytest.mark.timeout(600)

CHUNK = 32


@pytest.fixture
def serve(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(loopback.STAND_INS), prepend=os.pathsep)
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    monkeypatch.setenv("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tmp_path}/store")

    @contextmanager
    def server(checkpoint, *flags):
        with loopback.server(
            *(sys.executable, "-m", "sglang.launch_server", "--model-path", checkpoint.folder),
            *("--attention-backend=truetile", "--device=cpu", "--dtype=float32"),
            *("--grammar-backend=none", "--disable-overlap-schedule", "--skip-server-warmup"),
            *("--max-total-tokens=1024", "--max-running-requests=4", "--context-length=128"),
            *(f"--chunked-prefill-size={CHUNK}", f"--nccl-port={loopback.free_port()}", *flags),
        ) as post:
            yield post

    return server


def assert_greedy(post, checkpoint, tokens=12):
    """On a batch whose first prompt is longer than a step, then a prompt with a cached prefix."""
    greedy = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    results = [
        result
        for batch in (checkpoint.prompts[:-1], checkpoint.prompts[-1:])
        for result in post(
            "/generate", input_ids=batch, sampling_params=greedy, return_logprob=True
        )
    ]
    assert len(checkpoint.prompts[0]) > CHUNK
    assert results[-1]["meta_info"]["cached_tokens"] > 0
    for prompt, result in zip(checkpoint.prompts, results, strict=True):
        given, answer, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
        assert len(answer) == tokens
        checkpoint.assert_greedy(prompt, list(answer), given)


def test_smollm_matches_transformers(serve):
    checkpoint = checkpoints.smollm()
    with serve(checkpoint) as post:
        assert_greedy(post, checkpoint)


@pytest.mark.parametrize("architecture", ["gpt_oss", "deepseek_v3"])
def test_tiny_models_match_transformers(serve, tmp_path, architecture):
    checkpoint = checkpoints.tiny(tmp_path, architecture)
    with serve(checkpoint, "--page-size=16") as post:
        assert_greedy(post, checkpoint)
