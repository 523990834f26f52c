"""When the sm100 family serves. None of this needs a GPU: tests/tcgen05 runs its kernels."""

import json
from functools import partial

import numpy as np
import pytest

import truetile as tt
from planning import unfilled
from truetile.testing import approval
from truetile.testing.arrays import DTYPES
from truetile.testing.machine import Machine
from truetile.testing.timing import Result

JOBS = ("attention_backward", "attention_forward", "gemm", "mla_decode")


def zeros(*shape, dtype="bfloat16"):
    return np.broadcast_to(np.zeros(shape[-1], DTYPES.get(dtype, dtype)), shape)


def attention(operation=tt.attention, dims=(128, 128), **options):
    q, v = (zeros(1, 4096, 8, dim) for dim in dims)
    return tt.explain(operation, q, q, v, **{"arch": "sm_100"} | options)


def mla(page_size=64, dtype="bfloat16", **options):
    q, cache = zeros(2, 128, 576), np.zeros((4, page_size, 576), DTYPES.get(dtype, dtype))
    paging = {"page_table": zeros(2, 2, dtype="int32"), "kv_lens": zeros(2, dtype="int32")}
    options = {"arch": "sm_100", "scale": 0.1} | paging | options
    return tt.explain(tt.mla_decode, q[..., :512], q[..., 512:], cache, **options)


def gemm(a="mxfp4", b="mxfp4", m=4096, **options):
    operands = unfilled((m, 1024), a), unfilled((4096, 1024), b)
    return tt.explain(tt.scaled_mm, *operands, **{"arch": "sm_100"} | options)


backward = partial(attention, "attention_backward")


@pytest.fixture
def opted_in():
    with tt.config(kernels="blackwell"):
        yield


@pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
@pytest.mark.parametrize("plan", [attention, backward, mla, gemm])
def test_it_serves_only_when_asked_and_the_plan_says_how(plan, arch):
    default = plan(arch=arch)
    with tt.config(kernels="blackwell"):
        native = plan(arch=arch).kernel
    assert (default.kernel[:5], native[:6]) == ("sm80_", "sm100_")
    assert "`truetile verify`" in default.passed_over[native]
    assert "'blackwell'" in default.passed_over[native]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_110", "sm_120"])
@pytest.mark.parametrize("plan", [attention, backward, mla, gemm])
def test_asking_changes_nothing_on_other_gpus(plan, arch):
    default = plan(arch=arch).kernel
    with tt.config(kernels="blackwell"):
        assert plan(arch=arch).kernel == default


@pytest.mark.usefixtures("opted_in")
@pytest.mark.parametrize(
    ("plan", "objection"),
    [
        (partial(attention, dims=(256, 256)), "dims up to 192"),
        (partial(attention, dims=(192, 192)), "128 for values"),
        (partial(attention, softcap=3.0), "softcap"),
        (partial(attention, dropout_p=0.1), "dropout"),
        (partial(attention, scale=-1.0), "scale"),
        (partial(attention, compiler="12.8"), "NVRTC 12.9"),
        (partial(backward, dims=(64, 64)), "padding"),
        (partial(backward, deterministic=True), "no fixed order"),
        (partial(mla, page_size=12), "multiple of 8"),
        (partial(mla, dtype="float8_e4m3fn"), "16-bit cache"),
        (partial(gemm, a="mxfp8"), "one width"),
    ],
)
def test_what_it_does_not_cover_goes_to_the_portable_family(plan, objection):
    planned = plan()
    assert planned.kernel.startswith("sm80_")
    reasons = [why for name, why in planned.passed_over.items() if name.startswith("sm100_")]
    assert reasons
    assert all(objection in why for why in reasons)


@pytest.mark.usefixtures("opted_in")
@pytest.mark.parametrize(
    ("compiler", "two_cta", "causal", "pairs"),
    [
        ("13.0", "auto", False, True),
        ("13.0", "auto", True, False),
        ("13.0", "on", True, True),
        ("13.0", "off", False, False),
        ("12.9", "auto", False, False),
        ("12.9", "on", False, True),
    ],
)
def test_forward_takes_pairs_without_a_mask_unless_cuda_12_compiles_it(
    compiler, two_cta, causal, pairs
):
    with tt.config(two_cta=two_cta):
        planned = attention(compiler=compiler, causal=causal)
    assert (planned.kernel[:6], planned.two_cta) == ("sm100_", pairs)


@pytest.mark.usefixtures("opted_in")
def test_cuda_12_leaves_the_other_pairs_alone():
    assert all(plan(compiler="12.9").two_cta for plan in (backward, mla, gemm))


@pytest.mark.usefixtures("opted_in")
def test_few_tokens_take_one_launch_and_no_scratch():
    planned = gemm(m=16)
    assert (planned.kernel, planned.helpers, planned.scratch_bytes) == ("sm100_gemm_mxfp4", {}, 0)


def test_an_approval_holds_for_its_own_job_gpu_driver_and_flags(fake_gpu):
    def families(**machine):
        return fake_gpu.command("families", **{"FAKE_ARCH": 100} | machine).split()

    assert families() == ["sm80", "sm80"]
    assert "not approved for " + ", ".join(JOBS) in fake_gpu.command("info", FAKE_ARCH=100)
    fake_gpu.command("approve", "gemm", FAKE_ARCH=100)
    assert families() == ["sm80", "sm100"]
    assert "approved for gemm; not approved" in fake_gpu.command("info", FAKE_ARCH=100)
    assert families(TRUETILE_KERNELS="portable") == ["sm80", "sm80"]
    others = {
        "FAKE_ARCH": 103,
        "FAKE_CUDA": 98000,
        "TRUETILE_NVRTC_FLAGS": "-lineinfo",
        "TRUETILE_CUBLASLT": "off",
    }
    for name, value in others.items():
        assert families(**{name: value}) == ["sm80", "sm80"]
    fake_gpu.command("cache", "--clear")
    assert families() == ["sm80", "sm80"]


@pytest.mark.parametrize(("arch", "bit"), [(90, 1), (100, 0), (103, 0)])
def test_bit_85_of_a_tensor_map_is_clear_on_blackwell(fake_gpu, arch, bit):
    output = fake_gpu.command(
        "attention", FAKE_ARCH=arch, FAKE_SHOWS_MAP=1, TRUETILE_KERNELS="blackwell"
    )
    second_word = int(output.partition("map ")[2].split()[0], 16)
    assert second_word == 2**64 - 1 - (1 - bit) * 2**21


class Timed:
    """Takes so long on the sm100 family, and 10 us otherwise."""

    def __init__(self, us, kernel="sm100_gemm"):
        self.us, self.kernel = us, kernel

    def measure(self, bench):
        native = backward().kernel.startswith("sm100_")  # which needs the default of two_cta
        if native and self.us is None:
            raise tt.Error("a wrong result")
        return Result(
            "", self.kernel if native else "sm80_gemm", 0, self.us if native else 10, 0, 0, 0
        )


@pytest.mark.usefixtures("unmeasured_ceilings")
@pytest.mark.parametrize(
    ("case", "found", "approved", "passed"),
    [
        (Timed(9), {}, True, True),
        (Timed(9), {"kernels_not_run": ["sm100_mla_decode_fp16_2cta"]}, True, True),
        (Timed(11), {}, False, True),
        (Timed(9, "sm80_gemm"), {}, False, True),
        (Timed(None), {}, False, False),
        (Timed(9), {"passed": False}, False, False),
        (Timed(9), {"kernels_not_run": ["sm100_gemm_nvfp4"]}, False, True),
    ],
)
def test_a_job_must_be_right_and_faster_in_every_case(monkeypatch, case, found, approved, passed):
    monkeypatch.setitem(approval.TIMED_CASES, "gemm", [Timed(1), case])
    report = {"passed": True, "kernels_not_run": []} | found
    with tt.config(two_cta="off"):
        assert approval.decide(Machine("cpu"), ["gemm"], report) == {"gemm": approved}
    saved = json.loads(json.dumps(report))
    assert (saved["approvals"], saved["passed"]) == ({"gemm": approved}, passed)


@pytest.mark.usefixtures("unmeasured_ceilings")
def test_one_wrong_result_leaves_every_job_off(monkeypatch):
    cases = {"gemm": [Timed(1)], "mla_decode": [Timed(None)]}
    monkeypatch.setattr(approval, "TIMED_CASES", cases)
    report = {"passed": True, "kernels_not_run": []}
    assert approval.decide(Machine("cpu"), list(cases), report) == dict.fromkeys(cases, False)


def test_a_run_of_verify_first_withdraws_what_it_decides(fake_gpu):
    fake_gpu.command("approve", "attention_forward", "gemm", FAKE_ARCH=100)
    assert fake_gpu.command("withdraw", "scaled_mm", FAKE_ARCH=100).split() == ["gemm"]
    assert fake_gpu.command("families", FAKE_ARCH=100).split() == ["sm100", "sm80"]


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.usefixtures("unmeasured_ceilings")
@pytest.mark.parametrize("job", JOBS)
def test_the_timed_cases_tell_hoppers_families_apart(job):
    bench = approval.Bench(Machine("cuda"), lambda work: 1.0, approval.Ceilings.measure(None), ())
    for case in approval.TIMED_CASES[job]:
        found = approval.compare(bench, case, "portable", "auto")
        assert (found["kernel_before"][:5], found["kernel_after"][:5]) == ("sm80_", "sm90_"), found
