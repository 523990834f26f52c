"""`truetile verify` and `truetile bench` on paged_attention and append_kv."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import truetile as tt
from serving import MIXED, TorchMachine, bench, on_each_device, reference
from truetile.cli import main
from truetile.testing.attention_reference import Expectation, whole
from truetile.testing.bench.suites import SUITES
from truetile.testing.kvcache import append_cases
from truetile.testing.machine import Machine
from truetile.testing.paged import LAYOUTS, PagedCase, lay_out

pytestmark = pytest.mark.usefixtures("unmeasured_ceilings")

BOTH = ["--only", "paged_attention", "append_kv"]
SHAPE = ["--batch", "3", "--heads", "4", "--kv-heads", "2", "--head-dim", "64"]
CASE = PagedCase(1, 0, 0, 4, 2, 64, 64, page_size=3, shared_pages=5, fp8_scales="heads")


@pytest.fixture
def report(verify_only, tmp_path):
    """Where verify writes, after a few cases in place of all."""
    cases = [CASE.serve(MIXED, margin=2), replace(CASE, ragged=False).serve([(3, 9), (3, 40)])]
    verify_only(paged_attention=cases, append_kv=append_cases(Machine("cuda"))[:4])
    return tmp_path / "report.json"


def test_the_reference_of_verify_agrees_with_plain_pytorch():
    case = replace(CASE, window=(50, None), sinks=True, alibi=True).serve(MIXED, margin=2)
    arguments = case.arguments(TorchMachine("cpu"))
    out, lse = reference(arguments, torch.float64)
    expectation = Expectation(case, whole(case), case.unpaged(arguments))
    errors = expectation.errors({"out": out, "lse": lse.T})
    assert all(error.found < 1e-12 for error in errors.values()), errors


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])
def test_the_layouts_differ_in_strides_alone(convert):
    k, v = convert(np.arange(480, dtype=np.float32).reshape(2, 5, 3, 2, 8))
    strides = {}
    for layout in LAYOUTS:
        laid_k, laid_v = map(torch.as_tensor, lay_out(layout, k, v))
        assert (laid_k.tolist(), laid_v.tolist()) == (k.tolist(), v.tolist())
        strides[layout] = laid_v.stride()[:3]
    assert list(strides.values()) == [(48, 16, 8), (48, 8, 24), (96, 16, 8), (96, 16, 48)]


@on_each_device
def test_verify_passes(device, report):
    assert main(["verify", "--device", device, *BOTH, "--output", str(report)]) == 0
    names = [case["case"] for case in json.loads(report.read_text())["cases"]]
    assert names[1] == "d64 h4/2 b2 s3/9..40 page3 shared(5) fp8(heads) causal"
    assert names[-1].startswith("append")


@pytest.mark.parametrize("swapped", [("k_cache", "v_cache"), ("k_scale", "v_scale")], ids=str)
@pytest.mark.parametrize("operation", ["paged_attention", "append_kv"])
def test_verify_and_bench_notice_a_wrong_result(operation, swapped, report, monkeypatch, capsys):
    real, (first, second) = getattr(tt, operation), swapped

    def spoilt(**arguments):
        if arguments["k_cache"].shape == arguments["v_cache"].shape:
            arguments |= {first: arguments[second], second: arguments[first]}
        return real(**arguments)

    monkeypatch.setattr(tt, operation, spoilt)
    assert main(["verify", "--device", "cpu", "--only", operation, "--output", str(report)]) == 1
    assert "failed:" in capsys.readouterr().out
    if operation == "paged_attention":
        assert main(["bench", "--device", "cpu", *SHAPE, "--cache-len", "50", "--fp8"]) == 1
        assert "wrong result" in capsys.readouterr().err


@pytest.mark.usefixtures("report")
def test_verify_can_make_the_calls_alone(monkeypatch, capsys):
    appended, attended = [], []
    monkeypatch.setattr(tt, "append_kv", lambda **arguments: appended.append(arguments))
    monkeypatch.setattr(PagedCase, "compute", lambda case, *arguments: attended.append(case))
    assert main(["verify", "--device", "cpu", *BOTH, "--calls-only"]) == 0
    assert (len(attended), len(appended)) == (2, 4)
    assert "6 ran, unchecked" in capsys.readouterr().out


@on_each_device
def test_bench_times_a_decode_beside_an_unpaged_peer(device, tmp_path):
    (result,) = bench(device, tmp_path, *SHAPE, "--cache-len", "199", "--page-size", "32")
    assert result["case"] == "d64 h4/2 ragged b3 s1/200 page32 causal"
    assert result["tflops"] * result["us"] * 1e6 == pytest.approx(4 * 3 * 200 * 4 * 64)
    assert list(result["peers_us"]) == ["sdpa" if device == "cpu" else "cudnn"]


def test_bench_draws_lengths(tmp_path):
    flags = ["--seq-len", "30", "--cache-len", "500", "--random-lengths", "--fp8"]
    (result,) = bench("cpu", tmp_path, *SHAPE, *flags)
    assert result["case"] == "d64 h4/2 ragged b3 s14..28/35..481 page16 fp8(float) causal"


def test_bench_compares_an_fp8_cache_with_the_16_bit_one(monkeypatch, tmp_path):
    suite = [replace(CASE, fp8_scales=scales).serve(MIXED) for scales in (None, "float")]
    monkeypatch.setitem(SUITES, "decode", lambda on_gpu: suite)
    wide, narrow = bench("cpu", tmp_path, "decode", "--peers")
    assert narrow["baseline"] == wide["case"]
    assert narrow["share_of_baseline"] == pytest.approx(wide["us"] / narrow["us"])


def test_the_suites_count_visible_pairs_and_cache_bytes():
    assert {case.cost().flops for case in SUITES["prefill"](True)} == {824_767_938_560}
    wide, narrow, *_ = SUITES["decode"](True)
    q_and_out = 2 * 64 * 32 * 128 * 2
    assert (wide.cost().bytes, narrow.cost().bytes) == (2**30 + q_and_out, 2**29 + q_and_out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fp8"], "--fp8 needs --cache-len"),
        (["--seq-len", "8", "--page-size", "4"], "--page-size needs --cache-len"),
        (["--cache-len", "0", "--kv-len", "9"], "--kv-len does not go with --cache-len"),
        (["--cache-len", "5", "--backward"], "--backward does not go with --cache-len"),
        (["--cache-len", "99999", "--batch", "99999"], "more slots than 32-bit indices hold"),
    ],
)
def test_bench_refuses_flags_that_do_not_go_together(arguments, message, capsys):
    assert main(["bench", "--device", "cpu", *arguments]) == 1
    assert message in capsys.readouterr().err
