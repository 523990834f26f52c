"""The emulator fails a kernel that breaks a rule of Blackwell's, and passes one that keeps all."""

import ctypes
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from machine import MODES, Fault, compile_to_ptx, emulated, enumerators, run
from rewrite import NotEmulated, rewrite

SOURCE = Path(__file__).with_name("mistakes.cuh")

# Where two accesses race, the fault is named for the one that happened to come first.
IN_FLIGHT = "mma_in_flight|load_in_flight|store_in_flight"
FAULTS = {
    "allocates_48": "allocation",
    "allocates_more_than_before": "allocation",
    "allocates_after_relinquishing": "allocation",
    "deallocates_other_columns": "allocation",
    "deallocates_early": f"{IN_FLIGHT}|outside_allocation|before_allocation|peer_missing",
    "leaks": "leak",
    "loads_past_the_allocation": "outside_allocation",
    "loads_another_warps_lanes": "outside_lanes",
    "guesses_the_address": "before_allocation|outside_allocation",
    "commits_in_another_lane": "other_thread",
    "skips_commit": "hang",
    "skips_wait_for_mma": f"{IN_FLIGHT}|operand_overwritten|no_proxy_fence|hang",
    "skips_wait_for_store": "store_in_flight",
    "skips_wait_for_load": "load_in_flight",
    "skips_before_fence": "store_in_flight",
    "skips_after_fence": "no_after_fence",
    "skips_proxy_fence": "no_proxy_fence",
    "overwrites_b": "operand_overwritten",
    "changes_shape_in_flight": "mma_in_flight",
    "overwrites_scales": "mma_in_flight",
}

in_each_group = pytest.mark.parametrize("group", [1, 2])
in_each_mode = pytest.mark.parametrize("mode", MODES)


@cache
def ptx_of(group):
    return compile_to_ptx(SOURCE, "sm_100a", f'-DGROUP="{group}"')


def product(group, mode, mistake):
    """What the kernel gives after each round, and what it should."""
    seeded = torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(-8, 9, (2, rows, 16), generator=seeded).float() for rows in (128 * group, 32)
    )
    d = torch.zeros(2, 128 * group, 32, device="cuda")
    number = ctypes.c_uint32(enumerators(SOURCE, "Mistake").index(mistake))
    arguments = [a.bfloat16().cuda(), b.bfloat16().cuda(), d, number]
    run(ptx_of(group), arguments, mode, ctas=group, threads=160, shared_bytes=0)
    return d.cpu(), (a @ b.mT).cumsum(0)


@pytest.mark.gpu
@pytest.mark.sm90
@in_each_group
@in_each_mode
@pytest.mark.parametrize("mistake", ["none", "overwrites_a_by_mma"])
def test_a_kernel_that_keeps_the_rules_is_right(group, mode, mistake):
    assert torch.equal(*product(group, MODES[mode], mistake))


@pytest.mark.gpu
@pytest.mark.sm90
@in_each_group
@pytest.mark.parametrize("mistake", FAULTS)
def test_a_mistake_fails_in_every_mode(group, mistake):
    for mode in MODES.values():
        with pytest.raises(Fault, match=f"^({FAULTS[mistake]}) "):
            product(group, replace(mode, patience_ms=500), mistake)


@pytest.mark.gpu
@pytest.mark.sm90
def test_a_pair_must_not_count_on_alloc_to_block():
    mistake = "deallocates_before_the_peer_allocates"
    product(2, replace(MODES["eager"], pairs_block=True), mistake)
    with pytest.raises(Fault, match=r"^(peer_missing|before_allocation) "):
        product(2, MODES["eager"], mistake)


@in_each_group
def test_the_kernel_assembles_for_hopper_only_once_it_is_rewritten(group):
    assert "tcgen05.fence::after_thread_sync" in ptx_of(group)
    assert "tcgen05" not in rewrite(ptx_of(group), "")
    assert emulated(ptx_of(group)).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "statements",
    [
        "tcgen05.shift.cta_group::1.down [%r1];",
        "tcgen05.ld.sync.aligned.16x64b.x1.b32 {%r2}, [%r1];",
        "tcgen05.cp.cta_group::1.128x256b [%r1], %rd1;",
        "tcgen05.mma.ws.cta_group::1.kind::f16 [%r1], %rd1, %rd2, %r2, %p1;",
        "tcgen05.mma.cta_group::1.kind::tf32 [%r1], %rd1, %rd2, %r2, %p1;",
        "".join(f"tcgen05.dealloc.cta_group::{n}.sync.aligned.b32 %r1, 32;" for n in (1, 2)),
    ],
)
def test_what_is_not_emulated_is_refused(statements):
    with pytest.raises(NotEmulated):
        rewrite(statements, "")
