"""`truetile verify`, `truetile bench` and tt.explain on sparse_attention and append_latent."""

from dataclasses import replace

import pytest
import torch

import truetile as tt
from lists import in_each_cache, sparse_problem
from serving import TorchMachine, bench, on_each_device
from truetile.testing.bench.report import RECORDED, Report, recorded_us
from truetile.testing.bench.suites import SUITES
from truetile.testing.bench.tables import as_standings
from truetile.testing.machine import Machine
from truetile.testing.sparse import V4, V32, AppendLatentCase, SparseCase
from truetile.testing.timing import Result

pytestmark = pytest.mark.usefixtures("unmeasured_ceilings")

CASE = SparseCase(cache_format=V32, lens=True, sinks=True, query_gain=3)
APPEND = AppendLatentCase("bfloat16", V4, 512, 4)


def passes(case, machine=None):
    (outcome,) = case.check(machine or Machine("cpu"))
    return outcome.passed


@pytest.mark.parametrize("case", [CASE, replace(CASE, cache_format=None), APPEND], ids=str)
def test_the_cases_pass_on_arrays_of_either_library(case):
    assert passes(case)
    assert passes(case, TorchMachine("cpu"))


@pytest.mark.parametrize(
    "change",
    [
        lambda call: {"sinks": None},
        lambda call: {"scale": call["scale"] * 1.01},
        lambda call: {"index_lens": (call["index_lens"] - 1).clip(min=0)},
        lambda call: {"indices": call["indices"].clip(min=1)},
    ],
    ids=["sinks", "scale", "last entry", "skipped entries"],
)
def test_verify_finds_a_fault(monkeypatch, change):
    real = tt.sparse_attention
    monkeypatch.setattr(tt, "sparse_attention", lambda **call: real(**call | change(call)))
    assert not passes(CASE)


def test_verify_finds_that_the_first_token_of_a_slot_stays(monkeypatch):
    real = tt.append_latent

    def backwards(kv, cache, slots, **options):
        real(kv[::-1], cache, slots[::-1], **options)

    monkeypatch.setattr(tt, "append_latent", backwards)
    assert not passes(APPEND)


@in_each_cache
@pytest.mark.parametrize(("arch", "family"), [("sm_90", "sm90"), ("sm_80", "sm80")])
def test_explain_names_the_kernel_and_splits_a_small_batch(cache, arch, family):
    problem = sparse_problem("cpu", **cache, queries=2, top_k=2048)
    split = tt.explain(tt.sparse_attention, **problem, arch=arch)
    whole = tt.explain(tt.sparse_attention, **problem | {"num_splits": 1}, arch=arch)
    assert split.kernel.startswith(f"{family}_sparse_attention_")
    assert ("e4m3" in split.kernel) == ("cache_format" in cache)
    assert split.scratch_bytes > whole.scratch_bytes + problem["q"].nbytes


@on_each_device
def test_bench_checks_and_times_a_prefill_and_a_decode(device, monkeypatch, tmp_path):
    decode = SparseCase(1, requests=3, cache_format=V32, lists="distinct")
    suite, queries, real = [SparseCase(lists="sorted"), decode], [], tt.sparse_attention

    def spy(**call):
        queries.append(call["q"])
        return real(**call)

    monkeypatch.setitem(SUITES, "sparse", lambda on_gpu: suite)
    monkeypatch.setattr(tt, "sparse_attention", spy)
    assert [each["case"] for each in bench(device, tmp_path, "sparse")] == list(map(str, suite))
    last = queries[-1] if torch.is_tensor(queries[-1]) else torch.tensor(queries[-1].astype("f"))
    assert last.float().std().item() == pytest.approx(3, rel=0.05)


def test_the_suite_counts_work_as_the_recorded_times_do():
    cases = list(SUITES["sparse"](True))
    for case, tflops, gbps in ((cases[0], 607, 315), (cases[6], 360, 1030), (cases[-1], 231, 1399)):
        cost, us = case.cost(), recorded_us(str(case))["flashmla"]
        assert (cost.flops / us / 1e6, cost.bytes / us / 1e3) == pytest.approx((tflops, gbps), 3e-3)


def test_the_standings_name_the_recorded_peers():
    suites = {
        name: [Result(str(case), "kernel", 0, 100, 1, 1, 1) for case in SUITES[name](True)]
        for name in ("sparse", "indexer")
    }
    text = as_standings(Report.of_run({"device": RECORDED["device"]}, suites))
    for words in ("FlashMLA  3852.0", "DeepGEMM + torch.topk  3669.0", RECORDED["sparse_versions"]):
        assert words in text
