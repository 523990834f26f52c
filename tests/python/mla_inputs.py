"""Arguments of mla_decode, and a plain reference for it and for its stand-ins."""

import math

import torch

from support import check_lse, largest_error

SCALE = 192**-0.5
FP8 = torch.float8_e4m3fn


def mla_inputs(device, lengths, rows=(16,), *, page_size=16, dtype=torch.bfloat16):
    """`rows` is (heads,) or (queries, heads). Pages are shuffled, and spare slots hold NaN."""
    width = max(lengths, default=0) // page_size + 1
    table = torch.randperm(len(lengths) * width).view(len(lengths), width).int()
    cache = torch.full((table.numel(), page_size, 576), math.nan)
    for pages, length in zip(table, lengths, strict=True):
        positions = torch.arange(length)
        cache[pages[positions // page_size], positions % page_size] = torch.randn(length, 576)
        pages[math.ceil(length / page_size) :] = -1
    return {
        "q_nope": torch.randn(len(lengths), *rows, 512).to(device, dtype),
        "q_pe": torch.randn(len(lengths), *rows, 64).to(device, dtype),
        "kv_cache": cache.to(device, dtype),
        "page_table": table.to(device),
        "kv_lens": torch.tensor(lengths, dtype=torch.int32, device=device),
        "scale": SCALE,
    }


def plain_mla(inputs, dtype=torch.float64, causal=True):
    """The textbook formula in `dtype`, with results shaped like those of mla_decode."""
    q = torch.cat([inputs["q_nope"], inputs["q_pe"]], -1).to(dtype)
    if q.ndim == 3:
        with_queries = {name: inputs[name][:, None] for name in ("q_nope", "q_pe")}
        out, lse = plain_mla(inputs | with_queries, dtype)
        return out[:, 0], lse[..., 0]
    cache = (inputs["kv_cache"].double() * float(inputs.get("kv_scale", 1))).to(dtype)
    out, lse = q.new_zeros(*q.shape[:3], 512), q.new_zeros(q.shape[:3])
    for request, length in enumerate(inputs["kv_lens"].tolist()):
        keys = cache[inputs["page_table"][request]].flatten(0, 1)
        for query in range(q.shape[1]):
            seen = keys[: max(length - (q.shape[1] - 1 - query if causal else 0), 0)]
            scores = q[request, query] @ seen.T * inputs["scale"]
            out[request, query] = scores.softmax(-1) @ seen[:, :512]
            lse[request, query] = scores.logsumexp(-1)
    return out, lse.mT


def check_mla(inputs, out, lse=None, causal=True):
    """At most twice the error of plain PyTorch in the same dtype, against float64."""
    exact, exact_lse = plain_mla(inputs, causal=causal)
    plain, _ = plain_mla(inputs, out.dtype, causal)
    assert (out.shape, out.dtype) == (exact.shape, inputs["q_nope"].dtype)
    assert largest_error(out, exact) <= 2 * largest_error(plain, exact)
    if lse is not None:
        check_lse(lse, exact_lse, {})


def replayed(call, kv_lens):
    """Captures `call` with lengths of at most 1, and replays it with the real ones."""
    real = kv_lens.clone()
    kv_lens.clamp_(max=1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    kv_lens.copy_(real)
    graph.replay()
    torch.cuda.synchronize()
    return results
