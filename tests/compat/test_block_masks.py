"""FlexAttention's block masks, FlashAttention-4's lists of blocks and FlashAttention-3's chunks."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import truetile as tt
from serving import on_each_device
from support import random_qkv
from truetile.compat import flash_attn_cute, flash_attn_interface
from truetile.compat.flex_attention import create_block_mask, flex_attention

QUERIES, KEYS = 260, 300
on_any_length = pytest.mark.skipif(torch.__version__ < "2.6", reason="it rounds lengths up to 128")


def check_flex(qkv, block_mask, visible):
    heads_first = (tensor.transpose(1, 2) for tensor in qkv)
    out, lse = flex_attention(*heads_first, block_mask=block_mask, enable_gqa=True, return_lse=True)
    expected = tt.attention(*qkv, mask=visible, return_lse=True)
    torch.testing.assert_close((out.transpose(1, 2), lse), expected, rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("size", [128, (64, 32)])
@on_any_length
def test_block_masks_of_either_library(device, size):
    document = torch.randint(3, (2, KEYS), device=device).sort().values

    def mask_mod(b, h, q, k):
        return (document[b, q] == document[b, k]) & (q >= k - h)

    sizes = (2, 4, QUERIES, KEYS, device)
    visible = flex.create_mask(mask_mod, *sizes)
    for create in (flex.create_block_mask, create_block_mask):
        check_flex(random_qkv(device, QUERIES, KEYS), create(mask_mod, *sizes, size), visible)


def lists_of(blocks):
    indices = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1).int(), indices.int()


def spread(blocks):
    return blocks.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :QUERIES, :KEYS]


@on_each_device
def test_the_function_decides_in_partial_blocks_alone(device):
    """As in torch's kernel, it gets every head's own index, though they share their lists."""
    kind = torch.randint(3, (2, 1, 3, 3), device=device)

    def mask_mod(b, h, q, k):
        return (q + k) % 4 != h

    blocks = flex.BlockMask.from_kv_blocks(
        *lists_of(kind == 1), *lists_of(kind == 2), 128, mask_mod
    )
    blocks.seq_lengths = (QUERIES, KEYS)
    shown = flex.create_mask(mask_mod, 2, 4, QUERIES, KEYS, device)
    qkv = random_qkv(device, QUERIES, KEYS)
    check_flex(qkv, blocks, spread(kind == 2) | spread(kind == 1) & shown)

    sparse = SimpleNamespace(block_size=(128, 128))
    sparse.mask_block_cnt, sparse.mask_block_idx = lists_of(kind == 1)
    sparse.full_block_cnt, sparse.full_block_idx = lists_of(kind == 2)
    out, _ = flash_attn_cute.flash_attn_func(*qkv, causal=True, block_sparse_tensors=sparse)
    assert torch.equal(out, tt.attention(*qkv, causal=True, mask=spread(kind > 0)))


@on_each_device
@on_any_length
def test_every_change_to_what_a_block_mask_reads_is_seen(device):
    state = SimpleNamespace(shown=torch.rand(KEYS, device=device) < 0.5, step=3)

    def mask_mod(b, h, q, k):
        return state.shown[k] & (q % state.step != 0)

    blocks = flex.create_block_mask(mask_mod, None, None, QUERIES, KEYS, device)
    changes = [
        lambda: None,
        lambda: state.shown[:50].logical_not_(),
        lambda: state.shown.data[:50].logical_not_(),  # which leaves the version as it was
        lambda: setattr(state, "shown", ~state.shown),
        lambda: setattr(state, "step", 4),
    ]
    for change in changes:
        change()
        visible = flex.create_mask(mask_mod, 1, 1, QUERIES, KEYS, device)
        check_flex(random_qkv(device, QUERIES, KEYS), blocks, visible)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="it compiles no function mode")
def test_compiled(fresh_compiler):
    q, k, v = (x.transpose(1, 2) for x in random_qkv("cpu", QUERIES, KEYS, heads=(2, 2)))
    blocks = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, QUERIES, KEYS, "cpu")
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(*(f(q, k, v, block_mask=blocks) for f in (compiled, flex_attention)))


def test_the_signature_is_torchs():
    ours, theirs = (
        list(inspect.signature(f).parameters) for f in (flex_attention, flex.flex_attention)
    )
    assert ours[: len(theirs)] == theirs


def test_refusals():
    q = torch.randn(1, 2, 200, 16)
    with pytest.raises(tt.Unsupported, match="bias, relative_bias, softcap and alibi_slopes"):
        flex_attention(q, q, q, lambda score, *_: score)
    with pytest.raises(tt.InvalidArgument, match=r"^key has 1 heads"):
        flex_attention(q, q[:, :1], q[:, :1])
    for sizes in ((1, 1, 300, 300), (3, 1, 200, 200)):
        blocks = flex.create_block_mask(flex.noop_mask, *sizes, "cpu")
        with pytest.raises(tt.InvalidArgument, match=r"^block_mask "):
            flex_attention(q, q, q, block_mask=blocks)


@on_each_device
@pytest.mark.parametrize(("queries", "keys"), [(150, 210), (210, 150)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_chunk(device, queries, keys, causal):
    qkv = random_qkv(device, queries, keys)
    positions = torch.arange(keys - queries, keys, device=device)[:, None]
    visible = positions // 48 == torch.arange(keys, device=device) // 48
    out = flash_attn_interface.flash_attn_func(*qkv, causal=causal, attention_chunk=48)
    assert torch.equal(out, tt.attention(*qkv, causal=causal, mask=visible))
