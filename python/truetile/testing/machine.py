"""The machine that the commands run on."""

import importlib
import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile import _core
from truetile._config import settings
from truetile._dependencies import why_torch_is_too_old
from truetile.testing.arrays import DTYPES, as_torch, find_torch

Found = TypeVar("Found")


def why_no_gpu() -> str | None:
    """What keeps the commands off the first GPU, if anything."""
    torch = find_torch()  # first, so that the core finds the NVRTC that comes with it
    try:
        reason = _core.gpus()[0].why_unsupported
    except tt.Unsupported as error:
        return str(error)
    if torch is None or not torch.cuda.is_available():
        return reason or "GPU tensors come from torch, and no CUDA build of torch is installed"
    return why_torch_is_too_old(torch.__version__) or reason


def processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text("utf-8").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


@dataclass(frozen=True)
class Machine:
    """Arrays are torch tensors on the GPU, and NumPy arrays on the CPU."""

    device: str

    @classmethod
    def choose(cls, wanted: str = "auto") -> "Machine":
        reason = None if wanted == "cpu" else why_no_gpu()
        if wanted == "cuda" and reason is not None:
            raise tt.Unsupported(f"--device is cuda, but {reason}")
        return cls("cpu" if wanted == "cpu" or reason is not None else "cuda")

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def name(self) -> str:
        return _core.gpus()[0].name if self.on_gpu else processor_name()

    @property
    def families(self) -> list[str]:
        """The kernel families that the current settings allow, approved or not, best first."""
        if not self.on_gpu:
            return []
        portable = _core.kernels_setting(settings.get()) == "portable"
        with tt.config(kernels="portable" if portable else "blackwell"):
            return _core.gpu_families(0, settings.get())

    @property
    def cluster_settings(self) -> tuple[Literal["on", "off"], ...]:
        """The values of `two_cta` that lead to different kernels."""
        return ("off", "on") if {"sm90", "sm100"} & {*self.families} else ("off",)

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Those of attention."""
        return ("bfloat16", "float16") + (() if self.on_gpu else ("float32",))

    def per_cluster_setting(self, work: Callable[[], Found]) -> list[Found]:
        found = []
        for two_cta in self.cluster_settings:
            with tt.config(two_cta=two_cta):
                found.append(work())
        return found

    def describe(self) -> dict[str, str]:
        facts = {"truetile": _core.version(), "device": self.name}
        if self.on_gpu:
            gpu = _core.gpus()[0]
            facts["arch"] = gpu.arch
            facts["target"] = gpu.target
            facts["kernels_setting"] = _core.kernels_setting(settings.get())
            facts["driver"] = _core.driver_version()
            compiler = _core.compiler()
            facts["compiler"] = f"NVRTC {compiler.version}"
            if compiler.warmed:
                facts["warm_folder"] = compiler.path
            facts["source_digest"] = _core.source_digest()
        if torch := find_torch():
            facts["torch"] = str(torch.__version__)
        return facts

    def wait(self) -> None:
        if self.on_gpu:
            importlib.import_module("torch").cuda.synchronize()

    def dtype(self, name: str) -> Any:
        return getattr(find_torch(), name) if self.on_gpu else np.dtype(DTYPES[name])

    def place(self, array: NDArray[Any]) -> Any:
        return as_torch(array).cuda() if self.on_gpu else array

    def place_all(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self.place(value) if isinstance(value, np.ndarray) else value
            for name, value in arguments.items()
        }

    def randn(self, shape: tuple[int, ...], dtype: str, seed: int) -> Any:
        if not self.on_gpu:
            return np.random.default_rng(seed).standard_normal(shape, "f").astype(DTYPES[dtype])
        import torch

        generator = torch.Generator("cuda").manual_seed(seed)
        return torch.randn(shape, dtype=getattr(torch, dtype), device="cuda", generator=generator)


def in_threads(
    work: Callable[[Any], Found], cases: Iterable[Any], most: int = sys.maxsize
) -> Iterator[Found]:
    """A thread for each core, under the caller's tt.config, which threads do not inherit."""
    context = copy_context()
    with ThreadPoolExecutor(min(most, len(os.sched_getaffinity(0)))) as pool:
        yield from pool.map(lambda case: context.copy().run(work, case), cases)
