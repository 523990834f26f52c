"""Kernels compile cleanly for the listed architectures. This needs NVRTC but no GPU.

With --all-kernels that is every kernel for each, which takes a quarter of an hour of CPU time.
"""

import re
import shutil
from pathlib import Path

from support import run_python
from truetile import _core

KERNELS = Path(__file__).parents[2] / "kernels"

# The main kernels' use of registers is not tuned for Blackwell, so there they may spill.
UNTUNED_ARCHS = ("sm_100", "sm_103", "sm_120")
ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90", *UNTUNED_ARCHS)


def complaints(log):
    """Spills, and the C75xx notes by which ptxas says that it serialised the wgmmas."""
    return re.findall(r"C75\d\d|warning|\b[1-9]\d* bytes (?:spill|stack)", log)


def sample_of(arch, dtype, first, step):
    other = {"bf16": "_fp16", "fp16": "_bf16"}[dtype]
    names = [n for n in _core.kernel_names(arch) if not (n.startswith("sm") and other in n)]
    return [(arch, name) for name in names[first::step]]


# Each generation gets every variant in one 16-bit type, shared out among its architectures.
SAMPLES = [
    ("sm_80", "bf16", 0, 1),
    ("sm_86", "fp16", 0, 2),
    ("sm_89", "fp16", 1, 2),
    ("sm_90", "bf16", 0, 1),
    ("sm_90", "fp16", 0, 11),
    *((arch, "bf16", first, 3) for first, arch in enumerate(UNTUNED_ARCHS)),
]


def pytest_generate_tests(metafunc):
    if "arch" not in metafunc.fixturenames:
        return
    if metafunc.config.getoption("all_kernels"):
        kernels = [(arch, name) for arch in ARCHS for name in _core.kernel_names(arch)]
    else:
        kernels = [kernel for sample in SAMPLES for kernel in sample_of(*sample)]
    metafunc.parametrize(("arch", "name"), list(dict.fromkeys(kernels)))


def test_kernel_has_no_spill_and_is_not_serialised(arch, name):
    log = _core.compile_kernel(name, arch)
    assert f"entry function '{name}' for '{arch}" in log
    assert "bytes spill stores" in log
    may_spill = arch in UNTUNED_ARCHS and name.startswith("sm80_")
    assert not [each for each in complaints(log) if not (may_spill and "bytes" in each)], log


def test_a_kernel_that_is_short_of_registers_is_noticed(tmp_path):
    shutil.copytree(KERNELS, tmp_path, dirs_exist_ok=True)
    header = tmp_path / "sm90/attention_forward.hpp"
    header.write_text(header.read_text().replace("? 40 :", "? 152 :"))
    log = run_python(
        """
        from truetile import _core
        print(_core.compile_kernel("sm90_attention_forward_bf16_d256_v256_128x80", "sm_90"))
        """,
        TRUETILE_KERNEL_DIR=tmp_path,
    )
    assert complaints(log)
