"""This environment is at the stated floors, and the release of NVRTC before them is refused."""

import importlib.metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

import truetile as tt
from fake_gpu import FakeGpu, build_driver
from truetile import _core
from truetile._dependencies import OLDEST_TORCH
from truetile.compat import nvf_cutlass
from truetile.integrations import OLDEST_TRANSFORMERS

ROOT = Path(__file__).parents[2]


def release(name):
    return Version(importlib.metadata.version(name)).release[:2]


def test_each_package_is_at_its_floor():
    floors = {"torch": OLDEST_TORCH, "transformers": Version(OLDEST_TRANSFORMERS).release}
    for each in map(Requirement, importlib.metadata.requires("truetile")):
        for bound in each.specifier:
            floors.setdefault(each.name, Version(bound.version).release)
    names = ("torch", "transformers", "cuda-pathfinder", "ml_dtypes", "matplotlib")
    assert {name: release(name) for name in names} == {name: floors[name] for name in names}


def test_nvrtc_is_at_its_floor():
    major, minor, _ = Version(_core.compiler().version).release
    assert _core.arch_info("sm_90", f"{major}.{minor}").kernels > 0
    assert _core.arch_info("sm_90", f"{major}.{minor - 1}").kernels == 0


@pytest.fixture
def gpu(tmp_path):
    build_driver(tmp_path)
    gpu = FakeGpu(tmp_path, tmp_path / "cache")
    (library,) = ROOT.glob("build/versions/nvrtc-12.2.*/**/libnvrtc.so.12")
    gpu.environment["TRUETILE_NVRTC"] = library
    return gpu


def test_an_earlier_nvrtc_gets_one_refusal_everywhere(gpu, tmp_path):
    report = gpu.call("attention")
    (error,) = report["errors"]
    assert (report["warnings"], report["launch"]) == ([], None)
    refusal = error.removeprefix("Unsupported: ")
    assert refusal.startswith("NVRTC 12.2.")
    assert "is too old, and the kernels need NVRTC 12.3 or later" in refusal

    assert gpu.command("info").count(refusal) == 2  # for the GPU and for the compiler
    folder = tmp_path / "warmed"
    assert refusal in gpu.command("warm", "--arch", "sm_90", "--output", folder, status=1)
    assert not folder.exists()


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_nvf_cutlass_takes_bytes_for_the_dtypes_that_torch_lacks(format):
    a, b = (tt.quantize(torch.randn(32, 64), format, swizzled=True) for _ in "ab")
    assert torch.uint8 in (a.data.dtype, a.scales.dtype)
    alpha = a.global_scale * b.global_scale if format == "nvfp4" else torch.ones(1)
    multiply = getattr(nvf_cutlass, f"{format}_scaled_mm")
    out = multiply(a.data, b.data, a.scales, b.scales, alpha, torch.float16)
    expected = tt.dequantize(a, "float32") @ tt.dequantize(b, "float32").T
    torch.testing.assert_close(out, expected.half())
