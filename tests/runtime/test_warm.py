"""`truetile warm` and `truetile cache`, and serving from a warmed folder on a fake driver."""

import re
import shlex
import shutil

import pytest

from fake_gpu import ROOT, FakeGpu, kernel_of
from support import run_python
from truetile import _core
from truetile.cli import main

APPEND = ("warm", "--only", "append_kv", "--arch")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def kernels_in(folder):
    return sorted(map(kernel_of, folder.glob("*.cubin")))


@pytest.fixture(scope="module")
def original(fake_driver, tmp_path_factory):
    root = tmp_path_factory.mktemp("warm")
    gpu = FakeGpu(fake_driver, root / "cache")
    output = gpu.command(*APPEND, "sm_80", "sm_90", "sm_80", "--output", root / "new/folder")
    assert "2 compiled, 0 already there, 0 failed" in output
    return root / "new/folder"


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved")


@pytest.fixture
def server(fake_gpu, folder):
    fake_gpu.environment |= {"TRUETILE_WARM_DIR": folder, "TRUETILE_NVRTC": "none"}
    return fake_gpu


def test_a_folder_serves_with_no_compiler_and_is_never_written(server, folder):
    before = contents(folder)
    assert "failed its self-check" in server.call("append_kv")["errors"][0]
    server.approve("append_kv")
    clean = {"errors": [], "warnings": [], "launch": ("append_kv", "cubin", "early"), "ctas": 1}
    assert server.call("append_kv") == clean
    assert contents(folder) == before
    assert f"NVRTC {_core.compiler().version} (warmed folder {folder})" in server.command("info")


def test_verdicts_stay_in_memory_without_a_warning_if_nothing_can_be_written(server):
    (warning,) = server.call("append_kv", TRUETILE_CACHE_DIR="/dev/null/cache")["warnings"]
    assert "failed its self-check" in warning


@pytest.mark.parametrize("environment", [{"FAKE_ARCH": 86}, {"TRUETILE_ARCH": "sm_80"}])
def test_a_missing_kernel_gives_the_command_that_adds_it(server, environment):
    report = server.call("append_kv", **environment)
    assert report["warnings"] == []
    command = re.search("`truetile (.*)`", report["errors"][0])[1]
    assert "1 compiled" in server.command(*shlex.split(command), TRUETILE_NVRTC="")
    assert server.call("append_kv", **environment)["launch"][0] == "append_kv"


def test_the_same_compiler_fills_a_gap_into_the_cache(server, folder):
    before = contents(folder)
    assert server.call("append_kv", FAKE_ARCH=86, TRUETILE_NVRTC="")["launch"][0] == "append_kv"
    assert (contents(folder), kernels_in(server.cache)) == (before, ["append_kv"])


def test_warming_again_compiles_only_what_is_damaged(fake_gpu, folder):
    before = contents(folder)
    next(folder.glob("*.cubin")).write_bytes(b"truetile")
    output = fake_gpu.command(*APPEND, "sm_80", "sm_90", "--output", folder)
    assert "1 compiled, 1 already there" in output
    assert contents(folder) == before


def test_other_sources_neither_use_nor_spoil_a_folder(server, folder, tmp_path):
    (tmp_path / "core").mkdir()
    (tmp_path / "core/gather.cuh").write_text("// changed")
    server.environment |= {"TRUETILE_KERNEL_DIR": tmp_path, "TRUETILE_NVRTC": ""}
    before = contents(folder)
    assert "was warmed from kernel sources" in server.call("append_kv")["errors"][0]
    assert "a new folder" in server.command(*APPEND, "sm_86", "--output", folder, status=1)
    assert contents(folder) == before


def test_a_change_to_the_gemm_sources_recompiles_no_attention_kernel(fake_gpu, tmp_path):
    attention, gemm = "sm80_attention_forward_fp16_d64_v64_128x128", "sm80_gemm_mxfp8_m16"
    warm = ("warm", "--arch", "sm_80", "--only", "attention_forward", "scaled_mm", "--match")
    fake_gpu.command(*warm, attention, gemm)
    before = set(fake_gpu.cache.glob("*.cubin"))
    for source in shutil.copytree(ROOT / "kernels/gemm", tmp_path / "kernels/gemm").iterdir():
        source.write_text(source.read_text() + "// changed\n")
    fake_gpu.command(*warm, attention, gemm, TRUETILE_KERNEL_DIR=tmp_path / "kernels")
    recompiled = set(map(kernel_of, set(fake_gpu.cache.glob("*.cubin")) - before))
    assert attention in map(kernel_of, before)
    assert gemm in recompiled
    assert not recompiled & {attention, "gather", "merge"}


def test_no_compiler_and_no_warmed_folder(fake_gpu, tmp_path):
    assert "TRUETILE_WARM_DIR" in fake_gpu.call("append_kv", TRUETILE_NVRTC="none")["errors"][0]
    (error,) = fake_gpu.call("append_kv", TRUETILE_WARM_DIR=tmp_path)["errors"]
    assert "a readable folder made by `truetile warm --output` is accepted" in error


def test_by_default_the_cache_is_warmed_with_the_matching_kernels_and_their_helpers(fake_gpu):
    kernel = "sm90_attention_forward_fp16_d64_v64_192x128_alibi_2cta"
    fake_gpu.command("warm", "--arch", "sm_90", "--only", "attention_forward", "--match", kernel)
    helpers = ["gather", "merge", "merge_splits", "schedule_packed", "schedule_paged"]
    assert kernels_in(fake_gpu.cache) == [*helpers, kernel]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "sm_75"], "arch is 'sm_75'; 'sm_80' and later"),
        (["--arch", "sm_90", "hopper"], "arch is 'hopper'"),
        (["--arch", "sm_90", "--match", "d64", "d65"], "match has 'd65'"),
        (["--arch", "sm_90", "--output", ""], "folder is ''"),
        (["--arch", "sm_90", "--output", "/dev/null/warm"], "cannot be written"),
    ],
)
def test_bad_arguments_make_nothing(tmp_path, capsys, arguments, message):
    assert main(["warm", "--output", str(tmp_path / "warm"), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_interruption_stops_the_work_and_keeps_what_is_done(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _core.warm(["sm_90"], str(tmp_path), [], [], "portable", False, 1, interrupt)
    assert len(kernels_in(tmp_path)) == 1


def test_clearing_deletes_only_what_truetile_wrote(folder, capsys):
    entry = next(folder.glob("*.cubin"))
    (folder / f"{entry.name}.123.draft").touch()
    (folder / "nested").mkdir()
    shutil.copy(entry, folder / "nested")
    shutil.copy(entry, folder / "my-copy.cubin")
    (folder / "0123456789abcdef-mine.cubin").write_text("not an entry")
    (folder / "0123456789abcdef-empty.cubin").touch()
    (folder / "0123456789abcdef-link.cubin").symlink_to("my-copy.cubin")
    assert main(["cache", "--folder", str(folder)]) == 0
    assert "2 kernels and 0 verdicts; 4 files" in capsys.readouterr().out
    assert main(["cache", "--clear", "--folder", str(folder)]) == 0
    assert "5 files or folders, left alone" in capsys.readouterr().out
    left = sorted(path.name.removeprefix("0123456789abcdef-") for path in folder.iterdir())
    assert left == ["empty.cubin", "link.cubin", "mine.cubin", "my-copy.cubin", "nested"]
    assert (folder / "nested" / entry.name).exists()


def test_a_warmed_folder_that_is_the_cache_too_is_cleared_only_by_name(folder):
    before = contents(folder)
    code = "from truetile.cli import main; print(main(['cache', '--clear']))"
    assert run_python(code, TRUETILE_CACHE_DIR=folder).strip() != "0"
    assert contents(folder) == before


def test_clearing_the_cache_spares_the_warmed_folder(server, folder):
    assert "0 files" in server.command("cache", "--clear")
    before = contents(folder)
    server.call("append_kv")
    assert "1 verdicts" in server.command("cache", "--clear")
    assert (contents(server.cache), contents(folder)) == ({}, before)
    assert "an existing folder" in server.command("cache", "--folder", folder / "no", status=1)
