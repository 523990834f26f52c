"""Leaving SMs to other kernels. test_faults.py counts the CTAs, on a fake driver."""

import numpy as np
import pytest
import torch

import truetile as tt
from truetile.compat import flash_attn_interface as fa3
from truetile.testing.attention import Case
from truetile.testing.gemm import GemmCase
from truetile.testing.machine import Machine
from truetile.testing.mla import MlaCase
from truetile.testing.paged import PagedCase

DENSE = {
    "batch": 1,
    "queries": 2100,
    "keys": 2100,
    "heads": 8,
    "kv_heads": 2,
    "head_dim": 128,
    "value_dim": 128,
}
CASES = [
    Case(**DENSE, causal=True, backward=True),
    Case(**DENSE, backward=True, deterministic=True),
    PagedCase(**DENSE).serve([(1, 3000), (200, 700), (0, 9), (1, 1)]),
    MlaCase().decode([3000, 70, 1]),
    GemmCase(9, 4100, 1024),
    GemmCase(100, 1024, 4096),
    GemmCase(2048, 2304, 4096, fast=True),
]


@pytest.mark.gpu
@pytest.mark.parametrize("left", [2, 7, -3])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_results_are_right_on_any_number_of_sms(case, left):
    margin = -left % torch.cuda.get_device_properties(0).multi_processor_count
    with tt.config(sm_margin=margin):
        assert all(outcome.passed for outcome in case.check(Machine("cuda")))


def plan_on_hopper():
    q = torch.empty(1, 4096, 8, 128, dtype=torch.bfloat16)
    return tt.explain("attention_backward", q, q[:, :, :4], q[:, :, :4], arch="sm_90")


def test_the_plan_is_for_the_sms_that_are_left():
    assert "add_parts" in plan_on_hopper().helpers
    with tt.config(sm_margin=np.int64(100)), tt.config(two_cta="off"):
        assert "add_parts" not in plan_on_hopper().helpers


def test_a_margin_must_leave_two_sms():
    with tt.config(sm_margin=130):
        assert plan_on_hopper().kernel
    message = "sm_margin is 131; the GPU has 132 SMs, so from 0 to 130"
    with tt.config(sm_margin=131), pytest.raises(tt.InvalidArgument, match=message):
        plan_on_hopper()


@pytest.mark.parametrize("margin", [-1, 1.5, "4", True, 2**40])
def test_a_bad_margin_is_named(margin):
    with pytest.raises(tt.InvalidArgument, match="sm_margin"), tt.config(sm_margin=margin):
        pass


@pytest.mark.gpu
def test_flash_attention_3_passes_its_margin_on():
    q = torch.randn(1, 64, 2, 64, device="cuda").bfloat16()
    offsets = torch.tensor([0, 64], dtype=torch.int32, device="cuda")
    for call in (
        lambda **more: fa3.flash_attn_func(q, q, q, **more),
        lambda **more: fa3.flash_attn_varlen_func(
            q[0], q[0], q[0], offsets, offsets, 64, 64, **more
        ),
        lambda **more: fa3.flash_attn_with_kvcache(q, q, q, **more),
    ):
        assert torch.equal(call(sm_margin=8), call())
        with pytest.raises(tt.InvalidArgument, match="sm_margin is 9999; the GPU has"):
            call(sm_margin=9999)
