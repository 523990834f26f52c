import csv
import json

import pytest

import truetile as tt
from support import run_python
from truetile._case import Case
from truetile.cli import main
from truetile.conformance import verify

SMALL_SHAPE = ["--seq-len", "100", "--kv-len", "200", "--heads", "4", "--kv-heads", "2"]


def facts(text):
    return {key: value.strip() for key, _, value in (x.partition(":") for x in text.splitlines())}


def test_info(capsys):
    assert main(["info"]) == 0
    found = facts(capsys.readouterr().out)
    assert found["compiler"].startswith("NVRTC 1")
    assert {"cpu", "driver", "cache"} < set(found)


def test_demo(device, capsys):
    assert main(["demo", "--device", device]) == 0
    found = facts(capsys.readouterr().out)
    assert found["kernel"].startswith("cpu" if device == "cpu" else "sm90")
    assert 0 < float(found["error"].split()[0]) < 0.02
    assert found["speed"].endswith("TFLOP/s")


def test_demo_without_torch():
    code = """
        import sys
        sys.modules["torch"] = None
        from truetile.cli import main
        sys.exit(main(["demo"]))
    """
    assert facts(run_python(code))["kernel"].startswith("cpu")


def test_bench_writes_json_and_csv(device, tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--csv", str(tmp_path / "out.csv")]
    assert main(["bench", "--device", device, *SMALL_SHAPE, *files]) == 0
    peer = "sdpa" if device == "cpu" else "cudnn"
    assert f"vs {peer}" in capsys.readouterr().out
    (result,) = json.loads((tmp_path / "out.json").read_text())["suites"]["shape"]
    assert result["tflops"] * result["us"] * 1e6 == pytest.approx(2 * 100 * 200 * 4 * 256)
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["case"], float(row["us"])) == (result["case"], result["us"])
    assert float(row[f"{peer}_us"]) == result["peers_us"][peer]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dens"], "suite is 'dens'; dense, "),
        (["--causal"], "--causal needs --seq-len"),
        (["--seq-len", "8", "--head-dim", "7"], "head dim 7"),
        (["--seq-len", "500000000", "--batch", "99999"], "FLOP count does not fit 64 bits"),
    ],
)
def test_bench_explains_bad_requests(arguments, message, capsys):
    assert main(["bench", "--device", "cpu", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.fixture
def few_cases(monkeypatch, tmp_path):
    case = Case(1, 50, 70, 2, 1, 16, 24, causal=True, softcap=5.0, sinks=True, alibi=True)
    monkeypatch.setattr(verify, "conformance_cases", lambda dtypes: [case])
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("few_cases")
def test_verify_writes_a_new_report_each_time(tmp_path):
    assert [main(["verify", "--device", "cpu"]) for _ in range(2)] == [0, 0]
    assert [json.loads(path.read_text())["passed"] for path in tmp_path.iterdir()] == [True, True]


@pytest.mark.usefixtures("few_cases")
def test_verify_and_bench_notice_a_wrong_result(monkeypatch, capsys):
    real = tt.attention
    monkeypatch.setattr(tt, "attention", lambda **given: real(**given | {"scale": 0.2}))
    monkeypatch.setattr(tt, "explain", lambda op, **given: tt._explain.explain(real, **given))
    assert main(["verify", "--device", "cpu"]) == 1
    assert "0 of 1 passed" in capsys.readouterr().out
    assert main(["bench", "--device", "cpu", *SMALL_SHAPE]) == 1
    assert "wrong result" in capsys.readouterr().err
