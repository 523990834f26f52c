"""The stand-in for FlashMLA's dense decode."""

import inspect
import math

import pytest
import torch

import truetile as tt
from latent import FP8, check_results, replayed, with_rows
from serving import on_each_device, same_bits
from support import HALF_DTYPES, LAYOUTS, check_refusal
from truetile.compat.flash_mla import FlashMLASchedMeta, flash_mla_with_kvcache, get_mla_metadata

LENGTHS = [150, 1, 0, 64]
SPARSE = [
    "indices",
    "attn_sink",
    "extra_k_cache",
    "extra_indices_in_kvcache",
    "topk_length",
    "extra_topk_length",
]


def flash_arguments(inputs):
    metadata, num_splits = get_mla_metadata()
    return {
        "q": torch.cat([inputs["q_nope"], inputs["q_pe"]], -1),
        "k_cache": inputs["kv_cache"][:, :, None],
        "block_table": inputs["page_table"],
        "cache_seqlens": inputs["kv_lens"],
        "head_dim_v": 512,
        "tile_scheduler_metadata": metadata,
        "num_splits": num_splits,
        "softmax_scale": inputs["scale"],
    }


def check_flash(inputs, out, lse, causal):
    """A query that sees no key has an LSE of +inf here, and of -inf in the reference."""
    assert not (lse == -math.inf).any()
    check_results(inputs, out, lse.masked_fill(lse == math.inf, -math.inf), causal)


def test_the_parameters_have_flashmlas_names_and_order():
    names = [*flash_arguments(with_rows("cpu", [1], (1, 1))), "causal", "is_fp8_kvcache", *SPARSE]
    names += ["out", "enable_batch_invariant"]
    assert list(inspect.signature(flash_mla_with_kvcache).parameters) == names


@on_each_device
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("rows", [(1, 128), (2, 16), (3, 5), (0, 16)], ids=str)
def test_queries_with_and_without_a_mask(device, dtype, causal, rows):
    inputs = with_rows(device, LENGTHS, rows, page_size=64, dtype=dtype)
    out, lse = flash_mla_with_kvcache(*flash_arguments(inputs).values(), causal)
    check_flash(inputs, out, lse, causal)
    assert out.is_contiguous()
    assert lse.is_contiguous()


@on_each_device
def test_by_default_there_is_no_mask_and_the_scale_is_that_of_576_columns(device):
    inputs = with_rows(device, LENGTHS, (2, 16)) | {"scale": 1 / 24}
    required = list(flash_arguments(inputs).values())[:6]
    check_flash(inputs, *flash_mla_with_kvcache(*required), causal=False)


@on_each_device
@pytest.mark.parametrize("causal", [False, True])
def test_consecutive_heads_share_a_kv_head(device, causal):
    first = with_rows(device, LENGTHS, (2, 8))
    groups = [
        first | {name: first[name].roll(shift, -1) for name in ("q_pe", "kv_cache")}
        for shift in range(3)
    ]
    parts = [flash_arguments(group) for group in groups]
    joined = {name: torch.cat([part[name] for part in parts], 2) for name in ("q", "k_cache")}
    out, lse = flash_mla_with_kvcache(**parts[0] | joined, causal=causal)
    for results in zip(groups, out.chunk(3, 2), lse.chunk(3, 1), strict=True):
        check_flash(*results, causal)


@on_each_device
@pytest.mark.parametrize("layout", ["heads first", "columns apart"])
def test_queries_of_any_layout_are_folded(device, layout):
    arguments = flash_arguments(with_rows(device, LENGTHS, (2, 16)))
    found = flash_mla_with_kvcache(**arguments | {"q": LAYOUTS[layout](arguments["q"])})
    assert same_bits(found, flash_mla_with_kvcache(**arguments))


def test_nan_stays_in_the_lse():
    arguments = flash_arguments(with_rows("cpu", [5, 5], (1, 4)))
    arguments["q"][0] = math.nan
    _, lse = flash_mla_with_kvcache(**arguments)
    assert lse[0].isnan().all()
    assert lse[1].isfinite().all()


@on_each_device
def test_the_older_style_gets_tensors_that_it_can_copy(device):
    inputs = with_rows(device, LENGTHS, (1, 16))
    metadata, num_splits = get_mla_metadata(inputs["kv_lens"], 16, 1)
    assert {(x.dtype, x.device.type) for x in (metadata, num_splits)} == {(torch.int32, device)}
    assert (metadata.shape, num_splits.shape) == ((1, 8), (5,))
    buffers = {
        "tile_scheduler_metadata": metadata.new_empty(132, 8).copy_(metadata),
        "num_splits": num_splits.new_empty(5).copy_(num_splits),
    }
    check_flash(inputs, *flash_mla_with_kvcache(**flash_arguments(inputs) | buffers), causal=False)


@pytest.mark.parametrize("name", ["num_heads_per_head_k", "num_q_tokens_per_head_k"])
def test_the_older_style_by_keyword(name):
    _, num_splits = get_mla_metadata(cache_seqlens=torch.ones(3).int(), num_heads_k=1, **{name: 16})
    assert num_splits.tolist() == [0] * 4


def test_the_newer_style_gets_an_object():
    assert get_mla_metadata() == (FlashMLASchedMeta(), None)


@pytest.mark.parametrize("name", [*SPARSE[1:], "is_fp8_kvcache"])
def test_what_is_for_sparse_calls_is_refused_without_indices(name):
    arguments = flash_arguments(with_rows("cpu", [5], (1, 4)))
    error = tt.InvalidArgument if name in SPARSE else tt.Unsupported
    with pytest.raises(error, match=f"^{name} is .* without indices"):
        flash_mla_with_kvcache(**arguments, **{name: torch.zeros(1) if name in SPARSE else True})


def test_sparse_metadata_is_like_the_dense():
    _, num_splits = get_mla_metadata(torch.ones(3).int(), 16, 1, 16, True, 2048)
    assert num_splits.tolist() == [0] * 4


@on_each_device
def test_out_is_written(device):
    inputs = with_rows(device, LENGTHS, (2, 16))
    given = torch.empty_like(inputs["q_nope"])
    options = {"out": given, "enable_batch_invariant": True}
    out, lse = flash_mla_with_kvcache(**flash_arguments(inputs), **options)
    assert out is given
    check_flash(inputs, out, lse, causal=False)


@pytest.mark.parametrize(
    ("message", "value"), [("has type int", 5), ("has shape (); (batch,)", torch.tensor(5))]
)
def test_bad_lengths_for_metadata_are_named(message, value):
    check_refusal(get_mla_metadata, {}, f"cache_seqlens {message}", lambda _: value)


BAD_ARGUMENTS = {
    "q has shape (2, 4, 576); (batch, queries, heads, 576)": lambda q: q[:, 0],
    "q has shape (2, 2, 4, 512); (batch, queries, heads, 576)": lambda q: q[..., :512],
    "q has 0 heads and k_cache has 1": lambda q: q[:, :, :0],
    "k_cache has type NoneType": lambda _: None,
    "k_cache has shape (5, 16, 576); (pages, page_size, kv_heads, 576)": lambda x: x[:, :, 0],
    "k_cache has dtype torch.float8_e4m3fn; it must be torch.bfloat16, like q": lambda x: x.to(FP8),
    "block_table has type NoneType": lambda _: None,
    "cache_seqlens has shape (1,)": lambda x: x[:1],
    "head_dim_v is 576; 512 is accepted": lambda _: 576,
    "tile_scheduler_metadata has type tuple": lambda _: get_mla_metadata(),
    "num_splits is 4; None or the second result": lambda _: 4,
    "softmax_scale is nan": lambda _: math.nan,
    "causal is 'no'; True and False": lambda _: "no",
}


@on_each_device
@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_a_bad_argument_is_named_as_flashmla_names_it(device, message):
    arguments = flash_arguments(with_rows(device, [20, 3], (2, 4)))
    check_refusal(flash_mla_with_kvcache, arguments, message, BAD_ARGUMENTS[message])


def test_heads_must_divide_among_the_kv_heads():
    arguments = flash_arguments(with_rows("cpu", [20], (1, 4)))
    arguments["k_cache"] = arguments["k_cache"].expand(-1, -1, 3, -1)
    check_refusal(flash_mla_with_kvcache, arguments, "q has 4 heads and k_cache has 3", lambda q: q)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_a_graph_replays_on_other_lengths(causal):
    inputs = with_rows("cuda", [3000, 0, 77], (2, 16), page_size=64)
    tensors = list(flash_arguments(inputs).values())[:5]

    def step():
        metadata = get_mla_metadata(inputs["kv_lens"], 32, 1)
        return flash_mla_with_kvcache(*tensors, *metadata, inputs["scale"], causal)

    check_flash(inputs, *replayed(step, inputs["kv_lens"]), causal)
