import csv
import json
import math
from dataclasses import replace

import pytest
import torch

import truetile as tt
from serving import bench
from support import has_sm90, run_python
from truetile import _core
from truetile._config import settings
from truetile.cli import main
from truetile.testing import verify
from truetile.testing.attention import GRADIENTS, Case
from truetile.testing.bench.suites import SUITES
from truetile.testing.machine import Machine, in_threads

SMALL_SHAPE = ["--seq-len", "100", "--kv-len", "200", "--heads", "4", "--kv-heads", "2"]


def facts(text):
    return {key: value.strip() for key, _, value in (x.partition(":") for x in text.splitlines())}


def test_info(capsys):
    assert main(["info"]) == 0
    found = facts(capsys.readouterr().out)
    assert found["compiler"].startswith("NVRTC 1")
    assert {"cpu", "driver", "cache"} < set(found)


def test_info_describes_another_architecture(capsys):
    assert main(["info", "--arch", "sm_103", "--compiler", "12.8"]) == 0
    found = facts(capsys.readouterr().out)
    assert found["target"] == "sm_103 from compute_100 PTX, NVRTC 12.8"
    assert found["families"] == "portable"
    assert "needs a Hopper GPU" in found["left out"]
    assert main(["info", "--arch", "sm_75"]) == 0
    assert facts(capsys.readouterr().out)["kernels"] == "0"
    assert main(["info", "--compiler", "12.8"]) == 1
    assert "without --arch" in capsys.readouterr().err


class TwoFamilies(Machine):
    families = ("sm90", "portable")


class Recorder(list):
    def check(self, machine):
        self.extend(
            in_threads(lambda _: _core.kernels_setting(settings.get()) == "portable", [None])
        )
        return []


def test_verify_runs_each_family_under_its_setting_in_every_thread(verify_only):
    attention, quantize = Recorder(), Recorder()
    verify_only(attention=[attention], quantize=[quantize])
    with tt.config(kernels="auto"):
        report = verify.verify(TwoFamilies("cpu"), ["attention", "quantize"])
    assert report["families"] == ["sm90", "portable"]
    assert (attention, quantize) == ([False, True], [False])


def test_verify_refuses_a_family_that_cannot_serve(tmp_path, capsys):
    output = ["--output", str(tmp_path / "report.json")]
    assert main(["verify", "--device", "cpu", "--families", "sm90", *output]) == 1
    assert "families has 'sm90'" in capsys.readouterr().err


def test_demo(device, capsys):
    assert main(["demo", "--device", device]) == 0
    found = facts(capsys.readouterr().out)
    family = "sm90" if has_sm90(device) else "sm80"
    assert found["kernel"].startswith("cpu" if device == "cpu" else family)
    assert 0 < float(found["error"].split()[0]) < 0.02
    assert found["speed"].endswith("TFLOP/s")


def test_demo_and_bench_without_torch():
    code = """
        import sys
        sys.modules["torch"] = None
        from truetile.cli import main
        sys.exit(main(["demo"]) or main(["bench", "--lengths", "9", "30", "--backward"]))
    """
    output = run_python(code)
    assert facts(output)["kernel"].startswith("cpu")
    assert "packed b2 s9..30 full backward" in output


@pytest.mark.parametrize(("flags", "products"), [([], 2), (["--backward"], 5)])
def test_bench_writes_json_and_csv(device, flags, products, tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--csv", str(tmp_path / "out.csv")]
    assert main(["bench", "--device", device, *SMALL_SHAPE, *flags, *files]) == 0
    peer = "sdpa" if device == "cpu" else "cudnn"
    assert f"vs {peer}" in capsys.readouterr().out
    (result,) = json.loads((tmp_path / "out.json").read_text())["suites"]["shape"]
    assert result["tflops"] * result["us"] * 1e6 == pytest.approx(
        2 * 100 * 200 * 4 * 128 * products
    )
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["case"], float(row["us"])) == (result["case"], result["us"])
    assert float(row[f"{peer}_us"]) == result["peers_us"][peer]


@pytest.mark.parametrize(("flags", "gain"), [([], 3), (["--query-gain", "16"], 16)])
@pytest.mark.parametrize(
    ("operation", "shape"),
    [
        ("attention", SMALL_SHAPE),
        ("paged_attention", ["--batch", "4", "--cache-len", "50"]),
        ("mla_decode", ["--cache-len", "50", "--mla"]),
    ],
)
def test_bench_checks_and_times_peaked_logits(operation, shape, flags, gain, monkeypatch, tmp_path):
    def spy(**arguments):
        names = arguments.keys() & {"q", "q_nope", "q_pe"}
        spreads.extend(float(arguments[name].astype("float32").std()) for name in names)
        return real(**arguments)

    real, spreads = getattr(tt, operation), []
    monkeypatch.setattr(tt, operation, spy)
    files = ["--json", str(tmp_path / "out.json"), "--markdown", str(tmp_path / "out.md")]
    assert main(["bench", "--device", "cpu", *shape, *flags, *files]) == 0
    assert (min(spreads), max(spreads)) == pytest.approx((gain, gain), rel=0.03)
    assert json.loads((tmp_path / "out.json").read_text())["query_gain"] == gain
    assert f" with q times {gain}," in (tmp_path / "out.md").read_text()


@pytest.mark.parametrize("gain", ["3", "16"])
def test_bench_times_fp8_at_any_gain_and_fast_up_to_the_default(gain, monkeypatch, capsys):
    first = list(SUITES["8-bit"](False))[:3]
    monkeypatch.setitem(SUITES, "8-bit", lambda _: iter(first))
    assert main(["bench", "8-bit", "--device", "cpu", "--query-gain", gain, "--peers"]) == 0
    table = capsys.readouterr().out
    assert "e4m3" in table
    assert (" fast " in table) == (gain == "3")


@pytest.mark.parametrize("gain", ["0", "-3", "nan", "inf", "three"])
def test_bench_names_a_bad_gain(gain, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--query-gain", gain])
    assert f"--query-gain: {gain} is not a number from" in capsys.readouterr().err


def test_a_peer_drops_out_as_much_as_truetile(monkeypatch, tmp_path):
    def spy(*tensors, dropout_p, **options):
        probabilities.add(dropout_p)
        return real(*tensors, dropout_p=dropout_p, **options)

    real, probabilities = torch.nn.functional.scaled_dot_product_attention, set()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    case = Case(1, 40, 40, 2, 2, 16, 16, dropout=0.25)
    monkeypatch.setitem(SUITES, "dropout", lambda on_gpu: [case, replace(case, backward=True)])
    results = bench("cpu", tmp_path, "dropout")
    assert [result["best_peer"] for result in results] == ["sdpa"] * 2
    assert probabilities == {0.25}


def test_every_models_call_passes_its_check_and_is_timed(monkeypatch, tmp_path):
    monkeypatch.setattr("truetile.cli.bench.time_on_cpu", lambda work: 1.0)
    results = bench("cpu", tmp_path, "models", "--peers")
    assert [result["case"] for result in results] == list(map(str, SUITES["models"](False)))


def test_bench_compares_packed_and_deterministic_cases_with_their_baseline(
    monkeypatch, tmp_path, capsys
):
    case = Case(2, 40, 40, 2, 2, 16, 16, backward=True)
    suite = [case, case.pack([3, 70]), replace(case, deterministic=True)]
    monkeypatch.setitem(SUITES, "varlen", lambda on_gpu: suite)
    assert main(["bench", "varlen", "--device", "cpu", "--json", str(tmp_path / "out.json")]) == 0
    baseline, *others = json.loads((tmp_path / "out.json").read_text())["suites"]["varlen"]
    table = capsys.readouterr().out
    assert [result["baseline"] for result in others] == [baseline["case"]] * 2
    for result in others:
        assert result["share_of_baseline"] == pytest.approx(result["tflops"] / baseline["tflops"])
        assert f"{result['share_of_baseline']:.2f}x" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dens"], "suite is 'dens'; dense, "),
        (["--causal"], "--causal needs --seq-len"),
        (["--backward"], "--backward needs --seq-len or --lengths"),
        (["--seq-len", "8", "--deterministic"], "--deterministic needs --backward"),
        (["--lengths", "8", "9", "--batch", "2"], "--batch does not go with --lengths"),
        (["--lengths", "8", "2147483647"], "--lengths add up to more than"),
        (["--fast"], "--fast needs --gemm"),
        (["--format", "mxfp4"], "--format needs --gemm or --quantize"),
        (["--gemm", "8", "8", "40"], "multiple of 16"),
        (["--seq-len", "8", "--head-dim", "7"], "head dim 7"),
        (["--seq-len", "500000000", "--batch", "99999"], "FLOP count does not fit 64 bits"),
    ],
)
def test_bench_explains_bad_requests(arguments, message, capsys):
    assert main(["bench", "--device", "cpu", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.fixture
def one_case(verify_only, monkeypatch, tmp_path):
    case = Case(1, 0, 0, 2, 1, 16, 24, causal=True, softcap=5.0, sinks=True, alibi=True)
    case = replace(case, backward=True, dlse=True, deterministic=True)
    case = case.pack([50, 0, 9], [70, 3, 4], margin=2)
    verify_only(attention=[case])
    monkeypatch.chdir(tmp_path)


def spoil(monkeypatch, change):
    real = Case.compute

    def compute(*arguments):
        results = real(*arguments)
        change(results)
        return results

    monkeypatch.setattr(Case, "compute", compute)


def first_case(folder):
    (report,) = folder.iterdir()
    return json.loads(report.read_text())["cases"][0]


@pytest.mark.usefixtures("one_case")
def test_verify_writes_a_new_report_each_time(tmp_path):
    assert [main(["verify", "--device", "cpu"]) for _ in range(2)] == [0, 0]
    assert [json.loads(path.read_text())["passed"] for path in tmp_path.iterdir()] == [True, True]


@pytest.mark.usefixtures("one_case")
def test_verify_can_make_the_calls_alone(monkeypatch, tmp_path):
    computed = []
    spoil(monkeypatch, computed.append)
    monkeypatch.delattr("truetile.testing.attention.Expectation")
    assert main(["verify", "--device", "cpu", "--calls-only"]) == 0
    assert [set(results) for results in computed] == [{"out", "lse", *GRADIENTS}]
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("one_case")
@pytest.mark.parametrize("name", ["out", "lse", *GRADIENTS])
def test_verify_and_bench_notice_a_wrong_result(name, monkeypatch, tmp_path, capsys):
    spoil(monkeypatch, lambda results: results.update({name: 1.1 * results[name]}))
    assert main(["verify", "--device", "cpu"]) == 1
    assert first_case(tmp_path)[name] > first_case(tmp_path)[f"{name}_limit"]
    assert main(["bench", "--device", "cpu", *SMALL_SHAPE, "--backward", "--sinks"]) == 1
    assert "wrong result" in capsys.readouterr().err


@pytest.mark.usefixtures("one_case")
@pytest.mark.parametrize(("name", "row"), [("out", 0), ("dq", -1), ("dv", -1)])
def test_verify_notices_an_unwritten_row(name, row, monkeypatch):
    spoil(monkeypatch, lambda results: results[name][row].fill(math.nan))
    assert main(["verify", "--device", "cpu"]) == 1


@pytest.mark.usefixtures("one_case")
def test_verify_notices_bits_that_change(monkeypatch, tmp_path):
    noise = iter([0, 1e-20])
    spoil(monkeypatch, lambda results: results["dq"][0].fill(next(noise)))
    assert main(["verify", "--device", "cpu"]) == 1
    assert not first_case(tmp_path)["repeatable"]


def test_bench_takes_gradients_that_are_zero():
    assert main(["bench", "--device", "cpu", "--seq-len", "1", "--backward"]) == 0


def test_bench_keeps_what_it_measured_before_a_case_failed(tmp_path):
    path = tmp_path / "out.json"
    bad_shape = ["--seq-len", "8", "--head-dim", "7"]
    assert (
        main(["bench", "window", "--device", "cpu", *bad_shape, "--json", str(path), "--peers"])
        == 1
    )
    assert len(json.loads(path.read_text())["suites"]["window"]) == 3
