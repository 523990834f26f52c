"""The descriptions of quantize and scaled_mm calls that `verify` and `bench` share."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import truetile as tt
from truetile.testing.machine import DTYPES, Machine

MX_FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp4")
FORMATS = (*MX_FORMATS, "nvfp4")
ACTIVATION_DTYPES = ("bfloat16", "float16")
ALPHA = -0.37


def parts_of(operand: Any) -> tuple[Any, ...]:
    return (operand.data, operand.scales) if isinstance(operand, tt.BlockScaled) else (operand,)


def stored_bytes(operand: Any) -> int:
    return sum(part.nbytes for part in parts_of(operand))


@dataclass(frozen=True)
class QuantizeCase:
    shape: tuple[int, ...]
    format: str
    dtype: str = "bfloat16"
    rounding: str = "rceil"
    swizzled: bool = False

    def __str__(self) -> str:
        words = [
            f"{'x'.join(map(str, self.shape))} {self.dtype} to {self.format}",
            "" if self.rounding == "rceil" else self.rounding,
            "swizzled" if self.swizzled else "",
        ]
        return " ".join(filter(None, words))

    def quantize(self, x: Any) -> tt.BlockScaled:
        return tt.quantize(x, self.format, rounding=self.rounding, swizzled=self.swizzled)


@dataclass(frozen=True)
class ProductCase:
    m: int
    n: int
    k: int
    a: str = "mxfp8"  # a format, or the dtype of activations that are not quantised
    b: str = "mxfp8"
    swizzled: str = ""  # the operands whose scales are: "a", "b" or "ab"
    alpha: Literal["float", "tensor"] | None = None
    bias: str | None = None  # its dtype
    out_dtype: str = "bfloat16"
    fast: bool = False
    opposed: int = 0  # blocks are scaled by 2^+-this in turn, in opposite directions in a and b

    def __str__(self) -> str:
        words = [
            f"{self.m}x{self.n}x{self.k} {self.a} by {self.b}",
            "" if self.out_dtype == "bfloat16" else f"to {self.out_dtype}",
            f"swizzled({self.swizzled})" if self.swizzled else "",
            f"alpha({self.alpha})" if self.alpha else "",
            f"bias({self.bias})" if self.bias else "",
            f"opposed({self.opposed})" if self.opposed else "",
            "fast" if self.fast else "",
        ]
        return " ".join(filter(None, words))

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Seeded random arguments for scaled_mm."""
        alpha = machine.place(np.array([ALPHA], np.float32)) if self.alpha == "tensor" else ALPHA
        return {
            "a": self._operand(machine, "a"),
            "b": self._operand(machine, "b"),
            "alpha": alpha if self.alpha else None,
            "bias": machine.randn((self.n,), self.bias, seed=2) if self.bias else None,
            "out_dtype": machine.dtype(self.out_dtype),
            "fast": self.fast,
        }

    def _operand(self, machine: Machine, name: str) -> Any:
        rows, kind, seed = (self.m, self.a, 0) if name == "a" else (self.n, self.b, 1)
        if kind in DTYPES:
            return machine.randn((rows, self.k), kind, seed)
        values = machine.randn((rows, self.k), "float32", seed)
        if self.opposed:
            exponents = self.opposed * (-1) ** (np.arange(self.k) // 32 + seed)
            values = values * machine.place(np.exp2(exponents).astype(np.float32))
        return tt.quantize(values, kind, swizzled=name in self.swizzled)
