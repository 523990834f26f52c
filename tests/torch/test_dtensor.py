"""DTensors and the results of collectives. A function that is not a test runs on every rank."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_gather_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

import truetile as tt
from gradients import (
    dense_problem,
    differentiate,
    packed_problem,
    tied_maxima_error,
    truetile_attention,
)
from ranks import Ranks
from truetile.distributed import ring_attention

BATCH, TOKENS, HEADS, COLUMNS = map(Shard, range(4))
SMALL = {"dims": (16, 8), "dtype": torch.float32, "dlse": True}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


@cache
def mesh_of(dimensions):
    return init_device_mesh("cpu", (4,) if dimensions == 1 else (2, 2))


def spread(tensor, *placements):
    mesh = mesh_of(len(placements))
    whole = DTensor.from_local(tensor, mesh, [Replicate()] * len(placements))
    if placements == (Partial(),):
        return DTensor.from_local(tensor - 0.75 * tensor.detach(), mesh, placements)
    return whole if whole.placements == placements else whole.redistribute(placements=placements)


def on_shards(placements, attend=truetile_attention):
    def run(q, k, v, **options):
        q, k, v = (spread(x, *placements) for x in (q, k, v))
        return [x.full_tensor() for x in attend(q=q, k=k, v=v, **options)]

    return run


def check_scales_of_e4m3():
    q, k, v = (torch.randn(4, 8, heads, 16).to(torch.float8_e4m3fn) for heads in (8, 4, 4))
    scales = {"q_scale": torch.rand(4, 4) + 1, "k_scale": torch.rand(4) + 1, "v_scale": 2.0}
    out = tt.attention(*(spread(x, BATCH, HEADS) for x in (q, k, v)), **scales)
    assert torch.equal(out.full_tensor(), tt.attention(q, k, v, **scales))


def test_scales_are_divided_with_their_heads(ranks):
    ranks.run(check_scales_of_e4m3)


def check_placements(placements, batch=4, heads=(8, 4), attend=truetile_attention):
    problem = dense_problem("cpu", 8, 8, batch=batch, heads=heads, **SMALL) | {
        "causal": True,
        "sinks": torch.randn(heads[0]),
        "alibi_slopes": torch.rand(batch, heads[0]),
    }
    found = differentiate(on_shards(placements, attend), **problem)
    torch.testing.assert_close(found, differentiate(**problem), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "placements",
    [
        *[(each,) for each in (BATCH, HEADS, TOKENS, COLUMNS, Replicate(), Partial())],
        *[(BATCH, HEADS), (HEADS, HEADS), (BATCH, TOKENS), (Replicate(), HEADS)],
    ],
    ids=str,
)
def test_results_and_gradients_are_those_of_the_whole(ranks, placements):
    ranks.run(check_placements, placements)


def check_masks_and_biases():
    problem = dense_problem("cpu", 8, 8, batch=4, heads=(8, 4), **SMALL) | {
        "mask": torch.rand(4, 1, 8, 8) < 0.7,
        "bias": torch.randn(8, 8, 8),
        "relative_bias": torch.randn(8, 15),
    }
    found = differentiate(on_shards((BATCH, HEADS)), **problem)
    torch.testing.assert_close(found, differentiate(**problem), rtol=1e-5, atol=1e-4)
    with pytest.raises(tt.InvalidArgument, match=r"^bias has shape"):
        differentiate(on_shards((HEADS,)), **problem | {"bias": torch.randn(4, 8, 8)})


def test_masks_and_biases_follow_the_shards(ranks):
    ranks.run(check_masks_and_biases)


@pytest.mark.parametrize("placement", [BATCH, HEADS], ids=str)
@pytest.mark.parametrize(("batch", "heads"), [(3, (8, 4)), (4, (4, 2)), (3, (6, 3)), (1, (4, 1))])
def test_sizes_need_not_divide(ranks, placement, batch, heads):
    ranks.run(check_placements, (placement,), batch, heads)


def check_compiled():
    compiled = torch.compile(truetile_attention, fullgraph=True, backend="aot_eager")
    check_placements((BATCH, HEADS), attend=compiled)


def test_dtensors_compile(ranks):
    ranks.run(check_compiled)


def check_packed():
    problem = packed_problem("cpu", [3, 5], heads=(8, 4), **SMALL)
    for placement in (Shard(1), Shard(0)):
        found = differentiate(on_shards((placement,)), **problem)
        torch.testing.assert_close(found, differentiate(**problem))


def test_packed_batches_are_divided_by_head(ranks):
    ranks.run(check_packed)


def dq_from_shards_of_the_sequence(q, k, v, dout):
    return differentiate(on_shards((TOKENS,)), q=q, k=k, v=v, dout=dout, causal=True)["dq"]


def test_dq_is_accurate_on_tied_maxima_after_an_all_to_all(ranks):
    assert ranks.run(tied_maxima_error, dq_from_shards_of_the_sequence, "cpu")[0] < 0.03


def check_local_work():
    whole = torch.randn(4, 8, 4, 8)
    for placements, of_lse in [((BATCH, HEADS), (BATCH, Shard(1))), ((HEADS,), (Shard(1),))]:
        q = spread(whole, *placements).requires_grad_()
        with CommDebugMode() as traffic:
            out, lse = tt.attention(q, q, q, return_lse=True)
            merged, _ = tt.merge_attention([out, out], [lse, lse])
            merged.backward(q.detach())
            written = tt.attention(*[q.detach()] * 3, out=torch.empty_like(q))
        assert traffic.get_total_counts() == 0
        assert out.placements == merged.placements == q.grad.placements == placements
        assert lse.placements == of_lse
        for each in (merged, written):
            torch.testing.assert_close(each.full_tensor(), tt.attention(whole, whole, whole))


def test_shards_of_batch_and_heads_stay_where_they_are(ranks):
    ranks.run(check_local_work)


def dropped(same_seeds):
    q = spread(torch.randn(1, 16, 2, 8).expand(2, -1, -1, -1), BATCH, Replicate())
    torch.manual_seed(0 if same_seeds else dist.get_rank())
    return tt.attention(q, q, q, dropout_p=0.5).to_local().tolist()


@pytest.mark.parametrize("same_seeds", [False, True])
def test_replicas_share_their_dropout_and_shards_do_not(ranks, same_seeds):
    first, its_replica, second, _ = ranks.run(dropped, same_seeds)
    assert first == its_replica != second


def check_refusals():
    plain = torch.randn(4, 8, 4, 8)
    q, other = spread(plain, HEADS), spread(plain, BATCH, HEADS)
    partial = spread(torch.tensor(0.5), Partial())
    refusals = {
        "k has type Tensor; it must be a DTensor, like q": lambda: tt.attention(q, plain, q),
        "k is a DTensor": lambda: tt.attention(plain, q[:, 4:], plain[:, 4:]),
        "v is on DeviceMesh": lambda: tt.attention(q, q, other),
        "out has placements": lambda: tt.attention(q, q, q, out=spread(plain, BATCH)),
        r"sinks has shape \(3,\)": lambda: tt.attention(q, q, q, sinks=torch.zeros(3)),
        "k_cache is a DTensor": lambda: tt.kvcache_attention(plain, q, q),
        "scale is a DTensor": lambda: tt.attention(plain, plain, plain, scale=partial),
        "x is a DTensor": lambda: tt.quantize(q, "mxfp8"),
    }
    for message, call in refusals.items():
        with pytest.raises(tt.Error, match="^" + message):
            call()


def test_what_is_not_served_is_named(ranks):
    ranks.run(check_refusals)


def check_writes_before_backward():
    q, k, out = (spread(torch.randn(4, 8, 4, 8), HEADS).clone() for _ in range(3))
    trained = q.clone().requires_grad_()
    losses = [tt.attention(trained, k, k).sum(), (trained * out).sum()]
    tt.attention(q, q, q, out=out)
    k.mul_(3)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_backward_refuses_a_dtensor_that_was_written_since(ranks):
    ranks.run(check_writes_before_backward)


def check_gathered_keys():
    q, k = torch.randn(4, 8, 2, 8), torch.randn(4, 12, 2, 8)

    def gathered():
        return all_gather_tensor(k[dist.get_rank(), None], 0, dist.group.WORLD)[:, 4:]

    for attend in (tt.attention, ring_attention):
        assert torch.equal(attend(q, gathered(), gathered()), attend(q, k[:, 4:], k[:, 4:]))
        assert torch.equal(attend(gathered(), q, q), attend(k[:, 4:], q, q))


def test_a_collective_is_waited_for(ranks):
    ranks.run(check_gathered_keys)
