"""`truetile verify` and `truetile bench` on mla_decode."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import truetile as tt
from latent import RAGGED, reference
from serving import TorchMachine, bench, on_each_device
from truetile.cli import main
from truetile.testing import mla
from truetile.testing.attention_reference import Expectation, whole
from truetile.testing.bench.suites import SUITES
from truetile.testing.machine import Machine
from truetile.testing.mla import CACHE_LAYOUTS, DEEPSEEK_SCALE, QUERY_LAYOUTS, MlaCase

pytestmark = pytest.mark.usefixtures("unmeasured_ceilings")

CASE = MlaCase(heads=5, page_size=3, fp8_scales="tensor").decode(RAGGED, queries=3)
LARGE_SCORES = MlaCase(heads=72, query_gain=100, scale=DEEPSEEK_SCALE).decode([200, 40])
SHAPE = ["--mla", "--batch", "3", "--heads", "4"]


@pytest.fixture
def run_verify(verify_only, tmp_path):
    """On these cases in place of all. Returns the exit status and the outcomes."""

    def run(device, *cases):
        verify_only(mla_decode=cases)
        path = tmp_path / "report.json"
        status = main(["verify", "--device", device, "--only", "mla_decode", "--output", str(path)])
        return status, json.loads(path.read_text())["cases"]

    return run


def spoil(monkeypatch, change):
    real = tt.mla_decode
    monkeypatch.setattr(tt, "mla_decode", lambda **arguments: real(**arguments | change(arguments)))


def test_the_reference_of_verify_agrees_with_that_of_the_tests():
    arguments = CASE.arguments(TorchMachine("cpu"))
    out, lse = (result.flatten(0, 1) for result in reference(arguments))
    expectation = Expectation(CASE, whole(CASE), CASE.unpaged(arguments))
    errors = expectation.errors({"out": out, "lse": lse.T})
    assert all(error.found < 1e-12 for error in errors.values()), errors


@pytest.mark.parametrize("machine", [Machine("cpu"), TorchMachine("cpu")], ids=["numpy", "torch"])
def test_the_layouts_have_the_strides_that_they_name(machine):
    def strides(name, **fields):
        case = MlaCase(heads=3, page_size=4, dtype="float16", **fields).decode([5, 6])
        return torch.as_tensor(case.arguments(machine)[name]).stride()

    caches = [strides("kv_cache", layout=layout) for layout in CACHE_LAYOUTS]
    assert caches == [(4 * 576, 576, 1), (4 * 640, 576, 1), (4 * 640, 640, 1)]
    queries = [strides("q_nope", query_layout=layout) for layout in QUERY_LAYOUTS]
    assert queries == [(3 * 512, 512, 1), (3 * 576, 3 * 576, 576, 1), (512, 2 * 512, 1)]


@on_each_device
def test_verify_passes(device, run_verify):
    status, outcomes = run_verify(device, CASE, LARGE_SCORES)
    assert status == 0
    assert outcomes[0]["case"] == "d576/512 h5/1 b6 s3/0..900 page3 fp8(tensor) causal"
    families = Machine(device).families or ["cpu"]
    assert len(outcomes) == 2 * len(families) + ("sm90" in families)  # which adds a cluster


def test_sums_over_576_dims_keep_the_accuracy_of_float32(run_verify):
    class InFloat32(Machine):
        dtypes = ("float32",)

    cases = [case for case in mla.cases(InFloat32("cpu")) if case.causal and case.heads <= 72]
    status, outcomes = run_verify("cpu", *cases)
    assert status == 0, outcomes


def test_verify_and_bench_notice_a_wrong_result(run_verify, monkeypatch, capsys):
    spoil(monkeypatch, lambda arguments: {"q_pe": np.zeros_like(arguments["q_pe"])})
    assert run_verify("cpu", CASE)[0] == 1
    assert main(["bench", "--device", "cpu", *SHAPE, "--cache-len", "50"]) == 1
    assert "wrong result" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_verify_notices_queries_that_were_scaled_in_16_bits(dtype, run_verify, monkeypatch):
    def scale_first(arguments):
        halves = {name: arguments[name] for name in ("q_nope", "q_pe")}
        scaled = {
            name: (q.astype("f") * DEEPSEEK_SCALE).astype(q.dtype) for name, q in halves.items()
        }
        return scaled | {"scale": 1.0}

    spoil(monkeypatch, scale_first)
    _, (outcome,) = run_verify("cpu", replace(LARGE_SCORES, dtype=dtype))
    assert outcome["out"] > outcome["out_limit"]


def test_verify_can_make_the_calls_alone(verify_only, monkeypatch, capsys):
    called = []
    verify_only(mla_decode=[CASE, LARGE_SCORES])
    monkeypatch.setattr(MlaCase, "compute", lambda case, *arguments: called.append(case))
    assert main(["verify", "--device", "cpu", "--only", "mla_decode", "--calls-only"]) == 0
    assert called == [CASE, LARGE_SCORES]
    assert "2 ran, unchecked" in capsys.readouterr().out


@on_each_device
def test_bench_times_a_shape(device, tmp_path):
    (result,) = bench(device, tmp_path, *SHAPE, "--seq-len", "2", "--cache-len", "198")
    assert result["case"] == "d576/512 h4/1 b3 s2/200 page64 causal"
    assert result["tflops"] * result["us"] * 1e6 == pytest.approx(2 * 3 * (199 + 200) * 4 * 1088)
    assert not result["peers_us"]


def test_bench_draws_the_cached_lengths_alone(tmp_path):
    flags = [
        "--seq-len",
        "4",
        "--cache-len",
        "500",
        "--random-lengths",
        "--fp8",
        "--page-size",
        "8",
    ]
    (result,) = bench("cpu", tmp_path, *SHAPE, *flags)
    assert result["case"] == "d576/512 h4/1 b3 s4/25..499 page8 fp8(float) causal"


def test_the_suite_counts_visible_pairs_and_reads_the_cache_once():
    wide, narrow, *_ = SUITES["mla"](True)
    cache, q_and_out = 128 * 4096 * 576, 128 * 16 * 1088 * 2
    assert (wide.cost().bytes, narrow.cost().bytes) == (2 * cache + q_and_out, cache + q_and_out)
    assert wide.cost().flops == narrow.cost().flops == 2 * 128 * 4096 * 16 * 1088
    assert MlaCase(heads=1).decode([2, 0], queries=5).cost().flops == 2 * (1 + 2) * 1088


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--mla needs --cache-len"),
        (["--cache-len", "5", "--head-dim", "64"], "--head-dim does not go with --mla"),
        (["--cache-len", "5", "--window", "3", "0"], "--window does not go with --mla"),
    ],
)
def test_bench_refuses_flags_that_do_not_go_together(arguments, message, capsys):
    assert main(["bench", "--device", "cpu", "--mla", *arguments]) == 1
    assert message in capsys.readouterr().err
