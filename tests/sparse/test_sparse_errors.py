"""sparse_attention and append_latent name the argument that they refuse."""

import pytest
import torch

import truetile as tt
from lists import sparse_problem
from serving import on_each_device
from support import check_refusal, run_python
from truetile.testing.sparse import V4, V32

PLAIN = {
    "q has type list": lambda q: [q],
    "q has shape (1, 5, 16, 576)": lambda q: q[None],
    "q has dim 128": lambda q: q[..., :128],
    "q has 0 heads": lambda q: q[:, :0],
    "q has dtype": lambda q: q.double(),
    "kv_cache has shape (11, 64, 1, 576)": lambda cache: cache[:, :, None],
    "kv_cache has dtype float16": lambda cache: cache.half(),
    "kv_cache has dtype uint8; such a cache needs a cache_format": lambda x: x.view(torch.uint8),
    "kv_cache has shape (11, 64, 512)": lambda cache: cache[..., :512],
    "kv_cache has strides": lambda cache: cache.mT.contiguous().mT,
    "indices has type NoneType": lambda _: None,
    "indices has shape (5, 1, 200)": lambda indices: indices[:, None],
    "indices has shape (4, 200)": lambda indices: indices[:4],
    "indices has dtype": lambda indices: indices.float(),
    "index_lens has shape (4,)": lambda lens: lens[:4],
    "index_lens has dtype": lambda lens: lens.float(),
    "sinks has shape (15,)": lambda sinks: sinks[:15],
    "scale is": lambda _: None,
    "scale is nan": lambda _: float("nan"),
    "num_splits is 0": lambda _: 0,
    "num_splits is 1025": lambda _: 1025,
    "out has shape (5, 16, 576)": lambda out: out.new_empty(5, 16, 576),
    "out has dtype": lambda out: out.half(),
}
IN_FP8 = {
    "cache_format is 'v5'": lambda _: "v5",
    "cache_format ": lambda _: 4,
    "q has dim 576; with a cache in the format 'deepseek_v4'": lambda q: q.new_zeros(5, 16, 576),
    "q has dtype float16": lambda q: q.half(),
    "kv_cache has dtype bfloat16; with a cache_format": lambda cache: cache.bfloat16(),
    "kv_cache has shape (11, 64, 576)": lambda cache: cache[..., :576],
    "kv_cache has strides": lambda cache: cache[:, ::2],
    "kv_cache has address": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape),
}
APPENDING = {
    "kv has shape (3, 1, 576)": lambda kv: kv[:, None],
    "kv has dim 570": lambda kv: kv[:, :570],
    "kv has dim 512; with a cache in the format 'deepseek_v3.2'": lambda kv: kv[:, :512],
    "kv has dtype": lambda kv: kv.double(),
    "kv_cache has shape (2, 4, 584)": lambda cache: cache[..., :584],
    "kv_cache has shape (2, 4, 656) and strides": lambda cache: cache[:1].expand(2, -1, -1),
    "slots has shape (2,)": lambda slots: slots[:2],
    "slots has dtype": lambda slots: slots.float(),
    "cache_format is 'fp8'": lambda _: "fp8",
}


def appending(device):
    return {
        "kv": torch.zeros(3, 576, device=device),
        "kv_cache": torch.zeros(2, 4, 656, dtype=torch.uint8, device=device),
        "slots": torch.arange(3, device=device),
        "cache_format": V32,
    }


@on_each_device
@pytest.mark.parametrize("message", PLAIN)
def test_a_bad_argument(device, message):
    problem = sparse_problem(device, lens=True, sinks=True)
    problem["out"] = problem["q"].new_empty(5, 16, 512)
    check_refusal(tt.sparse_attention, problem, message, PLAIN[message])


@on_each_device
@pytest.mark.parametrize("message", IN_FP8)
def test_a_bad_argument_beside_an_fp8_cache(device, message):
    problem = sparse_problem(device, dim=512, cache_format=V4)
    check_refusal(tt.sparse_attention, problem, message, IN_FP8[message])


@on_each_device
@pytest.mark.parametrize("message", APPENDING)
def test_a_bad_argument_of_append_latent(device, message):
    check_refusal(tt.append_latent, appending(device), message, APPENDING[message])


def test_out_may_not_overlap_an_input():
    problem = sparse_problem("cpu", dim=512)
    check_refusal(tt.sparse_attention, problem, "out overlaps", lambda _: problem["q"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kv_cache", "indices", "index_lens", "sinks"])
def test_an_argument_on_another_device(name):
    problem = sparse_problem("cuda", lens=True, sinks=True)
    check_refusal(tt.sparse_attention, problem, f"{name} is on cpu", lambda x: x.cpu())


@on_each_device
def test_bad_entries_are_named_on_request(device):
    code = f"""
        import torch, truetile as tt
        torch.set_default_device("{device}")
        q, cache = torch.ones(2, 4, 512).half(), torch.ones(2, 16, 512).half()
        keys, bad = torch.zeros(2, 16, 20).byte(), torch.tensor([1, 32])
        indexed = torch.zeros(2, 4, 16).byte(), torch.ones(2, 4), keys
        for call in (
            lambda: tt.append_latent(q[:, 0], cache, bad),
            lambda: tt.sparse_attention(q, cache, 0 * bad[:, None], scale=1, index_lens=bad),
            lambda: tt.select_keys(*indexed, bad[:, None], top_k=4),
            lambda: tt.select_keys(*indexed, kv_lens=bad, top_k=4),
            lambda: tt.select_keys(*indexed, ends=bad, top_k=4),
        ):
            try:
                call()
            except tt.InvalidArgument as error:
                print(str(error).partition(" is 32")[0])
    """
    names = run_python(code, TRUETILE_CHECK_INDICES=1).splitlines()
    assert names == ["slots[1]", "index_lens[1]", "page_table[1, 0]", "kv_lens[1]", "ends[1]"]


@pytest.mark.parametrize("name", ["q", "kv_cache", "sinks"])
def test_it_says_that_it_has_no_derivative(name):
    problem = sparse_problem("cpu", sinks=True)
    problem[name].requires_grad_()
    with pytest.raises(tt.Unsupported, match="sparse_attention has no derivative"):
        tt.sparse_attention(**problem)
    with torch.no_grad():
        assert not tt.sparse_attention(**problem).requires_grad


def test_append_latent_has_no_derivative():
    arguments = appending("cpu")
    with pytest.raises(tt.Unsupported, match="append_latent has no derivative"):
        tt.append_latent(**arguments | {"kv": arguments["kv"].requires_grad_()})


@pytest.mark.parametrize("name", ["sparse_attention_with_maxima", "score_keys"])
def test_explain_knows_only_public_functions(name):
    with pytest.raises(tt.InvalidArgument, match=f"^op is '{name}'.*'sparse_attention'"):
        tt.explain(name)
