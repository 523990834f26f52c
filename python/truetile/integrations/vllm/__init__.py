"""The plug-in for vLLM: `--attention-backend TRUETILE` and its kin, and `--quantization`."""

import os
from typing import Any

from truetile.integrations._engines import is_known, wants_fp8_queries

SERIES = "0.36"

_BACKENDS = {
    "TRUETILE": "attention.Backend",
    "TRUETILE_MLA": "mla.Backend",
    "TRUETILE_MLA_SPARSE": "sparse.Backend",
}


def register() -> None:
    """vLLM calls this in each of its processes."""
    if not is_known("vllm", SERIES):
        return
    from vllm import envs
    from vllm.model_executor.layers.quantization import register_quantization_config

    from truetile.integrations.vllm.quantization import Config

    register_quantization_config("truetile")(Config)
    if os.environ.get("TRUETILE_FP8_QUERIES"):  # vLLM's compiled graphs are keyed by this table
        envs.environment_variables["TRUETILE_FP8_QUERIES"] = wants_fp8_queries
    for name in _BACKENDS:
        _backend(name)


def _backend(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if name not in AttentionBackendEnum.__members__:
        register_backend(name, f"{__name__}.{_BACKENDS[name]}")
        # A new process unpickles its configuration before it loads any plug-in.
        AttentionBackendEnum[name].__reduce_ex__ = lambda _: (_backend, (name,))
    return AttentionBackendEnum[name]
