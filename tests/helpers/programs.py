"""Small programs that between them call every operation in every form, for torch to trace."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import truetile as tt
from truetile._dispatch import backend_of
from truetile.compat import deep_gemm, flash_mla, nvf_cutlass, sgl_kernel


class Program(NamedTuple):
    function: Callable
    make: Callable  # (device, n) -> arguments, whose lengths follow n

    def arguments(self, device, n):
        torch.manual_seed(n)
        return self.make(device, n)


def half(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def train(q, k, v, sinks, slopes, offsets, longest):
    options = {"deterministic": True, "return_lse": True}
    near = tt.attention(q, k, v, window=(longest, 1), softcap=20.0, sinks=sinks, **options)
    far = tt.attention(q, k, v, causal=True, scale=0.2, alibi_slopes=slopes, **options)
    packed = tt.varlen_attention(
        q[0], k[0], v[0], offsets, offsets, max_seqlen_q=longest, deterministic=True
    )
    return *tt.merge_attention([near[0], far[0]], [near[1], far[1]]), packed


def train_arguments(device, n):
    q, k, v = half(device, 2, n, 6, 16), half(device, 2, n, 3, 16), half(device, 2, n, 3, 8)
    leaves = [tensor.requires_grad_() for tensor in (q, k, v, half(device, 6))]
    return *leaves, torch.rand(6, device=device), ints(device, [0, 4, n]), n - 4


def hide(q, visible, ends, bias, table):
    masks = visible, tt.Mask.from_intervals(ends - 3, ends, q.shape[1])
    biases = {"bias": bias, "relative_bias": table, "deterministic": True}
    return [tt.attention(q, q, q, mask=mask, **biases) for mask in masks]


def hide_arguments(device, n):
    visible, ends = torch.rand(n, n).to(device) < 0.7, ints(device, [[[[4]] * n]])
    q, bias, table = half(device, 2, n, 4, 16), half(device, 4, n, n), half(device, 1, 2 * n - 1)
    return q.requires_grad_(), visible, ends, bias.requires_grad_(), table.requires_grad_()


def speculate(q, cache, table, lengths, tree, outs):
    tt.attention(q, cache, cache, mask=tree[0, :1], out=outs[0])
    tt.paged_attention(q, cache, cache, table, lengths, mask=tree, out=outs[1])
    return tt.paged_attention(q, cache, cache, table, lengths, mask=tree)


def speculate_arguments(device, n):
    requests = torch.arange(n, device=device)[:, None], ints(device, [9] * n)
    tree = torch.rand(3 * n, 3).to(device) < 0.7
    q, cache = half(device, n, 3, 4, 32), half(device, n, 16, 2, 32)
    return q, cache, *requests, tree, half(device, 2, n, 3, 4, 32)


def write(q, offsets, outs):
    _, lse = tt.attention(q, q, q, return_lse=True, out=outs[:2])
    return lse, tt.varlen_attention(q[0], q[1], q[1], offsets, offsets, out=outs[2]) + 1


def write_arguments(device, n):
    return half(device, 2, n, 4, 16), ints(device, [0, 4, n]), half(device, 3, n, 4, 16)


def serve(q, kv, pool, table, lengths, slots, v_scale, out):
    cache, scales = (pool[:, 0], pool[:, 1]), {"k_scale": 0.5, "v_scale": v_scale}
    tt.append_kv(kv[0], kv[1], *cache, slots, **scales)
    tt.paged_attention(q, *cache, table, lengths, num_splits=2, out=out, **scales)
    return tt.paged_attention(q, *cache, table, lengths, return_lse=True, **scales)


def serve_arguments(device, n):
    q, out = half(device, n, 1, 4, 32), half(device, n, 1, 4, 32)
    table = torch.arange(n, device=device)[:, None]
    requests = (table, ints(device, [3] * n), table[:, 0] * 16 + 2)
    kv = half(device, 2, n, 2, 32)
    pool = half(device, 3, 20, 2, 16, 2, 32)[1]  # one layer's, so it has an offset of its own
    return q, kv, pool, *requests, torch.tensor(2.0, device=device), out


def generate(q, k, k_cache, v_cache, length, lengths, cos, sin, outs):
    cache, rotary = (k_cache, v_cache), {"rotary_cos": cos, "rotary_sin": sin}
    first = tt.kvcache_attention(q, *cache, k, k, cache_seqlens=length, **rotary)
    tt.kvcache_attention(q, *cache, k, k, cache_seqlens=lengths, out=outs[0])
    tt.kvcache_attention(q, *cache, cache_seqlens=lengths, out=outs[1])
    return first, *tt.kvcache_attention(q, *cache, return_lse=True)


def generate_arguments(device, n):
    q, k = half(device, 3, 1, 4, 32), half(device, 3, 1, 2, 32)
    cache = [half(device, 3, 24, 2, 32) for _ in "kv"]
    rotary = [half(device, 24, 8) for _ in range(2)]
    return q, k, *cache, n, ints(device, [n + 1, 2, 0]), *rotary, half(device, 2, 3, 1, 4, 32)


def decode(q, cache, table, lengths, kv_scale, out, offsets):
    nope, pe, rest = q[..., :512], q[..., 512:], (cache, table, lengths)
    tt.mla_decode(nope, pe, *rest, scale=0.1, kv_scale=kv_scale, out=out)
    tt.mla_decode(nope[:, 1], pe[:, 0], *rest, scale=0.1, cu_seqlens_q=offsets, out=out[:, 1])
    return (
        tt.mla_decode(nope[:, 1], pe[:, 1], *rest, scale=0.1, cu_seqlens_q=offsets),
        *tt.mla_decode(nope[:, 0], pe[:, 0], *rest, scale=0.1, kv_scale=2.0, return_lse=True),
    )


def decode_arguments(device, n):
    requests = (torch.arange(n, device=device)[:, None], ints(device, [5] * n))
    q, cache, out = (
        half(device, n, 2, 3, 576),
        half(device, 20, 16, 576),
        half(device, n, 2, 3, 512),
    )
    return q, cache, *requests, torch.tensor([0.5], device=device), out, ints(device, range(n + 1))


def pick(q, kv, keys, caches, index_q, weights, table, lengths, sinks, outs):
    cache, indexed, slots = caches[0], caches[1], table.flatten()[: kv.shape[0]] * 8 + 1
    tt.append_latent(kv, cache, slots, cache_format="deepseek_v3.2")
    tt.append_latent(keys, indexed, slots, cache_format="deepseek_indexer")
    requests = {"k_cache": indexed, "page_table": table, "kv_lens": lengths}
    tt.select_keys(index_q, weights, **requests, top_k=3, positions=True, out=outs[0])
    chosen, lens = tt.select_keys(index_q, weights, **requests, top_k=3, return_lens=True)
    options = {"scale": 0.1, "cache_format": "deepseek_v3.2"}
    tt.sparse_attention(q, cache, chosen, **options, index_lens=lens, out=outs[1])

    # These two serve the compat modules.
    ops, lists = backend_of("q", q).ops, {"q": q, "kv_cache": cache, "indices": chosen}
    ops.score_keys(q=index_q, weights=weights, **requests, scores=outs[2], from_start=False)
    ops.sparse_attention_with_maxima(**lists, **options, maxima=outs[3], out=outs[4])
    return (
        ops.sparse_attention_with_maxima(**lists, **options, maxima=outs[3]),
        *tt.sparse_attention(q, cache, chosen, **options, sinks=sinks, return_lse=True),
    )


def pick_arguments(device, n):
    caches = [torch.zeros(2 * n, 8, width, dtype=torch.uint8, device=device) for width in (656, 36)]
    tokens = half(device, n, 4, 576), half(device, n, 576), half(device, n, 32)
    index_q = half(device, n, 2, 32).to(torch.float8_e4m3fn).view(torch.uint8)  # for opcheck
    requests = torch.arange(2 * n, device=device).view(n, 2), ints(device, [12] * n)
    scores, maxima = torch.zeros(n, 16, device=device), torch.zeros(4, n, device=device)
    slots, out = ints(device, [[0] * 3] * n), half(device, n, 4, 512)
    weights, outs = torch.rand(n, 2).to(device), [slots, out, scores, maxima, out.clone()]
    return *tokens, caches, index_q, weights, *requests, half(device, 4), outs


def multiply(x, experts, nvfp4, alpha, bias, out):
    mx, nv = tt.quantize(x, "mxfp8", rounding="floor"), tt.quantize(x, "nvfp4", swizzled=True)
    halved = tt.BlockScaled(mx.data, mx.scales, "mxfp8", global_scale=0.5)
    tt.scaled_mm(halved, experts[0], alpha=alpha, out=out)
    return (
        tt.scaled_mm(x, experts[1], alpha=2.0, bias=bias, out_dtype=torch.float32),
        tt.scaled_mm(nv, nvfp4),
        tt.dequantize(mx.to_swizzled(), "float16"),
        nv.to_linear(),
        tt.scaled_mm(mx._repacked(), experts._repacked()[1]),
        nvfp4._repacked().to_linear(),
        tt.quantize(x, "nvfp4", global_scale=alpha),
        tt.scaled_mm(tt.quantize(x, "fp8_1x128"), tt.quantize(x[:3], "fp8_128x128")),
    )


def multiply_arguments(device, n):
    experts = tt.quantize(half(device, 2, 24, 96), "mxfp4")
    blocks = experts.data.view(torch.uint8).unflatten(-1, (3, 16))  # as in gpt-oss
    weights = (
        tt.BlockScaled(blocks, experts.scales, "mxfp4"),
        tt.quantize(half(device, 40, 96), "nvfp4"),
    )
    alpha = torch.tensor(3.0, device=device)
    return half(device, n, 96), *weights, alpha, half(device, 24), half(device, n, 24)


def learn_experts(x, plain, codes, bias, offsets):
    return tt.grouped_mm(x, plain, offsets, bias=bias), tt.grouped_mm(x, codes, offsets)


def learn_experts_arguments(device, n):
    x, plain, bias = (
        half(device, *shape).requires_grad_() for shape in [(n, 32), (2, 16, 32), (2, 16)]
    )
    return x, plain, tt.quantize(half(device, 2, 8, 32), "mxfp4"), bias, ints(device, [1, 3, n])


def route(x, up, down, ids, weights, offsets, outs):
    tt.moe(x, up, down, ids, weights, activation="gpt_oss", out=outs[0])
    tt.grouped_mm(tt.quantize(x, "nvfp4"), down, offsets, out=outs[1])
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(
        x, down, outs[2], offsets[:3] * 0 + 2, use_psum_layout=True
    )
    return tt.moe(x, up, down, ids, weights, activation_format="nvfp4")


def route_arguments(device, n):
    up, down = tt.quantize(half(device, 3, 64, 32), "nvfp4"), half(device, 3, 32, 32)
    ids, outs = torch.randint(-1, 3, (n, 2)).to(device), [half(device, n, 32) for _ in range(3)]
    return half(device, n, 32), up, down, ids, half(device, n, 2), ints(device, [0, 2, 2, n]), outs


def stand_in(q, cache, table, lengths, a, b, alpha):
    metadata = flash_mla.get_mla_metadata(lengths, 6, 1)
    newer, _ = flash_mla.get_mla_metadata()
    requests = (q, cache[:, :, None], table, lengths, 512)
    workspace = q.new_empty(sgl_kernel.cutlass_mla_get_workspace_size(16, 4))
    nope, pe = q[:, 0, :, :512], q[:, 0, :, 512:]
    return (
        *flash_mla.flash_mla_with_kvcache(*requests, *metadata),
        *flash_mla.flash_mla_with_kvcache(*requests, newer, causal=True),
        sgl_kernel.cutlass_mla_decode(nope, pe, cache, lengths, table, workspace, 0.1),
        nvf_cutlass.mxfp8_scaled_mm(a.data, b.data, a.scales, b.scales, alpha, torch.float16),
    )


def stand_in_arguments(device, n):
    operands = [tt.quantize(half(device, rows, 64), "mxfp8", swizzled=True) for rows in (n, 32)]
    return *decode_arguments(device, n)[:4], *operands, torch.tensor([3.0], device=device)


def narrow(x, scale, offsets, cache, lengths, outs):
    q, scales = x.to(torch.float8_e4m3fn), {"q_scale": scale, "k_scale": 0.5, "v_scale": scale}
    table, step = offsets[:2, None] * 0, {"cache_seqlens": lengths, **scales}
    packed = q[0], q[0], q[0], offsets, offsets
    tt.attention(q, q, q, **scales, out=outs[0])
    tt.varlen_attention(*packed, **scales, out=outs[1][0])
    tt.paged_attention(q, cache, cache, table, lengths, **scales, out=outs[2])
    tt.kvcache_attention(q, cache, cache, **step, out=outs[3])
    k_cache, v_cache = cache.clone(), cache.clone()
    tt.kvcache_attention(q, k_cache, v_cache, q[:, :1], q[:, :1], **step, out=outs[4])
    return (
        tt.attention(x, x, x, fast=True),
        tt.varlen_attention(*packed, **scales),
        tt.paged_attention(q, cache, cache, table, lengths, **scales),
        tt.kvcache_attention(q, cache, cache, **step),
        tt.kvcache_attention(q, k_cache, v_cache, q[:, 1:2], q[:, 1:2], **step),
    )


def narrow_arguments(device, n):
    cache, outs = half(device, 2, 16, 3, 16), [half(device, 2, n, 3, 16).half() for _ in range(5)]
    scale, lengths = torch.rand(2, 3).to(device) + 1, ints(device, [9, 4])
    return (
        half(device, 2, n, 3, 16),
        scale,
        ints(device, [0, 4, n]),
        cache.to(torch.float8_e4m3fn),
        lengths,
        outs,
    )


PROGRAMS = {
    "train": Program(train, train_arguments),
    "hide": Program(hide, hide_arguments),
    "speculate": Program(speculate, speculate_arguments),
    "write": Program(write, write_arguments),
    "serve": Program(serve, serve_arguments),
    "generate": Program(generate, generate_arguments),
    "narrow": Program(narrow, narrow_arguments),
    "decode": Program(decode, decode_arguments),
    "pick": Program(pick, pick_arguments),
    "multiply": Program(multiply, multiply_arguments),
    "learn_experts": Program(learn_experts, learn_experts_arguments),
    "route": Program(route, route_arguments),
    "stand_in": Program(stand_in, stand_in_arguments),
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def tensors_of(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def effects(function, arguments):
    """Copies of the results and of the arguments after the call, and the gradients."""
    results, inputs = tensors_of(function(*arguments)), tensors_of(arguments)
    values = [x.view(torch.uint8) if x.element_size() == 1 else x for x in results + inputs]
    values = [x.detach().clone() for x in values]
    if leaves := [x for x in inputs if x.requires_grad]:
        loss = sum(x.float().square().sum() for x in results)
        return values, [x.clone() for x in torch.autograd.grad(loss, leaves)]
    return values, []


def check_effects(actual, expected):
    """The same kernels ran. Only the sums of several gradients may be rounded elsewhere."""
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
    for gradient, eager in zip(actual[1], expected[1], strict=True):
        torch.testing.assert_close(gradient, eager, rtol=0, atol=2**-6 * eager.abs().max().item())
