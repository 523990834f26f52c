"""What mla_decode refuses, and how it says so."""

import math

import pytest
import torch

import truetile as tt
from latent import FP8
from serving import on_each_device
from support import check_refusal, inside, run_python


def arguments_on(device):
    """Decodes on 9 and 5 keys, in pages of 4."""
    ones = {"dtype": torch.bfloat16, "device": device}
    return {
        "q_nope": torch.ones(2, 3, 512, **ones),
        "q_pe": torch.ones(2, 3, 64, **ones),
        "kv_cache": torch.ones(6, 4, 576, **ones),
        "page_table": torch.tensor([[5, 0, 2], [1, 3, -1]], device=device),
        "kv_lens": torch.tensor([9, 5], device=device),
        "scale": 0.1,
        "kv_scale": torch.ones(1, device=device),
        "out": torch.zeros(2, 3, 512, **ones),
    }


def check_refuses(device, message, spoil):
    arguments = arguments_on(device)
    check_refusal(tt.mla_decode, arguments, message, spoil)
    assert (arguments["out"] == 0).all()


# Each message starts with the name of the argument that is spoilt.
BAD_ARGUMENTS = {
    "q_nope has type list; a torch.Tensor or a numpy.ndarray": lambda q: q.tolist(),
    "q_nope has shape (3, 512); (requests, heads, 512) or (requests, queries, heads, 512)": (
        lambda q: q[0]
    ),
    "q_nope has shape (2, 3, 128); (requests, heads, 512) = (2, 3, 512)": lambda q: q[..., :128],
    "q_nope has dtype torch.float8_e4m3fn": lambda q: q.to(FP8),
    "q_pe has type NoneType": lambda _: None,
    "q_pe has shape (2, 1, 3, 64); (requests, heads, 64)": lambda q: q[:, None],
    "q_pe has shape (2, 1, 64); (requests, heads, 64) = (2, 3, 64)": lambda q: q[:, :1],
    "q_pe has shape (2, 3, 32); (requests, heads, 64) = (2, 3, 64)": lambda q: q[..., :32],
    "q_pe has dtype float16; it must be bfloat16, like q_nope": lambda q: q.half(),
    "kv_cache has type ndarray; it must be a torch.Tensor": lambda x: x.cpu().float().numpy(),
    "kv_cache has shape (6, 4, 1, 576); (pages, page_size, 576)": lambda x: x[:, :, None],
    "kv_cache has shape (6, 4, 512); (pages, page_size, 576) = (6, 4, 576)": lambda x: x[..., :512],
    "kv_cache has page size 0; 1 to 2^29": lambda x: x[:, :0],
    "kv_cache has 2147483648 pages": lambda x: x[:1].expand(2**31, 4, 576),
    "kv_cache has dtype float16; it must be bfloat16, like q_nope, or float8_e4m3fn": (
        lambda x: x.half()
    ),
    "kv_cache has dtype torch.uint8": lambda x: x.byte(),
    "kv_cache has strides (2304, 1, 4); a cache is never copied": lambda x: x.mT.contiguous().mT,
    "page_table has shape (6,); (requests, max_pages)": lambda x: x.flatten(),
    "page_table has shape (1, 3); (requests, max_pages) = (2, 3)": lambda x: x[:1],
    "page_table has dtype torch.int16; int32 and int64": lambda x: x.short(),
    "kv_lens has shape (1,); (requests,) = (2,)": lambda x: x[:1],
    "kv_lens has type int": lambda _: 5,
    "scale is not given; a number is required": lambda _: None,
    "scale is nan; a number between -1e18 and 1e18": lambda _: math.nan,
    "scale is 1e+60; a number between -1e18 and 1e18": lambda _: 1e60,
    "scale is '0.1'; a float is accepted": str,
    "kv_scale is 0; a positive, finite": lambda _: 0,
    "kv_scale is 1e+60; a positive, finite float32": lambda _: 1e60,
    "kv_scale has shape (2,); one element is accepted": lambda x: x.expand(2),
    "kv_scale has dtype torch.float64": lambda x: x.double(),
    "num_splits is -1; 1 to 1024": lambda _: -1,
    "num_splits is 1025; 1 to 1024": lambda _: 1025,
    "return_lse is 'yes'; True and False": lambda _: "yes",
    "out has shape (2, 1, 3, 512); (requests, heads, 512)": lambda x: x[:, None],
    "out has shape (1, 3, 512); (requests, heads, 512) = (2, 3, 512)": lambda x: x[:1],
    "out has dtype float32; it must be bfloat16, like q_nope": lambda x: x.float(),
    "out has shape (2, 3, 512) and strides (0, 512, 1)": lambda x: x[:1].expand_as(x),
}

BAD_VALUES = {
    "page_table[0, 2] is 6; a query needs that page": [[5, 0, 6], [1, 3, -1]],
    "page_table[1, 0] is -1; a query needs that page": [[5, 0, 2], [-1, 3, -1]],
    "kv_lens[1] is -1; 0 to 12 is accepted": [9, -1],
    "kv_lens[0] is 13; 0 to 12 is accepted": [13, 5],
    "kv_lens[1] is 4294967301; 0 to 12 is accepted": [9, 2**32 + 5],
    "kv_scale is -1; a positive, finite": [-1.0],
    "kv_scale is nan; a positive, finite": math.nan,
}

BAD_ON_A_GPU = {
    "q_pe is on cpu; it must be on cuda": lambda x: x.cpu(),
    "kv_cache is on cpu; it must be on cuda": lambda x: x.cpu(),
    "kv_lens is on cpu; it must be on cuda": lambda x: x.cpu(),
    "kv_scale is on cpu; it must be on cuda": lambda x: x.cpu(),
    "out is on cpu; it must be on cuda": lambda x: x.cpu(),
    "kv_cache has strides (2320, 580, 1); a cache is never copied": (
        lambda x: inside(x, (6, 4, 580), (..., slice(576)))
    ),
}


@on_each_device
@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_a_bad_argument_is_named(device, message):
    check_refuses(device, message, BAD_ARGUMENTS[message])


@pytest.mark.parametrize("message", BAD_VALUES)
def test_the_cpu_names_a_bad_entry(message):
    check_refuses("cpu", message, lambda _: torch.tensor(BAD_VALUES[message]))


@pytest.mark.gpu
@pytest.mark.parametrize("message", BAD_ON_A_GPU)
def test_a_gpu_names_what_it_cannot_read(message):
    check_refuses("cuda", message, BAD_ON_A_GPU[message])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ((2, 0), "q_nope has 0 heads; 1 to"),
        ((0, 2**30, 1), "q_nope has 1073741824 queries; 0 to"),
        ((2, 2**15, 2**14), r"q_nope has shape \(2, 32768, 16384, 512\); at most 2\^29"),
    ],
)
def test_too_few_or_too_many_rows(rows, message):
    arguments = arguments_on("cpu")
    queries = {name: arguments[name][0, 0].expand(*rows, -1) for name in ("q_nope", "q_pe")}
    with pytest.raises(tt.InvalidArgument, match="^" + message):
        tt.mla_decode(**arguments | queries | {"out": None})


@on_each_device
@pytest.mark.parametrize(
    "name", ["q_nope", "q_pe", "kv_cache", "page_table", "kv_lens", "kv_scale"]
)
def test_out_may_not_overlap_what_is_read(device, name):
    arguments = arguments_on(device)
    read = arguments[name]
    memory = arguments["kv_cache"].flatten().clone()
    arguments[name] = memory.view(read.dtype)[: read.numel()].view(read.shape).copy_(read)
    out = memory[: 2 * 3 * 512].view(2, 3, 512)
    check_refusal(tt.mla_decode, arguments, f"out overlaps the memory of {name};", lambda _: out)


@on_each_device
@pytest.mark.parametrize("name", ["q_nope", "q_pe", "kv_cache", "kv_scale", "out"])
def test_there_is_no_derivative(device, name):
    arguments = arguments_on(device)
    arguments[name] = torch.nn.Parameter(arguments[name])
    with pytest.raises(tt.Unsupported, match="mla_decode has no derivative"):
        tt.mla_decode(**arguments)
    with torch.no_grad():
        assert (tt.mla_decode(**arguments) == 1).all()


def test_explain_describes_the_call_and_reads_no_index():
    arguments = arguments_on("cpu") | {"kv_lens": torch.tensor([-1, -1])}
    arguments["kv_cache"] = arguments["kv_cache"].to(FP8)
    plan = tt.explain(tt.mla_decode, **arguments, num_splits=3)
    assert plan.target == "cpu"
    assert plan.problem == (
        "MLA decode, bfloat16, 2 requests with 1 queries each on up to 12 keys, 3 heads, "
        "float8_e4m3fn pages of 4, 3 splits"
    )
    with pytest.raises(tt.InvalidArgument, match=r"^num_splits is 0"):
        tt.explain("mla_decode", **arguments, num_splits=0)


@pytest.mark.gpu
def test_a_gpu_names_bad_entries_on_request():
    messages = run_python(
        """
        import torch, truetile as tt
        torch.set_default_device("cuda")
        cache = torch.ones(3, 16, 576, dtype=torch.bfloat16)
        q = torch.ones(2, 16, 576, dtype=torch.bfloat16).split([512, 64], -1)
        table, lengths = torch.tensor([[0, 2], [1, 3]]), torch.tensor([20, 16])
        for more, kv_scale in ((0, 1.0), (1, 1.0), (13, 1.0), (0, torch.zeros(1))):
            try:
                out = tt.mla_decode(*q, cache, table, lengths + more, scale=0, kv_scale=kv_scale)
                print(out.mean().item())
            except tt.InvalidArgument as error:
                print(str(error).partition(";")[0])
        """,
        TRUETILE_CHECK_INDICES=1,
    ).splitlines()
    assert messages == ["1.0", "page_table[1, 1] is 3", "kv_lens[0] is 33", "kv_scale is 0"]
