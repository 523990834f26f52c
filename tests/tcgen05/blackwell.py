"""Presents a Hopper GPU to truetile as a Blackwell one, whose own instructions are emulated.

truetile is given a stand-in for the driver and NVRTC. That passes every call on to the real ones,
but for those below. torch still sees the GPU as it is.

    python tests/tcgen05/blackwell.py --mode delayed --output report.json    # as `truetile verify`
    PYTHONPATH=tests/tcgen05 EMULATE=delayed pytest -p blackwell -m gpu tests/mla
"""

import argparse
import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

from machine import EMULATOR, MODES, Emulation, Fault, driver, emulated, libcuda
from truetile.cli.verify import as_text
from truetile.testing.machine import Machine
from truetile.testing.verify import OPERATIONS, verify

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
BUILD = ROOT / "build" / "tcgen05"

NVRTC_FUNCTIONS = [
    *(f"nvrtc{verb}Program" for verb in ("Create", "Compile", "Destroy")),
    *(f"nvrtcGet{what}{size}" for what in ("ProgramLog", "PTX", "CUBIN") for size in ("", "Size")),
    *(f"nvrtcGet{count}SupportedArchs" for count in ("", "Num")),
]
DRIVER_FUNCTIONS = [
    *re.findall(r'"(cu[A-Z]\w+)"', (ROOT / "src/runtime/driver.hpp").read_text(encoding="utf-8")),
    "cuGetErrorString",
]
FAILED = 999  # the driver's unknown error


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("shape", c_uint * 4),
        ("stream", c_void_p),
        ("attributes", c_void_p * 2),
    )


def takes(*types):
    def mark(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *types)
        return method

    return mark


def digest(*texts):
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


def build_stand_in():
    """Each function calls through a pointer of its own. None has more than twelve integers."""
    parameters = ", ".join(f"long a{i}" for i in range(12))
    source = "".join(
        f"int (*{name}_target)({parameters});\n"
        f"int {name}({parameters}) {{ return {name}_target({parameters.replace('long ', '')}); }}\n"
        for name in (*NVRTC_FUNCTIONS, *DRIVER_FUNCTIONS)
    )
    library = BUILD / f"stand-in-{digest(source)}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", draft]
        subprocess.run(compiler, input=source, text=True, check=True)
        draft.replace(library)
    return library


def name_of_driver():
    """truetile reads the driver's release from its file's name."""
    mapped = re.search(r"libcuda\.so[.\d]*", Path("/proc/self/maps").read_text(encoding="utf-8"))
    return mapped[0] if mapped else "libnvrtc.so"


class Blackwell:
    def __init__(self, mode, arch):
        self._mode, self._arch = mode, arch
        self._nvrtc = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
        self._native = set()  # the programs that have Blackwell's own instructions
        self._failure = threading.local()
        self._callbacks = []
        self._lock = threading.Lock()
        self._emulation_of = cache(self._emulate)
        self._folder = tempfile.TemporaryDirectory()

    def install(self):
        """Before truetile first uses a GPU or NVRTC. Without a GPU it can still compile."""
        real = dict.fromkeys(NVRTC_FUNCTIONS, self._nvrtc)
        with suppress(OSError):
            real |= dict.fromkeys(DRIVER_FUNCTIONS, libcuda())
        path = shutil.copy(build_stand_in(), Path(self._folder.name, name_of_driver()))
        stand_in = ctypes.CDLL(path)
        for name, library in real.items():
            target = getattr(library, name)
            if method := getattr(self, name, None):
                self._callbacks.append(target := method.prototype(self._failing(method)))
            c_void_p.in_dll(stand_in, f"{name}_target").value = ctypes.cast(target, c_void_p).value
        sources = sorted([*EMULATOR.iterdir(), FOLDER / "rewrite.py"])
        version = digest(*(each.read_text(encoding="utf-8") for each in sources))
        os.environ |= {
            "TRUETILE_NVRTC": str(path),
            "TRUETILE_CACHE_DIR": str(BUILD / f"kernels-{version}"),
            "TRUETILE_CUBLASLT": "off",
            "TRUETILE_KERNELS": "blackwell",
        }
        if "cuInit" in real:
            os.environ["TRUETILE_DRIVER"] = str(path)

    def _failing(self, method):
        """ctypes would turn an exception into success."""

        def call(*arguments):
            try:
                return method(*arguments)
            except Exception as error:
                self._failure.text = f"{type(error).__name__}: {error}".encode()
                if not isinstance(error, Fault):
                    print(self._failure.text.decode(), file=sys.stderr)
                return FAILED

        return call

    def _emulate(self, module):
        if libcuda().cuModuleGetGlobal_v2(
            None, ctypes.byref(c_size_t()), c_void_p(module), b"emulator_control"
        ):
            return None
        return Emulation(
            c_void_p(module), torch.cuda.get_device_properties(0).multi_processor_count
        )

    def _cubin(self, program):
        what = "PTX" if program in self._native else "CUBIN"
        size = c_size_t()
        getattr(self._nvrtc, f"nvrtcGet{what}Size")(c_void_p(program), ctypes.byref(size))
        image = ctypes.create_string_buffer(size.value)
        getattr(self._nvrtc, f"nvrtcGet{what}")(c_void_p(program), image)
        return emulated(image.value.decode()) if what == "PTX" else image.raw

    @takes(c_void_p, c_int, POINTER(c_char_p))
    def nvrtcCompileProgram(self, program, count, flags):
        """The sm100 family becomes PTX for Blackwell, and the portable one code for Hopper."""
        flags = [re.sub(rb"=sm_(10\da)$", rb"=compute_\1", each) for each in flags[:count]]
        flags = [re.sub(rb"=sm_10\d$", b"=sm_90", each) for each in flags]
        native = any(b"=compute_" in each for each in flags)
        (self._native.add if native else self._native.discard)(program)
        return self._nvrtc.nvrtcCompileProgram(c_void_p(program), count, (c_char_p * count)(*flags))

    @takes(c_void_p, POINTER(c_size_t))
    def nvrtcGetCUBINSize(self, program, size):
        size[0] = len(self._cubin(program))
        return 0

    @takes(c_void_p, c_void_p)
    def nvrtcGetCUBIN(self, program, destination):
        cubin = self._cubin(program)
        ctypes.memmove(destination, cubin, len(cubin))
        return 0

    @takes(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        status = libcuda().cuDeviceGetAttribute(value, attribute, device)
        value[0] = {75: self._arch // 10, 76: self._arch % 10}.get(attribute, value[0])
        return status

    @takes(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, destination, _size, device):
        """It labels the report, and keeps each mode's self-checks apart."""
        name = f"sm_{self._arch} emulated ({self._mode}) on {torch.cuda.get_device_name(device)}"
        ctypes.memmove(destination, name.encode(), len(name) + 1)
        return 0

    @takes(c_int, POINTER(c_char_p))
    def cuGetErrorString(self, status, text):
        if status != FAILED:
            return libcuda().cuGetErrorString(status, text)
        text[0] = self._failure.text
        return 0

    @takes(c_void_p, POINTER(c_size_t))
    def cuStreamGetId(self, _stream, identity):
        """Kernels that run side by side must not share a stream's tile counters."""
        identity[0] = threading.get_ident()
        return 0

    @takes(POINTER(LaunchConfig), c_void_p, c_void_p, c_void_p)
    def cuLaunchKernelEx(self, config, function, parameters, _extra):
        """An emulated kernel runs to its end on a stream of its own, beside other threads'."""
        module, arguments = c_void_p(), (c_void_p(function), c_void_p(parameters), None)
        driver("cuFuncGetModule", ctypes.byref(module), c_void_p(function))
        with self._lock:
            emulation = self._emulation_of(module.value)
        if emulation is None:
            return libcuda().cuLaunchKernelEx(config, *arguments)
        own = LaunchConfig.from_buffer_copy(config[0])
        driver("cuStreamSynchronize", c_void_p(own.stream))

        def launch(stream):
            own.stream = stream
            driver("cuLaunchKernelEx", ctypes.byref(own), *arguments)

        emulation.run(MODES[self._mode], own.grid[0], launch)
        return 0


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    operations = [name for name, operation in OPERATIONS.items() if operation.jobs]
    parser.add_argument("--mode", choices=MODES, default="eager")
    parser.add_argument("--arch", type=int, choices=(100, 103), default=100)
    parser.add_argument("--only", nargs="+", choices=operations, default=operations)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    blackwell = Blackwell(options.mode, options.arch)
    blackwell.install()
    start = time.monotonic()
    report = verify(Machine.choose("cuda"), options.only, ["sm100"])
    if options.only == operations and report["kernels_not_run"]:
        report["passed"] = False
    report = {"emulated": options.mode, "seconds": round(time.monotonic() - start)} | report
    options.output.write_text(as_text(report), encoding="utf-8")
    print(as_text(report | {"cases": [each for each in report["cases"] if not each["passed"]]}))
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
elif "EMULATE" in os.environ:
    (_installed := Blackwell(os.environ["EMULATE"], 100)).install()
