import math
import re

import numpy as np
import pytest
import torch

import truetile as tt
from support import check_attention, check_refusal, random_qkv, run_python
from truetile._ops.attention import attention_backward
from truetile.testing.machine import why_no_gpu

# The message, and how to spoil the arguments q (2, 150, 4, 64), k and v (2, 210, 2, 64).
BAD_ARGUMENTS = {
    "q has type list; a torch.Tensor or a numpy.ndarray": lambda q, k, v: {"q": [1.0]},
    "k has type ndarray; it must be a torch.Tensor": lambda q, k, v: {"k": np.zeros(k.shape)},
    "v has type NoneType": lambda q, k, v: {"v": None},
    "q has shape (150, 4, 64); (batch, queries, heads, head_dim)": lambda q, k, v: {"q": q[0]},
    "v has 9 axes": lambda q, k, v: {"v": v[(None,) * 5]},
    "q has dtype torch.float64; float16, bfloat16 and": lambda q, k, v: {"q": q.double()},
    "k has dtype torch.float8_e4m3fn": lambda q, k, v: {"k": k.to(torch.float8_e4m3fn)},
    "q has dtype torch.int32; float16, bfloat16 and": lambda q, k, v: {"q": q.int()},
    "sinks has dtype torch.int64; float16": lambda q, k, v: {"sinks": q.new_zeros(4).long()},
    "deterministic is 'yes'; True and False": lambda q, k, v: {"deterministic": "yes"},
    "v has dtype float16; it must be bfloat16": lambda q, k, v: {"v": v.half()},
    "k exposes no memory": lambda q, k, v: {"k": k.to("meta")},
    "v exposes no memory": lambda q, k, v: {"v": v.to_sparse()},
    "q has 3 heads and k has 2; q's must be": lambda q, k, v: {"q": q[:, :, :3]},
    "q has 4 heads and k has 0": lambda q, k, v: {"k": k[:, :, :0], "v": v[:, :, :0]},
    "q has head dim 60; multiples of 8": lambda q, k, v: {"q": q[..., :60], "k": k[..., :60]},
    "v has head dim 576; multiples of 8 from 8 to 512": lambda q, k, v: {"v": v.tile(9)},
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
    "scale is tensor([1., 1.]); a float": lambda q, k, v: {"scale": torch.ones(2)},
    "softcap is -1; a number between": lambda q, k, v: {"softcap": -1},
    "softcap is inf": lambda q, k, v: {"softcap": math.inf},
    "sinks has shape (2,); (heads,) = (4,)": lambda q, k, v: {"sinks": q.new_zeros(2)},
    "alibi_slopes has shape (1, 4); (heads,) or (batch, heads) = (2, 4)": (
        lambda q, k, v: {"alibi_slopes": q.new_zeros(1, 4)}
    ),
    "out has shape (2, 210, 2, 64)": lambda q, k, v: {"out": v.clone()},
    "out has dtype float16; it must be bfloat16": lambda q, k, v: {"out": q.half()},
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


def packed_arguments(device):
    q, k, v = (tensor[0] for tensor in random_qkv(device))
    cu_seqlens_q, cu_seqlens_k = torch.tensor([[0, 50, 150], [0, 9, 210]], device=device)
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}


BAD_PACKED_ARGUMENTS = {
    "q has shape (1, 150, 4, 64); (total_queries, heads, head_dim)": lambda q: q[None],
    "v has shape (9, 2, 64); (total_keys, kv_heads, value_dim) = (210, 2, 64)": lambda v: v[:9],
    "cu_seqlens_q has type list; it must be a torch.Tensor": lambda x: x.tolist(),
    "cu_seqlens_k has type NoneType": lambda x: None,
    "cu_seqlens_q has dtype torch.float32; int32 and int64": lambda x: x.float(),
    "cu_seqlens_k has dtype torch.int16; int32 and int64": lambda x: x.short(),
    "cu_seqlens_q has shape (1, 3); (sequences + 1,)": lambda x: x[None],
    "cu_seqlens_q has 0 entries; 1 to 2^29 + 1": lambda x: x[:0],
    "cu_seqlens_q has 1073741824 entries": lambda x: x[:1].expand(2**30),
    "cu_seqlens_k has shape (2,); (sequences + 1,) = (3,)": lambda x: x[:2],
    "max_seqlen_q is -1; 0 or more": lambda _: -1,
    "max_seqlen_k is 2.0; an integer or None": lambda _: 2.0,
    "max_seqlen_k is tensor(9.); an integer or None": lambda _: torch.tensor(9.0),
    "alibi_slopes has shape (1, 4); (heads,) or (sequences, heads) = (2, 4)": (
        lambda _: torch.zeros(1, 4)
    ),
    "out has shape (1, 150, 4, 64); (total_queries, heads, value_dim)": lambda out: out[None],
}

BAD_OFFSETS = {
    "cu_seqlens_q[0] is -1; 0 to 150 is accepted": [-1, 50, 150],
    "cu_seqlens_q[2] is 49; 50 to 150 is accepted": [0, 50, 49],
    "cu_seqlens_k[2] is 211; 9 to 210 is accepted": [0, 9, 211],
    "cu_seqlens_k[1] is 4294967305; 0 to 210 is accepted": [0, 2**32 + 9, 210],
}


@pytest.mark.parametrize("message", BAD_PACKED_ARGUMENTS)
def test_bad_packed_arguments(device, message):
    arguments = packed_arguments(device)
    arguments["out"] = torch.zeros_like(arguments["q"])
    check_refusal(tt.varlen_attention, arguments, message, BAD_PACKED_ARGUMENTS[message])


@pytest.mark.parametrize("message", BAD_OFFSETS)
def test_the_cpu_names_bad_offsets_and_writes_nothing(message):
    arguments = packed_arguments("cpu")
    out = arguments["out"] = torch.ones_like(arguments["q"])
    check_refusal(
        tt.varlen_attention, arguments, message, lambda _: torch.tensor(BAD_OFFSETS[message])
    )
    assert (out == 1).all()


@pytest.mark.gpu
def test_a_gpu_names_bad_offsets_on_request_but_not_in_a_graph():
    messages = run_python(
        """
        import torch, truetile as tt
        q = torch.zeros(8, 1, 64, dtype=torch.bfloat16, device="cuda")
        good, bad = torch.tensor([[0, 0], [5, 5], [8, 4]], device="cuda").T
        print(tt.varlen_attention(q, q, q, good, good).sum().item())
        try:
            tt.varlen_attention(q, q, q, good, bad)
        except tt.InvalidArgument as error:
            print(error)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            q.add_(1)
            try:
                tt.varlen_attention(q, q, q, good, good)
            except tt.Unsupported as error:
                print(error)
        """,
        TRUETILE_CHECK_INDICES=1,
    ).splitlines()
    assert messages[0] == "0.0"
    assert messages[1].startswith("cu_seqlens_k[2] is 4; 5 to 8 is accepted")
    assert messages[2].startswith("TRUETILE_CHECK_INDICES is set")


def test_a_bad_value_of_check_indices():
    message = run_python(
        """
        import numpy, truetile as tt
        try:
            tt.attention(*numpy.ones((3, 1, 1, 1, 8), "float32"))
        except tt.InvalidArgument as error:
            print(error)
        """,
        TRUETILE_CHECK_INDICES="yes",
    )
    assert message == "TRUETILE_CHECK_INDICES is 'yes'; '0' and '1' are accepted"


BAD_BACKWARD_ARGUMENTS = {
    "out has dtype float16; it must be bfloat16": lambda out: out.half(),
    "dout has shape (2, 9, 4, 64); (batch, queries, heads, value_dim)": lambda dout: dout[:, :9],
    "lse has strides (600, 1, 4); only a contiguous": lambda lse: lse.mT.contiguous().mT,
    "dlse has dtype float16; float32 is accepted": lambda dlse: dlse.half(),
    "dlse has shape (4, 150); (batch, heads, queries)": lambda dlse: dlse[0],
}


@pytest.mark.parametrize("message", BAD_BACKWARD_ARGUMENTS)
def test_bad_backward_arguments(device, message):
    q, k, v = random_qkv(device)
    out, lse = tt.attention(q, k, v, return_lse=True)
    arguments = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": out, "dlse": lse}
    check_refusal(attention_backward, arguments, message, BAD_BACKWARD_ARGUMENTS[message])


BAD_MERGE_ARGUMENTS = {
    "outs has type Tensor; a list or tuple": torch.stack,
    "outs has 0 parts; 1 or more": lambda outs: [],
    "lses has 1 parts; it must have 2, like outs": lambda lses: lses[:1],
    "outs[0] has type float; a torch.Tensor or": lambda outs: [1.0, outs[1]],
    "lses[1] has type NoneType; it must be a torch.Tensor": lambda lses: [lses[0], None],
    "outs[0] has shape (3, 8); (batch, queries, heads, value_dim) or (total_queries,": (
        lambda outs: [out[0] for out in outs]
    ),
    "outs[0] has value dim 0; 1 to 2^29": lambda outs: [out[..., :0] for out in outs],
    "outs[1] has shape (4, 3, 8); (total_queries, heads, value_dim) = (5, 3, 8)": (
        lambda outs: [outs[0], outs[1][1:]]
    ),
    "outs[1] has dtype float16; it must be float32": lambda outs: [outs[0], outs[1].half()],
    "lses[0] has shape (5, 3); (heads, total_queries) = (3, 5)": lambda lses: [x.T for x in lses],
    "lses[1] has dtype float16; float32 is accepted": lambda lses: [lses[0], lses[1].half()],
}


@pytest.mark.parametrize("message", BAD_MERGE_ARGUMENTS)
def test_bad_merge_arguments(device, message):
    out, lse = torch.zeros(5, 3, 8, device=device), torch.zeros(3, 5, device=device)
    arguments = {"outs": [out, out], "lses": [lse, lse]}
    check_refusal(tt.merge_attention, arguments, message, BAD_MERGE_ARGUMENTS[message])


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
    with pytest.raises(tt.InvalidArgument, match=r"^return_lse is None"):
        tt.attention(q, k, v, return_lse=None)


@pytest.mark.parametrize(
    "operation",
    [lambda x: tt.attention(x, x, x), lambda x: tt.merge_attention([x], [torch.zeros(1, 2, 5)])[0]],
    ids=["attention", "merge_attention"],
)
def test_a_second_derivative_is_refused(operation):
    x = torch.randn(1, 5, 2, 8, requires_grad=True)
    weights = torch.randn_like(x)
    for arriving, wanted in ((weights, x), (weights.clone().requires_grad_(),) * 2):
        (gradient,) = torch.autograd.grad(operation(x), x, arriving, create_graph=True)
        with pytest.raises(tt.Unsupported, match=r"^a second derivative"):
            torch.autograd.grad(gradient.square().sum() + wanted.sum(), wanted)


@pytest.mark.parametrize("name", ["k", "cu_seqlens_q", "sinks", "alibi_slopes", "out"])
def test_changing_a_saved_tensor_is_noticed(name):
    tensors = packed_arguments("cpu") | {"sinks": torch.ones(4), "alibi_slopes": torch.ones(4)}
    tensors["q"].requires_grad_()
    tensors["out"] = tt.varlen_attention(**tensors)
    tensors[name].mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tensors["out"].sum().backward()


@pytest.mark.gpu
def test_what_only_a_gpu_refuses():
    q, k, v = random_qkv("cuda")
    with pytest.raises(tt.InvalidArgument, match=r"^k is on cpu; it must be on cuda:0"):
        tt.attention(q, k.cpu(), v)
    with pytest.raises(tt.InvalidArgument, match=r"^sinks is on cpu"):
        tt.attention(q, k, v, sinks=torch.zeros(4))
    with pytest.raises(tt.InvalidArgument, match=r"^cu_seqlens_k is on cpu"):
        tt.varlen_attention(**packed_arguments("cuda") | {"cu_seqlens_k": torch.arange(3)})
    with pytest.raises(tt.InvalidArgument, match=r"^lses\[0\] is on cpu"):
        tt.merge_attention([q], [torch.zeros(2, 4, 150)])
    with pytest.raises(tt.Unsupported, match=r"^q has dtype float32; on a GPU"):
        tt.attention(q.float(), k.float(), v.float())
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
