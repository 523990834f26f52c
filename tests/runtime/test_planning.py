import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import truetile as tt
from planning import kernels_of, unfilled
from products import FAST_SHAPE
from support import run_python
from truetile import _core
from truetile.testing.attention import Case


def plan(length=16384, dim=256, arch="sm_90", **options):
    q = np.broadcast_to(np.float16(0), (1, length, 8, dim))
    return tt.explain(tt.attention, q, q, q, arch=arch, **options)


def test_cpu_tensors_get_the_cpu_kernel():
    assert plan(arch=None).kernel == _core.cpu_kernel()


def test_a_plan_says_what_was_chosen_and_passed_over():
    text = str(plan(1024, 128, causal=True, window=(100, None), compiler="12.9"))
    assert "1024 queries on 1024 keys, heads 8/8, dims 128/128, causal, left bound 100" in text
    assert "sm_90, NVRTC 12.9" in text
    assert "kernel:  sm90_attention_forward_fp16_d128_v128_128x128\n" in text
    assert "128x176: a tile that is tuned for other lengths" in text


def test_a_gpu_before_ampere_is_refused_with_a_reason():
    refused = plan(arch="sm_75")
    assert refused.kernel is None
    assert {"it needs an Ampere GPU (sm_80) or a later one"} == set(refused.passed_over.values())


@pytest.mark.parametrize(
    ("arch", "compiler", "target"),
    [
        ("sm_80", None, "sm_80"),
        ("sm_103", "12.9", "sm_103, NVRTC 12.9"),
        ("sm_103", "12.8", "sm_103 from compute_100 PTX, NVRTC 12.8"),
        ("sm_120", "12.6", "sm_120 from compute_90 PTX, NVRTC 12.6"),
        ("sm_130", "13.0", "sm_130 from compute_121 PTX, NVRTC 13.0"),
    ],
)
def test_other_architectures_get_the_portable_family(arch, compiler, target):
    planned = plan(arch=arch, compiler=compiler)
    assert (planned.target, planned.kernel[:5]) == (target, "sm80_")
    assert any("needs a Hopper GPU" in reason for reason in planned.passed_over.values())


@pytest.mark.parametrize("compiler", ["11.8", "12.0", "12.2.140"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
def test_a_compiler_that_is_too_old_serves_nothing(arch, compiler):
    refused = plan(arch=arch, compiler=compiler)
    assert refused.kernel is None
    assert "this NVRTC is too old to compile it" in refused.passed_over.values()
    assert plan(arch=arch, compiler="12.3").kernel


def test_the_table_of_architectures_agrees_with_the_installed_compiler():
    compiler = _core.compiler()
    if compiler.warmed:
        pytest.skip("the kernels come from a warmed folder")
    known = (ctypes.c_int * 100)()
    assert ctypes.CDLL(compiler.path).nvrtcGetSupportedArchs(known) == 0
    for arch in (80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121):
        target = plan(arch=f"sm_{arch}", compiler=compiler.version).target
        assert ("PTX" not in target) == (arch in known)


def test_config_nests_restores_and_stays_in_its_thread():
    assert (plan().two_cta, plan(512).two_cta) == (True, False)
    with tt.config(two_cta="off"):
        with tt.config(two_cta="on"):
            assert plan(512).two_cta
        with tt.config(kernels="auto"):
            assert not plan().two_cta
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(plan).result().two_cta
    assert plan().two_cta


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"TRUETILE_2CTA": "on"}, "True True"),
        ({"TRUETILE_2CTA": "off"}, "False False"),
        ({"FA_DISABLE_2CTA": "1"}, "False False"),
        ({"FA_DISABLE_2CTA": "0"}, "False True"),
        ({"FA_DISABLE_2CTA": "1", "TRUETILE_2CTA": "on"}, "True True"),
        ({"TRUETILE_2CTA": "yes"}, "TRUETILE_2CTA is 'yes'; 'auto', 'on' and 'off' are accepted"),
    ],
)
def test_environment_overrides_clusters(environment, expected):
    code = """
        import numpy as np, truetile as tt
        qs = [np.broadcast_to(np.float16(0), (1, n, 8, 256)) for n in (512, 16384)]
        try:
            print(*(tt.explain("attention", q, q, q, arch="sm_90").two_cta for q in qs))
        except tt.InvalidArgument as error:
            print(error)
    """
    assert run_python(code, **environment) == expected


def test_bad_planning_arguments():
    with pytest.raises(tt.InvalidArgument, match="arch is 'hopper'"):
        plan(arch="hopper")
    with pytest.raises(tt.InvalidArgument, match="compiler is '13'"):
        plan(compiler="13")
    with pytest.raises(tt.InvalidArgument, match="op is 'matmul'"):
        tt.explain("matmul")
    with pytest.raises(tt.InvalidArgument, match="two_cta is 'yes'"), tt.config(two_cta="yes"):
        pass


def test_all_lengths_share_a_few_kernels():
    assert len({plan(length, 128).kernel for length in range(1, 16385, 7)}) == 4


def product_plan(a, b, **options):
    return tt.explain(tt.scaled_mm, a, b, arch="sm_90", **options)


@pytest.mark.parametrize("fast", [False, True])
def test_all_token_counts_share_a_few_kernels(fast):
    a, b = unfilled((16384, 7168), "mxfp8"), unfilled((7168, 7168), "mxfp8")
    used = set().union(*(kernels_of(product_plan(a[:m], b, fast=fast)) for m in range(1, 16385)))
    assert None not in used
    assert len(used) <= 12


@pytest.mark.parametrize(
    ("shape", "format", "folds"),
    [
        (FAST_SHAPE, "mxfp8", True),
        ((8192, 8192, 8192), "mxfp4", True),
        ((128, 7168, 7168), "mxfp8", False),
        (FAST_SHAPE, "nvfp4", False),
    ],
)
def test_fast_is_planned_only_where_it_can_pay(shape, format, folds):
    m, n, k = shape
    a, b = unfilled((m, k), format), unfilled((n, k), format)
    fast, exact = (kernels_of(product_plan(a, b, fast=flag)) for flag in (True, False))
    assert (fast != exact) == folds


OTHER_GPUS = [
    *((86, 10, ""), (89, 142, ""), (90, 16, ""), (90, 78, ""), (90, 114, ""), (90, 132, "sm_80")),
    *((100, 148, ""), (100, 148, "sm_90"), (120, 188, ""), (990, 256, "")),
]


@pytest.mark.parametrize(
    ("arch", "multiprocessors", "setting"),
    [
        (80, 108, ""),
        (90, 132, ""),
        *(pytest.param(*gpu, marks=pytest.mark.sweep) for gpu in OTHER_GPUS),
    ],
)
def test_conformance_cases_reach_every_kernel(fake_gpu, arch, multiprocessors, setting):
    gpu = {"FAKE_ARCH": arch, "FAKE_MULTIPROCESSORS": multiprocessors, "TRUETILE_ARCH": setting}
    assert fake_gpu.command("mismatched", **gpu).split() == []


def test_flops_count_visible_pairs():
    assert Case(8, 2048, 4096, 32, 8, 128, 128, causal=True).cost().flops == 824_767_938_560
    packed = Case(1, 0, 0, 2, 2, 192, 128, causal=True, backward=True).pack([3, 4], margin=9)
    assert packed.cost().flops == 2 * (6 + 10) * 2 * (3 * 192 + 2 * 128)
