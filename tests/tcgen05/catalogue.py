"""The programs that Triton compiles for sm_100. Run as a script, it writes their PTX as JSON.

Only the script imports Triton, since it needs another release than the one that torch pins.
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

STEPS = 3
STEP_BYTES = 128


@dataclass(frozen=True)
class Tiles:
    """A tensor descriptor. Gluon also needs to know which axis a pair of CTAs divides."""

    dtype: str
    box: tuple[int, ...]
    divided_axis: int | None = 0

    def spelling(self, for_gluon):
        from triton.experimental.gluon.language import NVMMASharedLayout

        rank = len(self.box)
        layout = NVMMASharedLayout(
            swizzle_byte_width=128 if rank == 2 else 0,
            element_bitwidth=16 if self.dtype == "bf16" else 8,
            rank=rank,
            cga_layout=[[int(axis == self.divided_axis) for axis in range(rank)]],
        )
        return f"tensordesc<{self.dtype}{list(self.box)}{f',{layout!r}' if for_gluon else ''}>"


@dataclass(frozen=True)
class Program:
    function: str
    inputs: list[str | Tiles]  # Triton's types. The float32 result follows them
    constants: dict[str, object]
    shape: tuple[int, int]  # of the result
    forms: list[str] = field(default_factory=list)  # of instructions that its PTX must have

    @property
    def is_pair(self):
        return self.function.startswith("pair_")


def matmul(m, n, step, dtype="bf16", by_columns=False, forms=()):
    constants = {"m": m, "n": n, "depth": STEPS * step, "step": step, "by_columns": by_columns}
    return Program("matmul", [f"*{dtype}"] * 2, constants, (m, n), ["cta_group::1", *forms])


# The types of the codes and the scales, the scales in a step, the element, and the instruction.
SCALED = {
    "mxfp8": ("fp8e4nv", "u8", 4, "e4m3", "mxf8f6f4.block_scale.block32"),
    "mxfp4": ("u8", "u8", 8, "e2m1", "mxf4.block_scale.block32"),
    "nvfp4": ("u8", "fp8e4nv", 16, "e2m1", "mxf4nvf4.block_scale.block16"),
}


def scaled(format, m, n, pair=False):
    codes, scales, blocks, element, form = SCALED[format]
    inputs = []
    for rows, divided_axis in ((m, 1), (n, None)):
        inputs += [Tiles(codes, (rows, STEP_BYTES))]
        inputs += [Tiles(scales, (1, rows // 128, blocks // 4, 2, 256), divided_axis)]
    constants = {"steps": STEPS, "element": element}
    constants |= {} if pair else {"m": m, "n": n, "blocks": blocks}
    forms = [form, f"tcgen05.cp.cta_group::{1 + pair}"]
    return Program("pair_" * pair + "scaled_matmul", inputs, constants, (m, n), forms)


def pair_matmul(m, n):
    inputs = [Tiles("bf16", (rows, 64)) for rows in (m, n)]
    return Program("pair_matmul", inputs, {"steps": STEPS}, (m, n), ["2d.cta_group::2"])


# A step of 64, 32 or 16 gives rows of 128, 64 or 32 bytes, and a swizzle of that width.
PROGRAMS = {
    "plain": matmul(128, 128, 64),
    "float16": matmul(128, 256, 32, "fp16"),
    "narrow_swizzle": matmul(128, 16, 16),
    "64_rows": matmul(64, 128, 64, forms=["16x32bx2"]),
    "mn_major": matmul(128, 256, 32, by_columns=True),
    "mn_major_narrow": matmul(64, 32, 32, by_columns=True),
    "e4m3": matmul(128, 64, 64, "fp8e4nv", forms=["kind::f8f6f4"]),
    "e5m2_mn_major": matmul(128, 128, 64, "fp8e5", by_columns=True, forms=["kind::f8f6f4"]),
    "attention": Program(
        "attention",
        ["*bf16"] * 3,
        {"queries": 128, "keys": 256, "dim": 64},
        (128, 64),
        ["], [ %r", "f32x2"],
    ),
    **{format: scaled(format, 128, 128) for format in SCALED},
    "nvfp4_wide": scaled("nvfp4", 128, 256),
    "pair": pair_matmul(256, 128),
    "pair_128_rows": pair_matmul(128, 256),
    "pair_from_tensor_memory": Program(
        "pair_matmul_from_tensor_memory",
        ["*bf16", Tiles("bf16", (128, 64))],
        {"m": 256, "steps": STEPS},
        (256, 128),
        ["], [ %r"],
    ),
    **{f"pair_{format}": scaled(format, 256, 256, pair=True) for format in SCALED},
}


def compile_program(program):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon._runtime import GluonASTSource

    import gluon_programs
    import triton_programs

    function = getattr(gluon_programs if program.is_pair else triton_programs, program.function)
    types = [
        each if isinstance(each, str) else each.spelling(program.is_pair) for each in program.inputs
    ]
    types.append("*fp32")
    signature = dict(
        zip(function.arg_names, types + ["constexpr"] * len(program.constants), strict=True)
    )
    aligned = {(i,): [["tt.divisibility", 16]] for i, each in enumerate(types) if each[0] == "*"}
    source = GluonASTSource if program.is_pair else triton.compiler.ASTSource
    kernel = triton.compile(
        source(function, signature, program.constants, aligned),
        target=GPUTarget("cuda", 100, 32),
        options={"num_ctas": 1 + program.is_pair, "enable_fp_fusion": True},
    )
    return {
        "ptx": kernel.asm["ptx"],
        "threads": 32 * kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "tensor_maps": kernel.metadata.tensordesc_meta or [],
    }


if __name__ == "__main__":
    compiled = {name: compile_program(program) for name, program in PROGRAMS.items()}
    Path(sys.argv[1]).write_text(json.dumps(compiled), encoding="utf-8")
