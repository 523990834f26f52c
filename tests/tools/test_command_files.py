"""No command overwrites an input or another of its outputs, or loses a file when it fails."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from truetile.cli import bench, main, verify
from truetile.testing.attention import Case
from truetile.testing.bench.suites import SUITES

pytestmark = pytest.mark.usefixtures("unmeasured_ceilings")

STORED = Path(__file__).parents[1] / "stored/0.1.0"
TINY = Case(1, 16, 16, 2, 2, 64, 64)
RUN = ["bench", "window", "--device", "cpu"]
BAD_SHAPE = ["--seq-len", "8", "--head-dim", "7"]


@pytest.fixture(autouse=True)
def _beside_saved_results(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SUITES, "window", lambda on_gpu: [TINY])
    shutil.copyfile(STORED / "h100.json", "a.json")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def command(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "truetile", *arguments], check=False, **options)


@pytest.mark.parametrize(
    "outputs",
    [
        "--csv a.json",
        "--json a.json",
        "--markdown charts/../a.json",
        "--csv symbolic.svg",
        "--csv hard",
        "--csv here/a.json",
        "--plot symbolic.svg",
        "--plot charts",
        "--json new --csv new",
        "--json new --markdown here/new",
        "--json new --csv dangling",
        "--json new --plot new",
        "--json new --plot new/charts",
        "--csv overview.svg --plot .",
        "--csv gemm.svg --plot here",
    ],
)
def test_one_file_under_two_names_is_refused(outputs, capsys):
    pytest.importorskip("matplotlib")
    os.mkdir("charts")
    os.link("a.json", "hard")
    links = {
        "symbolic.svg": "a.json",
        "charts/mla.svg": "../a.json",
        "dangling": "new",
        "here": ".",
    }
    for name, target in links.items():
        os.symlink(target, name)
    before = contents()
    assert main(["bench", "--load", "a.json", *outputs.split()]) == 1
    assert "a file of its own is accepted" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("outputs", ["--json x --csv x", "--json window.svg --plot ."])
def test_a_clash_is_refused_before_anything_is_timed(outputs, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.delattr(bench, "_measure_outside_suites")
    assert main([*RUN, *outputs.split()]) == 1
    assert "which --json writes" in capsys.readouterr().err


def test_a_run_that_fails_leaves_an_earlier_file_and_keeps_its_results_beside_it(capsys):
    assert main([*RUN, *BAD_SHAPE, "--json", "a.json"]) == 1
    assert Path("a.json").read_bytes() == (STORED / "h100.json").read_bytes()
    (partial,) = Path().glob("a.partial-*.json")
    assert list(json.loads(partial.read_bytes())["suites"]) == ["window"]
    assert f"the results so far are in {partial}" in capsys.readouterr().err


def test_a_run_that_finishes_replaces_the_file_behind_a_link_and_keeps_its_mode():
    os.symlink("a.json", "link")
    os.chmod("a.json", 0o640)
    assert main([*RUN, "--json", "link"]) == 0
    assert list(json.loads(Path("a.json").read_bytes())["suites"]) == ["window"]
    assert os.stat("a.json").st_mode & 0o777 == 0o640
    assert sorted(os.listdir()) == ["a.json", "link"]


def test_a_write_that_fails_leaves_every_file_whole():
    def with_room_for_the_csv_alone():
        resource.setrlimit(resource.RLIMIT_FSIZE, ((STORED / "h100.csv").stat().st_size,) * 2)

    for name in ("old.csv", "old.md"):
        Path(name).write_bytes(b"earlier")
    before = contents()
    arguments = ["bench", "--load", "a.json", "--csv", "old.csv", "--markdown", "old.md"]
    done = command(*arguments, capture_output=True, preexec_fn=with_room_for_the_csv_alone)
    assert (done.returncode, contents()) == (1, before)
    assert b"old.md cannot be written (File too large)" in done.stderr


def test_pipes_and_redirected_output_are_added_to():
    table = (STORED / "h100.csv").read_bytes()
    arguments = ["bench", "--load", "a.json", "--csv", "/dev/stdout"]
    piped = command(
        *arguments, "--json", "/dev/null", "--markdown", "/dev/null", stdout=subprocess.PIPE
    )
    assert piped.stdout.count(table) == 1
    Path("log").write_bytes(b"earlier\n")
    with open("log", "ab") as log:
        command(*arguments, stdout=log)
    assert Path("log").read_bytes() == b"earlier\n" + piped.stdout


def test_verify_leaves_a_report_that_appeared_while_it_ran(monkeypatch):
    def run_beside_another(*_):
        if runs := next(counts):
            main(["verify", "--device", "cpu"])
        summary = {"kernels": runs, "kernels_not_run": [], "cases_failed": 0, "passed": True}
        return summary | {"cases": []}

    counts = iter([1, 0])
    monkeypatch.setattr(verify, "verify", run_beside_another)
    assert main(["verify", "--device", "cpu"]) == 0
    reports = [json.loads(path.read_bytes()) for path in sorted(Path().glob("truetile-*"))]
    assert [report["kernels"] for report in reports] == [0, 1]
