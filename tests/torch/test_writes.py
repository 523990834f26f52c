"""Writes to caches and `out` land where they do in eager code, and autograd knows of them."""

import pytest
import torch

import truetile as tt
from programs import Module, ints

pytestmark = pytest.mark.usefixtures("fresh_compiler")

POOL = (8, 2, 4, 2, 8)


def append(q, k_cache, v_cache):
    tt.append_kv(q[:, 0], q[:, 1], k_cache, v_cache, ints("cpu", [1, 6]))
    return tt.attention(q, k_cache, v_cache)


def after_torch_wrote(q, pool):
    pool[3].mul_(2)
    return tt.attention(q, q, q, out=pool[2]) + pool[3]


def after_torch_wrote_it_all(q, pool):
    pool.add_(1)
    return append(q, pool[1], pool[2])


def after_a_read(q, pool):
    """Inductor moves the sum down to its use, and so needs the old values beside the new."""
    tt.attention(q, q, q, out=pool[0])
    before = pool[1] + 1
    tt.attention(2 * q, q, q, out=pool[3])
    return before + pool.sum(0)


def through_two_aliases(q, pool):
    return append(q, pool.detach()[1], pool.detach()[2])


def into_an_intermediate(q, pool):
    made = 3 * pool
    return append(q, made[1], made[3]) + made.sum(0)


# A function, and the views of one pool that are its inputs.
CASES = {
    "two inputs": (append, lambda pool: (pool[2], pool[3])),
    "after torch wrote": (after_torch_wrote, lambda pool: [pool[1:5]]),
    "after torch wrote it all": (after_torch_wrote_it_all, lambda pool: [pool[::2]]),
    "after a read": (after_a_read, lambda pool: [pool[1::2]]),
    "through two aliases": (through_two_aliases, lambda pool: [pool[:4]]),
    "into an intermediate": (into_an_intermediate, lambda pool: [pool]),
}


@pytest.mark.parametrize("how", ["aot_eager", "export", "inductor", "inductor, dynamic"])
@pytest.mark.parametrize("case", CASES)
def test_slices_of_a_pool_are_written_as_in_eager_code(case, how):
    function, views = CASES[case]
    q, pool = torch.randn(POOL[1:]), torch.randn(POOL)
    if how == "export":
        program = torch.export.export(Module(function), (q, *views(pool.clone())))
        traced = program.run_decompositions().module()
    else:
        backend, _, dynamic = how.partition(",")
        traced = torch.compile(function, fullgraph=True, backend=backend, dynamic=bool(dynamic))
    expected = pool.clone()
    torch.testing.assert_close(traced(q, *views(pool)), function(q, *views(expected)))
    torch.testing.assert_close(pool, expected)


def loss_then_append(q, k, v):
    loss = tt.attention(q, k, v).square().sum()
    append(q.detach(), k, v)
    return loss


def compiled_gradient(q, k, v):
    compiled = torch.compile(loss_then_append, fullgraph=True, backend="aot_eager")
    compiled(q.requires_grad_(), k, v).backward()


def transformed_gradient(q, k, v):
    torch.func.grad(lambda q: loss_then_append(q, k.clone(), v.clone()))(q)


@pytest.mark.parametrize("gradient", [compiled_gradient, transformed_gradient])
def test_backward_refuses_keys_that_were_written_since(gradient):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(*(torch.randn(POOL[1:]) for _ in "qkv"))
