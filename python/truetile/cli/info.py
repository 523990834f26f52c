"""Show the GPUs, driver, compiler and cache, and what is supported."""

import argparse
from collections.abc import Callable

import truetile as tt
from truetile import _core
from truetile._dependencies import why_torch_is_too_old
from truetile.cli.options import print_facts, utf8
from truetile.testing.approval import describe_approvals
from truetile.testing.arrays import find_torch
from truetile.testing.machine import processor_name


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", type=utf8, help="describe an architecture such as sm_103, not this machine"
    )
    parser.add_argument(
        "--compiler", type=utf8, help="with --arch, a version of NVRTC such as 12.9"
    )


def _or_reason(fact: Callable[[], str]) -> str:
    try:
        return fact()
    except tt.Error as error:
        return str(error)


def _torch() -> str:
    torch = find_torch()
    if torch is None:
        return "not installed; GPU tensors need it"
    return why_torch_is_too_old(torch.__version__) or str(torch.__version__)


def _compiler() -> str:
    compiler = _core.compiler()
    return (
        f"NVRTC {compiler.version} ({'warmed folder ' if compiler.warmed else ''}{compiler.path})"
    )


def _cache() -> str:
    folder = _core.cache_directory()
    if not folder:
        return "none; set TRUETILE_CACHE_DIR"
    return f"{folder} ({_core.cache_contents(None).kernels} kernels)"


def _gpus() -> dict[str, str]:
    try:
        gpus = _core.gpus()
    except tt.Unsupported:
        return {"gpu": "none"}
    facts = {}
    for index, gpu in enumerate(gpus):
        facts[f"gpu {index}"] = (
            f"{gpu.name}, {gpu.arch}, {gpu.multiprocessors} SMs, "
            f"{gpu.memory_bytes / 2**30:.0f} GiB; "
            + (gpu.why_unsupported or f"{' and '.join(gpu.families)} kernels for {gpu.target}")
        )
        if gpu.approvals:
            facts[f"gpu {index} sm100"] = describe_approvals(gpu.approvals)
    return facts


def _show_arch(arch: str, compiler: str | None) -> None:
    found = _core.arch_info(arch, compiler)
    print_facts(
        {
            "target": found.target,
            "families": ", ".join(found.families) or "none; keep tensors on the CPU",
            "kernels": str(found.kernels),
            "left out": "; ".join(found.exclusions) or "none",
        }
    )


def run(options: argparse.Namespace) -> int:
    if options.arch is not None:
        _show_arch(options.arch, options.compiler)
        return 0
    if options.compiler is not None:
        raise tt.InvalidArgument("--compiler is given without --arch; both are needed")
    print_facts(
        {
            "truetile": f"{tt.__version__}, kernel sources {_core.source_digest()}",
            "torch": _torch(),
            "cpu": f"{processor_name()}, {_core.cpu_kernel()}; "
            "attention in float16, bfloat16 and float32",
            **_gpus(),
            "driver": _or_reason(_core.driver_version),
            "compiler": _or_reason(_compiler),
            "kernels": _core.kernels_setting(None),
            "cache": _or_reason(_cache),
        }
    )
    return 0
