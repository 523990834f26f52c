"""The signatures, refusals and tracing of the stand-ins for FlashAttention."""

import inspect
import re

import numpy as np
import pytest
import torch

import truetile as tt
from flash import indices, sequences, shuffled_table
from support import random_qkv
from truetile.compat import flash_attn as fa2
from truetile.compat import flash_attn_cute as fa4
from truetile.compat import flash_attn_interface as fa3
from truetile.testing.bench.latency import compat_calls

# A bare name is required, and one that ends in ? defaults to None.
CU = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
CACHE = "rotary_cos? rotary_sin? cache_seqlens? cache_batch_idx? cache_leftpad?"
DESCALES = "q_descale? k_descale? v_descale?"
MASK = "softmax_scale? causal=False window_size=(-1,-1)"
TAIL_2 = (
    f"dropout_p=0.0 {MASK} softcap=0.0 alibi_slopes? deterministic=False return_attn_probs=False"
)
TAIL_3 = f"""softmax_scale? causal=False qv? {DESCALES} window_size=(-1,-1) attention_chunk=0
    softcap=0.0 num_splits=1 pack_gqa? deterministic=False sm_margin=0 return_attn_probs=False"""
MIDDLE_4 = """softmax_scale? causal=False window_size=(None,None) learnable_sink? softcap=0.0
    num_splits=1 pack_gqa? deterministic=False score_mod? score_mod_bwd? mask_mod?"""
TAIL_4 = "gather_bwd_recompute_p=False gather_bwd_token_chunk? config? scales?"
SIGNATURES = {
    fa2.flash_attn_func: f"q k v {TAIL_2}",
    fa2.flash_attn_qkvpacked_func: f"qkv {TAIL_2}",
    fa2.flash_attn_kvpacked_func: f"q kv {TAIL_2}",
    fa2.flash_attn_varlen_func: f"q k v {CU} {TAIL_2} block_table?",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {TAIL_2}",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {CU} {TAIL_2}",
    fa2.flash_attn_with_kvcache: f"""q k_cache v_cache k? v? {CACHE} block_table? {MASK} softcap=0.0
        rotary_interleaved=True alibi_slopes? num_splits=0 return_softmax_lse=False""",
    fa3.flash_attn_func: f"q k v {TAIL_3}",
    fa3.flash_attn_qkvpacked_func: f"""qkv softmax_scale? causal=False {DESCALES}
        window_size=(-1,-1) attention_chunk=0 softcap=0.0 deterministic=False num_heads_q?
        sm_margin=0 return_attn_probs=False""",
    fa3.flash_attn_varlen_func: f"q k v {CU} seqused_q? seqused_k? {TAIL_3}",
    fa3.flash_attn_with_kvcache: f"""q k_cache v_cache k? v? qv? {CACHE} page_table? cu_seqlens_q?
        cu_seqlens_k_new? max_seqlen_q? rotary_seqlens? {DESCALES} {MASK} attention_chunk=0
        softcap=0.0 rotary_interleaved=True scheduler_metadata? num_splits=0 pack_gqa? sm_margin=0
        return_softmax_lse=False""",
    fa3.get_scheduler_metadata: """batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv
        headdim cache_seqlens qkv_dtype=torch.bfloat16 headdim_v? cu_seqlens_q? cu_seqlens_k_new?
        cache_leftpad? page_size? max_seqlen_k_new=0 causal=False window_size=(-1,-1)
        attention_chunk=0 has_softcap=False num_splits=0 pack_gqa? sm_margin=0""",
    fa4.flash_attn_func: f"""q k v qv? gather_kv_indices? {MIDDLE_4} aux_tensors? aux_scalars?
        block_sparse_tensors? block_sparse_tensors_bwd? return_lse=False {TAIL_4}""",
    fa4.flash_attn_varlen_func: f"""q k v qv? cu_seqlens_q? cu_seqlens_k? max_seqlen_q?
        max_seqlen_k? min_seqlen_k? seqused_q? seqused_k? gather_kv_indices? page_table? {MIDDLE_4}
        block_sparse_tensors? aux_tensors? aux_scalars? return_lse=False scheduler_metadata?
        seqlen_k_per_split? disable_scheduler_metadata=False {TAIL_4}""",
}
ATTENDERS = [function for function in SIGNATURES if function is not fa3.get_scheduler_metadata]
LACKING = f"""qv {DESCALES} attention_chunk gather_kv_indices score_mod score_mod_bwd mask_mod
    aux_tensors aux_scalars block_sparse_tensors block_sparse_tensors_bwd seqlen_k_per_split
    gather_bwd_recompute_p gather_bwd_token_chunk config scales""".replace("?", "").split()


def label(value):
    return f"{value.__module__.split('.')[-1]}.{value.__name__}" if callable(value) else None


def arguments_of(function, **others):
    """A valid call: 4 sequences, and in a dense one 6 queries and 8 keys."""
    names = inspect.signature(function).parameters
    if "varlen" in function.__name__:
        q, k, v, cu_q, cu_k = sequences("cpu")
    else:
        q, k, v, cu_q, cu_k = *random_qkv("cpu", 6, 8, batch=4), None, None
    known = {"q": q, "kv": torch.stack([k, v], -3), "qkv": torch.stack([k, k, v], -3)}
    known |= {"k_cache": k, "v_cache": v} if "k_cache" in names else {"k": k, "v": v}
    known |= {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "cu_seqlens": cu_k}
    known |= {"max_seqlen_q": 40, "max_seqlen_k": 30, "max_seqlen": 30}
    return {name: value for name, value in known.items() if name in names} | others


@pytest.mark.parametrize("function", SIGNATURES, ids=label)
def test_signature(function):
    parameters = inspect.signature(function).parameters.values()
    assert {parameter.kind for parameter in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    found = [str(each.replace(annotation=each.empty)).replace(" ", "") for each in parameters]
    assert found == SIGNATURES[function].replace("?", "=None").split()
    assert function.__name__ in inspect.getmodule(function).__all__


@pytest.mark.parametrize("function", ATTENDERS, ids=label)
def test_no_argument_is_ignored(function):
    """Nonsense in any one of them is refused by its name, as Unsupported if we lack the option."""
    function(**arguments_of(function))
    unread = {"rotary_seqlens"} if function is fa3.flash_attn_with_kvcache else set()
    unread |= {"scheduler_metadata"} if function is fa4.flash_attn_varlen_func else set()
    unread |= {"block_sparse_tensors_bwd"} if function is fa4.flash_attn_func else set()
    dense = function in (fa3.flash_attn_func, fa3.flash_attn_qkvpacked_func, fa4.flash_attn_func)
    masks = ("attention_chunk", "block_sparse_tensors") if dense else ()
    served = (*masks, "qv") if inspect.getmodule(function) is fa3 else masks
    for name in sorted(inspect.signature(function).parameters.keys() - unread):
        value = True if name == "gather_bwd_recompute_p" else "nonsense"
        error = tt.Unsupported if name in LACKING and name not in served else tt.InvalidArgument
        with pytest.raises(error, match=rf"^{name}\b"):
            function(**arguments_of(function, **{name: value}))


def fp8(*shape):
    return torch.zeros(shape, dtype=torch.float8_e4m3fn)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def ints(*values):
    return indices(values, "cpu")


PAGES = {"k": zeros(8, 16, 2, 64), "v": zeros(8, 16, 2, 64)}
TABLE = torch.arange(8, dtype=torch.int32).view(4, 2)
FP8_CACHES = {"k_cache": fp8(4, 8, 2, 64), "v_cache": fp8(4, 8, 2, 64)}
UNEVEN = {"q": zeros(4, 6, 4, 59), "k_cache": zeros(4, 8, 2, 59), "v_cache": zeros(4, 8, 2, 59)}
PAGED_4 = PAGES | {"page_table": TABLE, "cu_seqlens_k": None, "seqused_q": ints(1, 0, 1, 1)}
UNSUPPORTED = [
    (fa2.flash_attn_func, {"dropout_p": 0.1, "return_attn_probs": True}, "return_attn_probs is"),
    (
        fa2.flash_attn_func,
        {"dropout_p": np.float32(0.1), "return_attn_probs": True},
        "return_attn_probs is",
    ),
    (fa2.flash_attn_varlen_func, PAGES | {"block_table": TABLE, "dropout_p": 0.1}, "dropout_p is"),
    (
        fa2.flash_attn_with_kvcache,
        {"q": zeros(4, 6, 4, 64).requires_grad_()},
        "an argument requires grad, and flash_attn_with_kvcache",
    ),
    (fa3.flash_attn_func, {"q": fp8(4, 6, 4, 64), "attention_chunk": 4}, "attention_chunk is 4"),
    (fa3.flash_attn_with_kvcache, {"qv": zeros(4, 6, 4, 256)}, "qv has dim 256, and q has 64"),
    (fa3.flash_attn_with_kvcache, {"k_descale": torch.ones(4, 2)}, "k_descale is given with a"),
    (fa4.flash_attn_func, {"window_size": (-1, 0)}, "window_size is (-1, 0)"),
    (fa4.flash_attn_func, {"window_size": (None, -2)}, "window_size is (None, -2)"),
    (fa4.flash_attn_varlen_func, {"window_size": (9, -1)}, "window_size is (9, -1)"),
]
INVALID = [
    (fa2.flash_attn_func, {"window_size": (-1.5, 0)}, "window_size is"),
    (fa2.flash_attn_func, {"q": np.zeros((4, 6, 4, 64), "f")}, "q has type ndarray"),
    (fa2.flash_attn_func, {"q": zeros(4, 6, 4, 59)}, "k has shape (4, 8, 2, 64); (4, 8, 2, 59)"),
    (fa2.flash_attn_kvpacked_func, {"kv": zeros(4, 8, 3, 2, 64)}, "kv has shape (4, 8, 3, 2, 64)"),
    (fa2.flash_attn_varlen_qkvpacked_func, {"cu_seqlens": ints(0, 9, 4)}, "cu_seqlens[2] is 4"),
    (fa2.flash_attn_varlen_func, {"max_seqlen_k": -1}, "max_seqlen_k is -1"),
    (fa2.flash_attn_varlen_func, PAGES | {"block_table": TABLE + 2}, "block_table[3, 0] is 8"),
    (fa2.flash_attn_with_kvcache, UNEVEN | {"rotary_cos": zeros(8, 32)}, "rotary_cos has 32"),
    (fa3.flash_attn_qkvpacked_func, {"qkv": zeros(2, 3, 8, 64), "num_heads_q": 3}, "num_heads_q"),
    (fa3.flash_attn_varlen_func, {"seqused_k": ints(1, 6, 1, 1)}, "seqused_k[1] is 6; 0 to"),
    (fa3.flash_attn_varlen_func, {"seqused_q": ints(1, 0, -1, 1)}, "seqused_q[2] is -1; 0 to"),
    (fa3.flash_attn_varlen_func, {"seqused_q": ints(1, 0)}, "seqused_q has shape (2,); (4,)"),
    (fa3.flash_attn_varlen_func, {"seqused_q": torch.ones(4)}, "seqused_q has dtype"),
    (
        fa3.flash_attn_varlen_func,
        {"seqused_q": ints(0, 0, 0, 0), "cu_seqlens_k": ints(0, 1, 2, 3, 99)},
        "cu_seqlens_k[4] is 99",
    ),
    (fa3.flash_attn_with_kvcache, FP8_CACHES | {"v_descale": torch.ones(2)}, "v_descale has shape"),
    (fa4.flash_attn_varlen_func, PAGES | {"page_table": TABLE}, "page_table is given"),
    (fa4.flash_attn_varlen_func, PAGED_4 | {"seqused_q": ints(1, 1, 1, 1)}, "seqused_q[1] is 1"),
    (fa4.flash_attn_varlen_func, PAGED_4 | {"seqused_k": ints(1, 1, 33, 1)}, "seqused_k[2] is 33"),
    (fa4.flash_attn_varlen_func, PAGES | {"cu_seqlens_k": None}, "k has shape (8, 16, 2, 64)"),
]


@pytest.mark.parametrize(
    ("error", "function", "changes", "message"),
    [(tt.Unsupported, *row) for row in UNSUPPORTED]
    + [(tt.InvalidArgument, *row) for row in INVALID],
    ids=label,
)
def test_refusal(error, function, changes, message):
    with pytest.raises(error, match="^" + re.escape(message)):
        function(**arguments_of(function, **changes))


def test_tracing(device):
    *packed, cu_q, cu_k = sequences(device)
    q, k, v = random_qkv(device, 6, 32, batch=4)
    used, slopes, table = (
        indices([3, 0, 5, 6], device),
        torch.rand(4).to(device),
        shuffled_table(4, 1, device),
    )
    alibi = {"causal": True, "alibi_slopes": slopes}

    def model(q, k, v, packed, k_cache, v_cache):
        step = (q.detach(), k_cache, v_cache, k[:, :2].detach(), v[:, :2].detach())
        return [
            *fa2.flash_attn_kvpacked_func(
                q[..., :59], torch.stack([k, v], 2)[..., :59], return_attn_probs=True, **alibi
            ),
            *fa2.flash_attn_varlen_func(
                *packed, cu_q, cu_k, 40, 30, return_attn_probs=True, **alibi
            ),
            fa2.flash_attn_varlen_func(
                packed[0], k_cache, v_cache, cu_q, cu_k, 40, 30, block_table=table
            ),
            *fa2.flash_attn_with_kvcache(
                *step, cache_seqlens=used, return_softmax_lse=True, **alibi
            ),
            fa3.flash_attn_func(q, k, v, window_size=(4, -2)),
            fa3.flash_attn_varlen_func(*packed, cu_q, cu_k, 40, cu_k.diff().max(), used, used),
            *fa3.flash_attn_with_kvcache(*step, cache_seqlens=9, return_softmax_lse=True),
            *fa4.flash_attn_func(q, k, v, learnable_sink=slopes),
            *fa4.flash_attn_varlen_func(q, k, v, seqused_q=used, seqused_k=used),
            fa4.flash_attn_varlen_func(*step[:3], seqused_k=used)[0],
            fa4.flash_attn_varlen_func(*step[:3], seqused_q=used, page_table=table)[0],
        ]

    found = []
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        caches, leaf = [k.clone(), v.clone()], v.clone().requires_grad_()
        results = run(q, k, leaf, packed, *caches)
        (gradient,) = torch.autograd.grad(results[0].sum(), leaf)
        found.append([*results, *caches, gradient])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_tracing_with_symbolic_sizes_and_bounds():
    def model(q, k, v, left):
        options = {"window_size": (left, None), "max_seqlen_k": k.shape[1]}
        return fa4.flash_attn_varlen_func(q, k, v, **options)[0]

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    arguments = (*random_qkv("cpu", 6, 9), 3)
    assert torch.equal(compiled(*arguments), model(*arguments))


def test_the_latency_suite_pairs_each_stand_in_with_the_same_work(device):
    for name, call in compat_calls(*random_qkv(device, 8, 8)).items():
        result = call()
        if name.startswith("eager"):
            native = result
        assert torch.equal(result[0] if "FA4" in name else result, native), name
