"""The machine that the commands run on, and moving NumPy arrays to and from its GPU."""

import importlib
import platform
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from truetile import _core
from truetile._config import settings
from truetile._dependencies import why_torch_is_too_old
from truetile.errors import Unsupported

DTYPES: dict[str, Any] = {
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "float32": np.float32,
}


def find_torch() -> ModuleType | None:
    try:
        return importlib.import_module("torch")
    except ImportError:
        return None


def why_no_gpu() -> str | None:
    """What keeps the commands off the first GPU, if anything."""
    torch = find_torch()  # first, so that the core finds the NVRTC that comes with it
    try:
        reason = _core.gpus()[0].why_unsupported
    except Unsupported as error:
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
            raise Unsupported(f"--device is cuda, but {reason}")
        return cls("cpu" if wanted == "cpu" or reason is not None else "cuda")

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def name(self) -> str:
        return _core.gpus()[0].name if self.on_gpu else processor_name()

    @property
    def families(self) -> list[str]:
        """The kernel families that may serve under the current settings, best first."""
        families = _core.gpus()[0].families if self.on_gpu else []
        return families[-1:] if _core.is_portable(settings.get()) else families

    @property
    def cluster_settings(self) -> tuple[Literal["on", "off"], ...]:
        """The values of `two_cta` that lead to different kernels."""
        return ("off", "on") if "sm90" in self.families else ("off",)

    def describe(self) -> dict[str, str]:
        facts = {"truetile": _core.version(), "device": self.name}
        if self.on_gpu:
            gpu = _core.gpus()[0]
            facts["arch"] = gpu.arch
            facts["target"] = gpu.target
            facts["kernels_setting"] = "portable" if _core.is_portable(settings.get()) else "auto"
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

    def randn(self, shape: tuple[int, ...], dtype: str, seed: int) -> Any:
        if not self.on_gpu:
            return np.random.default_rng(seed).standard_normal(shape, "f").astype(DTYPES[dtype])
        import torch

        generator = torch.Generator("cuda").manual_seed(seed)
        return torch.randn(shape, dtype=getattr(torch, dtype), device="cuda", generator=generator)


def as_torch(array: Any) -> Any:
    import torch

    if not isinstance(array, np.ndarray):
        return array
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
