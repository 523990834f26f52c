"""Arrays of any kind and layout give the same bits, and outputs are written in place."""

import ml_dtypes
import numpy as np
import pytest
import torch

import truetile as tt
from support import LAYOUTS, random_qkv, run_python
from truetile.testing.arrays import as_torch


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("changed", ["q", "k", "v", "qkv"])
def test_input_layouts(device, layout, changed):
    qkv = random_qkv(device)
    laid_out = [LAYOUTS[layout](t) if n in changed else t for n, t in zip("qkv", qkv, strict=True)]
    assert torch.equal(tt.attention(*laid_out, causal=True), tt.attention(*qkv, causal=True))


@pytest.mark.parametrize("axis", range(4))
def test_expanded_inputs(device, axis):
    expanded = [t.narrow(axis, 0, 1).expand_as(t) for t in random_qkv(device)]
    assert torch.equal(tt.attention(*expanded), tt.attention(*(t.contiguous() for t in expanded)))


def test_odd_strides_on_axes_of_size_one(device):
    qkv = random_qkv(device, batch=1, heads=(1, 1))
    odd = [t.as_strided(t.shape, (3, 64, 7, 1)) for t in qkv]
    assert torch.equal(tt.attention(*odd), tt.attention(*qkv))


def test_strided_sinks_and_slopes(device):
    qkv = random_qkv(device)
    sinks, slopes = torch.randn(8, device=device)[::2], torch.rand(4, 2, device=device).T
    assert torch.equal(
        tt.attention(*qkv, sinks=sinks, alibi_slopes=slopes),
        tt.attention(*qkv, sinks=sinks.contiguous(), alibi_slopes=slopes.contiguous()),
    )


@pytest.mark.parametrize(("dim", "keys"), [(40, 99), (128, 99), (232, 1600)])
def test_out_is_written_in_place_and_nothing_around_it(device, dim, keys):
    qkv = random_qkv(device, 77, keys, dims=(dim, dim))
    buffer = torch.full((2, 6, 200, dim + 40), 7.0).to(qkv[0])
    out = buffer[:, 1:5, 3:80, 8 : 8 + dim].transpose(1, 2)
    assert tt.attention(*qkv, out=out) is out
    assert torch.equal(out, tt.attention(*qkv))
    out.fill_(7)
    assert (buffer == 7).all()


@pytest.mark.parametrize("layout", ["misaligned", "odd rows", "columns apart"])
def test_awkward_out_is_written_on_the_cpu_and_refused_on_a_gpu(device, layout):
    qkv = random_qkv(device)
    out = LAYOUTS[layout](torch.zeros_like(qkv[0]))
    if device == "cpu":
        assert torch.equal(tt.attention(*qkv, out=out), tt.attention(*qkv))
    else:
        with pytest.raises(tt.InvalidArgument, match=r"^out has .* 16-byte"):
            tt.attention(*qkv, out=out)
        assert (out == 0).all()


def test_autograd_notices_a_write_to_out():
    q, k, v = random_qkv("cpu")
    saved = torch.zeros_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * saved).sum()
    tt.attention(q, k, v, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_without_gradients(device, mode):
    q, k, v = random_qkv(device)
    parameter = torch.nn.Parameter(q)
    with mode():
        out = tt.attention(parameter, k, v, out=torch.empty_like(q))
    assert torch.equal(out, tt.attention(q, k, v))


def test_torch_without_the_exchange_api(device, drop_exchange_api):
    q, k, v = random_qkv(device)
    expected = tt.attention(q, k, v)
    drop_exchange_api()
    assert torch.equal(tt.attention(q, LAYOUTS["misaligned"](k), v), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_numpy_arrays(dtype):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 50, 4, 32)).astype(dtype)
    expected = tt.attention(*map(as_torch, (q, k[:, ::-1].copy(), v)), return_lse=True)
    q.flags.writeable = False
    out, lse = tt.attention(q, k[:, ::-1], np.asfortranarray(v), return_lse=True)
    assert (type(out), out.dtype, type(lse), lse.dtype) == (np.ndarray, dtype, np.ndarray, "f")
    assert torch.equal(as_torch(out), expected[0])
    assert torch.equal(as_torch(lse), expected[1])


def test_import_and_cpu_calls_need_neither_torch_nor_cuda():
    loaded = run_python("""
        import sys, numpy as np, truetile as tt
        tt.attention(*np.ones((3, 1, 4, 1, 8), np.float32))
        libraries = open("/proc/self/maps").read()
        print("torch" in sys.modules, "libcuda" in libraries, "libnvrtc" in libraries)
    """)
    assert loaded == "False False False"
