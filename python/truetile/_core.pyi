from typing import Any, final

from truetile._arrays import Kind
from truetile._block_scaled import Parts

@final
class Settings: ...

@final
class Plan:
    @property
    def problem(self) -> str: ...
    @property
    def target(self) -> str: ...
    @property
    def kernel(self) -> str | None: ...
    @property
    def reason(self) -> str: ...
    @property
    def two_cta(self) -> bool: ...
    @property
    def passed_over(self) -> dict[str, str]: ...
    @property
    def helpers(self) -> dict[str, str]: ...

@final
class Cost:
    @property
    def flops(self) -> int: ...
    @property
    def bytes(self) -> int: ...

@final
class GpuInfo:
    @property
    def name(self) -> str: ...
    @property
    def arch(self) -> str: ...
    @property
    def multiprocessors(self) -> int: ...
    @property
    def memory_bytes(self) -> int: ...
    @property
    def why_unsupported(self) -> str | None: ...

@final
class CompilerInfo:
    @property
    def version(self) -> str: ...
    @property
    def path(self) -> str: ...

def change_settings(
    base: Settings | None, two_cta: str | None, kernels: str | None
) -> Settings: ...
def to_flag(name: str, value: object) -> bool: ...
def attention(
    kind: Kind,
    tensors: tuple[Any, ...],
    packing: tuple[Any, ...],
    options: tuple[Any, ...],
    return_lse: bool,
    settings: Settings | None,
) -> Any: ...
def attention_backward(
    kind: Kind,
    tensors: tuple[Any, ...],
    packing: tuple[Any, ...],
    options: tuple[Any, ...],
    results: tuple[Any, Any, Any, Any],
    settings: Settings | None,
) -> tuple[Any, Any, Any, Any]: ...
def explain_attention(
    kind: Kind,
    tensors: tuple[Any, ...],
    packing: tuple[Any, ...],
    options: tuple[Any, ...],
    backward: bool,
    arch: str | None,
    compiler: str | None,
    settings: Settings | None,
) -> Plan: ...
def attention_cost(
    sizes: tuple[int, ...], dtype: str, causal: bool, window: tuple[int | None, int | None]
) -> Cost: ...
def attention_backward_cost(
    sizes: tuple[int, ...], dtype: str, causal: bool, window: tuple[int | None, int | None]
) -> Cost: ...
def paged_attention(
    kind: Kind,
    tensors: tuple[Any, ...],
    cache: tuple[Any, ...],
    requests: tuple[Any, ...],
    options: tuple[Any, ...],
    return_lse: bool,
    settings: Settings | None,
) -> Any: ...
def explain_paged_attention(
    kind: Kind,
    tensors: tuple[Any, ...],
    cache: tuple[Any, ...],
    requests: tuple[Any, ...],
    options: tuple[Any, ...],
    arch: str | None,
    compiler: str | None,
    settings: Settings | None,
) -> Plan: ...
def append_kv(
    kind: Kind, k: Any, v: Any, cache: tuple[Any, ...], slots: Any, settings: Settings | None
) -> None: ...
def mla_decode(
    kind: Kind,
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    return_lse: bool,
    settings: Settings | None,
) -> Any: ...
def explain_mla_decode(
    kind: Kind,
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    arch: str | None,
    compiler: str | None,
    settings: Settings | None,
) -> Plan: ...
def merge_attention(
    kind: Kind, outs: tuple[Any, ...], lses: tuple[Any, ...]
) -> tuple[Any, Any]: ...
def merge_attention_backward(
    kind: Kind, outs: tuple[Any, ...], lses: tuple[Any, ...], dout: Any, dlse: Any
) -> tuple[Any, ...]: ...
def value_shape(kind: Kind, parts: Parts) -> tuple[int, ...]: ...
def own_dtypes(format: str) -> tuple[str, str]: ...
def quantize(
    kind: Kind, x: Any, format: str, rounding: str, swizzled: bool, settings: Settings | None
) -> Parts: ...
def dequantize(kind: Kind, parts: Parts, dtype: Any, settings: Settings | None) -> Any: ...
def convert_scales(kind: Kind, parts: Parts, settings: Settings | None) -> Any: ...
def scaled_mm(
    kind: Kind, a: tuple[Any, ...], b: Parts, options: tuple[Any, ...], settings: Settings | None
) -> Any: ...
def explain_scaled_mm(
    kind: Kind,
    a: tuple[Any, ...],
    b: Parts,
    options: tuple[Any, ...],
    arch: str | None,
    compiler: str | None,
    settings: Settings | None,
) -> Plan: ...
def scaled_mm_cost(kind: Kind, a: tuple[Any, ...], b: Parts, out_dtype: Any) -> Cost: ...
def version() -> str: ...
def cache_directory() -> str: ...
def source_digest() -> str: ...
def cpu_kernel() -> str: ...
def kernel_names(arch: str) -> list[str]: ...
def gpus() -> list[GpuInfo]: ...
def driver_version() -> str: ...
def compiler() -> CompilerInfo: ...
def compile_kernel(name: str, arch: str) -> str: ...
