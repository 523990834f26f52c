"""mla_decode where requests differ in their queries."""

from itertools import pairwise

import pytest
import torch

import truetile as tt
from latent import check_results, in_each_family, mla_problem

LENGTHS = [300, 900, 45, 0, 2, 257]
OFFSETS = [1, 2, 6, 6, 7, 10, 12]  # of 14 rows


def packed_problem(device, family):
    problem = mla_problem(device, LENGTHS, **family | {"queries": 3})
    rows = {name: problem[name].flatten(0, 1)[:14] for name in ("q_nope", "q_pe")}
    return problem | rows | {"cu_seqlens_q": torch.tensor(OFFSETS, device=device)}


@in_each_family
def test_each_request_gets_what_it_would_alone(device, family, dirty_memory):
    problem = packed_problem(device, family)
    out, lse = tt.mla_decode(**problem, return_lse=True)
    del problem["cu_seqlens_q"]
    for index, (begin, end) in enumerate(pairwise(OFFSETS)):
        alone = {name: problem[name][None, begin:end] for name in ("q_nope", "q_pe")}
        alone |= {name: problem[name][index : index + 1] for name in ("page_table", "kv_lens")}
        if begin < end:
            check_results(problem | alone, out[None, begin:end], lse[None, :, begin:end])
    outside = [0, 12, 13]
    assert not out[outside].any()
    assert lse[:, outside].isneginf().all()


def test_it_compiles_and_is_explained():
    problem = packed_problem("cpu", {"heads": 3})
    compiled = torch.compile(tt.mla_decode, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**problem), tt.mla_decode(**problem))
    assert "14 queries in all" in str(tt.explain(tt.mla_decode, **problem, arch="sm_90"))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q_nope", lambda q: q[None], r"q_nope has .*\(total_queries, heads, 512\)"),
        ("cu_seqlens_q", lambda offsets: offsets[1:], "page_table has shape"),
        ("cu_seqlens_q", lambda offsets: offsets + 3, r"cu_seqlens_q\[6\] is 15"),
    ],
)
def test_refusals(name, change, message):
    problem = packed_problem("cpu", {"heads": 3})
    with pytest.raises(tt.InvalidArgument, match=message):
        tt.mla_decode(**problem | {name: change(problem[name])})
