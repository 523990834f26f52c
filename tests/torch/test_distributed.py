"""Ring attention on real processes. A function that is not a test runs on every rank."""

import re
import weakref
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import truetile as tt
from gradients import (
    assert_same,
    check_gradients,
    dense_problem,
    deterministic_algorithms,
    differentiate,
    tied_maxima_error,
)
from gradients import reference_attention as reference
from ranks import TIMEOUT, Ranks
from support import LAYOUTS, plain_attention
from truetile.distributed import _passes, ring_attention, shard, unshard
from truetile.distributed._passes import tiles_between
from truetile.distributed._ring import Ring
from truetile.distributed._shards import chunks_of

CASES = {
    "full": {},
    "causal": {"causal": True},
    "cross": {"lengths": (40, 136), "sinks": True},
    "all options": {"causal": True, "scale": 0.2, "softcap": 5.0, "sinks": True, "dlse": True},
    "short window": {"causal": True, "window": (5, None), "sinks": True, "dlse": True},
    "long band": {"window": (50, 29), "deterministic": True},
    "value dim": {"causal": True, "dims": (192, 128), "heads": (4, 1), "dtype": torch.float16},
    "two rows a rank": {"causal": True, "lengths": (8, 8), "heads": (2, 2)},
}
SMALL = {"batch": 1, "dims": (16, 16)}


@pytest.fixture(scope="module", params=[2, 4], ids="{} ranks".format)
def ranks(request, tmp_path_factory):
    with Ranks(request.param, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


def sequence_axis(name):
    return 2 if name.endswith("lse") else 1


def shards_of(problem, group=None):
    names = problem.keys() & {"q", "k", "v", "dout", "dlse"}
    return problem | {n: shard(problem[n], dim=sequence_axis(n), group=group) for n in names}


def around_the_ring(problem, group=None, attend=ring_attention):
    """What `differentiate` gives for the whole problem, from this rank's shard of it."""
    found = differentiate(
        partial(attend, group=group, return_lse=True), **shards_of(problem, group)
    )
    if "dsinks" in found:
        dist.all_reduce(found["dsinks"], group=group)
    return {
        name: each if name == "dsinks" else unshard(each, dim=sequence_axis(name), group=group)
        for name, each in found.items()
    }


def check_ring(device, group=None, *, lengths=(120, 120), sinks=False, **case):
    """The accuracy that one call on the whole sequence owes."""
    shape = {name: case.pop(name) for name in case.keys() & {"dims", "heads", "dtype", "dlse"}}
    problem = dense_problem(device, *lengths, **shape)
    if sinks:
        problem["sinks"] = 2 + torch.randn(4).to(device)

    def with_ring(attend=None, **problem):
        return differentiate(attend, **problem) if attend else around_the_ring(problem, group)

    with mock.patch("gradients.differentiate", with_ring):
        check_gradients(problem, **case)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_those_of_the_whole_sequence(ranks, device, case):
    ranks.run(check_ring, device, **CASES[case])


def check_float32(**case):
    """Each call of the kernel sees a part of the keys that its `out` and `lse` come from."""
    problem = dense_problem("cpu", 64, 64, dtype=torch.float32, dlse=True, **SMALL) | case
    torch.testing.assert_close(around_the_ring(problem), differentiate(**problem))


@pytest.mark.parametrize(
    "case", [{}, {"causal": True, "sinks": torch.ones(4)}], ids=["full", "sinks"]
)
def test_float32_gives_the_gradients_of_one_call(ranks, case):
    ranks.run(check_float32, **case)


def ring_dq(q, k, v, dout, **options):
    return around_the_ring({"q": q, "k": k, "v": v, "dout": dout, "causal": True} | options)["dq"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dq_is_accurate_on_tied_maxima(ranks, device):
    assert ranks.run(tied_maxima_error, ring_dq, device)[0] < 0.03


def check_torchs_deterministic_switch():
    problem = dense_problem("cuda", 16384, 16384, batch=1, dims=(128, 128))
    expected = ring_dq(**problem, deterministic=True)
    with deterministic_algorithms():
        assert torch.equal(ring_dq(**problem), expected)


@pytest.mark.gpu
def test_torchs_deterministic_switch_reaches_the_ring(ranks):
    ranks.run(check_torchs_deterministic_switch)


def check_subgroups():
    """With four ranks, these are groups of three and one whose numbers are not the world's."""
    everyone = list(range(dist.get_world_size()))
    groups = [dist.new_group(members, TIMEOUT) for members in (everyone[:1], everyone[1:])]
    theirs, ours = groups if dist.get_rank() else reversed(groups)
    check_ring("cpu", ours, **CASES["all options"])
    with pytest.raises(tt.InvalidArgument, match=r"^group is -100; None or a process group that"):
        shard(torch.zeros(1, 24), group=theirs)
    dist.destroy_process_group(ours)


def test_subgroups_make_rings_of_their_own(ranks):
    ranks.run(check_subgroups)


def errors_against_one_call():
    problem = dense_problem("cpu", 256, 256, **SMALL)
    exact = differentiate(reference, **{name: each.double() for name, each in problem.items()})
    ring, single = around_the_ring(problem), differentiate(**problem)
    return {
        name: ((ring[name] - exact[name]).norm() / (single[name] - exact[name]).norm()).item()
        for name in ("out", "dq", "dk", "dv")
    }


def test_any_number_of_ranks_costs_one_more_rounding(ranks):
    """Two independent roundings have 1.41 times the error of one. Sums in bfloat16 give 1.8."""
    assert max(ranks.run(errors_against_one_call)[0].values()) < 1.6


def check_ways_of_calling():
    problem = dense_problem("cpu", 32, 32, dlse=True, **SMALL) | {"causal": True}
    expected = around_the_ring(problem)

    def strided(q, k, v, **options):
        return ring_attention(*map(LAYOUTS["heads first"], (q, k, v)), **options)

    def widened(q, k, v, **options):
        with torch.autocast("cpu", torch.bfloat16):
            return ring_attention(q.float(), k.float(), v, **options)

    def recomputed(q, k, v, **options):
        return checkpoint(ring_attention, q, k, v, use_reentrant=False, **options)

    for attend in (strided, widened, recomputed, torch.compile(strided, backend="eager")):
        assert_same(around_the_ring(problem, attend=attend), expected)


def test_strides_autocast_checkpointing_and_compiling_change_no_bit(ranks):
    ranks.run(check_ways_of_calling)


def check_lse_alone():
    q, k, v = (torch.randn(1, 16, 2, 8, requires_grad=True) for _ in range(3))
    _, lse = ring_attention(*map(shard, (q, k, v)), causal=True, return_lse=True)
    (dk,) = torch.autograd.grad(lse.sum(), k, create_graph=True)
    (expected,) = torch.autograd.grad(plain_attention(q, k, v, causal=True)[1].sum(), k)
    torch.testing.assert_close(shard(dk), shard(expected))
    with pytest.raises(tt.Unsupported, match="second derivative"):
        dk.sum().backward()


def test_the_lse_alone_has_a_first_derivative(ranks):
    ranks.run(check_lse_alone)


def empty_shapes():
    shapes = []
    for batch, queries, keys in [(0, 8, 8), (1, 0, 0), (1, 8, 0)]:
        found = around_the_ring(dense_problem("cpu", queries, keys, batch=batch))
        assert not found["out"].any()
        assert found["lse"].isneginf().all()
        shapes.append(tuple(found["dk"].shape[:2]))
    return shapes


def test_shards_may_be_empty(ranks):
    assert ranks.run(empty_shapes)[0] == [(0, 8), (1, 0), (1, 0)]


def trace(length):
    """Each event of a causal call and its backward, and the pairs and buffers of each kernel."""
    events, pairs, held, buffers = [], [], [], []
    start_batch = dist.batch_isend_irecv

    def start(operations):
        what = "sums" if operations[0].tensor.dtype == torch.float32 else "keys"
        events.append(f"start {what}")
        buffers.extend(weakref.ref(each.tensor) for each in operations if each.op is dist.irecv)
        works = start_batch(operations)
        return [mock.Mock(wait=lambda: [events.append(f"wait {what}"), *(w.wait() for w in works)])]

    def traced(kernel):
        def run(q, k, *others, window, **options):
            events.append("compute")
            visible = torch.ones(q.shape[1], k.shape[1])
            pairs.append(int((visible.tril() if window == (None, 0) else visible).sum()))
            held.append(sum(buffer() is not None for buffer in buffers))
            return kernel(q, k, *others, window=window, **options)

        return run

    kernels = {n: traced(getattr(_passes, n)) for n in ("attention_forward", "attention_backward")}
    problem = shards_of(dense_problem("cpu", length, length, **SMALL))
    with (
        mock.patch.multiple(_passes, **kernels),
        mock.patch.object(dist, "batch_isend_irecv", start),
    ):
        differentiate(partial(ring_attention, causal=True, return_lse=True), **problem)
    return events, pairs, held


def test_work_is_balanced_and_hides_the_transfers(ranks):
    length, hops = 64, ranks.size - 1
    forward = ["start keys", "compute", "wait keys"] * hops + ["compute"]
    backward = [
        *["start keys", "compute", "start sums", "wait keys"],
        *["start keys", "compute", "wait sums", "start sums", "wait keys"] * (hops - 1),
        *["compute", "wait sums", "start sums", "wait sums"],
    ]
    traces = ranks.run(trace, length)
    for events, pairs, held in traces:
        assert events == forward + backward
        assert pairs == traces[0][1]  # at every step
        assert sum(pairs) * ranks.size == length * (length + 1)  # the triangle, once in each pass
        # One pair of tensors in use and one arriving; in backward, their gradients too.
        assert max(held[: ranks.size]) <= 4
        assert max(held) <= 8


def positions():
    whole = torch.arange(4 * dist.get_world_size())
    ours = shard(whole, dim=-1)
    assert torch.equal(unshard(ours, dim=0), whole)
    return ours.tolist()


def test_a_shard_is_an_early_and_a_late_chunk(ranks):
    assert ranks.run(positions) == {
        2: [[0, 1, 6, 7], [2, 3, 4, 5]],
        4: [[0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9]],
    }[ranks.size]  # fmt: skip


@pytest.mark.parametrize(("size", "half"), [(1, 2), (2, 1), (3, 3)])
def test_tiles_cover_each_visible_pair_once(size, half):
    length = 2 * size * half
    chunks = torch.arange(length).view(-1, half)
    places = [chunks[list(chunks_of(rank, size))].flatten() for rank in range(size)]

    def visible(rows, window):
        left, right = (length if bound is None else bound for bound in window)
        return torch.ones(rows, dtype=torch.int64).triu(-left).tril(right)

    for window in product([None, *range(8), length], repeat=2):
        covered, sinks = torch.zeros(length, length, dtype=torch.int64), torch.zeros(length)
        for rank, source in product(range(size), repeat=2):
            for tile in tiles_between(rank, source, size, 2 * half, window):
                queries, keys = places[rank][tile.queries], places[source][tile.keys]
                assert len(queries) == len(keys) or tile.window == (None, None)
                covered[queries[:, None], keys] += visible((len(queries), len(keys)), tile.window)
                sinks[queries] += tile.diagonal
        assert torch.equal(covered, visible((length, length), window)), window
        assert (sinks == 1).all(), window


def on_the_gpu_over_nccl():
    for case in CASES.values():
        check_ring("cuda", **case)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_nccl_between_gpus(tmp_path):
    with Ranks(4 if torch.cuda.device_count() >= 4 else 2, tmp_path, "nccl") as ranks:
        ranks.run(on_the_gpu_over_nccl)


def check_nccl_to_itself():
    sent = torch.randn(2, 64, 64, device="cuda").mT
    ring = Ring(None, "q", sent)
    for sync_mode in ("default", "error"):  # the first time, NCCL connects
        torch.cuda.set_sync_debug_mode(sync_mode)
        ring.agree({"the call": "a test"})
        received = ring.pass_on(list(sent))()
    torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(torch.stack(received), sent)
    with pytest.raises(tt.InvalidArgument, match=r"^tensor is on cpu; the group's back ends"):
        unshard(torch.zeros(1, 2))


@pytest.mark.gpu
def test_nccl_on_one_gpu_never_makes_the_host_wait(tmp_path):
    with Ranks(1, tmp_path, "nccl") as ranks:
        ranks.run(check_nccl_to_itself)


def run_the_manual():
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    return tuple(namespace["step"]("cpu", length=64).shape)


def test_the_manuals_example_runs(ranks):
    assert ranks.run(run_the_manual) == [(1, 64, 8, 64)] * ranks.size


def check_refusals():
    q, odd = torch.zeros(1, 4, 2, 8), torch.zeros(1, 3, 2, 8)
    attend = partial(ring_attention, q=q, k=q, v=q)
    refusals = {
        "q has type ndarray": partial(attend, q=q.numpy()),
        "v has type NoneType": partial(attend, v=None),
        "q is on meta": partial(attend, q=q.to("meta")),
        "k has dtype float16": partial(attend, k=q.half()),
        "v has shape (1, 3, 2, 8)": partial(attend, v=odd),
        "sinks has shape (3,)": partial(attend, sinks=torch.zeros(3)),
        "softcap is -1": partial(attend, softcap=-1),
        "window is (-2, 0)": partial(attend, window=(-2, 0)),
        "return_lse is 'no'": partial(attend, return_lse="no"),
        "group is 'world'": partial(attend, group="world"),
        "q has length 3 and k has 3": partial(attend, q=odd, k=odd, v=odd, causal=True),
        "q has length 2 and k has 4": partial(attend, q=q[:, :2], window=(1, 1)),
        "tensor has length 6 along dim 1": partial(shard, torch.zeros(1, 6)),
        "tensor has length 3 along dim 1": partial(unshard, odd),
        "tensor has type list": partial(shard, [0] * 8),
        "dim is 1; an axis": partial(shard, torch.arange(8)),
        "an argument requires grad": partial(unshard, q.clone().requires_grad_()),
    }
    with mock.patch.multiple(dist, batch_isend_irecv=None, all_gather_into_tensor=None):
        for message, call in refusals.items():
            with pytest.raises(tt.Error, match="^" + re.escape(message)):
                call()


def test_bad_arguments_are_refused_before_any_communication(ranks):
    ranks.run(check_refusals)


def test_a_missing_process_group_is_named():
    with pytest.raises(tt.InvalidArgument, match="init_process_group"):
        ring_attention(*torch.zeros(3, 1, 4, 2, 8))


def check_disagreements():
    last = dist.get_world_size() - 1
    dissents = dist.get_rank() == last
    q, turned = torch.zeros(1, 4, 2, 8), torch.zeros(2, 2, 2, 8)  # of one size in bytes
    attend = partial(ring_attention, q=q, k=q, v=q)
    differences = {
        "the shape of q is (1, 4, 2, 8)": partial(attend, q=turned, k=turned, v=turned),
        "the shape of k is (1, 4, 2, 8)": partial(attend, k=q[:, :2], v=q[:, :2]),
        "the shape of v is (1, 4, 2, 8)": partial(attend, v=q.repeat(1, 1, 1, 2)),
        "the type of q is torch.float32 on cpu": partial(ring_attention, *[q.half()] * 3),
        "causal is False": partial(attend, causal=True),
        "window is (None, None)": partial(attend, window=(2, None)),
        "scale is None": partial(attend, scale=1),
        "softcap is 0.0": partial(attend, softcap=1),
        "sinks is None": partial(attend, sinks=torch.zeros(2)),
        "whether a gradient is wanted is False": partial(attend, v=q.clone().requires_grad_()),
        "the call is ring_attention": partial(unshard, q),
    }
    for message, other in differences.items():
        pattern = f"^{re.escape(message)} on rank 0 and .* on rank {last}; "
        with pytest.raises(tt.InvalidArgument, match=pattern):
            other() if dissents else attend()

    layers = [attend(q=q.clone().requires_grad_()) for _ in range(2)]
    with pytest.raises(tt.InvalidArgument, match=r"^the call is the backward pass of call \d+ on"):
        layers[dissents].sum().backward()

    ring = Ring(None, "q", q)
    ring.reaches_hosts = False  # as with NCCL alone
    ring.agree({"scale": 1})
    with pytest.raises(RuntimeError, match="the ranks' calls do not match"):
        ring.agree({"scale": dissents})


def test_ranks_that_disagree_all_fail_and_can_go_on(ranks):
    ranks.run(check_disagreements)
    ranks.run(check_ring, "cpu", causal=True)
