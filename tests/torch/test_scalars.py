"""Numbers, flags and windows as tensors and NumPy values, which torch's own operations accept."""

import inspect

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import truetile as tt
from latent import with_rows
from support import random_qkv
from test_flash_attn_interfaces import ATTENDERS, arguments_of, fa2, fa3, fa4, label
from truetile.compat import flash_mla, sgl_kernel

SPELLINGS = {
    "tensor": torch.tensor,
    "vector": lambda x: [*torch.tensor(x)] if isinstance(x, tuple) else torch.tensor([x]),
    "ndarray": np.array,
    "numpy scalar": lambda x: tuple(np.array(x)) if isinstance(x, tuple) else np.array(x)[()],
}
each_spelling = pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)

# Each is exact in float32, and those that can change the result do.
NATIVE = {"causal": True, "window": (3, -1), "scale": 0.25, "softcap": 2.0, "dropout_p": 0.25}
FLASH = {
    **dict.fromkeys(("causal", "deterministic", "pack_gqa"), True),
    **dict.fromkeys(("return_attn_probs", "return_softmax_lse", "return_lse"), True),
    **dict.fromkeys(("max_seqlen", "max_seqlen_q", "max_seqlen_k"), 40),
    **{"window_size": (3, -2), "softmax_scale": 0.25, "softcap": 2.0, "dropout_p": 0.0},
    **{"num_splits": 2, "sm_margin": 1, "attention_chunk": 0, "min_seqlen_k": 1, "num_heads_q": 2},
    "rotary_interleaved": False,
}


def check_spelled(function, arguments, scalars, spell):
    def results(values):
        torch.manual_seed(0)
        return [x for x in tree_leaves(function(**arguments | values)) if x is not None]

    spelled = {name: spell(value) for name, value in scalars.items()}
    torch.testing.assert_close(results(spelled), results(scalars), rtol=0, atol=0)


def train(q, k, v, **options):
    out = tt.attention(q, k, v, **options)
    return out, torch.autograd.grad(out, q, out.detach())


@each_spelling
@pytest.mark.parametrize("function", [tt.attention, train], ids=["forward", "backward"])
def test_attention(device, function, spell):
    q, k, v = random_qkv(device, 6, 8)
    q.requires_grad_(function is train)
    check_spelled(function, {"q": q, "k": k, "v": v}, NATIVE | {"deterministic": True}, spell)


@each_spelling
@pytest.mark.parametrize("function", ATTENDERS, ids=label)
def test_flash_attention(function, spell):
    names = inspect.signature(function).parameters
    scalars = {name: value for name, value in FLASH.items() if name in names}
    slopes = {"alibi_slopes": torch.rand(2 if "qkv" in names else 4)}
    arguments = arguments_of(function, **slopes if "alibi_slopes" in names else {})
    check_spelled(function, arguments, scalars, spell)


@pytest.mark.gpu
def test_scalars_may_be_on_the_gpu():
    arguments = dict(zip("qkv", random_qkv("cuda"), strict=True))
    scalars = {"window_size": (3, -1), "softmax_scale": 0.25, "dropout_p": 0.25, "causal": True}
    check_spelled(fa2.flash_attn_func, arguments, scalars, lambda x: torch.tensor(x).cuda())


@each_spelling
def test_mla(spell):
    inputs = with_rows("cpu", [20, 3])
    cache, table, lengths = inputs["kv_cache"], inputs["page_table"], inputs["kv_lens"]

    def decode(scale, splits, dim, causal):
        q_nope, q_pe = inputs["q_nope"], inputs["q_pe"]
        workspace = torch.empty(sgl_kernel.cutlass_mla_get_workspace_size(dim, dim, dim, splits))
        q, metadata = torch.cat([q_nope, q_pe], -1)[:, None], flash_mla.get_mla_metadata()
        return (
            sgl_kernel.cutlass_mla_decode(
                q_nope, q_pe, cache, lengths, table, workspace, scale, splits
            ),
            flash_mla.flash_mla_with_kvcache(
                q, cache[:, :, None], table, lengths, dim, *metadata, scale, causal
            ),
        )

    check_spelled(decode, {}, {"scale": 0.25, "splits": 2, "dim": 512, "causal": True}, spell)


@each_spelling
def test_compiled_code_reads_each_new_value(spell):
    torch.compiler.reset()
    compiled = torch.compile(fa2.flash_attn_func, backend="aot_eager")
    qkv = random_qkv("cpu", 6, 8)
    for scale, window in [(0.25, (3, -1)), (0.5, (-1, 1))]:
        expected = fa2.flash_attn_func(*qkv, softmax_scale=scale, window_size=window)
        out = compiled(*qkv, softmax_scale=spell(scale), window_size=spell(window))
        assert torch.equal(out, expected)


def test_one_length_for_the_whole_cache():
    arguments = dict(zip(("q", "k_cache", "v_cache"), random_qkv("cpu", 1, 8), strict=True))
    check_spelled(tt.kvcache_attention, arguments, {"cache_seqlens": 5}, torch.tensor)


def test_backward_keeps_the_values_that_forward_read():
    q, k, v = random_qkv("cpu", 6, 8)
    _, expected = train(q.requires_grad_(), k, v, scale=0.25, window=(3, 1))
    scale, window = torch.tensor(0.25), torch.tensor([3, 1])
    out = tt.attention(q, k, v, scale=scale, window=window)
    scale += 1
    window -= 1
    assert torch.equal(torch.autograd.grad(out, q, out.detach())[0], expected[0])


@pytest.mark.parametrize("trains", [False, True])
def test_a_learned_scale_is_refused_since_it_would_get_no_gradient(trains):
    q, k, v = random_qkv("cpu", 6, 8)
    scale = torch.nn.Parameter(torch.tensor(0.25))
    with pytest.raises(tt.Unsupported, match=r"^softmax_scale requires grad"):
        fa2.flash_attn_func(q.requires_grad_(trains), k, v, softmax_scale=scale)
    with torch.no_grad():
        assert torch.equal(tt.attention(q, k, v, scale=scale), tt.attention(q, k, v, scale=0.25))


@pytest.mark.parametrize("function", ATTENDERS, ids=label)
def test_a_negative_softcap_and_a_flag_of_none(function):
    """Versions 2 and 3 cap only above 0, and version 4's c * tanh(s / c) is even in c."""
    arguments = arguments_of(function, softmax_scale=1.0)
    expected = function(**arguments, softcap=2.0 * (inspect.getmodule(function) is fa4))
    found = function(**arguments, softcap=-2.0, causal=None)
    assert torch.equal(tree_leaves(found)[0], tree_leaves(expected)[0])


@pytest.mark.parametrize("function", [fa2.flash_attn_func, fa3.flash_attn_func], ids=label)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("window_size", torch.tensor([1.0, 2.0])),
        ("window_size", torch.tensor([1, 2, 3])),
        ("window_size", np.array([True, False])),
        ("softmax_scale", torch.ones(2)),
        ("softmax_scale", torch.ones((), device="meta")),
        ("softcap", torch.tensor(1j)),
        ("causal", torch.tensor(0.5)),
    ],
)
def test_what_holds_no_such_value_is_refused_by_name(function, name, value):
    with pytest.raises(tt.InvalidArgument, match=f"^{name} is"):
        function(**arguments_of(function), **{name: value})
