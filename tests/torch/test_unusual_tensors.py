"""Tensors whose values do not simply lie in their memory, in every argument and gradient."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils import _pytree as pytree

import truetile as tt
from programs import PROGRAMS, half, tensors_of
from support import random_qkv
from truetile.compat.flash_attn import flash_attn_func

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NATIVE = [name for name in PROGRAMS if name != "stand_in"]


class Wrapper(torch.Tensor):
    """Has no memory of its own, and passes every op on to the tensor inside."""

    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device, **layout
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), keywords=None):
        results = op(*unwrapped(arguments), **unwrapped(keywords or {}))
        return pytree.tree_map_only(torch.Tensor, cls, results)


class Unwilling(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), keywords=None):
        if op.namespace == "truetile":
            return NotImplemented
        return super().__torch_dispatch__(op, types, arguments, keywords)


class Tagged(torch.Tensor):
    """Has memory, and only sees functions."""


def unwrapped(tree):
    return pytree.tree_map_only(Wrapper, lambda wrapper: wrapper.inner, tree)


def at_an_offset(tensor):
    raw = tensor.detach().reshape(-1).view(torch.uint8)
    moved = torch.cat([raw.new_zeros(64), raw])[64:]
    return moved.view(tensor.dtype).view(tensor.shape)


def shrunk(tensor, to):
    view = at_an_offset(tensor)
    view.untyped_storage().resize_(to(view.untyped_storage().nbytes()))
    return view


def zero_tensor(like):
    whole = torch._efficientzerotensor(like.numel() + 64, dtype=like.dtype, device=like.device)
    return whole[64:].view(like.shape)


SERVED = {
    "wrapper": lambda x: Wrapper(at_an_offset(x)),
    "collective": lambda x: AsyncCollectiveTensor(at_an_offset(x)),
    "tagged": lambda x: x.detach().as_subclass(Tagged),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
}
REFUSED = {
    "freed": lambda x: shrunk(x, lambda size: 0),
    "shrunk": lambda x: shrunk(x, lambda size: size - 1),
    "meta": lambda x: x.to("meta"),
    "fake": lambda x: FakeTensorMode().from_tensor(at_an_offset(x)),
    "unwilling": lambda x: Unwilling(at_an_offset(x)),
}


def calls_of(name, device):
    """Each call that the program makes of a public function, with its arguments."""
    calls, program = [], PROGRAMS[name]

    def spy(function):
        def call(*arguments, **keywords):
            calls.append((function, (arguments, keywords)))
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        for function in tt.__all__:
            if function.islower():
                patch.setattr(tt, function, spy(getattr(tt, function)))
        program.function(*program.arguments(device, 7))
    return calls


def with_each_tensor(arguments, change):
    """Copies of the arguments, in each of which one tensor is changed."""
    leaves, tree = pytree.tree_flatten(arguments)
    for index in (i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf)):
        copies = pytree.tree_map_only(torch.Tensor, at_an_offset, leaves)
        copies[index] = change(copies[index])
        yield pytree.tree_unflatten(copies, tree)


def bytes_after(function, arguments):
    """Those of the results, and of the arguments after the call."""
    results = function(*arguments[0], **arguments[1])
    tensors = unwrapped(tensors_of((results, arguments)))
    return [at_an_offset(x).reshape(-1).view(torch.uint8).cpu().numpy().tobytes() for x in tensors]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", SERVED)
@pytest.mark.parametrize("name", NATIVE)
def test_any_argument_may_be_a_subclass(name, kind, where):
    for function, arguments in calls_of(name, where):
        expected = bytes_after(function, next(with_each_tensor(arguments, lambda x: x)))
        for changed in with_each_tensor(arguments, SERVED[kind]):
            assert bytes_after(function, changed) == expected, function


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("name", NATIVE)
def test_an_argument_without_values_is_refused_by_name(name, kind, where):
    message = r"^[\w.\[\]]+ (exposes no memory|is on|is a (FakeTensor|Unwilling), which did not)"
    for function, arguments in calls_of(name, where):
        if kind in ("meta", "fake") and len(tensors_of(arguments)) == 1:
            continue  # which gives shapes
        for positional, keywords in with_each_tensor(arguments, REFUSED[kind]):
            with pytest.raises(tt.Error, match=message):
                function(*positional, **keywords)


LAZY = {
    "negated": (lambda x: torch._neg_view(at_an_offset(-x)), lambda x: x),
    "zero": (zero_tensor, torch.zeros_like),
}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", LAZY)
@pytest.mark.parametrize("name", ["q", "k", "v", "sinks"])
def test_lazy_views_are_read_as_their_values(name, kind, where):
    arguments = dict(zip("qkv", random_qkv(where, 9, 9), strict=True), sinks=half(where, 4))
    lazy, plain = (arguments | {name: make(arguments[name])} for make in LAZY[kind])
    assert torch.equal(tt.attention(**lazy), tt.attention(**plain))
    out = Wrapper(torch.empty_like(arguments["q"]))  # which takes the call through the dispatcher
    assert torch.equal(tt.attention(**lazy, out=out).inner, tt.attention(**plain))


def test_the_imaginary_part_of_a_conjugate_is_negative():
    q, k, v = random_qkv("cpu", 9, 9, dtype=torch.float32)
    lazy = torch.complex(v, v).conj().imag
    assert torch.equal(tt.attention(q, k, lazy), tt.attention(q, k, -v))


@pytest.mark.parametrize("route", [lambda q: q, Wrapper], ids=["direct", "dispatched"])
@pytest.mark.parametrize("make", [torch._neg_view, zero_tensor])
def test_lazy_views_are_not_written(make, route):
    q, k, v = random_qkv("cpu", 9, 9)
    with pytest.raises(tt.InvalidArgument, match=r"^out (is a lazily negated|exposes no memory)"):
        tt.attention(route(q), k, v, out=make(torch.empty_like(q)))


def merged(q, k, v):
    out, lse = tt.attention(q, k, v, return_lse=True)
    return tt.merge_attention([out, out], [lse, lse + 1])


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("index", [0, 1], ids=["dout", "dlse"])
@pytest.mark.parametrize("attend", [merged, lambda *qkv: tt.attention(*qkv, return_lse=True)])
def test_any_gradient_may_be_unusual(attend, index, where):
    qkv = [x.requires_grad_() for x in random_qkv(where, 9, 9)]
    results = attend(*qkv)
    arriving = torch.randn_like(results[index])

    def gradients(change):
        found = torch.autograd.grad(results[index], qkv, change(arriving), retain_graph=True)
        return torch.cat([x.flatten() for x in unwrapped(found)])

    for lazy, plain in (*LAZY.values(), *((each, lambda x: x) for each in SERVED.values())):
        assert torch.equal(gradients(lazy), gradients(plain))
    for kind in ("freed", "shrunk", "fake"):
        with pytest.raises(tt.Error, match="^" + ("dout", "dlse")[index]):
            gradients(REFUSED[kind])


def test_a_subclass_among_plain_tensors_has_a_gradient():
    q, k, v = (x.requires_grad_() for x in random_qkv("cpu", 9, 9))
    expected = torch.autograd.grad(tt.attention(q, k, v).sum(), (q, k))
    wrapper = Wrapper(k.detach()).requires_grad_()
    found = torch.autograd.grad(tt.attention(q, wrapper, v).sum(), (q, wrapper))
    assert all(map(torch.equal, unwrapped(found), expected))


@pytest.mark.parametrize("where", DEVICES)
def test_storage_that_is_freed_before_backward_is_refused(where):
    q, k, v = random_qkv(where, 9, 9)
    k = at_an_offset(k)
    out = tt.attention(q.requires_grad_(), k, v)
    k.untyped_storage().resize_(0)
    with pytest.raises(tt.InvalidArgument, match=r"^k exposes no memory \(its storage was freed"):
        out.sum().backward()


def test_freed_storage_is_refused_where_torch_would_read_it():
    freed, (q, k, v) = REFUSED["freed"], random_qkv("cpu", 9, 9)
    weight = tt.quantize(half("cpu", 8, 64), "mxfp8")
    narrow = [x[..., :12] for x in (q, k, v)]  # which is padded
    refusals = {
        "scale": lambda: tt.attention(q, k, v, scale=freed(torch.tensor(0.5))),
        "window": lambda: tt.attention(q, k, v, window=freed(torch.tensor([1, 2]))),
        "k": lambda: flash_attn_func(narrow[0], freed(narrow[1]), narrow[2]),
        "data": weight.state_dict,
    }
    weight.data.untyped_storage().resize_(0)
    for name, call in refusals.items():
        with pytest.raises(tt.InvalidArgument, match=f"^{name} exposes no memory"):
            call()


def test_autograd_knows_that_a_subclass_was_written():
    q, k, v = random_qkv("cpu", 9, 9)
    out = Wrapper(torch.ones_like(q))
    loss = (out * q.clone().requires_grad_()).sum()
    tt.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast_does_not_read_freed_storage():
    q, k, v = random_qkv("cpu", 9, 9, dtype=torch.float32)
    with torch.autocast("cpu"), pytest.raises(tt.InvalidArgument, match=r"^k exposes no memory"):
        tt.attention(q, REFUSED["freed"](k), v)


@pytest.mark.parametrize("name", "qkv")
def test_nested_tensors_are_refused(name):
    arguments = dict(zip("qkv", random_qkv("cpu", 9, 9), strict=True))
    nested = torch.nested.nested_tensor(list(arguments[name]), layout=torch.jagged)
    with pytest.raises(tt.InvalidArgument, match=f"^{name} is a nested tensor"):
        tt.attention(**arguments | {name: nested})


def test_explain_takes_what_has_memory_and_names_what_has_none():
    q, k, v = random_qkv("cpu", 9, 9)
    plan = tt.explain("attention", SERVED["tagged"](q), SERVED["collective"](k), v)
    assert plan.problem == tt.explain("attention", q, k, v).problem
    with pytest.raises(tt.InvalidArgument, match=r"^v exposes no memory \(it is a Wrapper"):
        tt.explain("attention", q, k, SERVED["wrapper"](v))
