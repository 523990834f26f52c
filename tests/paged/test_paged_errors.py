"""What paged_attention and append_kv refuse, and how they say so."""

import math
import re

import pytest
import torch

import truetile as tt
from serving import on_each_device
from support import check_refusal, run_python

FP8 = torch.float8_e4m3fn


def cache_arguments(device):
    k_cache, v_cache = (torch.ones(6, 4, 2, 32, dtype=torch.bfloat16, device=device) for _ in "kv")
    scales = {name: torch.ones(2, device=device) for name in ("k_scale", "v_scale")}
    return {"k_cache": k_cache, "v_cache": v_cache, **scales}


def attention_arguments(device):
    """A prefill of 4 queries on 9 keys and a decode on 5, in pages of 4."""
    q = torch.ones(5, 4, 32, dtype=torch.bfloat16, device=device)
    return cache_arguments(device) | {
        "q": q,
        "page_table": torch.tensor([[5, 0, 2], [1, 3, -1]], device=device),
        "kv_lens": torch.tensor([9, 5], device=device),
        "cu_seqlens_q": torch.tensor([0, 4, 5], device=device),
        "out": torch.zeros_like(q),
    }


def append_arguments(device):
    k, v = torch.zeros(2, 3, 2, 32, dtype=torch.bfloat16, device=device)
    slots = torch.tensor([0, -1, 23], device=device)
    return cache_arguments(device) | {"k": k, "v": v, "slots": slots}


def check_attention_refuses(device, message, spoil):
    arguments = attention_arguments(device)
    check_refusal(tt.paged_attention, arguments, message, spoil)
    assert (arguments["out"] == 0).all()


def check_append_refuses(device, message, spoil):
    arguments = append_arguments(device)
    check_refusal(tt.append_kv, arguments, message, spoil)
    assert all((arguments[name] == 1).all() for name in ("k_cache", "v_cache"))


# Each message starts with the name of the argument that is spoilt.
BAD_CACHES = {
    "k_cache has type ndarray; it must be a torch.Tensor": lambda x: x.cpu().float().numpy(),
    "k_cache has shape (24, 2, 32); (pages, page_size, kv_heads, head_dim)": (
        lambda x: x.flatten(0, 1)
    ),
    "v_cache has shape (5, 4, 2, 32); (pages, page_size, kv_heads, value_dim) = (6, 4, 2, 32)": (
        lambda x: x[:5]
    ),
    "k_cache has dtype float16; it must be bfloat16, like": lambda x: x.half(),
    "v_cache has dtype float8_e4m3fn; it must be bfloat16, like k_cache": lambda x: x.to(FP8),
    "k_cache has dtype torch.uint8; float16, bfloat16, float32 and float8_e4m3fn": (
        lambda x: x.byte()
    ),
    "v_cache has strides (256, 64, 1, 2); a cache is never copied": lambda x: x.mT.contiguous().mT,
    "k_scale is 0; a positive, finite": lambda _: 0,
    "k_scale is -0.5; a positive, finite": lambda _: -0.5,
    "v_scale is nan; a positive, finite": lambda _: math.nan,
    "v_scale is inf; a positive, finite": lambda _: math.inf,
    "k_scale is 1e-60; a positive, finite float32": lambda _: 1e-60,
    "k_scale is 1e+60; a positive, finite float32": lambda _: 1e60,
    "k_scale is [1.0]; a float, an array": lambda _: [1.0],
    "v_scale has shape (0,); one element, or (kv_heads,) = (2,)": lambda x: x[:0],
    "k_scale has dtype torch.float64": lambda x: x.double(),
}

BAD_ATTENTION = BAD_CACHES | {
    "q has shape (1, 5, 4, 32); (total_queries, heads, head_dim)": lambda q: q[None],
    "q has dtype torch.float8_e5m2": lambda q: q.to(torch.float8_e5m2),
    "q has 3 heads and k_cache has 2": lambda q: q[:, :3],
    "q has shape (268435456, 4, 32); at most 2^29": lambda q: q[:1].expand(2**28, 4, 32),
    "k_cache has shape (6, 4, 2, 16); (pages, page_size, kv_heads, head_dim) = (6, 4, 2, 32)": (
        lambda x: x[..., :16]
    ),
    "v_cache has head dim 20; multiples of 8": lambda x: x[..., :20],
    "page_table has shape (6,); (requests, max_pages)": lambda x: x.flatten(),
    "page_table has shape (1, 3); (requests, max_pages) = (2, 3)": lambda x: x[:1],
    "page_table has dtype torch.int16; int32 and int64": lambda x: x.short(),
    "kv_lens has shape (1,); (requests,) = (2,)": lambda x: x[:1],
    "kv_lens has type list": lambda x: x.tolist(),
    "cu_seqlens_q has 0 entries": lambda x: x[:0],
    "alibi_slopes has shape (3, 4); (heads,) or (requests, heads) = (2, 4)": (
        lambda _: torch.zeros(3, 4)
    ),
    "v_scale has shape (3, 2); (requests, kv_heads)": lambda x: x.expand(3, 2),
    "num_splits is 0; 1 to 1024": lambda _: 0,
    "num_splits is 1025; 1 to 1024": lambda _: 1025,
    "num_splits is 2.0; an integer or None": lambda _: 2.0,
    "out has shape (4, 4, 32); (total_queries, heads, value_dim) = (5, 4, 32)": lambda x: x[:4],
}

BAD_APPEND = BAD_CACHES | {
    "k has shape (1, 3, 2, 32); (tokens, kv_heads, head_dim)": lambda k: k[None],
    "k has shape (3, 1, 32); (tokens, kv_heads, head_dim) = (3, 2, 32)": lambda k: k[:, :1],
    "v has shape (2, 2, 32); (tokens, kv_heads, value_dim) = (3, 2, 32)": lambda v: v[:2],
    "v has dtype float16; it must be bfloat16, like k": lambda v: v.half(),
    "v has type NoneType": lambda _: None,
    "v_scale has shape (3, 2); one element, or (kv_heads,)": lambda x: x.expand(3, 2),
    "slots has shape (2,); (tokens,) = (3,)": lambda x: x[:2],
    "slots has dtype torch.float32; int32 and int64": lambda x: x.float(),
    "k_cache has shape (6, 4, 2, 32) and strides (0, 64, 32, 1)": lambda x: x[:1].expand_as(x),
}

BAD_SCALE_VALUES = {
    "k_scale[1] is 0; a positive, finite": [1.0, 0.0],
    "v_scale[0] is inf; a positive, finite": [math.inf, 1.0],
    "v_scale is nan; a positive, finite": math.nan,
}

BAD_REQUEST_VALUES = BAD_SCALE_VALUES | {
    "page_table[0, 2] is 6; a query needs that page": [[5, 0, 6], [1, 3, -1]],
    "page_table[1, 0] is -1; a query needs that page": [[5, 0, 2], [-1, 3, -1]],
    "page_table[1, 1] is 4294967299; a query": [[5, 0, 2], [1, 2**32 + 3, -1]],
    "kv_lens[1] is -1; 0 to 12 is accepted": [9, -1],
    "kv_lens[0] is 13; 0 to 12 is accepted": [13, 5],
    "kv_lens[1] is 4294967301; 0 to 12 is accepted": [9, 2**32 + 5],
    "cu_seqlens_q[2] is 3; 4 to 5 is accepted": [0, 4, 3],
    "cu_seqlens_q[2] is 6; 4 to 5 is accepted": [0, 4, 6],
}

BAD_APPEND_VALUES = BAD_SCALE_VALUES | {
    "slots[2] is 24; slots from 0 to below the cache's 24": [0, 1, 24],
    "slots[1] is -2; slots from 0": [0, -2, 1],
}


@on_each_device
@pytest.mark.parametrize("message", BAD_ATTENTION)
def test_paged_attention_names_a_bad_argument(device, message):
    check_attention_refuses(device, message, BAD_ATTENTION[message])


@on_each_device
@pytest.mark.parametrize("message", BAD_APPEND)
def test_append_kv_names_a_bad_argument(device, message):
    check_append_refuses(device, message, BAD_APPEND[message])


@pytest.mark.parametrize("message", BAD_REQUEST_VALUES)
def test_the_cpu_names_a_bad_entry_of_a_request(message):
    check_attention_refuses("cpu", message, lambda _: torch.tensor(BAD_REQUEST_VALUES[message]))


@pytest.mark.parametrize("message", BAD_APPEND_VALUES)
def test_the_cpu_names_a_bad_entry_before_it_appends_any_token(message):
    check_append_refuses("cpu", message, lambda _: torch.tensor(BAD_APPEND_VALUES[message]))


def test_only_pages_that_a_query_needs_are_checked():
    """The prefill's first query is at position 5, so a left bound of 2 reaches page 0."""
    arguments = attention_arguments("cpu")
    arguments["page_table"][0, 0] = 99
    assert (tt.paged_attention(**arguments, window=(1, 0)) == 1).all()
    with pytest.raises(tt.InvalidArgument, match=re.escape("page_table[0, 0] is 99")):
        tt.paged_attention(**arguments, window=(2, 0))
    no_prefill = torch.tensor([4, 4, 5])
    assert (tt.paged_attention(**arguments | {"cu_seqlens_q": no_prefill})[4] == 1).all()


@on_each_device
@pytest.mark.parametrize("cache", ["k_cache", "v_cache"])
def test_what_is_written_may_not_overlap_what_is_read(device, cache):
    arguments = attention_arguments(device)
    out = arguments[cache].view(-1, 4, 32)[-5:]
    check_refusal(
        tt.paged_attention, arguments, f"out overlaps the memory of {cache}", lambda _: out
    )
    arguments = append_arguments(device)
    with pytest.raises(tt.InvalidArgument, match=f"^{cache} overlaps the memory of v;"):
        tt.append_kv(**arguments | {"v": arguments[cache][5, 1:]})


@on_each_device
def test_caches_that_share_elements_are_read_but_not_written(device):
    arguments = attention_arguments(device)
    assert (tt.paged_attention(**arguments | {"v_cache": arguments["k_cache"]}) == 1).all()
    both = torch.ones(7, 4, 2, 48, dtype=torch.bfloat16, device=device)
    arguments = append_arguments(device) | {"k_cache": both[:6, ..., :32]}
    for v_cache in (both[:6, ..., :32], both[1:, ..., :32], both[:6, ..., 16:]):
        with pytest.raises(tt.InvalidArgument, match=r"^v_cache overlaps the memory of k_cache"):
            tt.append_kv(**arguments | {"v_cache": v_cache})


@on_each_device
@pytest.mark.parametrize(
    ("function", "arguments_on"),
    [(tt.paged_attention, attention_arguments), (tt.append_kv, append_arguments)],
)
def test_there_is_no_derivative(device, function, arguments_on):
    arguments = arguments_on(device)
    for name in (name for name, value in arguments.items() if value.is_floating_point()):
        learnt = arguments | {name: torch.nn.Parameter(arguments[name])}
        with pytest.raises(tt.Unsupported, match=f"{function.__name__} has no derivative"):
            function(**learnt)
        with torch.no_grad():
            function(**learnt)


def test_explain_describes_the_call_and_reads_no_index():
    arguments = attention_arguments("cpu") | {"kv_lens": torch.tensor([-1, -1])}
    plan = tt.explain(tt.paged_attention, **arguments, window=(7, None), softcap=30, num_splits=3)
    assert plan.target == "cpu"
    assert plan.problem == (
        "paged attention, bfloat16, 2 requests with 5 queries in all on up to 12 keys, heads 4/2, "
        "dims 32/32, bfloat16 pages of 4, causal, left bound 7, softcap 30, 3 splits"
    )
    with pytest.raises(tt.InvalidArgument, match=r"^num_splits is 0"):
        tt.explain("paged_attention", **arguments, num_splits=0)


@pytest.mark.gpu
def test_a_gpu_names_bad_entries_on_request():
    messages = run_python(
        """
        import torch, truetile as tt
        torch.set_default_device("cuda")
        k_cache, v_cache = torch.ones(2, 3, 16, 2, 64, dtype=torch.bfloat16)
        q = torch.ones(2, 1, 2, 64, dtype=torch.bfloat16)
        table, lengths = torch.tensor([[0, 1], [2, 3]]).T, torch.tensor([20, 16])
        slots, scales = torch.tensor([0, 48]), torch.tensor([1.0, -1.0])
        print(tt.paged_attention(q, k_cache, v_cache, table, lengths).mean().item())
        for call in (
            lambda: tt.paged_attention(q, k_cache, v_cache, table, lengths + 1),
            lambda: tt.paged_attention(q, k_cache, v_cache, table, lengths, v_scale=scales),
            lambda: tt.append_kv(q[:, 0], q[:, 0], k_cache, v_cache, slots),
        ):
            try:
                call()
            except tt.InvalidArgument as error:
                print(str(error).partition(";")[0])
        """,
        TRUETILE_CHECK_INDICES=1,
    ).splitlines()
    assert messages == ["1.0", "page_table[1, 1] is 3", "v_scale[1] is -1", "slots[1] is 48"]
