"""torch and NVRTC, which truetile uses where they are installed but does not require."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from truetile.errors import Unsupported

OLDEST_TORCH = (2, 5)


def why_torch_is_too_old(version: str) -> str | None:
    # Only the release counts, since NVIDIA's containers call theirs 2.5.0a0.
    if tuple(map(int, version.split(".")[:2])) >= OLDEST_TORCH:
        return None
    oldest = ".".join(map(str, OLDEST_TORCH))
    return f"torch {version} is installed, and truetile needs {oldest} or later; upgrade torch"


def require_torch() -> None:
    """Call this before importing a module that uses torch, which an old one would fail inside."""
    if reason := why_torch_is_too_old(importlib.import_module("torch").__version__):
        raise Unsupported(reason)


def when_torch_is_imported(callback: Callable[[], None]) -> None:
    """Call back now if it has been. Importing it would cost NumPy's users seconds."""
    if (torch := sys.modules.get("torch")) is None:
        sys.meta_path.insert(0, _TorchFinder(callback))
    elif not why_torch_is_too_old(torch.__version__):  # which is refused when it is first used
        callback()


class _TorchFinder:
    """Finds torch as the finders after it would, with a loader that also calls back."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback = callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _TorchLoader(spec, self.callback)  # type: ignore[assignment]
                return spec
        return None


class _TorchLoader:
    def __init__(self, spec: ModuleSpec, callback: Callable[[], None]) -> None:
        self.spec, self.callback = spec, callback
        self.loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, torch: ModuleType) -> None:
        self.spec.loader = torch.__loader__ = self.loader
        self.loader.exec_module(torch)
        when_torch_is_imported(self.callback)


def locate_nvrtc() -> str | None:
    """Its path in NVIDIA's wheel, a conda environment or a CUDA toolkit, for the core to load."""
    from cuda import pathfinder

    try:
        path: str | None = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except RuntimeError:  # the core goes on searching, and says what to install
        return None
    return path
