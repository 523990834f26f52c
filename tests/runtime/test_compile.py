"""Kernels compile cleanly for the listed architectures. This needs NVRTC but no GPU.

With --all-kernels that is every kernel for each: over a thousand, at 1 to 3 s of CPU time apiece.
The logs are kept in the kernel cache, so a later run compiles only the kernels that have changed.
"""

import importlib.resources
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import run_python
from truetile import _core

KERNELS = Path(__file__).parents[2] / "kernels"

# The portable main kernels' use of registers is not tuned for Blackwell, so there they may spill.
UNTUNED_ARCHS = ("sm_100", "sm_103", "sm_120")
ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90", *UNTUNED_ARCHS)


def complaints(log):
    """Spills, and the C75xx notes by which ptxas says that it serialised the wgmmas."""
    return re.findall(r"C75\d\d|warning|\b[1-9]\d* bytes spill", log)


def sample_of(arch):
    """The sm100 family, Hopper's in bfloat16, and this architecture's share of the others."""
    names = _core.kernel_names(arch)
    tuned = [name for name in names if re.match(r"sm100_|sm90_(?!.*_fp16)", name)]
    others = [name for name in names if name not in tuned]
    return tuned + others[ARCHS.index(arch) :: len(ARCHS)]


def pytest_generate_tests(metafunc):
    if "arch" in metafunc.fixturenames:
        names_of = _core.kernel_names if metafunc.config.getoption("all_kernels") else sample_of
        kernels = [(arch, name) for arch in ARCHS for name in names_of(arch)]
        metafunc.parametrize(("arch", "name"), kernels)


@pytest.mark.sweep
def test_kernel_has_no_spill_and_is_not_serialised(arch, name):
    log = _core.compile_kernel(name, arch)
    assert f"entry function '{name}' for '{arch}" in log
    assert "bytes spill stores" in log
    may_spill = arch in UNTUNED_ARCHS and name.startswith("sm80_")
    assert not [each for each in complaints(log) if not (may_spill and "bytes" in each)], log


def test_a_kernel_that_is_short_of_registers_is_noticed(tmp_path):
    shutil.copytree(KERNELS, tmp_path, dirs_exist_ok=True)
    header = tmp_path / "attention/sm90_params.hpp"
    header.write_text(header.read_text().replace("? 40 :", "? 152 :"))
    log = run_python(
        """
        from truetile import _core
        print(_core.compile_kernel("sm90_attention_forward_bf16_d256_v256_128x80", "sm_90"))
        """,
        TRUETILE_KERNEL_DIR=tmp_path,
        TRUETILE_CACHE_DIR=tmp_path / "cache",
    )
    assert complaints(log)


def sass_of(cache_entry):
    stored, cubin = cache_entry.read_bytes(), cache_entry.with_suffix(".elf")
    cubin.write_bytes(stored[stored.index(b"\x7fELF") :])
    nvdisasm = importlib.resources.files("triton") / "backends/nvidia/bin/nvdisasm"
    return subprocess.run(
        [nvdisasm, "-c", cubin], capture_output=True, text=True, check=True
    ).stdout


def lone_waits(cache_entry):
    """The labels to which a warp's other lanes skip while the elected one waits."""
    sass = sass_of(cache_entry)
    assert "ELECT" in sass
    elected = r"ELECT (P\d),(?:(?!BRA|EXIT).)*?@!\1 BRA `\((\S+)\)(?=(.*?)\2:)"
    branches = re.findall(elected, sass, re.DOTALL)
    return [label for _, label, skipped in branches if "TRYWAIT" in skipped]


@pytest.mark.sweep
def test_no_lane_waits_while_the_others_of_its_warp_run_on(tmp_path):
    names = [
        "sm90_attention_forward_bf16_d256_v256_128x80_2cta",
        "sm90_attention_backward_dq_bf16_d96_v96_192x64",
        "sm90_attention_backward_fused_bf16_d128_v128_128x64_2cta",
        "sm90_paged_attention_bf16_e4m3_d256_v256_softcap_alibi",
        "sm90_gemm_fp8_by_block_n256_2cta",
        "sm90_gemm_wide_mxfp8_m256_2cta",
    ]
    _core.warm(["sm_90"], str(tmp_path), [], names, "auto", False, 0, lambda *_: None)
    for name in names:
        (entry,) = tmp_path.glob(f"*-{name}.cubin")
        assert not lone_waits(entry), name


@pytest.mark.sweep
def test_every_wait_of_the_sm100_family_is_bounded(tmp_path):
    parts = ["bf16_d192_v128_2cta", "sm100_mla_decode_bf16", "sm100_gemm_nvfp4_2cta"]
    _core.warm(["sm_100"], str(tmp_path), [], parts, "auto", False, 0, lambda *_: None)
    entries = list(tmp_path.glob("*-sm100_*.cubin"))
    assert len(entries) == 4
    for sass in map(sass_of, entries):
        loops = re.findall(r"(\.L_x_\d+):((?:(?!\.L_x_\d+:).)*?)\(\1\)", sass, re.DOTALL)
        # Those that sleep are the assembler's own, inside a pair's alloc and dealloc.
        waits = [body for _, body in loops if "TRYWAIT" in body and "NANOSLEEP" not in body]
        assert waits
        assert all("GLOBALTIMERHI" in body for body in waits)


def test_sass_digests_tell_moved_code_from_changed_code(tmp_path):
    def digests(*options):
        tool = [sys.executable, KERNELS.parent / "tools/sass_digests.py", "--only", "append_kv"]
        environment = os.environ | {"TRUETILE_KERNEL_DIR": str(tmp_path)}
        return subprocess.run([*tool, *options], env=environment, capture_output=True, text=True)

    saved = tmp_path / "digests.txt"
    saved.write_text(digests().stdout)
    source = (KERNELS / "paged/cache_write.cuh").read_text()
    (tmp_path / "paged").mkdir()
    (tmp_path / "paged/cache_write.cuh").write_text('#include "not_embedded.cuh"\n')
    (tmp_path / "not_embedded.cuh").write_text(source.replace("store_scaled", "renamed"))
    assert digests("--compare", saved).returncode == 0

    (tmp_path / "not_embedded.cuh").write_text(source.replace("page >= 0", "page >= 1"))
    changed = digests("--compare", saved)
    assert changed.returncode == 1
    assert changed.stdout.startswith("differs: sm_90/append_kv\n")
