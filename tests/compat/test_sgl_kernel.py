"""The stand-in for SGLang's cutlass_mla_decode."""

import inspect
import math

import numpy as np
import pytest
import torch

import truetile as tt
from latent import FP8, check_results, reference, replayed, with_rows
from serving import on_each_device
from support import HALF_DTYPES, check_refusal
from truetile.compat.sgl_kernel import cutlass_mla_decode, cutlass_mla_get_workspace_size


def sglang_arguments(inputs):
    size = cutlass_mla_get_workspace_size(4096, len(inputs["kv_lens"]))
    return {
        "q_nope": inputs["q_nope"],
        "q_pe": inputs["q_pe"],
        "kv_c_and_k_pe_cache": inputs["kv_cache"],
        "seq_lens": inputs["kv_lens"],
        "page_table": inputs["page_table"],
        "workspace": torch.empty(size, dtype=torch.uint8, device=inputs["q_nope"].device),
        "sm_scale": inputs["scale"],
    }


def test_the_parameters_have_sglangs_names_and_order():
    names = list(sglang_arguments(with_rows("cpu", [1])))
    assert list(inspect.signature(cutlass_mla_decode).parameters) == [*names, "num_kv_splits"]
    sizes = {"max_seq_len": 128, "num_batches": 2, "sm_count": 132, "num_kv_splits": -1}
    assert list(inspect.signature(cutlass_mla_get_workspace_size).parameters) == list(sizes)
    assert cutlass_mla_get_workspace_size(**sizes) == 0


@on_each_device
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "page_size", "splits"), [(16, 128, 1), (128, 1, -1), (32, 16, 4), (130, 24, 1)]
)
def test_large_scores_meet_sglangs_tolerance(device, dtype, heads, page_size, splits):
    inputs = with_rows(device, [300, 2, 128], (heads,), page_size=page_size, dtype=dtype)
    inputs["q_nope"] = (100 * inputs["q_nope"]).transpose(0, 1).contiguous().transpose(0, 1)
    inputs["q_pe"] *= 100
    out = cutlass_mla_decode(*sglang_arguments(inputs).values(), splits)
    assert out.is_contiguous()
    assert out.dtype == dtype
    torch.testing.assert_close(out.double(), reference(inputs)[0][:, 0], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("given", "asked"), [((), None), ((1,), 1), ((-1,), None), ((2,), 2), ((np.int64(9),), 9)]
)
def test_a_given_number_of_splits_is_obeyed(monkeypatch, given, asked):
    monkeypatch.setattr(tt, "mla_decode", lambda *_, num_splits, scale: num_splits)
    assert cutlass_mla_decode(*sglang_arguments(with_rows("cpu", [1])).values(), *given) == asked


BAD_ARGUMENTS = {
    "q_nope has type ndarray; a torch.Tensor": lambda q: q.cpu().float().numpy(),
    "q_nope has shape (2, 1, 16, 512); (batch, heads, 512)": lambda q: q[:, None],
    "q_pe has shape (2, 8, 64)": lambda q: q[:, :8],
    "kv_c_and_k_pe_cache has shape (5, 16, 512); (pages, page_size, 576)": lambda x: x[..., :512],
    "kv_c_and_k_pe_cache has dtype torch.float8_e4m3fn; it must be torch.bfloat16, like q_nope": (
        lambda x: x.to(FP8)
    ),
    "kv_c_and_k_pe_cache has strides (9216, 1, 16)": lambda x: x.mT.contiguous().mT,
    "seq_lens has shape (1,)": lambda x: x[:1],
    "page_table has dtype torch.float32": lambda x: x.float(),
    "workspace has type float; a torch.Tensor": lambda _: 0.1,
    "sm_scale is inf": lambda _: math.inf,
    "num_kv_splits is 0; -1 and 1 to 1024": lambda _: 0,
    "num_kv_splits is 1025; -1 and 1 to 1024": lambda _: 1025,
    "num_kv_splits is None; -1 and 1 to 1024": lambda _: None,
}


@on_each_device
@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_a_bad_argument_is_named_as_sglang_names_it(device, message):
    arguments = sglang_arguments(with_rows(device, [20, 3]))
    check_refusal(cutlass_mla_decode, arguments, message, BAD_ARGUMENTS[message])


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_seq_len", 0), ("num_batches", 2.0), ("sm_count", -1), ("num_kv_splits", -2)],
)
def test_a_bad_size_is_named(name, value):
    sizes = {"max_seq_len": 128, "num_batches": 2}
    check_refusal(cutlass_mla_get_workspace_size, sizes, f"{name} is {value};", lambda _: value)


def test_a_wanted_gradient_is_refused():
    arguments = sglang_arguments(with_rows("cpu", [20]))
    arguments["q_pe"].requires_grad_()
    with pytest.raises(tt.Unsupported, match="cutlass_mla_decode has no derivative"):
        cutlass_mla_decode(**arguments)


@pytest.mark.gpu
def test_a_graph_replays_on_other_lengths():
    inputs = with_rows("cuda", [3000, 0, 77])
    arguments = sglang_arguments(inputs)
    check_results(inputs, replayed(lambda: cutlass_mla_decode(**arguments), inputs["kv_lens"]))
