"""torch.func and torch.vmap."""

import pytest
import torch
from torch.func import functionalize, grad, hessian, jacrev, jvp, vjp, vmap

import truetile as tt
from programs import PROGRAMS, half, ints, tensors_of
from support import plain_attention

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def dense(q, k, v, sinks):
    return tt.attention(q, k, v, causal=True, sinks=sinks, deterministic=True, return_lse=True)


def without_sinks(q, k, v, sinks):
    out, lse = dense(q, k, v, None)
    return out, lse + sinks[0]


def packed(q, k, v, sinks):
    offsets = ints(q.device, [0, 3, 9])
    return tt.varlen_attention(
        q[0], k[0], v[0], offsets, offsets, sinks=sinks, deterministic=True, return_lse=True
    )


def merged(q, k, v, sinks):
    parts = dense(q, k, v, sinks), dense(q.detach(), k.detach().flip(1), v.detach(), None)
    return tt.merge_attention([part[0] for part in parts], [part[1] for part in parts])


FORMS = [dense, without_sinks, packed, merged]


def samples(device, count=3):
    shapes = [(2, 9, 4, 16), (2, 9, 2, 16), (2, 9, 2, 8), (4,)]
    return [half(device, count, *shape) for shape in shapes]


def loss_of(attend):
    return lambda *tensors: sum(x.float().square().sum() for x in attend(*tensors))


def by_autograd(attend, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(loss_of(attend)(*leaves), leaves)


def stacked(results):
    return tuple(map(torch.stack, zip(*results, strict=True)))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("attend", FORMS)
def test_grad_and_vjp_are_autograds(attend, where):
    tensors = [x[0] for x in samples(where)]
    expected = by_autograd(attend, tensors)
    assert all(map(torch.equal, grad(loss_of(attend), (0, 1, 2, 3))(*tensors), expected))
    loss, pull_back = vjp(loss_of(attend), *tensors)
    assert all(map(torch.equal, pull_back(torch.ones_like(loss)), expected))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (2, 0, 1, None), (None, 0, 0, None)], ids=str)
@pytest.mark.parametrize("attend", FORMS)
def test_vmap_is_a_loop(attend, axes, where):
    pairs = list(zip(samples(where), axes, strict=True))
    mapped = [x[0] if axis is None else x.movedim(0, axis) for x, axis in pairs]
    each = [[x[0 if axis is None else i] for x, axis in pairs] for i in range(3)]
    torch.testing.assert_close(vmap(attend, axes)(*mapped), stacked(attend(*x) for x in each))

    expected = stacked(by_autograd(attend, x) for x in each)
    torch.testing.assert_close(vmap(grad(loss_of(attend), (0, 1, 2, 3)), axes)(*mapped), expected)
    dk = by_autograd(vmap(attend, axes), mapped)[1]  # autograd around vmap
    torch.testing.assert_close(dk, expected[1])


def test_jacobians():
    q, k, v = torch.randn(3, 1, 3, 1, 8)
    expected = jacrev(lambda q: plain_attention(q, k, v)[0])(q)
    torch.testing.assert_close(jacrev(lambda q: tt.attention(q, k, v))(q), expected)
    found = torch.autograd.functional.jacobian(lambda q: tt.attention(q, k, v), q, vectorize=True)
    torch.testing.assert_close(found, expected)


def test_vmap_over_the_backward_of_an_ordinary_call():
    q, k, v = torch.randn(3, 1, 3, 1, 8)
    out, douts = tt.attention(q.requires_grad_(), k, v), torch.randn(2, *q.shape)

    def dq(dout):
        return torch.autograd.grad(out, q, dout, retain_graph=True)[0]

    assert torch.equal(vmap(dq)(douts), torch.stack([dq(dout) for dout in douts]))


def test_transforms_compile():
    tensors = samples("cpu")
    function = vmap(grad(loss_of(dense)))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors), function(*tensors))


def test_dropout_follows_vmaps_randomness():
    q = half("cpu", 1, 16, 2, 8).expand(2, -1, -1, -1, -1)

    def drop(randomness):
        return vmap(lambda q: tt.attention(q, q, q, dropout_p=0.5), randomness=randomness)(q)

    assert torch.equal(*drop("same"))
    assert not torch.equal(*drop("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        drop("error")


@pytest.mark.parametrize("name", ["write", "serve", "generate", "decode"])
def test_vmap_reads_and_writes_each_samples_own_cache(name):
    program = PROGRAMS[name]
    each = []
    for seed in range(2):
        torch.manual_seed(seed)
        each.append(program.make("cpu", 7))
    axes = tuple(0 if torch.is_tensor(x) else None for x in each[0])
    mapped = [torch.stack(x) if torch.is_tensor(x[0]) else x[0] for x in zip(*each, strict=True)]
    found = tensors_of((vmap(program.function, axes)(*mapped), mapped))
    expected = stacked(tensors_of((program.function(*x), x)) for x in each)
    torch.testing.assert_close(tuple(found), expected, rtol=0, atol=0)


def test_vmap_quantises_and_multiplies():
    x, weight = half("cpu", 3, 5, 64), tt.quantize(half("cpu", 8, 64), "nvfp4")

    def layer(x):
        return tt.scaled_mm(tt.quantize(x, "nvfp4"), weight)

    assert torch.equal(vmap(layer)(x), torch.stack([layer(each) for each in x]))


def test_vmap_refuses_to_write_every_sample_to_one_place():
    q = half("cpu", 2, 1, 3, 2, 8)
    out = torch.empty_like(q[0])
    with pytest.raises(tt.InvalidArgument, match=r"^out is written, and vmap does not map over it"):
        vmap(lambda q: tt.attention(q, q, q, out=out))(q)


def test_vmap_refuses_to_write_what_another_sample_uses():
    q = half("cpu", 3, 1, 3, 2, 8)
    attend = vmap(lambda q, out: tt.attention(q, q, q, out=out))
    with pytest.raises(tt.InvalidArgument, match=r"^out is written, and its samples overlap"):
        attend(q, torch.empty_like(q[0]).expand_as(q))
    with pytest.raises(tt.InvalidArgument, match=r"^out is written, and overlaps q"):
        attend(q[:2], q[1:])
    interleaved = torch.stack([q, q], 1)
    assert torch.equal(attend(*interleaved.unbind(1)), attend(q, torch.empty_like(q)))


def test_functionalize():
    tensors = [x[0] for x in samples("cpu")]
    assert all(map(torch.equal, functionalize(dense)(*tensors), dense(*tensors)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_missing_derivatives_are_refused_and_never_zero():
    q, k, v = torch.randn(3, 1, 3, 1, 8)

    def loss(q):
        return tt.attention(q, k, v).square().sum()

    with pytest.raises(tt.Unsupported, match="second derivative"):
        grad(lambda q: grad(loss)(q).sum())(q)
    for forward_mode in (lambda: jvp(loss, (q,), (q,)), lambda: hessian(loss)(q)):
        with pytest.raises(tt.Unsupported, match="forward-mode"):
            forward_mode()
    with pytest.raises(tt.Unsupported, match=r"^scale is a dual tensor"):
        jvp(lambda scale: tt.attention(q, k, v, scale=scale), (q.sum(),), (q.sum(),))
    with pytest.raises(tt.Unsupported, match="kvcache_attention has no derivative"):
        grad(lambda q: vmap(lambda q: tt.kvcache_attention(q, k, v))(q).sum())(q[None])
