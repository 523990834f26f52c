"""The sm100 family on the emulator, in processes that see a Blackwell GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
TESTS = FOLDER.parent

# Each on inputs that `truetile verify` does not have.
HARD_TESTS = (
    *(f"attention/test_{each}.py" for each in ("hard_inputs", "backward_hard_inputs")),
    *(
        f"attention/test_{each}.py"
        for each in ("peaked_logits", "bad_offsets", "layouts", "varlen")
    ),
    *(f"mla/test_mla_{each}.py" for each in ("hard_inputs", "bad_indices")),
    "gemm/test_scaled_mm_hard_inputs.py",
)
TOO_LARGE = (
    *("long_sums", "more_heads", "more_requests", "2_to_the_32", "beyond_32"),
    *("scratch_is_linear", "ten_thousand"),
)
OUTSIDE_THE_EMULATOR = ("graph", "compile", "on_request")  # the last starts a process of its own


def emulating(mode, *arguments):
    path = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TRUETILE_", "PYTEST_"))}
    environment = inherited | {"PYTHONPATH": path, "EMULATE": mode}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def test_each_kernel_assembles_for_hopper(tmp_path):
    kernels = ["bf16_d192_v128_2cta", "sm100_mla_decode_fp16", "sm100_gemm_nvfp4_2cta"]
    warm = "import blackwell, sys, truetile.cli; sys.exit(truetile.cli.main(sys.argv[1:]))"
    options = ["--arch", "sm_100", "--output", tmp_path, "--match", *kernels]
    emulating(
        "eager", "-c", warm, "warm", *options, "--only", "attention", "mla_decode", "scaled_mm"
    )
    cubins = [each.read_bytes() for each in tmp_path.glob("*-sm100_*.cubin")]
    assert len(cubins) == 4
    for cubin in cubins:
        flags = cubin[cubin.index(b"\x7fELF") :][48:50]
        assert 90 in flags
        assert b"emulator_control" in cubin


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("mode", ["eager", "delayed"])
def test_the_cases_of_verify_pass(tmp_path, mode):
    path = tmp_path / "report.json"
    emulating(mode, FOLDER / "blackwell.py", "--mode", mode, "--output", path)
    report = json.loads(path.read_text(encoding="utf-8"))
    assert (report["cases_failed"], report["kernels"], report["kernels_not_run"]) == (0, 24, [])
    assert "emulated" in report["device"]


@pytest.mark.gpu
@pytest.mark.sm90
def test_hard_inputs_pass():
    chosen = " and ".join(f"not {each}" for each in (*TOO_LARGE, *OUTSIDE_THE_EMULATOR))
    options = [
        "-p",
        "blackwell",
        "-p",
        "no:cacheprovider",
        "-q",
        "-n",
        "12",
        "-m",
        "gpu",
        "-k",
        chosen,
    ]
    assert " passed" in emulating(
        "eager", "-m", "pytest", *options, *(TESTS / each for each in HARD_TESTS)
    )


# Parts have their real length here, where a self-check's are short.
LONG_ROW = """
import math, blackwell, torch, truetile as tt
keys, logit = 40_000, 12.0
k, v = (torch.full((1, keys, 1, 64), x, dtype=torch.float16, device="cuda") for x in (0, 1))
k[:, -3, :, 0], v[:, -3] = logit, 0
with tt.config(two_cta="on"):
    q = torch.ones_like(k[:, :1])
    print(tt.explain(tt.attention, q, k, v).kernel)
    print(tt.attention(q, k, v, scale=1)[0, 0, 0, 0].item())
print((keys - 1) / (keys - 1 + math.exp(logit)))
"""


@pytest.mark.gpu
@pytest.mark.sm90
def test_a_long_row_is_summed_in_parts():
    kernel, found, exact = emulating("delayed", "-c", LONG_ROW).split()
    assert kernel.startswith("sm100_")
    assert float(found) == pytest.approx(float(exact), rel=2**-9)
