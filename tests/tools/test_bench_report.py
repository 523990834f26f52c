"""The best peer of `truetile bench`, and its reports from saved results."""

import csv
import json
import sys
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest

import truetile as tt
from serving import on_each_device
from truetile import _core
from truetile._config import settings
from truetile.cli import bench, main
from truetile.testing.attention import Case
from truetile.testing.bench import charts, compile_ahead
from truetile.testing.bench.report import RECORDED, Report, bound_of, recorded_us
from truetile.testing.bench.suites import SERVING, SUITES, WHOLE_TABLE
from truetile.testing.gemm import GemmCase
from truetile.testing.machine import Machine
from truetile.testing.timing import Result, copies_to_rotate

pytestmark = pytest.mark.usefixtures("unmeasured_ceilings")

H100 = "NVIDIA H100 80GB HBM3"
CASES = {str(case): case for name in WHOLE_TABLE for case in SUITES[name](True)}
SHORT, MIDDLE, LONG = (f"d128 h16 {size} causal" for size in ("b16 s1024", "b4 s4096", "b1 s16384"))
DECODE = "d128 h32/8 ragged b64 s1/4096 page16 causal"
MLA = "d576/512 h16/1 b128 s1/4096 page64 causal"
TINY = Case(1, 16, 16, 2, 2, 64, 64)


def result(name, us, **peers_us):
    cost = CASES[name].cost()
    return Result(name, "kernel", 0, us, cost.flops / us / 1e6, cost.bytes / us / 1e3, 1, peers_us)


def on_a_card(name, us, slower):
    return result(name, us, cudnn=slower * recorded_us(name)["cudnn"])


def best_peers(suites, **facts):
    report = Report.of_run({"device": H100} | facts, suites)
    return [(r.best_peer, r.best_peer_us) for found in report.suites.values() for r in found]


def save(path, suites, **facts):
    rows = {name: list(map(asdict, found)) for name, found in suites.items()}
    Path(path).write_text(json.dumps({"device": H100, "suites": rows} | facts))
    return path


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def test_the_recorded_times_belong_to_the_suites_cases():
    recorded = {name: recorded_us(name) for name in CASES if recorded_us(name)}
    masks = [str(case) for case in SUITES["masks"](True)]
    assert all(map(recorded_us, masks))
    sparse = [str(case) for name in ("sparse", "indexer") for case in SUITES[name](True)]
    without = [name for name in sparse if not recorded_us(name)]  # torch.topk was not timed on it
    assert without == ["index top2048 d128 h64 b128 s1/32768 pages(64)"]
    narrow = set(filter(recorded_us, map(str, SUITES["8-bit"](True)))) - set(recorded)
    assert len(recorded) + len(masks) + len(sparse) - 1 + len(narrow) == len(RECORDED["us"])
    for name in ("dense", "window", "dense-backward", "window-backward", "prefill", "decode"):
        for case in SUITES[name](True):
            assert (str(case) in recorded) == ("fp8" not in str(case)), case
    for name, times in recorded.items():
        cost = CASES[name].cost()
        floor = max(
            cost.flops / RECORDED["flops_per_second"], cost.bytes / RECORDED["bytes_per_second"]
        )
        assert 0.95 < min(times.values()) / 1e6 / floor < 4, name


def test_dense_cases_are_compute_bound_and_decodes_memory_bound():
    for name, bound in (("dense", "compute"), ("dense-backward", "compute"), ("decode", "memory")):
        assert {bound_of(result(str(case), 100)) for case in SUITES[name](True)} == {bound}


def test_nearby_shapes_are_in_no_other_suite():
    nearby = list(SUITES["nearby"](True))
    assert len(set(nearby)) == 2 * sum(case.backward for case in nearby) == 24
    assert {case.queries for case in nearby} == {777, 3000, 12345}
    assert not {case.heads for case in nearby} & {case.heads for case in SUITES["dense"](True)}


@pytest.mark.parametrize("on_gpu", [False, True])
def test_no_two_cases_of_a_suite_have_one_name(on_gpu):
    for suite in SUITES.values():
        names = list(map(str, suite(on_gpu)))
        assert len(set(names)) == len(names)


def test_paged_cases_pass_offsets_as_engines_do():
    cases = [case for case in CASES.values() if getattr(case, "operation", "") == "paged_attention"]
    assert {case.ragged for case in cases} == {True}


def test_a_models_baseline_is_the_same_models_plain_call():
    cases = list(SUITES["models"](True))
    pairs = [(before, case) for before, case in pairwise(cases) if case.has_baseline]
    assert len(pairs) == 5
    for before, case in pairs:
        assert not before.has_baseline
        assert (before.label, before.backward) == (case.label, case.backward)


def test_any_timed_peer_can_be_the_best():
    few_queries = "cross-attention d64 h16 b1 s64/16384 full"
    suites = {
        "dense": [result(MIDDLE, 400, flex=390)],
        "models": [result(few_queries, 108, cudnn=141, fa2=35)],
    }
    assert best_peers(suites) == [("flex", 390), ("fa2", 35)]


@pytest.mark.parametrize(
    ("stored_mb", "read_mb", "copies"),
    [(100, None, 6), (100, 101, 6), (100, 25, 24), (500, 17, 16), (1, None, 256), (9000, 17, 1)],
)
def test_calls_rotate_until_what_they_read_overflows_the_cache(stored_mb, read_mb, copies):
    assert copies_to_rotate(stored_mb * 10**6, read_mb and read_mb * 10**6) == copies


def test_each_bound_has_its_own_correction_which_an_outlier_does_not_move():
    dense = [on_a_card(SHORT, 100, 0.5), on_a_card(MIDDLE, 400, 1.1), on_a_card(LONG, 1500, 1.1)]
    suites = {"dense": dense, "decode": [on_a_card(DECODE, 350, 0.9)], "mla": [result(MLA, 200)]}
    assert best_peers(suites) == [
        ("cudnn", pytest.approx(0.5 * 154.78)),
        ("fa3", pytest.approx(1.1 * 400.11)),
        ("fa3", pytest.approx(1.1 * 1444.13)),
        ("fa3", pytest.approx(0.9 * 362.66)),  # cuDNN is faster, but reads no pages
        ("flashmla", pytest.approx(0.9 * 207.88)),
    ]


def test_without_cudnn_the_recorded_times_are_not_corrected(capsys):
    suites = {"dense": [result("d64 h32 b16 s1024 causal", 100, fa2=300)]}
    assert best_peers(suites) == [("cudnn", 200.05)]
    assert main(["bench", "--load", save("run", suites)]) == 0
    output = capsys.readouterr().out
    assert "measured in a separate run" in output
    assert "not corrected for the card" in output


@pytest.mark.parametrize(
    "facts", [{"device": "NVIDIA H200"}, {"device": "NVIDIA H100 PCIe"}, {"sustained": True}]
)
def test_other_runs_get_only_their_own_peers(facts):
    suites = {
        "dense": [result(MIDDLE, 400, cudnn=900, fa2=800), result(LONG, 1500)],
        "decode": [result(DECODE, 350, cudnn=340)],
    }
    assert best_peers(suites, **facts) == [("fa2", 800), (None, None), (None, None)]


def test_later_files_replace_cases_and_each_run_keeps_its_correction(capsys):
    first = save("first", {"dense": [on_a_card(MIDDLE, 400, 1.1), on_a_card(LONG, 1500, 1.1)]})
    second = save("second", {"dense": [on_a_card(MIDDLE, 300, 0.9)], "mla": [result(MLA, 200)]})
    assert main(["bench", "--load", first, second, "--json", "both", "--csv", "table"]) == 0
    output = capsys.readouterr().out
    assert "of dense they are corrected for the card by cuDNN's times: x1.100" in output
    assert "x0.900 where compute-bound (median of 1), no correction where memory-bound" in output
    rows = csv.DictReader(Path("table").read_text().splitlines())
    assert [(row["case"], float(row["speedup"])) for row in rows] == [
        (MIDDLE, pytest.approx(0.9 * 400.11 / 300)),
        (LONG, pytest.approx(1.1 * 1444.13 / 1500)),
        (MLA, pytest.approx(207.88 / 200)),
    ]
    assert main(["bench", "--load", "both"]) == 0
    assert capsys.readouterr().out == output


@pytest.fixture
def saved():
    unpaged = "d128 h32/8 b8 s2048/4096 causal"
    product = Result("16x7168x7168 mxfp8 by mxfp8", "", 0, 20, 80, 2500, 1, {"bf16": 40, "fp8": 18})
    suites = {
        "dense": [result(SHORT, 152.02 / 2), result(MIDDLE, 400.11 / 0.5)],
        "dense-backward": [result(f"{MIDDLE} backward", 1000)],
        "prefill": [result(unpaged, 100)],
        "decode": [result(DECODE, 362.66 / 1.25)],
        "gemm": [product, replace(product, case="16x7168x7168 mxfp8 by mxfp4")],
    }
    return save("saved", suites)


def test_markdown_pairs_the_passes_and_sums_up(saved):
    assert main(["bench", "--load", saved, "--markdown", "tables.md"]) == 0
    assert {
        "| b16 s1024 | 76.0 | 905 | FA3 152.0 | 2.00x |  |  |  |  |",
        "| b4 s4096 | 800.2 | 344 | FA3 400.1 | 0.50x | 1000.0 | 687 | FA3 1253.9 | 1.25x |",
        "| 16x7168x7168 mxfp8 by mxfp4 | 20.0 | 2500 | plain FP8 18.0 | 0.90x | 2.00x |",
        "| dense and window, forward | 2 | 1.000x | 0.500x |",
        "| causal 16x1024, forward | 1 | 2.000x | 2.000x |",
        "| dense and window, backward | 1 | 1.254x | 1.254x |",
        "| paged prefill and decode | 1 | 1.250x | 1.250x |",
    } <= set(Path("tables.md").read_text().splitlines())


def test_the_charts_show_every_win_and_loss(saved):
    pytest.importorskip("matplotlib")
    assert main(["bench", "--load", saved, "--plot", "docs/charts"]) == 0
    found = {path.stem: path.read_text() for path in Path("docs/charts").iterdir()}
    assert found.keys() == {"overview", "dense", "dense-backward", "prefill", "decode", "gemm"}
    fills = [found["overview"].count(f"fill: {c}") for c in (charts.FASTER, charts.SLOWER)]
    assert fills == [4, 3]
    assert {"2.00x FA3", "0.50x FA3"} <= set(ElementTree.fromstring(found["dense"]).itertext())
    assert main(["bench", "--load", saved, "--plot", "overview.png"]) == 0
    assert Path("overview.png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_matplotlib_is_reported_before_anything_is_timed(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delattr(bench, "_measure")
    assert main(["bench", "--plot", "charts"]) == 1
    assert "truetile[plot]" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["chart.jpg", "saved", "saved/charts", "missing/chart.svg"])
@pytest.mark.usefixtures("saved")
def test_a_place_that_cannot_take_charts_is_refused(path, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--plot", path])
    assert f"--plot: {path} is no" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dense", "--load", "saved"], "the suite 'dense' does not go with --load"),
        (["--load", "saved", "--peers"], "--peers does not go with --load"),
        (["--load", "saved", "--seq-len", "8"], "--seq-len does not go with --load"),
        (["--load", "saved", "h200"], "files of one device and method"),
        (["--load", "saved", "sustained"], "at its power limit"),
        (["--load", "saved", "peaked"], "with q times 3"),
        (["--load", "saved", "--query-gain", "1"], "--query-gain does not go with --load"),
        (["--load", "missing"], "No such file"),
        (["--load", "text"], "--load has text; a file that `truetile bench --json` wrote"),
        (["--load", "negative"], "not a positive number"),
    ],
)
@pytest.mark.usefixtures("saved")
def test_load_explains_bad_requests_and_writes_nothing(arguments, message, capsys):
    save("h200", {}, device="NVIDIA H200")
    save("sustained", {}, sustained=True)
    save("peaked", {}, query_gain=3)
    save("negative", {"dense": [result(SHORT, -1)]})
    Path("text").write_text("dense")
    assert main(["bench", *arguments, "--json", "out"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_all_saves_after_every_suite(monkeypatch):
    def measure(case, bench):
        path = Path("out")
        saved_so_far.append(list(json.loads(path.read_text())["suites"]) if path.exists() else [])
        return result(SHORT, 100)

    saved_so_far = []
    for name in WHOLE_TABLE:
        monkeypatch.setitem(SUITES, name, lambda on_gpu: [TINY])
    monkeypatch.setattr(Case, "measure", measure)
    assert main(["bench", "all", "dense", "--device", "cpu", "--json", "out"]) == 0
    assert saved_so_far == [list(WHOLE_TABLE[:count]) for count in range(len(WHOLE_TABLE))]


@on_each_device
def test_a_run_and_its_saved_results_give_the_same_tables(device, monkeypatch):
    monkeypatch.setitem(SUITES, "nearby", lambda on_gpu: [TINY, replace(TINY, backward=True)])
    peer = ["--peers", "sdpa" if device == "cpu" else "cudnn"]
    files = ["--json", "out", "--markdown", "timed"]
    assert main(["bench", "nearby", "--device", device, *peer, *files]) == 0
    assert main(["bench", "--load", "out", "--markdown", "loaded"]) == 0
    assert Path("timed").read_text() == Path("loaded").read_text()
    assert "| nearby, backward | 1 |" in Path("timed").read_text()


@on_each_device
def test_compiling_ahead_keeps_the_settings_and_passes_over_a_bad_case(device, monkeypatch):
    def compute(case, *arguments):
        results = real(case, *arguments)
        served.append((case, _core.kernels_setting(settings.get()) == "portable"))
        return results

    real, served = Case.compute, []
    monkeypatch.setattr(Case, "compute", compute)
    cases = [replace(TINY, head_dim=7), TINY, SERVING.serve([(1, 20)]), GemmCase(8, 32, 64)]
    with tt.config(kernels="portable"):
        compile_ahead(Machine(device), cases)
    assert set(served) == {(TINY, True), (cases[2], True)}
