"""`truetile verify`, `truetile bench` and tt.explain on select_keys, and its scratch."""

from dataclasses import replace

import pytest
import torch

import truetile as tt
from lists import indexer_problem
from serving import bench, check_streams_share_nothing, on_each_device
from truetile.testing.bench.report import recorded_us
from truetile.testing.bench.suites import SUITES
from truetile.testing.indexer import IndexerCase
from truetile.testing.machine import Machine

pytestmark = pytest.mark.usefixtures("unmeasured_ceilings")

CASE = IndexerCase(((4, 600), (1, 30)), 50, heads=2, dim=16, positions=True)
MOST_SCRATCH = 256 * 2**20


def with_a_later_tie(chosen, scores):
    cut = scores[chosen].min()
    chosen[(scores[chosen] == cut).argmax()] = (scores == cut).nonzero()[0][-1]
    chosen.sort()


def with_the_worst_key(chosen, scores):
    chosen[0] = scores.argmin()
    chosen.sort()


def out_of_order(chosen, _):
    chosen[:2] = chosen[1], chosen[0]


def with_a_repeat(chosen, _):
    chosen[1] = chosen[0]


def with_a_later_token(chosen, _):
    chosen[-1] = 599


def too_short(chosen, _):
    chosen[-1] = -1


@pytest.mark.parametrize(
    ("integers", "spoil"),
    [
        (False, with_the_worst_key),
        *((True, each) for each in (with_a_later_tie, with_the_worst_key, out_of_order)),
        *((True, each) for each in (with_a_repeat, with_a_later_token, too_short)),
    ],
)
def test_verify_finds_one_wrong_entry(integers, spoil):
    case = replace(CASE, integers=integers)
    arguments = case.arguments(Machine("cpu"))
    results = case.compute(arguments)
    assert case.errors(arguments, results)["wrong_lists"].found == 0
    spoil(results["chosen"][1], results["scores"][1, :598])
    assert case.errors(arguments, results)["wrong_lists"].found == 1


@pytest.mark.parametrize("integers", [False, True])
@pytest.mark.parametrize(("key", "factor"), [(slice(None), 1.02), (599, -1), (3, float("nan"))])
def test_verify_finds_wrong_scores(integers, key, factor):
    case = replace(CASE, integers=integers)
    arguments = case.arguments(Machine("cpu"))
    results = case.compute(arguments)
    results["scores"][1, key] *= factor
    error = case.errors(arguments, results)["scores"]
    assert not error.found <= error.limit


@on_each_device
def test_bench_checks_and_times_selection_and_scores(device, monkeypatch, tmp_path):
    case = replace(CASE, integers=False, heads=32, dim=128)
    suite = [case, replace(case, page_size=None, scales_apart=True, times_scores_alone=True)]
    monkeypatch.setitem(SUITES, "indexer", lambda on_gpu: suite)
    assert [each["case"] for each in bench(device, tmp_path, "indexer")] == list(map(str, suite))


def test_the_suite_counts_work_as_the_recorded_times_do():
    cases = [case for case in SUITES["indexer"](True) if case.times_scores_alone]
    for case, tflops, gbps in ((cases[0], 1058, 278), (cases[2], 675, 2885)):
        cost, us = case.cost(), recorded_us(str(case))["deepgemm"]
        assert (cost.flops / us / 1e6, cost.bytes / us / 1e3) == pytest.approx((tflops, gbps), 3e-3)


@pytest.mark.parametrize(("arch", "family"), [("sm_90", "sm90"), ("sm_80", "sm80")])
@pytest.mark.parametrize("queries", [1, 4096, 2**16])
@pytest.mark.parametrize("keys", [4096, 2**16, 163_840, 2**24])
def test_scratch_stays_under_256_mib(arch, family, queries, keys):
    q = torch.empty(queries, 64, 128, dtype=torch.uint8)  # whose pages are never touched
    weights, cache = torch.empty(queries, 64), torch.empty(1, 64, 132, dtype=torch.uint8)
    table = torch.zeros(1, keys // 64, dtype=torch.int32)
    plan = tt.explain(tt.select_keys, q, weights, cache, table, top_k=2048, arch=arch)
    assert plan.kernel.startswith(f"{family}_key_scores")
    assert 4 * keys <= plan.scratch_bytes < MOST_SCRATCH


def test_a_copy_of_q_fits_in_that_too():
    q = torch.empty(2**15, 128, 64, dtype=torch.uint8).mT
    weights, cache = torch.empty(2**15, 64), torch.empty(1, 2**16, 132, dtype=torch.uint8)
    plan = tt.explain(tt.select_keys, q, weights, cache, top_k=2048, arch="sm_90")
    assert "gather" in str(plan)
    assert plan.scratch_bytes < MOST_SCRATCH


@pytest.mark.gpu
def test_a_long_prefill_allocates_what_explain_says():
    problem = indexer_problem("cuda", [(4096, 131_072)], top_k=2048)
    out = tt.select_keys(**problem)  # a first use checks the kernel, in memory of its own
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    tt.select_keys(**problem, out=out)
    taken = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert taken <= tt.explain(tt.select_keys, **problem).scratch_bytes + 2**20 < MOST_SCRATCH


@pytest.mark.gpu
def test_calls_on_several_streams_share_no_scratch():
    problems = [indexer_problem("cuda", [(30, 3000 * count), (1, 700)]) for count in range(1, 5)]
    check_streams_share_nothing(lambda call: tt.select_keys(**call, return_lens=True), problems)
