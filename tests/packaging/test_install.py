"""Each way in which docs/install.md installs truetile, used from outside the checkout.

`make test-packaging` runs this, once it has filled build/wheel and the tree build/python.
"""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch

from truetile.testing.machine import why_no_gpu

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/cpp"
IS_ABI3 = sys.version_info >= (3, 12)
VERSION = importlib.metadata.version("truetile")

TRAINING = """
import sys, torch, truetile

assert truetile.__file__.startswith(sys.prefix), truetile.__file__
q, k, v = torch.randn(3, 1, 16, 2, 8)
truetile.attention(q, k, v.requires_grad_()).sum().backward()
torch.testing.assert_close(v.grad.mean(), torch.tensor(1.0))  # each query's weights add up to 1
"""


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run(*command, succeeds=True):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


def facts(*command):
    lines = (line.partition(":") for line in run("venv/bin/truetile", *command).splitlines())
    return {name: value.strip() for name, _, value in lines}


def check_install(*arguments):
    """In a new environment, first without torch, and then with the one that runs these tests."""
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--no-compile", *arguments)
    assert run("venv/bin/truetile", "--version").split() == ["truetile", VERSION]
    assert facts("info")["torch"].startswith("not installed")
    check_demo(on_gpu=False)

    (site_packages,) = Path("venv/lib").glob("*/site-packages")
    (site_packages / "lent.pth").write_text(str(Path(torch.__file__).parents[1]))
    check_demo(on_gpu=why_no_gpu() is None)
    run("venv/bin/python", "-c", TRAINING)


def check_demo(on_gpu):
    demo = facts("demo")
    assert ("no GPU" not in demo) == on_gpu
    error, *_, plain_error = demo["error"].removesuffix(")").split()
    assert 0 < float(error) <= 2 * float(plain_error)


@pytest.fixture
def wheel():
    (path,) = (ROOT / "build/wheel").glob("truetile-*.whl")
    return path


def test_the_wheel_holds_the_python_package_and_no_more(wheel):
    source = ROOT / "python"
    expected = {
        str(path.relative_to(source))
        for path in (source / "truetile").rglob("*.*")
        if path.suffix in (".py", ".pyi", ".typed", ".json")
    }
    with ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    suffix = ".abi3.so" if IS_ABI3 else sysconfig.get_config_var("EXT_SUFFIX")
    assert found == expected | {f"truetile/_core{suffix}"}


@pytest.mark.skipif(not IS_ABI3, reason="before 3.12, a wheel serves one version of Python")
def test_the_wheel_keeps_to_the_stable_abi_of_python_3_12(wheel):
    assert "-cp312-abi3-" in wheel.name
    run("abi3audit", "--strict", wheel)


def test_the_wheel_installs_and_runs(wheel):
    check_install(wheel)


def test_a_git_url_installs_and_runs(tmp_path, monkeypatch):
    """The repository has what `git commit` would take from the checkout, committed or not."""
    run("git", "init", "origin")
    ignored = f"core.excludesFile={ROOT}/.git/info/exclude"
    run("git", "-C", "origin", "-c", ignored, "--work-tree", ROOT, "add", "--all")
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run("git", "-C", "origin", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test")
    # pip's clone then has the relative paths of the wheel's build, by which ccache finds objects.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("CCACHE_BASEDIR", str(tmp_path))
    monkeypatch.setenv("SKBUILD_BUILD_DIR", "build/python")
    check_install(f"git+{(tmp_path / 'origin').as_uri()}")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved, as a package manager would."""
    folder = tmp_path_factory.mktemp("cmake")
    run("cmake", "--install", ROOT / "build/python", "--component", "cpp", "--prefix", folder / "a")
    return shutil.move(folder / "a", folder / "b")


def configure(source, *definitions, succeeds=True):
    flags = (f"-D{definition}" for definition in definitions)
    return run("cmake", "-S", source, "-B", "build", "-G", "Ninja", *flags, succeeds=succeeds)


def write_project(*lines):
    header = ["cmake_minimum_required(VERSION 3.24)", "project(user LANGUAGES CXX)"]
    Path("CMakeLists.txt").write_text("\n".join([*header, *lines, ""]))


@pytest.mark.parametrize("toolkit", [True, False], ids=["toolkit if any", "no toolkit"])
def test_find_package_serves_the_example(prefix, toolkit):
    hidden = f"CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit={not toolkit}"
    configure(shutil.copytree(EXAMPLE, "example"), f"CMAKE_PREFIX_PATH={prefix}", hidden)
    built_for_gpu = "EXAMPLE_HAS_CUDA" in run("cmake", "--build", "build", "--verbose")
    lines = run("build/example").splitlines()

    assert lines[0] == f"truetile {VERSION}"
    devices = ["CPU", "GPU"] if built_for_gpu and why_no_gpu() is None else ["CPU"]
    assert [line.partition(":")[0] for line in lines if line.endswith(", ok")] == [
        f"{operation} on the {device}"
        for device in devices
        for operation in ("attention", "MXFP8 product")
    ]
    assert "python" not in run("ldd", "build/example")


def test_find_package_refuses_another_minor_version(prefix):
    write_project("find_package(truetile 0.0 REQUIRED)")
    assert f"version: {VERSION}" in configure(".", f"CMAKE_PREFIX_PATH={prefix}", succeeds=False)


def test_add_subdirectory_serves_the_example_and_installs_nothing():
    """Compiling the library once more would take minutes, so its build is only planned."""
    write_project(f'add_subdirectory("{ROOT}" truetile)', f'add_subdirectory("{EXAMPLE}" example)')
    configure(".")
    compile_example, *_ = (
        command
        for command in run("ninja", "-C", "build", "-t", "commands", "example/example").splitlines()
        if command.endswith(f"-c {EXAMPLE}/example.cpp")
    )
    subprocess.run(f"{compile_example} -fsyntax-only", shell=True, cwd="build", check=True)
    assert "truetile/libtruetile.a" in run("ninja", "-C", "build", "-t", "query", "example/example")
    run("cmake", "--install", "build", "--prefix", "installed")
    assert not Path("installed").exists()
