"""`bench --load` on the files of earlier releases, on damaged ones, and on awkward names."""

import csv
import json
import math
import os
import shlex
from functools import reduce
from operator import getitem
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import run_python
from truetile.cli import main

# What each release wrote. Every later one must open these files: leave their bytes as they are.
STORED = Path(__file__).parents[1] / "stored/0.1.0"
TEXT_FORMS = ["--json", "out.json", "--csv", "out.csv", "--markdown", "out.md"]
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
GONE = object()


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def stored():
    return json.loads((STORED / "h100.json").read_bytes())


def load(content, *outputs):
    Path("in").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return main(["bench", "--load", "in", *outputs])


@pytest.mark.parametrize("name", ["h100", "cpu"])
def test_the_results_of_an_earlier_release_open_whole(name):
    assert load((STORED / f"{name}.json").read_bytes(), *TEXT_FORMS) == 0
    for form in ("json", "csv", "md"):
        assert Path(f"out.{form}").read_bytes() == (STORED / f"{name}.{form}").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_open_as_windows_saves_them(encoding):
    text = (STORED / "h100.json").read_text("utf-8").replace("\n", "\r\n")
    assert load(text.encode(encoding), "--csv", "out") == 0
    assert Path("out").read_bytes() == (STORED / "h100.csv").read_bytes()


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"null", b"{}", b'{"device": "', b"\xff\x00\xfe", b"[" * 200_000, b"9" * 5000],
    ids=lambda content: repr(content[:12]),
)
def test_a_file_of_another_kind_gives_a_message(content, capsys):
    assert load(content) == 1
    assert "--load has in; a file that `truetile bench --json` wrote" in capsys.readouterr().err


def places(value, place=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*place, key)
            yield from places(value[key], (*place, key))


def damaged(saved, place, value):
    parent = reduce(getitem, place[:-1], saved)
    if value is GONE:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return saved


@pytest.mark.parametrize(
    "value",
    [GONE, None, True, "", "x", "\ud800", [], [1], {}, {"x": 1}, 0, -1, 1e-320, 10**400, math.nan],
    ids=lambda value: "gone" if value is GONE else ascii(value)[:12],
)
def test_any_damaged_field_gives_a_report_or_a_message(value, capsys):
    small = stored()
    small["suites"] = {"dense": small["suites"]["dense"]}
    for place in places(small):
        status = load(
            damaged(json.loads(json.dumps(small)), place, value),
            "--markdown",
            "/dev/null",
            "--csv",
            "/dev/null",
        )
        assert (status, "--load has in" in capsys.readouterr().err) in [(0, False), (1, True)]


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("device",), GONE, "device of the file is missing"),
        (("sustained",), "false", "sustained of the file is 'false', which is not true or false"),
        (("suites", "mla", 0, "us"), True, "us of result 1 in 'mla' is True, which is not a"),
        (("suites", "mla", 0, "us"), 20, "which is not best_peer_us over us"),
        (("suites", "mla", 0, "best_peer"), None, "has only some of best_peer, "),
        (("suites", "mla", 0, "speed"), 1, "has the unknown field 'speed'"),
        (("corrections", 0, "cases", "memory"), GONE, "memory cases of correction 1 is missing"),
    ],
)
def test_the_message_names_the_damaged_field(place, value, message, capsys):
    assert load(damaged(stored(), place, value)) == 1
    assert message in capsys.readouterr().err


def named(name):
    """With `name` as the device, a suite, a case, a kernel and a peer."""
    (result,) = stored()["suites"]["gemm"]
    result |= {"case": name, "kernel": name, "best_peer": name}
    result["peers_us"] = {name: result["best_peer_us"]}
    return {"device": name, "corrections": [], "suites": {name: [result]}}


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1"])
def test_a_name_is_no_formula_in_csv(name):
    assert load(named(name), "--csv", "out") == 0
    (row,) = csv.DictReader(Path("out").read_text("utf-8").splitlines())
    assert [row[key] for key in ("suite", "case", "kernel", "best_peer")] == [f"'{name}"] * 4
    assert float(row[f"'{name}_us"]) == float(row["best_peer_us"])


NAMES = {
    name: name
    for name in ("a|b", r"a\|b", r"$\foo$", "<b>&amp;", "*a* _b_ `c` ~~d~~ [e](f) #", "../é")
} | {"a\nb\x1b[2J\ud800": r"a\nb\x1b[2J\ud800"}


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_name_stays_text_in_markdown_and_the_terminal(name, capsys):
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    assert load(named(name), *TEXT_FORMS) == 0
    assert f"\n{NAMES[name]}\n" in capsys.readouterr().out
    page = ElementTree.fromstring(f"<p>{parser.render(Path('out.md').read_text('utf-8'))}</p>")
    assert [page.findtext(tag) for tag in ("p", "h3")] == [
        f"Measured on {NAMES[name]}.",
        NAMES[name],
    ]
    cells = [cell.text for cell in page.iter("td")]
    assert cells == [NAMES[name], "1369.6", "803", f"{NAMES[name]} 752.4", "0.55x"]
    assert json.loads(Path("out.json").read_bytes()) == named(name)


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_name_stays_text_in_charts_and_inside_their_folder(name):
    pytest.importorskip("matplotlib")
    assert load(named(name), "--plot", "charts") == 0
    assert sorted(os.listdir()) == ["charts", "in"]
    overview, suite = sorted(Path("charts").iterdir(), key=lambda path: path.stem != "overview")
    assert f"vs {NAMES[name]}" in ElementTree.parse(overview).getroot().itertext()
    assert f"0.55x {NAMES[name]}" in ElementTree.parse(suite).getroot().itertext()


def test_a_suite_cannot_take_the_overviews_file(capsys):
    pytest.importorskip("matplotlib")
    assert load(named("overview"), "--plot", "charts") == 1
    assert "--plot would write charts/overview.svg" in capsys.readouterr().err


def test_files_and_output_are_utf_8_in_an_ascii_locale():
    Path("in").write_text(json.dumps(named("é≈"), ensure_ascii=False), "utf-8")
    code = f"""
        import os, sys
        from truetile.cli import main
        sys.stdout = open("printed", "w")
        assert sys.stdout.encoding != "utf-8"
        assert main(["bench", "--load", "in", *{TEXT_FORMS}]) == 0
        os.mkdir({"ü".encode()})
        assert main(["cache", "--folder", os.fsdecode({"ü".encode()})]) == 0
    """
    run_python(code, **ASCII_LOCALE)
    for name in ("printed", "out.csv", "out.md"):
        assert "é≈" in Path(name).read_text("utf-8")
    assert "/ü\n" in Path("printed").read_text("utf-8")


def test_warm_prints_its_folder_as_one_word_of_the_shell(capsys):
    folder = Path("it's $(a) folder").absolute()
    assert main(["warm", "--arch", "sm_80", "--only", "append_kv", "--output", str(folder)]) == 0
    assert (
        shlex.split(capsys.readouterr().out.splitlines()[-1])[-1] == f"TRUETILE_WARM_DIR={folder}"
    )


def test_a_folder_whose_name_is_not_utf_8_gives_a_message(monkeypatch, capsys):
    os.mkdir(b"caf\xe9")
    monkeypatch.chdir(os.fsdecode(b"caf\xe9"))
    assert main(["cache", "--folder", "."]) == 1
    assert "is not UTF-8" in capsys.readouterr().err
