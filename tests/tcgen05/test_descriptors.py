"""core/sm100_descriptors.hpp gives the bits that CUTLASS does."""

import subprocess
from collections import Counter
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
CUTLASS = ROOT / "build" / "versions" / "cutlass-4.2.0.0"
HEADERS = ("cutlass_library/source/include", "nvidia/cu13/include", "nvidia/cu13/include/cccl")


@pytest.mark.skipif(not CUTLASS.exists(), reason="`make test-emulator` installs CUTLASS")
def test_descriptors_equal_those_of_cutlass(tmp_path):
    program = tmp_path / "descriptors"
    includes = [f"-I{ROOT / 'kernels'}", *(f"-isystem{CUTLASS / each}" for each in HEADERS)]
    source = FOLDER / "cutlass_descriptors.cpp"
    subprocess.run(["c++", "-std=c++20", *includes, source, "-o", program], check=True)
    output = subprocess.run([program], capture_output=True, text=True, check=True).stdout
    # CUTLASS complains that the host has no shared memory.
    rows = [line.split() for line in output.splitlines() if not line.startswith("ERROR")]
    assert Counter(kind for kind, _, _ in rows) == {"plain": 12, "scaled": 48, "shared": 8}
    assert [row for row in rows if row[1] != row[2]] == []
