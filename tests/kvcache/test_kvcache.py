import inspect
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import truetile as tt
from serving import on_each_device
from support import check_refusal, run_python
from truetile import _core, _dispatch
from truetile.testing.arrays import as_torch
from truetile.testing.kvcache import CACHES, KvCacheCase
from truetile.testing.machine import Machine

EVERYTHING = KvCacheCase(
    queries=(20, 3, 1),
    new=(20, 3, 1),
    left_pads=(7, 0, 100),
    rows=(1, 3, 0),
    page_size=16,
    rotary_dim=32,
)
DENSE = KvCacheCase(rotary_dim=32, rows=(2, 1, 0))


def arguments_of(case, device="cpu"):
    arrays = {name: as_torch(value) for name, value in case.on_host().items()}
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in arrays.items()}


def bytes_of(arguments):
    return torch.cat([arguments[name].view(torch.uint8).flatten() for name in CACHES])


def random_case(seed):
    draw = random.Random(seed)
    requests = draw.randint(1, 4)

    def each(low, high):
        return tuple(draw.randint(low, high) for _ in range(requests))

    lengths = each(0, 200)
    new = draw.choice([(), (draw.randint(1, 9),) * requests, each(1, 80)])
    return KvCacheCase(
        lengths=lengths,
        queries=draw.choice([new or each(1, 40), (draw.randint(1, 5),) * requests]),
        new=new,
        left_pads=draw.choice([(), tuple(draw.randint(0, length) for length in lengths)]),
        rows=draw.choice([(), tuple(draw.sample(range(6), requests))]),
        room=288,
        page_size=draw.choice([0, 0, 1, 3, 32]),
        heads_first=draw.random() < 0.5,
        rotary_dim=draw.choice([0, 16, 64]) if new else 0,
        interleaved=draw.random() < 0.5,
        causal=draw.random() < 0.7,
        window=draw.choice([(None, None), (30, None), (10, 4)]),
        heads=draw.choice([(4, 4), (7, 1), (8, 2)]),
        dims=draw.choice([(64, 64), (72, 40), (128, 128)]),
        dtype=draw.choice(["bfloat16", "float16"]),
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_random_step_matches_the_reference(device, seed):
    (outcome,) = random_case(seed).check(Machine(device))
    assert outcome.passed, outcome


@pytest.mark.parametrize("room", [1, 7, 63, 65, 333, 1001])
def test_a_full_cache_of_any_length_is_read_to_its_end_and_no_further(device, room):
    memory = torch.randn(2, 3, 2, room + 1, 64).to(device, torch.bfloat16)
    memory[:, :, :, room] = math.nan
    k, v = memory[:, :, :, :room].transpose(2, 3)
    q = torch.randn(3, 1, 8, 64).to(k)
    expected = tt.attention(q, k, v)
    torch.testing.assert_close(tt.kvcache_attention(q, k, v), expected, atol=2**-7, rtol=2**-7)


def test_one_length_for_all_is_a_tensor_of_them(device):
    case = replace(DENSE, lengths=(40, 40, 40))
    first, second = arguments_of(case, device), arguments_of(case, device)
    out = tt.kvcache_attention(**first | {"cache_seqlens": 40})
    assert torch.equal(out, tt.kvcache_attention(**second))
    assert torch.equal(bytes_of(first), bytes_of(second))


def test_rotary_seqlens_moves_the_positions_and_not_the_slots(device):
    case = replace(DENSE, lengths=(40, 9, 100))
    moved, plain = arguments_of(case, device), arguments_of(case, device)
    for name in ("rotary_cos", "rotary_sin"):
        moved[name] = moved[name].roll(5, 0)
    out = tt.kvcache_attention(**moved, rotary_seqlens=moved["cache_seqlens"] + 5)
    assert torch.equal(out, tt.kvcache_attention(**plain))
    assert torch.equal(bytes_of(moved), bytes_of(plain))


@pytest.mark.parametrize("left_pad", [0, 5])
def test_an_fp8_cache_is_written_and_read_as_by_the_two_separate_calls(device, left_pad):
    q, k, v = (torch.randn(2, 9, 2, 64).to(device, torch.bfloat16) for _ in range(3))
    together, apart = torch.zeros(2, 2, 2, 16, 2, 64, device=device).to(torch.float8_e4m3fn)
    scales = {"k_scale": 0.02, "v_scale": torch.tensor([0.5, 0.01], device=device)}
    pads = torch.full((2,), left_pad, device=device)
    out = tt.kvcache_attention(
        q, *together, k, v, cache_seqlens=left_pad, cache_leftpad=pads, **scales
    )
    slots = torch.tensor([*range(9), *range(16, 25)], device=device)
    tt.append_kv(k.flatten(0, 1), v.flatten(0, 1), *apart, slots, **scales)
    table = torch.arange(2, device=device)[:, None]
    assert torch.equal(out, tt.paged_attention(q, *apart, table, pads * 0 + 9, **scales))
    assert torch.equal(together.float().roll(-left_pad, 2), apart.float())


def test_float32_on_the_cpu_rotates_as_complex_numbers_multiply():
    q, k, v = torch.randn(3, 1, 6, 2, 16)
    turns = torch.polar(torch.ones(6, 8), torch.rand(6, 8) * 7)
    caches = torch.zeros(2, 1, 6, 2, 16)
    out = tt.kvcache_attention(
        q, *caches, k, v, cache_seqlens=0, rotary_cos=turns.real, rotary_sin=turns.imag
    )
    q, k = (
        torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (8, 2))) * turns[:, None])
        for x in (q, k)
    )
    torch.testing.assert_close(caches[0], k.flatten(-2))
    torch.testing.assert_close(out, tt.attention(q.flatten(-2), k.flatten(-2), v, causal=True))


def test_no_requests_and_no_queries_are_ordinary_input(device):
    caches = torch.zeros(2, 2, 8, 1, 64, dtype=torch.float16, device=device)
    new = torch.ones(2, 3, 1, 64).to(caches)
    assert tt.kvcache_attention(new[:0], *caches, new[:0], new[:0], cache_seqlens=0).numel() == 0
    assert not caches.any()
    assert tt.kvcache_attention(new[:, :0], *caches, new, new, cache_seqlens=1).numel() == 0
    assert caches[:, :, 1:4].all()


def test_a_cache_with_no_room_gives_zeros(device):
    q = torch.ones(2, 3, 1, 64, dtype=torch.float16, device=device)
    out, lse = tt.kvcache_attention(q, q[:, :0], q[:, :0], return_lse=True)
    assert not out.any()
    assert (lse == -math.inf).all()


def test_the_caches_count_as_changed_only_if_something_is_appended():
    arguments = arguments_of(KvCacheCase(new=()))
    tt.kvcache_attention(**arguments)
    assert arguments["k_cache"]._version == 0
    arguments = arguments_of(DENSE)
    tt.kvcache_attention(**arguments)
    assert arguments["k_cache"]._version == arguments["v_cache"]._version == 1


@pytest.mark.gpu
def test_a_graph_replays_with_other_lengths():
    captured, eager = arguments_of(DENSE, "cuda"), arguments_of(DENSE, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tt.kvcache_attention(**captured)
    for _ in range(3):
        graph.replay()
        assert torch.equal(out, tt.kvcache_attention(**eager))
        captured["cache_seqlens"] += 1
        eager["cache_seqlens"] += 1
    assert torch.equal(bytes_of(captured), bytes_of(eager))


# Each spoils the last request alone.
BAD_VALUES = [
    ("cache_seqlens", 2, -1),
    ("cache_seqlens", 2, 384),
    ("cache_batch_idx", 2, 4),
    ("cache_batch_idx", 2, -(2**40)),
    ("cache_leftpad", 2, -1),
    ("cache_leftpad", 2, 335),
    ("rotary_seqlens", 2, 404),
    ("rotary_seqlens", 2, -1),
    ("cu_seqlens_k_new", 3, 25),
    ("page_table", (0, 20), 96),
    ("page_table", (0, 20), -1),
]


def spoilt(device, name, index, value):
    arguments = arguments_of(EVERYTHING, device)
    arguments["rotary_seqlens"] = arguments["cache_seqlens"].clone()
    arguments[name][index] = value
    return arguments


@pytest.mark.parametrize(("name", "index", "value"), [*BAD_VALUES, ("cu_seqlens_k_new", 3, 22)])
def test_the_cpu_names_a_bad_value_and_writes_nothing(name, index, value):
    arguments = spoilt("cpu", name, index, value)
    before = bytes_of(arguments)
    with pytest.raises(tt.InvalidArgument, match=rf"^{name}\[.*\] is {value};"):
        tt.kvcache_attention(**arguments)
    assert torch.equal(bytes_of(arguments), before)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "index", "value"), BAD_VALUES)
def test_a_gpu_gives_nan_to_the_request_with_a_bad_value_and_appends_nothing(name, index, value):
    arguments, sound = spoilt("cuda", name, index, value), arguments_of(EVERYTHING, "cuda")
    out, expected = tt.kvcache_attention(**arguments), tt.kvcache_attention(**sound)
    assert out[23:].isnan().all()
    torch.testing.assert_close(out[:23], expected[:23])
    for cache in CACHES:
        sound[cache][sound["page_table"][0, 20], 333 % 16] = math.nan
        torch.testing.assert_close(arguments[cache], sound[cache], rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k_new"])
def test_offsets_that_fall_spoil_the_requests_on_both_sides_and_no_earlier_one(name):
    arguments, sound = spoilt("cuda", name, 3, 22), arguments_of(EVERYTHING, "cuda")
    out = tt.kvcache_attention(**arguments)
    assert out[20:].isnan().all()
    torch.testing.assert_close(out[:20], tt.kvcache_attention(**sound)[:20])
    unwritten = arguments_of(EVERYTHING, "cuda")
    for cache in CACHES:
        pages = sound["page_table"][3, :1]  # of the second request
        torch.testing.assert_close(
            arguments[cache][pages], unwritten[cache][pages], rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.gpu
def test_nothing_is_appended_by_a_call_that_is_refused_for_its_splits():
    requests, keys = 2**14 + 1, 2**17
    q = torch.zeros(requests, 1, 64, 8, dtype=torch.float16, device="cuda")
    k_cache, v_cache = q.new_zeros(2, 1, keys, 1, 8)
    new = torch.ones_like(q[:, :, :1])
    rows = torch.zeros(requests, dtype=torch.int32, device="cuda")
    with pytest.raises(tt.InvalidArgument, match=r"^num_splits is 1024"):
        tt.kvcache_attention(
            q, k_cache, v_cache, new, new, cache_seqlens=0, cache_batch_idx=rows, num_splits=1024
        )
    assert not k_cache.any()


@on_each_device
def test_each_request_may_have_its_own_scales(device):
    q, k, v = torch.randn(3, 3, 5, 2, 64).to(device, torch.bfloat16)
    scales = {name: (torch.rand(2, 3).T / 16 + 0.01).to(device) for name in ("k_scale", "v_scale")}

    def step(requests, scales):
        caches = q.new_zeros(2, len(q[requests]), 16, 2, 64).to(torch.float8_e4m3fn)
        new = k[requests], v[requests]
        out = tt.kvcache_attention(
            q[requests], *caches, *new, cache_seqlens=0, num_splits=1, **scales
        )
        return out, *caches.float()

    together = step(slice(None), scales)
    for index in range(3):
        alone = step([index], {name: scale[index] for name, scale in scales.items()})
        assert all(torch.equal(a[index], b[0]) for a, b in zip(together, alone, strict=True))


def test_a_bad_scale_is_named_by_request_and_head():
    q = torch.ones(2, 1, 2, 64)
    with pytest.raises(tt.InvalidArgument, match=r"^v_scale\[1, 0\] is -1"):
        tt.kvcache_attention(q, q, q, v_scale=torch.tensor([[1.0, 1], [-1, 1]]))


@pytest.mark.gpu
def test_check_indices_names_a_bad_value_on_a_gpu():
    message = run_python(
        """
        import torch, truetile as tt
        q = torch.zeros(2, 4, 1, 64, dtype=torch.float16, device="cuda")
        try:
            tt.kvcache_attention(q, q, q, cache_seqlens=torch.tensor([4, 5], device="cuda"))
        except tt.InvalidArgument as error:
            print(error)
        """,
        TRUETILE_CHECK_INDICES=1,
    )
    assert message.startswith("cache_seqlens[1] is 5; 0 to 4")


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        ("k has shape (3, 1, 2, 32)", lambda k: k[..., :32]),
        ("k has dtype float32", lambda k: k.float()),
        ("v has shape (2, 1, 2, 64)", lambda v: v[:2]),
        ("cache_seqlens is None", lambda _: None),
        ("cache_seqlens is 384; 0 to 383", lambda _: 384),
        ("cache_seqlens is 1.5", lambda _: 1.5),
        ("cache_seqlens has shape (2,)", lambda lengths: lengths[:2]),
        ("cache_batch_idx has dtype", lambda rows: rows.float()),
        ("cache_leftpad has shape (4,)", lambda _: torch.zeros(4, dtype=torch.int32)),
        ("cu_seqlens_k_new has type list", lambda _: [0, 1, 2, 3]),
        ("rotary_cos has shape (385,)", lambda cos: cos[:, 0]),
        ("rotary_sin has shape (385, 8)", lambda sin: sin[:, :8]),
        ("rotary_interleaved is 'no'", lambda _: "no"),
        ("page_table has shape (3,)", lambda _: torch.zeros(3, dtype=torch.int32)),
    ],
)
def test_a_bad_argument_is_named(message, spoil):
    check_refusal(tt.kvcache_attention, arguments_of(DENSE), message, spoil)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("k is given without v", lambda _: {"v": None}),
        ("rotary_sin is given without rotary_cos", lambda _: {"rotary_cos": None}),
        ("rotary_cos is given without k and v", lambda _: {"k": None, "v": None}),
        ("k_cache overlaps the memory of k", lambda a: {"k": a["k_cache"][:, :1]}),
        ("v_cache overlaps the memory of k_cache", lambda a: {"v_cache": a["k_cache"]}),
        ("out overlaps the memory of q", lambda a: {"out": a["q"]}),
        (
            "rotary_cos has 40 columns",
            lambda _: dict.fromkeys(("rotary_cos", "rotary_sin"), torch.zeros(400, 40)),
        ),
        (
            "k_cache has 2 rows",
            lambda a: {name: a[name][:2] for name in CACHES} | {"cache_batch_idx": None},
        ),
    ],
)
def test_arguments_that_do_not_go_together_are_refused(message, changes):
    arguments = arguments_of(DENSE)
    before = bytes_of(arguments)
    with pytest.raises(tt.InvalidArgument, match=f"^{message}"):
        tt.kvcache_attention(**arguments | changes(arguments))
    assert torch.equal(bytes_of(arguments), before)


def test_left_padding_is_refused_on_caches_that_are_laid_out_differently():
    arguments = arguments_of(KvCacheCase(left_pads=(1, 0, 2)))
    arguments["v_cache"] = arguments["v_cache"].transpose(1, 2).contiguous().transpose(1, 2)
    with pytest.raises(tt.Unsupported, match=r"^cache_leftpad is given, and the caches have"):
        tt.kvcache_attention(**arguments)


@pytest.mark.parametrize("op", ["kvcache_attention", "quantized_kvcache_attention"])
def test_each_argument_reaches_the_field_of_its_name(op, monkeypatch):
    backend = SimpleNamespace(
        may_autocast=lambda: False,
        refuse_gradient=lambda *_: None,
        ops=SimpleNamespace(**{op: lambda *in_order: in_order}),
    )
    monkeypatch.setattr("truetile._ops.kvcache.is_quantized", lambda *_: "quantized" in op)
    monkeypatch.setitem(_dispatch._backends, str, backend)
    names = inspect.signature(tt.kvcache_attention).parameters
    passed = tt.kvcache_attention(**{name: name for name in names})
    assert passed == tuple(_core.FIELDS[op])


@pytest.mark.parametrize(("count", "keywords"), [(40, {}), (1, {"causal": True})])
def test_the_binding_refuses_too_many_arguments_and_a_mix_with_keywords(count, keywords):
    q = torch.zeros(1, 1, 1, 8)
    with pytest.raises(TypeError, match="takes keywords, or else"):
        _dispatch.backend_of("q", q).ops.kvcache_attention(*[q] * count, **keywords)


@pytest.mark.gpu
def test_scratch_comes_from_torch_once_and_goes_back():
    arguments = arguments_of(EVERYTHING, "cuda")
    out = tt.kvcache_attention(**arguments)
    before = torch.cuda.memory_stats()
    tt.kvcache_attention(**arguments, out=out)
    after = torch.cuda.memory_stats()
    for count in ("allocation.all.allocated", "allocation.all.freed"):
        assert after[count] == before[count] + 1
