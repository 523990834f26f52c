"""Every kind of kernel compiles with this environment's NVRTC. `make test-versions` runs this.

Spills and serialised products are allowed here: the kernels are tuned for one compiler.
"""

import re

import pytest
import torch  # noqa: F401  (it loads the NVRTC that it comes with)

from truetile import _core

# With an NVRTC before 12.8, the last is PTX.
OTHER_ARCHS = ("sm_80", "sm_89", "sm_120")


def one_of_each_kind(arch):
    """The last variant, which has the most features."""
    kinds = {re.split(r"_(?:bf16|fp\d+|mx|nv)", name)[0]: name for name in _core.kernel_names(arch)}
    return list(kinds.values())


def sample():
    """Only Hopper gets every kind. The others differ from it mostly in their narrow formats."""
    kernels = [("sm_90", name) for name in one_of_each_kind("sm_90")]
    for index, arch in enumerate(OTHER_ARCHS):
        names = one_of_each_kind(arch)
        narrow = [name for name in names if re.search("gemm|quantize|append|paged_att", name)]
        kernels += [(arch, name) for name in sorted({*narrow, *names[index :: len(OTHER_ARCHS)]})]
    return kernels


@pytest.mark.parametrize(("arch", "name"), sample())
def test_the_kernel_compiles(arch, name):
    log = _core.compile_kernel(name, arch)
    is_ptx = "PTX" in _core.arch_info(arch, _core.compiler().version).target
    assert is_ptx or f"entry function '{name}' for '{arch}" in log
