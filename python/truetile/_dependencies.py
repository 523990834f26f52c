"""torch and NVRTC, which truetile uses where they are installed but does not require."""

import importlib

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


def locate_nvrtc() -> str | None:
    """Its path in NVIDIA's wheel, a conda environment or a CUDA toolkit, for the core to load."""
    from cuda import pathfinder

    try:
        path: str | None = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except RuntimeError:  # the core goes on searching, and says what to install
        return None
    return path
