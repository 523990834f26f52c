"""Calls on a GPU that is not there, through a fake driver, each in a process of its own.

The fake runs no kernel, so every self-check finds wrong numbers until `approve` rewrites its
verdict. FAKE_ARCH, FAKE_MULTIPROCESSORS and FAKE_CUDA describe the GPU and driver. Kernels whose
names end in FAKE_FAULTY get FAKE_LOAD_STATUS, FAKE_LAUNCH_STATUS or FAKE_RUN_STATUS, or send their
process FAKE_SIGNAL. FAKE_SHOWS_MAP prints the second word of each launch's parameters.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import truetile as tt
from planning import mismatched_kernels, unfilled
from truetile import _dispatch
from truetile._arrays import Library
from truetile._backend import Backend
from truetile.cli import main
from truetile.testing import approval
from truetile.testing.machine import Machine

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def build_driver(folder):
    source = HERE / "fake_driver.cpp"
    needed = re.findall(r'"(cu[A-Z]\w+)"', (ROOT / "src/runtime/driver.hpp").read_text())
    stubs = folder / "stubs.cpp"
    stubs.write_text(
        "".join(f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n' for name in needed)
    )
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC"]
    output = ["-o", folder / "libcuda.so.1"]
    subprocess.run([*compiler, f"-I{ROOT / 'include'}", source, stubs, *output], check=True)


class FakeGpu:
    def __init__(self, driver, cache):
        self.cache = cache
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TRUETILE_")}
        libraries = filter(None, [str(driver), os.environ.get("LD_LIBRARY_PATH")])
        self.environment = inherited | {
            "LD_LIBRARY_PATH": os.pathsep.join(libraries),
            "TRUETILE_CACHE_DIR": cache,
        }

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [sys.executable, __file__, *map(str, arguments)],
            env={name: str(value) for name, value in (self.environment | environment).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def command(self, *arguments, status=0, **environment):
        """What `truetile` prints."""
        process = self.start(*arguments, **environment)
        output = process.communicate(timeout=300)[0]
        assert process.returncode == status, output
        return output

    def call(self, operation, **environment):
        return report_of(self.start(operation, **environment))

    def approve(self, kernel):
        """Make it seem that the kernel passed its self-check."""
        (path,) = self.cache.glob(f"*-{kernel}.verdict")
        first_line, size, rest = path.read_bytes().split(b"\n", 2)
        body = b"\n".join([first_line, size, rest[: int(size)], b""])
        digest = 0xCBF29CE484222325
        for byte in body:
            digest = (digest ^ byte) * 0x100000001B3 % 2**64
        path.write_bytes(body + b"%016x" % digest)


def kernel_of(entry):
    return entry.stem.partition("-")[2]


def report_of(process):
    """The calls' errors and warnings, the last launch as (kernel, code, start), and its CTAs."""
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    *launches, report = output.splitlines()
    ctas, *launch = launches[-1].split() if launches else [0]
    return json.loads(report) | {"launch": tuple(launch) or None, "ctas": int(ctas)}


class GpuArray(np.ndarray):
    def is_neg(self):
        return False


class GpuLibrary(Library):
    """Presents host memory as torch would a GPU's."""

    is_torch = True

    def empty(self, like, shape, dtype=None):
        return super().empty(like, shape, dtype).view(GpuArray)

    def resolve(self, name, array, is_written, may_dispatch):
        return array

    def export(self, array):
        capsule = array.view(f"u{array.itemsize}").__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        ctypes.c_int.from_address(pointer(capsule, b"dltensor") + 8).value = 2  # kDLCUDA
        return capsule

    def stream(self, array):
        return 0


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype).view(GpuArray)


def attention():
    q = zeros(1, 300, 2, 64)
    tt.attention(q, q, q)


def many_tiles():
    q = zeros(1, 300, 100, 64)
    with tt.config(sm_margin=int(os.environ["MARGIN"])):
        tt.attention(q, q, q)


def append_kv():
    rows = zeros(1, 2, 64)
    tt.append_kv(rows, rows, zeros(4, 16, 2, 64), zeros(4, 16, 2, 64), zeros(1, dtype=np.int32))


def scaled_mm():
    a = tt.BlockScaled(zeros(256, 128, dtype=np.uint8), zeros(256, 4, dtype=np.uint8), "mxfp8")
    tt.scaled_mm(a, a, out=zeros(256, 256))


def families():
    """Those that would serve attention and a GEMM."""
    q, a = zeros(1, 300, 2, 64), unfilled((256, 128), "mxfp4", GpuArray)
    plans = tt.explain(tt.attention, q, q, q), tt.explain(tt.scaled_mm, a, a)
    return [plan.kernel.partition("_")[0] for plan in plans]


def race(operation):
    """Eight threads race to be the first."""
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(8) as pool:
        warnings.simplefilter("always")
        raised = [call.exception() for call in [pool.submit(operation) for _ in range(16)]]
    return {
        "errors": sorted({f"{type(error).__name__}: {error}" for error in raised if error}),
        "warnings": [str(warning.message) for warning in caught],
    }


if __name__ == "__main__":
    sys.modules["torch"] = None  # slow to import, and it would talk to the fake driver
    _dispatch._backends[GpuArray] = Backend(GpuLibrary(np, GpuArray))
    operations = {each.__name__: each for each in (attention, many_tiles, append_kv, scaled_mm)}
    if operation := operations.get(sys.argv[1]):
        print(json.dumps(race(operation)))
    elif sys.argv[1] == "mismatched":
        print(*mismatched_kernels(GpuArray))
    elif sys.argv[1] == "families":
        print(*families())
    elif sys.argv[1] == "approve":
        approval.record(dict.fromkeys(sys.argv[2:], True))
    elif sys.argv[1] == "withdraw":
        print(*approval.withdraw(Machine("cuda"), sys.argv[2:], None))
    else:
        sys.exit(main(sys.argv[1:]))
