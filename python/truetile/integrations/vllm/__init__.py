"""The plug-in for vLLM: `--attention-backend TRUETILE` and its kin, and `--quantization`."""

from typing import Any

from truetile.integrations._engines import is_known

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
    from vllm.model_executor.layers.quantization import register_quantization_config

    from truetile.integrations.vllm.quantization import Config

    register_quantization_config("truetile")(Config)
    for name in _BACKENDS:
        _backend(name)


def _backend(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if name not in AttentionBackendEnum.__members__:
        register_backend(name, f"{__name__}.{_BACKENDS[name]}")
        # A new process unpickles its configuration before it loads any plug-in.
        AttentionBackendEnum[name].__reduce_ex__ = lambda _: (_backend, (name,))
    return AttentionBackendEnum[name]
