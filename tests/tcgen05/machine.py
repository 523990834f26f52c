"""Builds a kernel for Blackwell onto the emulator, and runs it on Hopper."""

import ctypes
import re
import subprocess
import tempfile
import threading
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

import torch
from cuda.bindings import nvrtc
from triton import knobs

from rewrite import rewrite

EMULATOR = Path(__file__).parent / "emulator"
KERNELS = Path(__file__).parents[2] / "kernels"


def enumerators(path, enum):
    source = re.sub(r"//.*", "", path.read_text(encoding="utf-8"))
    return re.findall(
        r"\w+", re.search(rf"enum class {enum} : u32 {{(.*?)}}", source, re.DOTALL)[1]
    )


class Fault(Exception):
    """The first rule that a kernel broke."""

    def __init__(self, code, cta, thread, detail):
        self.name = enumerators(EMULATOR / "state.cuh", "Fault")[code]
        super().__init__(f"{self.name} in thread {thread} of CTA {cta} ({detail:#x})")


@dataclass(frozen=True)
class Mode:
    """The first fields of Control, in state.cuh."""

    delays: bool = False
    lagging_rank: int = 2
    pairs_block: bool = False
    allocates_high: bool = False
    exempts_triton: bool = False
    patience_ms: int = 2000


MODES = {
    "eager": Mode(),
    "delayed": Mode(delays=True, allocates_high=True, pairs_block=True),
    "first_lags": Mode(delays=True, lagging_rank=0),
    "second_lags": Mode(delays=True, lagging_rank=1, allocates_high=True),
}


def compile_to_ptx(path, arch, *flags):
    _, program = nvrtc.nvrtcCreateProgram(path.read_bytes(), path.name.encode(), 0, [], [])
    options = [
        f"-arch={arch}",
        "-std=c++20",
        "-default-device",
        f"-I{path.parent}",
        f"-I{KERNELS}",
        *flags,
    ]
    (status,) = nvrtc.nvrtcCompileProgram(
        program, len(options), [each.encode() for each in options]
    )
    size, read = (
        (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        if status
        else (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    )
    text = bytearray(size(program)[1])
    read(program, text)
    nvrtc.nvrtcDestroyProgram(program)
    if status:
        raise RuntimeError(text.decode())
    return text[:-1].decode()


@cache
def emulator_ptx():
    return compile_to_ptx(EMULATOR / "instructions.cuh", "compute_90a", "-rdc=true")


@cache
def assemble(ptx, arch):
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        subprocess.run(
            [knobs.nvidia.ptxas_blackwell.path, f"-arch={arch}", source, "-o", cubin], check=True
        )
        return cubin.read_bytes()


def emulated(ptx):
    """The cubin for Hopper."""
    return assemble(rewrite(ptx, emulator_ptx()), "sm_90a")


@cache
def libcuda():
    return ctypes.CDLL("libcuda.so.1")


def driver(name, *arguments):
    status = getattr(libcuda(), name)(*arguments)
    if status != 0:
        raise RuntimeError(f"{name} returned {status}")


def tensor_map(tensor, box, swizzle):
    """Of a contiguous tensor of one or two bytes an element, as a kernel's argument."""
    room = ctypes.create_string_buffer(256)
    encoded = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 128)
    rank, size = tensor.ndim, tensor.element_size()
    driver(
        "cuTensorMapEncodeTiled",
        encoded,
        {1: 0, 2: 9}[size],  # uint8 or bfloat16
        rank,
        ctypes.c_void_p(tensor.data_ptr()),
        (ctypes.c_uint64 * rank)(*tensor.shape[::-1]),
        (ctypes.c_uint64 * rank)(*(stride * size for stride in tensor.stride()[-2::-1])),
        (ctypes.c_uint32 * rank)(*box[::-1]),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        0,
        swizzle,
        0,
        0,
    )
    return encoded


class Emulation:
    """A loaded module that calls the emulator, with the state of up to so many CTAs."""

    def __init__(self, module, ctas):
        self._module = module
        self._lock = threading.Lock()
        self._own = torch.cuda.Stream()
        self._stream = ctypes.c_void_p(self._own.cuda_stream)
        self._cta_bytes = self._copy("DtoH", "cta_bytes", ctypes.c_uint64()).value
        with torch.cuda.stream(self._own):
            self._state = torch.empty(ctas + 1, self._cta_bytes, dtype=torch.uint8, device="cuda")
        self._address = self._copy("HtoD", "ctas", ctypes.c_uint64(self._state.data_ptr()))

    def _copy(self, direction, variable, value):
        address, name = ctypes.c_uint64(), f"emulator_{variable}".encode()
        driver("cuModuleGetGlobal_v2", ctypes.byref(address), None, self._module, name)
        ends = (address, ctypes.byref(value))[:: 1 if direction == "HtoD" else -1]
        size = ctypes.c_size_t(ctypes.sizeof(value))
        driver("cuStreamSynchronize", self._stream)  # a copy that waits holds up other threads
        driver(f"cuMemcpy{direction}Async_v2", *ends, size, self._stream)
        driver("cuStreamSynchronize", self._stream)
        return value

    def run(self, mode, ctas, launch):
        """Waits for what `launch(stream)` starts. Raises Fault if that breaks a rule."""
        settings = astuple(mode)
        control = (ctypes.c_uint32 * (len(settings) + 4))(*settings)
        state_bytes = ctypes.c_size_t((ctas + 1) * self._cta_bytes)
        with self._lock:
            driver("cuMemsetD8Async", self._address, 0, state_bytes, self._stream)
            self._copy("HtoD", "control", control)
            launch(self._stream)
            report = self._copy("DtoH", "control", control)[len(settings) :]
        if report[0]:
            raise Fault(*report)


def run(ptx, arguments, mode, *, ctas, threads, shared_bytes):
    """`arguments` are tensors or ctypes values. Raises Fault if the kernel breaks a rule."""
    torch.cuda.synchronize()
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    driver("cuModuleLoadData", ctypes.byref(module), emulated(ptx))
    entry = re.search(r"\.entry (\w+)", ptx)[1]
    driver("cuModuleGetFunction", ctypes.byref(function), module, entry.encode())
    driver("cuFuncSetAttribute", function, 8, shared_bytes)  # the most dynamic shared memory
    values = [
        ctypes.c_void_p(each.data_ptr()) if torch.is_tensor(each) else each for each in arguments
    ]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    shape = (ctas, 1, 1, threads, 1, 1, shared_bytes)
    try:
        Emulation(module, ctas).run(
            mode, ctas, lambda on: driver("cuLaunchKernel", function, *shape, on, pointers, None)
        )
    finally:
        driver("cuModuleUnload", module)
