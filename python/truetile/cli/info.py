"""Show the GPUs, driver, compiler and cache, and what is supported."""

import argparse
from collections.abc import Callable
from pathlib import Path

import truetile as tt
from truetile import _core
from truetile._machine import find_torch, processor_name
from truetile.cli.options import print_facts


def add_options(parser: argparse.ArgumentParser) -> None:
    pass


def _or_reason(fact: Callable[[], str]) -> str:
    try:
        return fact()
    except tt.Unsupported as error:
        return str(error)


def _compiler() -> str:
    compiler = _core.compiler()
    return f"NVRTC {compiler.version} ({compiler.path})"


def _cache() -> str:
    folder = _core.cache_directory()
    if not folder:
        return "none; set TRUETILE_CACHE_DIR"
    return f"{folder} ({len(list(Path(folder).glob('*.cubin')))} kernels)"


def _gpus() -> dict[str, str]:
    try:
        gpus = _core.gpus()
    except tt.Unsupported:
        return {"gpu": "none"}
    return {
        f"gpu {index}": f"{gpu.name}, {gpu.arch}, {gpu.multiprocessors} SMs, "
        f"{gpu.memory_bytes / 2**30:.0f} GiB; "
        + (gpu.why_unsupported or f"{' and '.join(gpu.families)} kernels for {gpu.target}")
        for index, gpu in enumerate(gpus)
    }


def run(options: argparse.Namespace) -> int:
    torch = find_torch()
    print_facts(
        {
            "truetile": f"{tt.__version__}, kernel sources {_core.source_digest()}",
            "torch": str(torch.__version__) if torch else "not installed; GPU tensors need it",
            "cpu": f"{processor_name()}, {_core.cpu_kernel()}; "
            "attention in float16, bfloat16 and float32",
            **_gpus(),
            "driver": _or_reason(_core.driver_version),
            "compiler": _or_reason(_compiler),
            "kernels": "portable" if _core.is_portable(None) else "auto",
            "cache": _cache(),
        }
    )
    return 0
