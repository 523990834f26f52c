"""tt.Mask, and attention under one."""

import math
import random

import numpy as np
import pytest
import torch

import truetile as tt
from gradients import assert_same, check_gradients, dense_problem, differentiate
from serving import on_each_device
from support import check_attention, random_qkv

SIDE = 128


def random_blocks(shape, device):
    """Blocks that are hidden, partial and full."""
    *matrices, queries, keys = shape
    share = torch.randint(3, (*matrices, -(-queries // SIDE), -(-keys // SIDE))) / 2
    share = share.repeat_interleave(SIDE, -1).repeat_interleave(SIDE, -2)[..., :queries, :keys]
    return (torch.rand(shape) < share).to(device)


def as_tensor(starts, ends, keys):
    key = torch.arange(keys, device=starts.device)
    return ((starts[..., None] <= key) & (key < ends[..., None])).any(-2)


def seen_by(mask, batch, heads, queries, keys, device):
    """With equal scores and one-hot values, the output lists the keys that a query saw."""
    q, k = (torch.zeros(batch, n, heads, 8, device=device).half() for n in (queries, keys))
    eye = torch.eye(keys, -(-keys // 256) * 256, device=device).half()
    parts = [v[None, :, None].expand(batch, -1, heads, -1) for v in eye.split(256, 1)]
    out = torch.cat([tt.attention(q, k, v, mask=mask) for v in parts], 3)
    return out[..., :keys].transpose(1, 2) > 0


@on_each_device
@pytest.mark.parametrize(
    "shape",
    [(2, 4, 300, 400), (1, 4, 300, 400), (2, 1, 1, 400), (300, 400), (2, 4, 300, 1), (1, 1)],
)
def test_a_tensor_broadcasts(device, shape):
    mask = random_blocks(shape, device) | (math.prod(shape) == 1)
    check_gradients(dense_problem(device, 300, 400, dlse=True), mask=mask)


@on_each_device
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (150, 37)}, {"softcap": 3.0}, {"scale": -0.1}], ids=str
)
def test_a_mask_joins_the_other_options(device, options):
    problem = dense_problem(device, 300, 400, dtype=torch.float16, dims=(72, 40))
    sinks = torch.randn(4, device=device)
    check_gradients(problem, mask=random_blocks((2, 4, 300, 400), device), sinks=sinks, **options)


@on_each_device
def test_intervals_may_be_empty_overlap_and_pass_the_keys(device):
    draw = random.Random(0)
    for _ in range(25):
        queries, keys = draw.choice([1, 70, 257]), draw.choice([1, 128, 333, 512])
        shape = (draw.choice([1, 2]), draw.choice([1, 2]), queries, draw.choice([0, 1, 4]))
        step = draw.choice([1, SIDE])
        starts, ends = (torch.randint(-200, keys + 200, shape) // step * step for _ in range(2))
        if draw.random() < 0.5:
            starts, ends = (side[:, :, :1].expand(shape) for side in (starts, ends))
        starts, ends = starts.int().to(device), torch.where(ends > keys, 2**40, ends).to(device)
        mask, visible = tt.Mask.from_intervals(starts, ends, keys), as_tensor(starts, ends, keys)
        assert torch.equal(seen_by(mask, 2, 2, queries, keys, device), visible.expand(2, 2, -1, -1))
        assert repr(mask) == repr(tt.Mask.from_tensor(visible))


@on_each_device
def test_a_tile_may_have_more_runs_than_room(device):
    """Each row of a tile sees another block, and the same holds the other way round."""
    length = 150 * SIDE
    query = torch.arange(length, device=device)
    scattered = torch.where(query % (2 * SIDE) == 0, 0, length)
    starts = torch.where(query < 70, 2 * SIDE * query, scattered)[None, None, :, None]
    mask = tt.Mask.from_intervals(starts, starts + 2, length)
    problem = dense_problem(device, length, length, batch=1, heads=(1, 1), dims=(8, 8))
    found = differentiate(**problem, mask=mask)
    rows = (starts.flatten() < length).nonzero()[:, 0]
    few = {name: problem[name][:, rows] for name in ("q", "dout")}
    expected = check_gradients(
        problem | few, mask=as_tensor(starts, starts + 2, length)[:, :, rows]
    )
    for name in ("out", "dq", "dk", "dv"):
        ours = found[name][:, rows] if name in ("out", "dq") else found[name]
        torch.testing.assert_close(ours, expected[name])


@on_each_device
def test_there_may_be_more_partial_blocks_than_slots(device):
    length = 9 * SIDE
    starts = torch.randint(length // 2, (1, 2, length, 1), device=device)
    ends = starts + torch.randint(length // 2, starts.shape, device=device)
    problem = dense_problem(device, length, length, batch=1, heads=(2, 1))
    problem["deterministic"] = True
    expected = check_gradients(problem, mask=as_tensor(starts, ends, length))
    assert_same(
        differentiate(**problem, mask=tt.Mask.from_intervals(starts, ends, length)), expected
    )


@on_each_device
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("reach", [100, 1700])
def test_long_rows_under_a_sparse_and_a_dense_mask(device, dim, reach, dirty_memory):
    """Hopper chooses between one backward pass and two on the device."""
    problem = dense_problem(device, 300, 1700, batch=1, dims=(dim, dim), dlse=True)
    mask = torch.arange(1700, device=device) < reach + torch.arange(300, device=device)[:, None]
    sinks, table = torch.randn(4, device=device), torch.randn(4, 1999, device=device)
    check_gradients(problem, mask=mask, sinks=sinks)
    check_gradients(problem, mask=mask, relative_bias=table)


@on_each_device
def test_a_million_tokens_of_documents_take_memory_by_the_token(device):
    tokens, document = 2**20, 4 * SIDE
    position = torch.arange(tokens, device=device)[None, None, :, None]
    mask = tt.Mask.from_intervals(position // document * document, position + 1, tokens)
    assert sum(part.nbytes for part in mask._parts[:3]) <= 150 * tokens
    assert mask.density == 10 * (tokens // document) / (tokens // SIDE) ** 2
    q, k, v = random_qkv(device, tokens, tokens, batch=1, heads=(1, 1), dims=(8, 8))
    apart = (x.view(-1, document, 1, 8) for x in (q, k, v))
    expected = tt.attention(*apart, causal=True).view_as(q)
    torch.testing.assert_close(tt.attention(q, k, v, mask=mask), expected, atol=1e-2, rtol=2e-2)


@on_each_device
def test_a_function_is_evaluated_in_chunks(device, monkeypatch):
    monkeypatch.setattr("truetile._torch.grid._CHUNK", 10_000)
    monkeypatch.setattr("truetile._torch.grid._CHUNK_BYTES", 200_000)
    document = torch.randint(3, (2, 300), device=device).sort().values

    def mask_mod(b, h, q, k):
        return (document[b, q] == document[b][k]) & (q + document[0, 0] >= k)

    mask = tt.Mask.from_function(mask_mod, 2, 3, 300, 300, device=device)
    index = torch.arange(300, device=device)
    expected = (document[:, :, None] == document[:, None]) & (
        index[:, None] + document[0, 0] >= index
    )
    assert mask.shape == (2, 3, 300, 300)
    assert mask._parts.elements.stride(1) == 0
    assert torch.equal(
        seen_by(mask, 2, 3, 300, 300, device), expected[:, None].expand(2, 3, -1, -1)
    )


def test_a_function_may_change_its_arguments(monkeypatch):
    monkeypatch.setattr("truetile._torch.grid._CHUNK", 1000)

    def mask_mod(b, h, i, j):
        i += 2
        j -= 3
        return i >= j

    mask = tt.Mask.from_function(mask_mod, 2, None, 90, 90, device="cpu")
    assert torch.equal(seen_by(mask, 2, 1, 90, 90, "cpu")[1, 0], torch.ones(90, 90).tril(5) > 0)


@pytest.mark.gpu
def test_a_function_is_evaluated_in_bounded_memory():
    tokens = 2**14
    table = torch.ones(SIDE, SIDE, dtype=torch.bool, device="cuda")
    for mask_mod in (
        lambda b, h, i, j: table[i // SIDE, j // SIDE],
        lambda b, h, i, j: (i >= j) & (i < j + 9),
        lambda b, h, i, j: (i - j).abs() < 9,
    ):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        tt.Mask.from_function(mask_mod, None, None, tokens, tokens, device="cuda")
        assert torch.cuda.max_memory_allocated() - before < 2**28


@on_each_device
def test_hidden_blocks_are_not_read(device):
    problem = dense_problem(device, 256, 384)
    mask = torch.arange(384, device=device) // SIDE != 1
    expected = differentiate(**problem, mask=mask)
    for name in "kv":
        problem[name][:, SIDE : 2 * SIDE] = math.nan
    assert_same(differentiate(**problem, mask=mask), expected, atomic_dq=True)


@on_each_device
def test_a_row_that_sees_nothing_gets_zeros(device, dirty_memory):
    mask = (torch.arange(150, device=device) % 2 == 0)[:, None]
    found = check_gradients(dense_problem(device), mask=mask)
    assert not found["out"][:, 1::2].any()
    assert not found["dq"][:, 1::2].any()
    assert (found["lse"][..., 1::2] == -math.inf).all()


@on_each_device
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_calls(device, batch, queries, keys, dirty_memory):
    problem = dense_problem(device, queries, keys, batch=batch)
    found = differentiate(
        **problem,
        mask=torch.ones(batch, 1, queries, keys, dtype=torch.bool, device=device),
        bias=torch.ones(1, 4, 1, 1, device=device),
        relative_bias=torch.ones(4, queries + keys - 1, device=device),
    )
    assert not any(found[name].any() for name in found if name != "lse")


@on_each_device
def test_dropout_drops_the_same_weights_under_a_mask(device):
    problem = dense_problem(device) | {"dropout_p": 0.3, "causal": True}
    results = []
    for mask in (None, torch.ones(210, dtype=torch.bool, device=device)):
        torch.manual_seed(1)
        results.append(differentiate(**problem, mask=mask))
    torch.testing.assert_close(*results, atol=4e-2, rtol=2e-2)


def test_a_mask_is_a_copy_that_describes_itself():
    visible = torch.ones(256, 256, dtype=torch.bool).tril()
    mask = tt.Mask.from_tensor(visible)
    q, k, v = random_qkv("cpu", 256, 256)
    expected, _ = check_attention(q, k, v, mask=visible)
    visible.fill_(False)
    assert torch.equal(tt.attention(q, k, v, mask=mask.to("cpu")), expected)
    assert repr(mask) == "Mask(shape=(1, 1, 256, 256), device='cpu', density=75.0%, partial=50.0%)"


def test_numpy():
    tensors = *random_qkv("cpu", dtype=torch.float32), random_blocks((2, 1, 150, 210), "cpu")
    q, k, v, visible = (tensor.numpy() for tensor in tensors)
    mask = tt.Mask.from_tensor(np.broadcast_to(visible, (2, 4, 150, 210)))
    assert np.array_equal(
        tt.attention(q, k, v, mask=mask), tt.attention(*tensors[:3], mask=tensors[3])
    )
    assert mask.density == tt.Mask.from_tensor(tensors[3]).density


def test_explain_names_the_masked_kernels():
    q, k, v = random_qkv("cpu")
    plan = tt.explain(tt.attention, q, k, v, mask=torch.ones(210) > 0, arch="sm_80")
    assert "masked" in plan.kernel
    assert plan.problem.endswith(", mask")


BOUNDS = torch.zeros(1, 1, 150, 1, dtype=torch.int32)
REFUSED_MASKS = [
    (lambda: torch.ones(3, 150, 210) > 0, r"mask has shape \(1, 3, 150, 210\).*\(2, 4, 150, 210\)"),
    (lambda: torch.ones(150, 209) > 0, r"mask has shape \(1, 1, 150, 209\).*\(2, 4, 150, 210\)"),
    (lambda: (torch.ones(210) > 0).expand(3, 1, 1, 210), r"mask has shape \(3, 1, 1, 210\)"),
    (lambda: torch.ones(1, 1, 1, 1, 1) > 0, r"mask has shape \(1, 1, 1, 1, 1\)"),
    (lambda: torch.ones(150, 210), "mask has dtype torch.float32; bool is accepted.*`bias`"),
    (lambda: np.ones(210, bool), "mask has type ndarray; it must be a torch.Tensor"),
    (lambda: [True], "mask has type list"),
    (lambda: tt.Mask.from_intervals(BOUNDS, BOUNDS, 1), "mask has intervals of 1 keys"),
    (lambda: tt.Mask.from_intervals(BOUNDS[0], BOUNDS[0], 210), r"starts has shape \(1, 150, 1\)"),
    (lambda: tt.Mask.from_intervals(BOUNDS, BOUNDS[:, :, 1:], 210), "ends has shape"),
    (lambda: tt.Mask.from_intervals(BOUNDS, BOUNDS.float(), 210), "ends has dtype"),
    (lambda: tt.Mask.from_intervals(BOUNDS, BOUNDS, -1), "keys is -1"),
    (lambda: tt.Mask.from_function(None, 1, 1, 1, 1, device="cpu"), "mask_mod is None"),
    (lambda: tt.Mask.from_function(lambda *x: x[2], 1, 1, 9, 9, device="cpu"), "mask_mod returned"),
]


@pytest.mark.parametrize(("make", "message"), REFUSED_MASKS)
def test_refusals(make, message):
    with pytest.raises(tt.InvalidArgument, match=f"^{message}"):
        tt.attention(*random_qkv("cpu"), mask=make())


@on_each_device
def test_no_contents_of_a_mask_touch_other_memory(device):
    problem = dense_problem(device, 300, 400)
    expected = differentiate(**problem)
    bounds = torch.zeros(2, 4, 300, 2, dtype=torch.int32, device=device)
    for mask in (
        tt.Mask.from_intervals(bounds, bounds, 400),
        tt.Mask.from_tensor(bounds[..., :1] > 0),
    ):
        for most in (20, 2**31):
            for part in mask._parts[:3]:
                part.random_(-most, most)
            differentiate(**problem, mask=mask)
            assert_same(differentiate(**problem), expected, atomic_dq=True)


@on_each_device
@pytest.mark.skipif(torch.__version__ < "2.6", reason="it compiles no function mode")
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(device, dynamic, fresh_compiler):
    def attend(q, k, v, ready, visible, **biases):
        queries, keys = q.shape[1], k.shape[1]
        ends = torch.arange(queries, device=q.device)[None, None, :, None]
        masks = [ready, visible, tt.Mask.from_intervals(ends - 50, ends, keys)]
        masks.append(
            tt.Mask.from_function(
                lambda b, h, i, j: visible[i, j], 2, None, queries, keys, device=q.device
            )
        )
        return sum(tt.attention(q, k, v, mask=mask, **biases).float() for mask in masks), q.sum()

    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    problem = dense_problem(device) | {"relative_bias": torch.randn(4, 359, device=device)}
    for turn in range(2):
        visible = random_blocks((150, 210), device)
        masks = {"ready": tt.Mask.from_tensor(~visible), "visible": visible}
        with torch._dynamo.config.patch(error_on_recompile=turn > 0):
            found = differentiate(compiled, **problem, **masks)
        torch.testing.assert_close(found, differentiate(attend, **problem, **masks))


@pytest.mark.gpu
def test_a_graph_builds_the_mask_on_every_replay():
    q, k, v = random_qkv("cuda")
    visible = random_blocks((2, 1, 150, 210), "cuda")

    def attend():
        def mask_mod(b, h, i, j):
            return visible[b, 0, i, j] & ((i // 3).clamp(0, 9) - j % 5 <= 99)

        mask = tt.Mask.from_function(mask_mod, 2, None, 150, 210, device="cuda")
        return tt.attention(q, k, v, mask=mask)

    attend()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend()
    visible.logical_not_()
    graph.replay()
    assert torch.equal(out, tt.attention(q, k, v, mask=visible))
