"""Called by the core when it first needs a compiler."""

from cuda import pathfinder


def locate() -> str | None:
    """The path of NVRTC in NVIDIA's wheel, a conda environment or a CUDA toolkit."""
    try:
        path: str | None = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except RuntimeError:  # the core goes on searching, and says what to install
        return None
    return path
