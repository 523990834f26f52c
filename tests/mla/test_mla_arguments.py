"""Every form that the arguments of mla_decode may take."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import truetile as tt
from latent import FP8, by_query, check_results, only, reference, with_rows
from serving import on_each_device, same_bits
from support import HALF_DTYPES, LAYOUTS, inside

pytestmark = pytest.mark.usefixtures("dirty_memory")
LENGTHS = [150, 1, 0, 64]


def decode(inputs, **changes):
    return tt.mla_decode(**inputs | changes, return_lse=True)


@on_each_device
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("rows", [(1,), (16,), (71,), (260,), (1, 16), (3, 5), (9, 20)], ids=str)
def test_any_heads_and_queries(device, dtype, rows):
    inputs = with_rows(device, LENGTHS, rows, dtype=dtype)
    out, lse = decode(inputs)
    check_results(inputs, out, lse)
    assert out.is_contiguous()
    assert lse.is_contiguous()
    assert torch.equal(tt.mla_decode(**inputs), out)


def test_the_cpu_takes_float32():
    inputs = with_rows("cpu", LENGTHS, (2, 7), dtype=torch.float32)
    for found, exact in zip(by_query(*decode(inputs)), reference(inputs), strict=True):
        torch.testing.assert_close(found, exact.float())


@on_each_device
@pytest.mark.parametrize("page_size", [1, 7, 64, 200])
def test_any_page_size(device, page_size):
    inputs = with_rows(device, LENGTHS, page_size=page_size)
    check_results(inputs, *decode(inputs))


@on_each_device
@pytest.mark.parametrize(
    ("lengths", "rows"), [([], (16,)), ([], (2, 16)), ([5, 9], (0, 16))], ids=str
)
def test_no_requests_or_no_queries(device, lengths, rows):
    out, lse = decode(only(with_rows(device, [*lengths, 1], rows), slice(-1)))
    assert (out.shape, lse.shape) == ((len(lengths), *rows, 512), (len(lengths), *rows[::-1]))


@on_each_device
def test_no_pages(device):
    inputs = with_rows(device, [0, 0])
    out, lse = decode(
        inputs, kv_cache=inputs["kv_cache"][:0], page_table=inputs["page_table"][:, :0]
    )
    assert (out == 0).all()
    assert (lse == -math.inf).all()


@on_each_device
@pytest.mark.parametrize("scale", [0, -0.05, 1e-30, np.float32(0.125)])
def test_any_scale(device, scale):
    inputs = with_rows(device, LENGTHS, (2, 16)) | {"scale": scale}
    check_results(inputs, *decode(inputs))


@on_each_device
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_large_scores_are_scaled_in_float32(device, dtype):
    inputs = with_rows(device, [300, 77], (64,), dtype=dtype)
    inputs |= {name: 100 * inputs[name] for name in ("q_nope", "q_pe")}
    out, lse = by_query(*decode(inputs))
    exact, exact_lse = reference(inputs)
    torch.testing.assert_close(out.double(), exact, atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(lse.double(), exact_lse, atol=0, rtol=2e-5)


@on_each_device
@pytest.mark.parametrize("name", ["q_nope", "q_pe"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_queries_of_any_layout(device, name, layout):
    inputs = with_rows(device, LENGTHS, (2, 16))
    assert same_bits(decode(inputs, **{name: LAYOUTS[layout](inputs[name])}), decode(inputs))


@on_each_device
def test_queries_that_are_views_of_one_tensor_or_repeat(device):
    inputs = with_rows(device, LENGTHS)
    q = torch.randn(16, 1, 576).to(inputs["q_nope"]).expand(16, 4, 576).transpose(0, 1)
    inputs["q_nope"], inputs["q_pe"] = q.split([512, 64], -1)
    check_results(inputs, *decode(inputs))


CACHE_LAYOUTS = {
    "one layer of two": lambda x: inside(x, (len(x), 2, 16, 576), np.s_[:, 1]),
    "padded rows": lambda x: inside(x, (len(x), 16, 640), np.s_[..., 64:]),
    "positions first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


@on_each_device
@pytest.mark.parametrize("layout", CACHE_LAYOUTS)
def test_caches_of_any_layout(device, layout):
    inputs = with_rows(device, LENGTHS)
    check_results(inputs, *decode(inputs, kv_cache=CACHE_LAYOUTS[layout](inputs["kv_cache"])))


@on_each_device
def test_strided_int64_indices(device):
    inputs = with_rows(device, LENGTHS)
    table = inputs["page_table"].long().T.contiguous().T
    lengths = inputs["kv_lens"].long().repeat_interleave(3)[::3]
    assert same_bits(decode(inputs, page_table=table, kv_lens=lengths), decode(inputs))


@on_each_device
@pytest.mark.parametrize("rows", [(16,), (2, 16)], ids=str)
def test_out_is_written_in_place_and_nothing_beside_it(device, rows):
    inputs = with_rows(device, LENGTHS, rows)
    buffer = inputs["q_nope"].new_full((*rows, 4, 576), 7).movedim(-2, 0)
    out = buffer[..., :512]
    version = out._version
    assert tt.mla_decode(**inputs, out=out) is out
    assert out._version > version
    assert torch.equal(out, tt.mla_decode(**inputs))
    assert (buffer[..., 512:] == 7).all()


@on_each_device
@pytest.mark.parametrize("num_splits", [1, 3, 1024])
def test_any_number_of_splits(device, num_splits):
    inputs = with_rows(device, [700, 2, 0])
    check_results(inputs, *decode(inputs, num_splits=num_splits))


KV_SCALES = {
    "float": lambda _: 0.03,
    "no axes": lambda device: torch.tensor(0.03, device=device),
    "bfloat16": lambda device: torch.tensor([[0.03]], dtype=torch.bfloat16, device=device),
}


@on_each_device
@pytest.mark.parametrize("cache_dtype", [FP8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", KV_SCALES)
def test_a_scaled_cache(device, cache_dtype, form):
    inputs = with_rows(device, LENGTHS, (2, 16))
    inputs["kv_cache"] = (inputs["kv_cache"] / 0.03).to(cache_dtype)
    inputs["kv_scale"] = KV_SCALES[form](device)
    check_results(inputs, *decode(inputs))


@pytest.mark.parametrize("fp8", [False, True])
def test_numpy_arrays(fp8):
    inputs = with_rows("cpu", LENGTHS, (2, 3)) | {"kv_scale": torch.tensor(0.5)}
    if fp8:
        inputs["kv_cache"] = inputs["kv_cache"].to(FP8)
    narrow = {torch.bfloat16: ml_dtypes.bfloat16, FP8: ml_dtypes.float8_e4m3fn}
    arrays = {
        name: x.float().numpy().astype(narrow[x.dtype]) if x.dtype in narrow else x.numpy()
        for name, x in inputs.items()
        if torch.is_tensor(x)
    }
    out, lse = decode(inputs, **arrays)
    assert (out.dtype, lse.dtype) == (ml_dtypes.bfloat16, np.float32)
    assert same_bits(map(torch.from_numpy, (out.astype(np.float32), lse)), decode(inputs))


@on_each_device
@pytest.mark.parametrize("cache_dtype", [FP8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("page_size", [1, 16])
def test_append_kv_writes_the_two_parts_of_a_token(device, cache_dtype, page_size):
    """As docs/mla.md shows it."""
    kv_cache = torch.zeros(48 // page_size, page_size, 576, device=device).to(cache_dtype)
    tokens = torch.randn(3, 576).to(device, torch.bfloat16)
    latent, k_pe = tokens.split([512, 64], -1)
    slots = torch.tensor([47, -1, 16], device=device)
    halves = kv_cache[:, :, None].split([512, 64], -1)
    tt.append_kv(latent[:, None], k_pe[:, None], *halves, slots, k_scale=0.25, v_scale=0.25)
    expected = torch.zeros(48, 576, device=device)
    expected[[47, 16]] = (tokens[[0, 2]] / 0.25).to(cache_dtype).float()
    assert torch.equal(kv_cache.float().flatten(0, 1), expected)


@on_each_device
def test_parts_of_the_keys_merge(device):
    inputs = with_rows(device, [100, 40], (1, 16))
    table, lengths = inputs["page_table"], inputs["kv_lens"]
    first = decode(inputs, kv_lens=lengths.clamp(max=48))
    rest = decode(inputs, page_table=table[:, 3:], kv_lens=(lengths - 48).clamp(min=0))
    check_results(inputs, *tt.merge_attention(*zip(first, rest, strict=True)))
