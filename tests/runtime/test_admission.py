"""A kernel serves only after its self-check, and the disk cache survives abuse."""

import json
import shutil
from pathlib import Path

import pytest

from support import output_of, run_python, start_python

pytestmark = [pytest.mark.gpu, pytest.mark.sm90]

KERNELS = Path(__file__).parents[2] / "kernels"

# Calls that race to be the first, then a summary.
CALL = """
    import json, warnings, torch, truetile as tt
    from concurrent.futures import ThreadPoolExecutor
    q = torch.randn(1, 190, 70, 64).half()
    expected, q = tt.attention(q, q, q), q.cuda()
    report = {}
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(8) as pool:
        warnings.simplefilter("always")
        try:
            outs = list(pool.map(lambda _: tt.attention(q, q, q), range(24)))
            report["right"] = all(torch.allclose(out.cpu(), expected, atol=4e-3) for out in outs)
        except tt.Unsupported as error:
            report["error"] = str(error)
    report["warnings"] = [str(warning.message) for warning in caught]
    report["kernel"] = tt.explain(tt.attention, q, q, q).kernel
    print(json.dumps(report))
"""
KERNEL = "sm90_attention_forward_fp16_d64_v64_192x128"
CLEAN = {"right": True, "warnings": [], "kernel": KERNEL}


def call(**environment):
    return json.loads(run_python(CALL, **environment))


def sabotage(tmp_path, file, old, new):
    sources = shutil.copytree(KERNELS, tmp_path / "kernels")
    text = (sources / file).read_text()
    assert old in text
    (sources / file).write_text(text.replace(old, new))
    return {"TRUETILE_KERNEL_DIR": sources, "TRUETILE_CACHE_DIR": tmp_path / "cache"}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("if (kClusterSize == 2) totals.normalizer[1] *= 1.03F;", "failed its self-check"),
        ("static_assert(kClusterSize == 1);", "does not compile"),
    ],
)
def test_a_faulty_kernel_is_replaced_with_one_warning(tmp_path, fault, reason):
    line = "const Sequence& sequence = work.sequence;"
    environment = sabotage(tmp_path, "attention/sm90_forward.cuh", line, fault + line)
    for _ in ("first use", "from the cache"):
        report = call(**environment, TRUETILE_2CTA="on")
        assert (report["right"], report["kernel"]) == (True, KERNEL)
        (warning,) = report["warnings"]
        assert warning.startswith(f"kernel {KERNEL}_2cta is disabled on ")
        assert "with NVRTC" in warning
        assert reason in warning


def test_two_passes_stand_in_for_a_faulty_fused_kernel(tmp_path):
    code = """
        import warnings, torch, truetile as tt
        qkv = [torch.randn(1, rows, 1, 128).half().requires_grad_() for rows in (64, 4000, 4000)]
        expected = torch.autograd.grad(tt.attention(*qkv).sum(), qkv)
        on_gpu = [tensor.cuda() for tensor in qkv]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = torch.autograd.grad(tt.attention(*on_gpu).sum(), qkv)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-2)
        (warning,) = (each for each in caught if each.category is tt.KernelWarning)
        print(warning.message, tt.explain("attention_backward", *on_gpu).kernel, sep="\\n")
    """
    fault = sabotage(tmp_path, "attention/sm90_backward_fused.cuh", "key > 0", "key > 16")
    warning, kernel = run_python(code, **fault, TRUETILE_2CTA="off").splitlines()
    assert "backward_fused" in warning
    assert "of dq is" in warning
    assert "backward_dkdv" in kernel


def test_the_portable_kernel_stands_in_when_hoppers_are_wrong(tmp_path):
    line = "const Sequence& sequence = work.sequence;"
    fault = "totals.normalizer[1] *= 1.03F;"
    environment = sabotage(tmp_path, "attention/sm90_forward.cuh", line, fault + line)
    report = call(**environment, TRUETILE_2CTA="off")
    assert report["right"]
    assert report["kernel"].startswith("sm80_")
    assert len(report["warnings"]) == 4  # one for each tile


def test_a_fault_in_earlier_work_disables_no_kernel(tmp_path):
    code = """
        import contextlib, warnings, torch, truetile as tt
        warnings.simplefilter("error", tt.KernelWarning)
        q = torch.ones(1, 64, 2, 64, device="cuda").half()
        out = torch.empty_like(q)
        with contextlib.suppress(RuntimeError):
            q[torch.tensor([9], device="cuda")]
            torch.cuda.synchronize()
        try:
            tt.attention(q, q, q, out=out)
        except tt.Error as error:
            print(error)
    """
    assert "CUDA error 710" in run_python(code, TRUETILE_CACHE_DIR=tmp_path)
    assert not list(tmp_path.glob("*.verdict"))


def test_the_call_raises_when_every_kernel_is_wrong(tmp_path):
    off_by_one = ("keys.end - first_key", "keys.end - first_key + 1")
    report = call(**sabotage(tmp_path, "attention/mask.cuh", *off_by_one))
    assert report["error"].count("failed its self-check") == 6
    assert report["kernel"] is None


def test_processes_share_an_empty_cache_and_repair_a_damaged_one(tmp_path):
    processes = [start_python(CALL, TRUETILE_CACHE_DIR=tmp_path) for _ in range(8)]
    assert [json.loads(output_of(process)) for process in processes] == [CLEAN] * 8
    entries = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert sorted(path.suffix for path in entries) == [".cubin"] * 2 + [".verdict"] * 2 + [
        ".version"
    ]

    for path, contents in entries.items():
        path.write_bytes(contents[: len(contents) // 2])
    assert call(TRUETILE_CACHE_DIR=tmp_path) == CLEAN
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == entries


def test_a_cache_that_cannot_be_written_costs_one_warning():
    report = call(TRUETILE_CACHE_DIR="/dev/null/cache")
    assert report["right"]
    (warning,) = report["warnings"]
    assert "set TRUETILE_CACHE_DIR" in warning
