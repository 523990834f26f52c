"""What FlashAttention offers beside attention: its passes, combine, padding and rotary."""

import pytest
import torch

import truetile as tt
from truetile.compat import _flash_passes as passes
from truetile.compat import _padding, _rotary, flash_attn, flash_attn_cute, flash_attn_interface

ON_EACH = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@ON_EACH
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("dropout", "alibi"), [(0.0, False), (0.0, True), (0.3, False)])
def test_the_passes_equal_autograd(place, packed, dropout, alibi):
    q, dout = torch.randn(2, 2, 24, 2, 64, dtype=torch.float16, device=place)
    k, v = torch.randn(2, 2, 17, 1, 64, dtype=torch.float16, device=place)  # 7 queries see nothing
    slopes, packing = torch.tensor([0.5, 0.25], device=place) if alibi else None, ()
    whole, forward, backward = (
        flash_attn.flash_attn_func,
        passes._flash_attn_forward,
        passes._flash_attn_backward,
    )
    if packed:
        q, k, v, dout = (each.flatten(0, 1) for each in (q, k, v, dout))
        packing = *torch.tensor([[0, 24, 48], [0, 17, 34]], device=place).int(), 24, 17
        whole = flash_attn.flash_attn_varlen_func
        forward, backward = passes._flash_attn_varlen_forward, passes._flash_attn_varlen_backward
    options = *packing, dropout, 0.2, True, -1, -1, 0.0, slopes

    torch.manual_seed(1)
    out, lse, _, state = forward(q.requires_grad_(), k, v, *options, False)
    assert not out.requires_grad
    gradients = [torch.empty_like(each) for each in (q, k, v)]
    backward(dout, q, k, v, out, lse, *gradients, *options, False, state)

    torch.manual_seed(1)
    inputs = [each.detach().requires_grad_() for each in (q, k, v)]
    expected = whole(*inputs, *packing, dropout, 0.2, True, alibi_slopes=slopes)
    torch.testing.assert_close(out, expected)
    for got, want in zip(gradients, torch.autograd.grad(expected, inputs, dout), strict=True):
        assert (got - want).abs().max() < 4 * 2**-11 * want.abs().max()
    if dropout:
        with pytest.raises(tt.InvalidArgument, match="rng_state is None"):
            backward(dout, q, k, v, out, lse, *gradients, *options, False)
    else:
        shown = whole(q, k, v, *packing, 0.0, 0.2, True, (-1, -1), 0.0, slopes, False, True)[1]
        torch.testing.assert_close(lse, shown)


@pytest.mark.parametrize("module", [flash_attn_interface, flash_attn_cute])
def test_combine_gives_attention_over_all_keys(module):
    q, k, v = torch.randn(3, 2, 12, 3, 16)
    parts = [tt.attention(q, k[:, i::2], v[:, i::2], return_lse=True) for i in range(2)]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    out, lse = tt.attention(q, k, v, return_lse=True)
    torch.testing.assert_close(module.flash_attn_combine(outs, lses.mT), (out, lse.mT))
    target = torch.empty_like(out[0], dtype=torch.float16)
    assert module.flash_attn_combine(outs[:, 0], lses[:, 0].mT, target)[0] is target
    torch.testing.assert_close(target, out[0].half())
    with pytest.raises(tt.InvalidArgument, match="lse_partial"):
        module.flash_attn_combine(outs, lses)


def test_padding_comes_off_and_goes_back():
    states, mask = torch.randn(2, 4, 3), torch.tensor([[0, 1, 1, 1], [1, 0, 0, 0]])
    rows, indices, offsets, longest, used = _padding.unpad_input(states, mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 4], 3, [3, 1])
    assert torch.equal(_padding.pad_input(rows, indices, 2, 4), states * mask[..., None])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, offsets, longest = _padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_turns_keys_as_a_cache_does(interleaved):
    qkv, starts = torch.randn(2, 5, 3, 2, 32), torch.tensor([3, 0], dtype=torch.int32)
    layer = _rotary.RotaryEmbedding(16, interleaved=interleaved)
    turned = layer(qkv.clone(), seqlen_offset=starts)
    cos, sin = layer._cos_cached, layer._sin_cached
    torch.testing.assert_close(sin[2], (2 * 10000 ** -(torch.arange(8) / 8)).sin())

    cache, v_cache = torch.zeros(2, 2, 8, 2, 32)
    q, k, v = qkv.unbind(2)
    flash_attn.flash_attn_with_kvcache(
        q, cache, v_cache, k, v, cos, sin, starts, rotary_interleaved=interleaved
    )
    keys = torch.stack([cache[0, 3:], cache[1, :5]])
    torch.testing.assert_close((turned[:, :, 1], turned[:, :, 2]), (keys, v))
    packed = _rotary.apply_rotary_emb(
        q.flatten(0, 1), cos, sin, interleaved, False, starts, torch.tensor([0, 5, 10]), 5
    )
    torch.testing.assert_close(packed, turned[:, :, 0].flatten(0, 1))
    fused = layer(qkv.clone().flatten(2, 3), seqlen_offset=starts, num_heads_q=2)
    torch.testing.assert_close(fused, turned.flatten(2, 3))
    with pytest.raises(tt.InvalidArgument, match="cos has 8 rows"):
        _rotary.apply_rotary_emb(q, cos, sin, seqlen_offsets=4)
