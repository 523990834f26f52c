"""Under batch_invariant, a sequence gets the same bits whatever else is in its batch."""

import pytest
import torch

import truetile as tt
from gradients import offsets_of
from latent import mla_problem, only
from serving import attend, check_paged, paged_problem, query_rows, same_bits
from support import check_attention, random_qkv

everywhere = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def invariant():
    with tt.config(batch_invariant=True):
        yield


def test_one_long_decode_is_still_split():
    q, k = (torch.empty(1, rows, 1, 128, dtype=torch.float16) for rows in (1, 32768))
    assert "merge_splits" in tt.explain(tt.attention, q, k, k, arch="sm_90").helpers


def test_only_a_flag_is_accepted():
    with (
        pytest.raises(tt.InvalidArgument, match="batch_invariant is 'no'"),
        tt.config(batch_invariant="no"),
    ):
        pass


@everywhere
@pytest.mark.parametrize("lengths", [(1, 3000), (1, 200), (20, 20), (190, 500)], ids=str)
def test_dense(where, lengths):
    qkv = random_qkv(where, *lengths, batch=40 if where == "cuda" else 3, heads=(8, 4))
    together = tt.attention(*qkv, causal=True, return_lse=True)
    alone = check_attention(*(tensor[2:3] for tensor in qkv), causal=True)
    assert same_bits(alone, [result[2:3] for result in together])


@everywhere
@pytest.mark.parametrize("trains", [False, True])
def test_packed(where, trains):
    queries, keys = [1, 300, 9, 2, 40], [2500, 300, 9, 1100, 700]
    q, k, v = (each[0] for each in random_qkv(where, sum(queries), sum(keys), batch=1))
    q.requires_grad_(trains)

    def run(first, last):
        rows, columns = (slice(sum(side[:first]), sum(side[:last])) for side in (queries, keys))
        offsets = (offsets_of(side[first:last], where) for side in (queries, keys))
        return tt.varlen_attention(q[rows], k[columns], v[columns], *offsets, window=(1500, 0))

    alone = [run(index, index + 1) for index in range(len(queries))]
    assert torch.equal(torch.cat(alone), run(0, len(queries)))


@everywhere
@pytest.mark.parametrize("heads", [(8, 1), (16, 8)], ids=str)
def test_paged(where, heads):
    requests = [(1, 9000), (70, 300), (4, 1500), (1, 1), (1, 2049), (9, 1200)]
    problem = paged_problem(where, requests, heads=heads)
    together = check_paged(problem)
    for index, rows in enumerate(query_rows(problem)):
        own = {name: problem[name][index : index + 1] for name in ("page_table", "kv_lens")}
        alone = attend(problem, q=problem["q"][None, rows], cu_seqlens_q=None, **own)
        assert same_bits(alone, [result[rows] for result in together])


@everywhere
@pytest.mark.parametrize("heads", [16, 128])
def test_mla(where, heads):
    problem = mla_problem(where, [4500, 1, 700], heads=heads)
    alone = [tt.mla_decode(**only(problem, [index])) for index in range(3)]
    assert torch.equal(torch.cat(alone), tt.mla_decode(**problem))


@everywhere
def test_the_width_of_the_page_table_has_no_say(where):
    problem = paged_problem(where, [(1, 160), (1, 300)], page_size=160, window=(119, None))
    own = {"page_table": problem["page_table"][:1, :1], "kv_lens": problem["kv_lens"][:1]}
    alone = attend(problem, q=problem["q"][None, :1], cu_seqlens_q=None, **own)
    assert same_bits(alone, [result[:1] for result in attend(problem)])


def packed_plan(sequences, length):
    q = torch.empty(128, dtype=torch.float16).expand(sequences * length, 32, 128)
    offsets = offsets_of([length] * sequences, "cpu")
    return tt.explain(tt.varlen_attention, q, q[:, :8], q[:, :8], offsets, offsets, arch="sm_90")


def test_short_sequences_take_no_scratch_for_splits_that_they_cannot_have():
    out_bytes = 4096 * 8 * 32 * 128 * 2
    assert packed_plan(4096, 8).scratch_bytes < out_bytes / 8


def test_a_large_batch_keeps_its_kernel_or_is_refused():
    assert packed_plan(600, 1000).kernel == packed_plan(1, 1000).kernel
    with pytest.raises(tt.Unsupported, match="batch_invariant"):
        packed_plan(20_000, 1000)
