"""Programs that Triton compiled for Blackwell give right results on the emulator.

Triton's authors have Blackwell GPUs. So this shows that the emulator reads descriptors and lays out
tensor memory as they do.
"""

import ctypes
import hashlib
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import truetile as tt
from catalogue import PROGRAMS, SCALED, STEP_BYTES, STEPS, Tiles
from machine import MODES, Fault, emulated, run, tensor_map

FOLDER = Path(__file__).parent
BUILD = FOLDER.parents[1] / "build"
TRITON = BUILD / "versions" / "triton-3.9.0"
DTYPES = {
    "*bf16": torch.bfloat16,
    "*fp16": torch.float16,
    "*fp8e4nv": torch.float8_e4m3fn,
    "*fp8e5": torch.float8_e5m2,
}

in_each_program = pytest.mark.parametrize("name", PROGRAMS)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Each program's PTX and needs. They are kept in build/ until a program changes."""
    sources = b"".join(
        (FOLDER / f"{name}.py").read_bytes()
        for name in ("catalogue", "gluon_programs", "triton_programs")
    )
    kept = BUILD / "tcgen05" / f"{TRITON.name}-{hashlib.sha256(sources).hexdigest()[:16]}.json"
    if not kept.exists():
        if not TRITON.exists():
            pytest.skip("`make test-emulator` installs the Triton that compiles these programs")
        kept.parent.mkdir(exist_ok=True)
        partial = kept.with_suffix(f".{os.getpid()}")
        environment = {
            "PYTHONPATH": str(TRITON),
            "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton")),
        }
        subprocess.run(
            [sys.executable, FOLDER / "catalogue.py", partial],
            env=os.environ | environment,
            check=True,
        )
        partial.replace(kept)
    return json.loads(kept.read_text(encoding="utf-8"))


def small_integers(*shape):
    return torch.randint(-4, 5, shape).double()


def plain_problem(program):
    depth = STEPS * program.constants.get("step", 64)
    a, b = (small_integers(rows, depth) for rows in program.shape)
    dtype = DTYPES.get(program.inputs[0], torch.bfloat16)
    inputs = [x.T.contiguous() if program.constants.get("by_columns") else x for x in (a, b)]
    return [x.to(dtype) for x in inputs], a @ b.T


def attention_problem(program):
    queries, keys, dim = program.constants.values()
    q, k, v = (torch.randn(rows, dim).mul(0.5).bfloat16() for rows in (queries, keys, keys))
    return [q, k, v], (q.double() @ k.double().T).softmax(-1) @ v.double()


def scaled_problem(program, format):
    """In truetile's own layout. The values are so few that float32 holds every sum exactly."""
    blocks = STEPS * SCALED[format][2]
    inputs, values = [], []
    for rows in program.shape:
        if format == "mxfp8":
            codes = (
                small_integers(rows, STEPS * STEP_BYTES).to(torch.float8_e4m3fn).view(torch.uint8)
            )
        else:
            codes = torch.randint(256, (rows, STEPS * STEP_BYTES), dtype=torch.uint8)
        if format == "nvfp4":
            scales = (
                torch.randint(1, 6, (rows, blocks))
                .mul(0.5)
                .to(torch.float8_e4m3fn)
                .view(torch.uint8)
            )
        else:
            scales = torch.randint(126, 130, (rows, blocks), dtype=torch.uint8)
        global_scale = {"global_scale": torch.ones(())} if format == "nvfp4" else {}
        tensor = tt.BlockScaled(codes, scales, format, **global_scale)
        swizzled = tensor.to_swizzled().scales.view(torch.uint8)
        inputs += [codes, swizzled.reshape(1, rows // 128, blocks // 4, 2, 256)]
        values.append(tt.dequantize(tensor, torch.float32).double())
    return inputs, values[0] @ values[1].T


def problem_of(name):
    torch.manual_seed(0)
    format = next((format for format in SCALED if format in name), None)
    if format is not None:
        return scaled_problem(PROGRAMS[name], format)
    return (attention_problem if name == "attention" else plain_problem)(PROGRAMS[name])


def is_right(name, kernel, mode):
    program = PROGRAMS[name]
    inputs, expected = problem_of(name)
    inputs = [each.cuda() for each in inputs]
    tensor_maps = iter(kernel["tensor_maps"])
    arguments = []
    for tensor, kind in zip(inputs, program.inputs, strict=True):
        if isinstance(kind, Tiles):
            needs = next(tensor_maps)
            arguments.append(tensor_map(tensor, needs["block_size"], needs["swizzle"]))
            arguments += [
                *map(ctypes.c_uint32, tensor.shape),
                *map(ctypes.c_uint64, tensor.stride()),
            ]
        else:
            arguments.append(tensor)
    out = torch.full(program.shape, torch.nan, device="cuda")
    no_scratch = ctypes.c_void_p()
    run(
        kernel["ptx"],
        [*arguments, out, no_scratch, no_scratch],
        replace(mode, exempts_triton=True),
        ctas=1 + program.is_pair,
        threads=kernel["threads"],
        shared_bytes=kernel["shared_bytes"],
    )
    tolerance = 2**-9 if name == "attention" else 0  # which rounds P to bfloat16
    return bool(((out.cpu() - expected).abs() <= tolerance).all())


def changed(kernel, pattern, replacement):
    ptx, count = re.subn(pattern, replacement, kernel["ptx"])
    assert count > 0
    return kernel | {"ptx": ptx}


@in_each_program
def test_a_program_has_its_instructions_and_assembles_for_hopper(compiled, name):
    ptx = compiled[name]["ptx"]
    assert ".target sm_100a" in ptx
    assert [form for form in PROGRAMS[name].forms if form not in ptx] == []
    assert emulated(ptx).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.sm90
@in_each_program
def test_a_program_is_right_in_every_mode(compiled, name):
    assert [each for each, mode in MODES.items() if not is_right(name, compiled[name], mode)] == []


# A program, which of the mma's operands is changed, and the bit of it that is flipped.
WRONG_FIELDS = {
    "start": ("plain", 1, 1),
    "stride": ("plain", 2, 32 + 5),
    "leading": ("mn_major", 2, 16 + 7),
    "version": ("plain", 1, 46),
    "swizzle": ("plain", 2, 63),
    "format": ("plain", 3, 7),
    "negation": ("plain", 3, 14),
    "major": ("plain", 3, 16),
    "n": ("pair", 3, 17 + 1),
    "m": ("pair", 3, 24 + 3),
    "scale_byte": ("mxfp8", 3, 29),
    "scale_type": ("nvfp4", 3, 23),
}


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("field", WRONG_FIELDS)
def test_a_wrong_descriptor_field_shows(compiled, field):
    name, operand, bit = WRONG_FIELDS[field]
    width = 32 if operand == 3 else 64
    kernel = changed(
        compiled[name],
        rf"(@%p\d+ tcgen05\.mma(?:[^,]*,){{{operand}}}) (%\w+)(.*;)",
        rf"{{ .reg .b{width} wrong; xor.b{width} wrong, \2, {1 << bit:#x}; \1 wrong\3 }}",
    )
    try:
        passes = is_right(name, kernel, MODES["eager"])
    except Fault:
        passes = False
    assert not passes


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("mode", ["eager", "delayed"])
@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "faults"),
    [
        (
            "plain",
            r"mbarrier\.try_wait.*",
            "setp.eq.b32 complete, 0, 0;",
            "mma_in_flight|operand_overwritten",
        ),
        ("mxfp8", r"mbarrier\.try_wait.*", "setp.eq.b32 complete, 0, 0;", "copy_in_flight"),
        ("attention", r"tcgen05\.wait::st.*", "", "store_in_flight"),
        ("plain", r"tcgen05\.wait::ld.*", "", "load_in_flight"),
        ("plain", r".*tcgen05\.commit.*", "", "hang"),
        ("pair", r".*tcgen05\.commit.*", "", "hang"),
    ],
    ids=["mma", "tma", "st", "ld", "commit", "pair_commit"],
)
def test_a_missing_wait_or_commit_fails(compiled, mode, name, pattern, replacement, faults):
    with pytest.raises(Fault, match=f"^({faults}) "):
        is_right(name, changed(compiled[name], pattern, replacement), MODES[mode])
