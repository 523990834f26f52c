"""Every kernel compiles cleanly. This needs NVRTC but no GPU."""

import re
import shutil
from pathlib import Path

import pytest

from support import run_python
from truetile import _core

KERNELS = Path(__file__).parents[2] / "kernels"


def complaints(log):
    """Spills, and the C75xx notes by which ptxas says that it serialised the wgmmas."""
    return re.findall(r"C75\d\d|warning|\b[1-9]\d* bytes (?:spill|stack)", log)


@pytest.mark.parametrize("name", _core.kernel_names("sm_90"))
def test_kernel_has_no_spill_and_is_not_serialised(name):
    log = _core.compile_kernel(name, "sm_90")
    assert " 0 bytes spill stores" in log
    assert not complaints(log), log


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
