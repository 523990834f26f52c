"""torch's FlopCounterMode."""

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import truetile as tt
from programs import half, ints
from support import plain_attention, random_qkv, run_python
from truetile._torch.operation import Operation


def count(function, *arguments, **keywords):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **keywords)
    return counter.get_total_flops()


def on_meta(arguments):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), arguments)


def test_the_first_call_of_a_process_is_counted():
    code = """
        import torch, truetile as tt
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            tt.attention(*torch.zeros(3, 2, 32, 4, 64))
        print(counter.get_total_flops())
    """
    assert run_python(code) == "2097152"


def test_attention_counts_the_products_of_the_plain_formula():
    q, k, v = random_qkv("cpu", 5, 7, dims=(16, 8))
    forward = count(plain_attention, q, k, v)
    assert count(tt.attention, q, k, v, causal=True) == forward
    assert count(tt.attention, q, k, v, out=half("cpu", 2, 5, 4, 8)) == forward

    # Backward has two products for each of forward's, and computes the scores again.
    backward = 2 * forward + forward * 16 // (16 + 8)
    q.requires_grad_()
    assert count(lambda: tt.attention(q, k, v).sum().backward()) == forward + backward
    assert count(tt.attention(q, k, v).sum().backward) == backward


def test_packed_sequences_count_their_own_pairs():
    q, k, v = (x[0].requires_grad_() for x in random_qkv("cpu", 5, 7, dims=(16, 16)))
    arguments = (q, k, v, ints("cpu", [0, 2, 5]), ints("cpu", [0, 6, 7]))
    per_pair = 4 * 4 * 16
    assert count(tt.varlen_attention, *arguments) == (2 * 6 + 3 * 1) * per_pair
    assert count(tt.varlen_attention(*arguments).sum().backward) == 15 * per_pair * 5 // 2
    assert count(tt.varlen_attention, *on_meta(arguments), max_seqlen_k=6) == 5 * 6 * per_pair


@pytest.mark.parametrize("packed", [False, True])
def test_a_cache_counts_the_keys_that_it_holds(packed):
    q, cache, new = half("cpu", 2, 3, 4, 16), half("cpu", 2, 2, 16, 2, 16), half("cpu", 2, 3, 2, 16)
    queries = {"cu_seqlens_q": ints("cpu", [0, 3, 6])} if packed else {}
    q, per_key = q.flatten(0, 1) if packed else q, 3 * 4 * 4 * 16
    paged = (q, *cache, ints("cpu", [[0], [1]]), ints("cpu", [5, 9]))
    assert count(tt.paged_attention, *paged, **queries) == 14 * per_key
    assert count(tt.paged_attention, *on_meta(paged), **on_meta(queries)) == 32 * per_key

    def step(*new, **keywords):
        return count(tt.kvcache_attention, q, *cache, *new, **queries, **keywords) / per_key

    assert step() == 32
    assert step(new, new, cache_seqlens=4) == step(new, new, cache_seqlens=ints("cpu", 4)) == 14
    assert step(new, new, cache_seqlens=ints("cpu", [4, 1]), cache_leftpad=ints("cpu", [2, 0])) == 9


def test_a_write_counts_its_view_of_a_pool(monkeypatch):
    """Compiled code passes the pool once, in place of the keys and values that lie in it."""
    q, new, pool = half("cpu", 2, 3, 4, 16), half("cpu", 2, 3, 2, 16), half("cpu", 2, 2, 16, 2, 16)
    calls, decode = [], Operation.decode

    def spy(operation, flat):
        calls.append((operation.op, flat))
        return decode(operation, flat)

    def step(pool):
        return tt.kvcache_attention(q, pool[0], pool[1], new, new, cache_seqlens=4)

    monkeypatch.setattr(Operation, "decode", spy)
    torch.compile(step, fullgraph=True, backend="aot_eager")(pool)
    op, flat = calls[-1]
    assert count(op, *flat) == count(step, pool) == 14 * 3 * 4 * 4 * 16


def test_mla_counts_keys_of_576_and_values_of_512():
    q, cache = half("cpu", 2, 3, 576), half("cpu", 2, 16, 576)
    arguments = (q[..., :512], q[..., 512:], cache, ints("cpu", [[0], [1]]), ints("cpu", [5, 9]))
    assert count(tt.mla_decode, *arguments, scale=0.1) == 2 * 14 * 3 * (576 + 512)


def test_sparse_attention_counts_the_entries_of_its_lists():
    arguments = half("cpu", 2, 3, 576), half("cpu", 2, 16, 576), ints("cpu", [[0, -1, 5]] * 2)
    options, per_key = {"scale": 0.1, "index_lens": ints("cpu", [3, 1])}, 2 * 3 * (576 + 512)
    assert count(tt.sparse_attention, *arguments, scale=0.1) == 6 * per_key
    assert count(tt.sparse_attention, *arguments, **options) == 4 * per_key
    assert count(tt.sparse_attention, *on_meta(arguments), **on_meta(options)) == 6 * per_key


def test_the_indexer_counts_the_keys_of_each_request():
    q, cache = torch.zeros(4, 3, 32, dtype=torch.uint8), torch.zeros(2, 16, 36, dtype=torch.uint8)
    arguments = q, torch.ones(4, 3), cache, ints("cpu", [[0], [1]]), ints("cpu", [5, 9])

    def pairs(*arguments, **options):
        return count(tt.select_keys, *arguments, top_k=2, **options) / (2 * 3 * 32)

    assert pairs(*arguments) == 2 * 5 + 2 * 9
    assert pairs(*arguments, cu_seqlens_q=ints("cpu", [0, 1, 4])) == 5 + 3 * 9
    assert pairs(*arguments[:3]) == pairs(*on_meta(arguments)) == 4 * 16


def test_a_scaled_product_counts_as_a_plain_one():
    a, b = half("cpu", 5, 64), half("cpu", 8, 64)
    expected, weight = count(torch.mm, a, b.T), tt.quantize(b, "mxfp4")
    assert count(lambda: tt.scaled_mm(tt.quantize(a, "mxfp4"), weight)) == expected
    assert count(tt.scaled_mm, a, weight, out=half("cpu", 5, 8)) == expected
