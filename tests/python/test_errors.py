import math
import re

import numpy as np
import pytest
import torch

import truetile as tt
from support import check_attention, random_qkv, run_python
from truetile._machine import why_no_gpu

# The message, and how to spoil the arguments q (2, 150, 4, 64), k and v (2, 210, 2, 64).
BAD_ARGUMENTS = {
    "q has type list; a torch.Tensor or a numpy.ndarray": lambda q, k, v: {"q": [1.0]},
    "k has type ndarray; it must be a torch.Tensor": lambda q, k, v: {"k": np.zeros(k.shape)},
    "v has type NoneType": lambda q, k, v: {"v": None},
    "q has shape (150, 4, 64); (batch, queries, heads, head_dim)": lambda q, k, v: {"q": q[0]},
    "v has 9 axes": lambda q, k, v: {"v": v[(None,) * 5]},
    "q has dtype torch.float64; float16, bfloat16 and": lambda q, k, v: {"q": q.double()},
    "k has dtype torch.float8_e4m3fn": lambda q, k, v: {"k": k.to(torch.float8_e4m3fn)},
    "v has dtype float16; it must be bfloat16": lambda q, k, v: {"v": v.half()},
    "k exposes no memory": lambda q, k, v: {"k": k.to("meta")},
    "v exposes no memory": lambda q, k, v: {"v": v.to_sparse()},
    "q is a lazily negated view": lambda q, k, v: {"q": torch._neg_view(q)},
    "q has 3 heads and k has 2; q's must be": lambda q, k, v: {"q": q[:, :, :3]},
    "q has 4 heads and k has 0": lambda q, k, v: {"k": k[:, :, :0], "v": v[:, :, :0]},
    "q has head dim 60; multiples of 8": lambda q, k, v: {"q": q[..., :60], "k": k[..., :60]},
    "v has head dim 320; multiples of 8 from 8 to 256": lambda q, k, v: {"v": v.tile(5)},
    "k has shape (1, 210, 2, 64); (batch, keys, kv_heads, head_dim) = (2, 210, 2, 64)": (
        lambda q, k, v: {"k": k[:1]}
    ),
    "v has shape (2, 9, 2, 64)": lambda q, k, v: {"v": v[:, :9]},
    "q has length 1073741824; 0 to 2^29": lambda q, k, v: {"q": q[:, :1].expand(2, 2**30, 4, 64)},
    "window is (-2, 0); each bound must be 0 or more": lambda q, k, v: {"window": (-2, 0)},
    "window is 128; a pair": lambda q, k, v: {"window": 128},
    "window is None; a pair": lambda q, k, v: {"window": None},
    "window is (1.5, 0); a pair": lambda q, k, v: {"window": (1.5, 0)},
    "causal is 'no'; True and False": lambda q, k, v: {"causal": "no"},
    "return_lse is None": lambda q, k, v: {"return_lse": None},
    "scale is nan; a number between": lambda q, k, v: {"scale": math.nan},
    "scale is tensor(0.1000); a float": lambda q, k, v: {"scale": torch.tensor(0.1)},
    "softcap is -1; a number between": lambda q, k, v: {"softcap": -1},
    "softcap is inf": lambda q, k, v: {"softcap": math.inf},
    "sinks has shape (2,); (heads,) = (4,)": lambda q, k, v: {"sinks": q.new_zeros(2)},
    "alibi_slopes has shape (1, 4); (heads,) or (batch, heads) = (2, 4)": (
        lambda q, k, v: {"alibi_slopes": q.new_zeros(1, 4)}
    ),
    "out has shape (2, 210, 2, 64)": lambda q, k, v: {"out": v.clone()},
    "out has dtype float32; it must be bfloat16": lambda q, k, v: {"out": q.float()},
    "out overlaps the memory of q": lambda q, k, v: {"out": q},
    "out has shape (2, 150, 4, 64) and strides (0, 256, 64, 1)": (
        lambda q, k, v: {"out": q[:1].clone().expand_as(q)}
    ),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_are_named_and_harm_nothing(device, message):
    q, k, v = random_qkv(device)
    out = torch.zeros_like(q)
    arguments = {"q": q, "k": k, "v": v, "out": out} | BAD_ARGUMENTS[message](q, k, v)
    with pytest.raises(tt.InvalidArgument, match="^" + re.escape(message)):
        tt.attention(**arguments)
    assert (out == 0).all()
    check_attention(q, k, v)


def test_bad_numpy_arguments():
    q = np.ones((1, 4, 1, 8), np.float32)
    frozen = q.copy()
    frozen.flags.writeable = False
    misaligned = np.zeros(q.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(q.shape)
    record_field = np.zeros(q.shape, [("x", "f4"), ("y", "u1")])["x"]
    for message, arguments in {
        "out is read-only": {"out": frozen},
        "k has dtype >f4": {"k": q.astype(">f4")},
        "k has dtype float64": {"k": q.astype(float)},
        "k has address 0x": {"k": misaligned},
        "k has byte strides": {"k": record_field},
    }.items():
        with pytest.raises(tt.InvalidArgument, match=f"^{message}"):
            tt.attention(**{"q": q, "k": q, "v": q} | arguments)


def test_numpy_scalars_are_numbers():
    qkv = random_qkv("cpu")
    assert torch.equal(
        tt.attention(*qkv, causal=np.True_, window=[np.int32(9), None], scale=np.float32(0.5)),
        tt.attention(*qkv, causal=True, window=(9, None), scale=0.5),
    )


def test_errors_are_also_the_builtin_kinds():
    assert {tt.Error, ValueError} <= set(tt.InvalidArgument.__mro__)
    assert {tt.Error, NotImplementedError} <= set(tt.Unsupported.__mro__)


def test_gradients_are_refused_rather_than_dropped():
    q, k, v = random_qkv("cpu")
    with pytest.raises(tt.Unsupported, match=r"^alibi_slopes requires grad"):
        tt.attention(q, k, v, alibi_slopes=torch.ones(4, requires_grad=True))
    with pytest.raises(tt.InvalidArgument, match=r"^out is given, and out requires grad"):
        tt.attention(q, k, v, out=q.clone().requires_grad_())
    with pytest.raises(tt.InvalidArgument, match=r"^out is given, and v requires grad"):
        tt.attention(q, k, v.requires_grad_(), out=q.clone())


@pytest.mark.gpu
def test_what_only_a_gpu_refuses():
    q, k, v = random_qkv("cuda")
    with pytest.raises(tt.InvalidArgument, match=r"^k is on cpu; it must be on cuda:0"):
        tt.attention(q, k.cpu(), v)
    with pytest.raises(tt.InvalidArgument, match=r"^sinks is on cpu"):
        tt.attention(q, k, v, sinks=torch.zeros(4))
    with pytest.raises(tt.Unsupported, match=r"^q has dtype float32; on a GPU"):
        tt.attention(q.float(), k.float(), v.float())
    with tt.config(kernels="portable"), pytest.raises(tt.Unsupported, match="no portable kernels"):
        tt.attention(q, k, v)
    check_attention(q, k, v)


ASK = """
    import truetile as tt
    try:
        tt._core.{}()
    except tt.Unsupported as error:
        print(error)
"""


def test_missing_compiler():
    message = run_python(ASK.format("compiler"), TRUETILE_NVRTC="/missing/libnvrtc.so")
    assert message.startswith("TRUETILE_NVRTC is '/missing/libnvrtc.so', which does not load")


def test_missing_gpu():
    message = run_python(ASK.format("gpus"), CUDA_VISIBLE_DEVICES="")
    expected = "driver offers no GPU" if why_no_gpu() is None else "NVIDIA driver"
    assert expected in message
    assert message.endswith("or keep tensors on the CPU")
