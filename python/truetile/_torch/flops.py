"""What torch's FlopCounterMode counts for the ops.

As for SDPA, that is every pair of a query and a key of one sequence, masked or not. Like torch's
elementwise ops, those that multiply no matrices count nothing.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import flop_counter

from truetile._formats import Parts, value_shape
from truetile._torch.views import take_view, with_every_base, written_by

Arguments = SimpleNamespace  # an op's, by name
Formula = Callable[[Arguments], Any]

SPARSE_VALUE_DIM = 512  # the first columns of a key

_MODE = getattr(flop_counter, "_FlopCounterMode", flop_counter.FlopCounterMode)


def register(op: Any, formula: Formula, library: torch.library.Library) -> None:
    names = [argument.name for argument in op._schema.arguments]
    written = written_by(op)

    def count(*flat: Any, out_val: Any = None) -> Any:
        values = with_every_base(flat, written)
        for index in written:
            values[index] = take_view(*values[index : index + 3])
        return formula(Arguments(**dict(zip(names, values, strict=True))))

    # A counter copies the formulas when it is made, which may be before the ops are imported.
    def count_in(mode: Any, op: Any, types: Any, flat: Any, keywords: Any) -> Any:
        getattr(mode, "counter", mode).flop_registry.setdefault(op.overloadpacket, count)
        return mode.__torch_dispatch__(op, types, flat, keywords)

    flop_counter.register_flop_formula(op.overloadpacket, get_raw=True)(count)
    torch.library.register_torch_dispatch(op, _MODE, count_in, lib=library)


def attention(call: Arguments) -> Any:
    return 2 * _pairs(call) * (call.q.shape[-1] + call.v.shape[-1])


def attention_backward(call: Arguments) -> Any:
    """The scores again, and dP, dV, dQ and dK."""
    return 2 * _pairs(call) * (3 * call.q.shape[-1] + 2 * call.v.shape[-1])


def paged_attention(call: Arguments) -> Any:
    capacity = call.page_table.shape[1] * call.k_cache.shape[1]
    return _on_cache(call, call.kv_lens if _has_values(call.kv_lens) else capacity)


def kvcache_attention(call: Arguments) -> Any:
    capacity = call.k_cache.shape[1] * (1 if call.page_table is None else call.page_table.shape[1])
    cached = call.cache_seqlens_value if call.cache_seqlens is None else call.cache_seqlens
    if cached is None:
        cached = capacity
    if not _has_values(cached, call.cu_seqlens_k_new, call.cache_leftpad):
        return _on_cache(call, capacity)
    if getattr(cached, "ndim", None) == 0:
        cached = int(cached)
    new = 0 if call.k is None else _lengths(call.k, call.cu_seqlens_k_new)
    return _on_cache(call, cached + new - (0 if call.cache_leftpad is None else call.cache_leftpad))


def mla_decode(call: Arguments) -> Any:
    requests, *rows, latent_dim = call.q_nope.shape
    capacity = requests * call.page_table.shape[1] * call.kv_cache.shape[1]
    keys = int(call.kv_lens.sum()) if _has_values(call.kv_lens) else capacity
    return 2 * keys * math.prod(rows) * (2 * latent_dim + call.q_pe.shape[-1])


def packed_mla_decode(call: Arguments) -> Any:
    queries, heads, latent_dim = call.q_nope.shape
    pairs = queries * call.page_table.shape[1] * call.kv_cache.shape[1]
    if _has_values(call.kv_lens, call.cu_seqlens_q):
        pairs = int((call.kv_lens * call.cu_seqlens_q.diff().long()).sum())
    return 2 * pairs * heads * (2 * latent_dim + call.q_pe.shape[-1])


def sparse_attention(call: Arguments) -> Any:
    """Of every entry of a list, -1 or not."""
    lens = call.index_lens
    pairs = int(lens.sum()) if lens is not None and _has_values(lens) else call.indices.numel()
    dim = call.q.shape[2] + (0 if call.q_pe is None else call.q_pe.shape[2])
    return 2 * pairs * call.q.shape[1] * (dim + SPARSE_VALUE_DIM)


def indexer(call: Arguments) -> Any:
    queries, heads, dim = call.q.shape
    table, lens, offsets = call.page_table, call.kv_lens, call.cu_seqlens_q
    pairs = queries * call.k_cache.shape[1] * (1 if table is None else table.shape[1])
    if lens is not None and lens.numel() and _has_values(lens, offsets):
        each = queries // lens.shape[0] if offsets is None else offsets.long().diff()
        pairs = int((lens.long() * each).sum())
    return 2 * pairs * heads * dim


def scaled_mm(call: Arguments) -> Any:
    return 2 * call.a.shape[0] * _matrix_size(call.b_data, call, "b")


def grouped_mm(call: Arguments) -> Any:
    """Of every row, whether or not an expert has it."""
    return 2 * call.a.shape[0] * _matrix_size(call.b, call, "b")


def weight_gradient(call: Arguments) -> Any:
    return 2 * call.dout.numel() * call.a.shape[1]


def moe(call: Arguments) -> Any:
    return 3 * call.expert_ids.numel() * _matrix_size(call.up, call, "up")


def _matrix_size(data: torch.Tensor, call: Arguments, name: str) -> Any:
    """The values in each matrix of an operand."""
    scales, format, swizzled = (getattr(call, f"{name}_{part}") for part in Parts._fields[1:4])
    is_plain = scales is None
    return math.prod(
        (data.shape if is_plain else value_shape(Parts(data, scales, format, swizzled, None)))[-2:]
    )


def _pairs(call: Arguments) -> Any:
    """Of a query's head and a key."""
    q, k = call.q, call.k
    if q.ndim == 4:
        return math.prod(q.shape[:3]) * k.shape[1]
    if _has_values(call.cu_seqlens_q, call.cu_seqlens_k):
        return _dot(q, call.cu_seqlens_q, _lengths(k, call.cu_seqlens_k)) * q.shape[1]
    return math.prod(q.shape[:2]) * (call.max_seqlen_k or k.shape[0])


def _on_cache(call: Arguments, keys: Any) -> Any:
    """`keys` is the length of every request, or a tensor of each one's."""
    q, offsets = call.q, call.cu_seqlens_q
    if not _has_values(offsets):
        pairs = q.shape[0] * (int(keys.max()) if torch.is_tensor(keys) else keys)
    elif torch.is_tensor(keys) or offsets is not None:
        pairs = _dot(q, offsets, keys)
    else:
        pairs = q.shape[0] * q.shape[1] * keys
    return 2 * pairs * q.shape[-2] * (q.shape[-1] + call.v_cache.shape[-1])


def _dot(q: torch.Tensor, offsets: Any, keys: Any) -> int:
    """The sum over sequences of queries times keys."""
    return int((_lengths(q, offsets) * (keys.long() if torch.is_tensor(keys) else keys)).sum())


def _lengths(rows: torch.Tensor, offsets: Any) -> Any:
    return rows.shape[1] if offsets is None else offsets.long().diff()


def _has_values(*values: Any) -> bool:
    return not any(torch.is_tensor(x) and (x.is_meta or is_fake(x)) for x in values)
