"""The registered ops, and tensors that have only a shape."""

from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import truetile as tt
import truetile.ops
from programs import PROGRAMS, check_effects, effects, half, tensors_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
OPS = sorted(
    name.removeprefix("truetile::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("truetile::")
)
DIFFERENTIABLE = (
    *("attention", "attention_with_residual", "merge_attention", "grouped_mm"),
    *("varlen_attention", "varlen_attention_with_residual"),
    *("masked_attention", "masked_attention_with_residual"),
)


class Recorder(TorchDispatchMode):
    """Keeps the arguments of each op's first call."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "truetile":
            self.calls.setdefault(op.name().removeprefix("truetile::"), arguments)
        return op(*arguments, **keywords or {})


@pytest.fixture(scope="module", params=DEVICES)
def calls(request):
    with Recorder() as recorder:
        for program in PROGRAMS.values():
            effects(program.function, program.arguments(request.param, 7))
    calls = recorder.calls
    for name in ("attention", "varlen_attention"):  # which give way when a gradient is wanted
        calls[name] = calls[f"{name}_with_residual"]
        calls[f"{name}_backward"] = calls[f"{name}_backward_with_residual"][:-1]
    calls["masked_attention"] = calls["masked_attention_with_residual"]
    return calls


def test_the_programs_reach_every_op(calls):
    assert "attention" in OPS
    assert sorted(calls) == OPS


def test_released_schemas_never_change():
    """Exported programs hold them."""
    for line in (Path(__file__).parent / "released_schemas.txt").read_text().splitlines():
        name = line.partition("(")[0].removeprefix("truetile::")
        assert str(getattr(torch.ops.truetile, name).default._schema) == line


@pytest.mark.parametrize("name", OPS)
def test_opcheck(calls, name, monkeypatch):
    def widened(x):  # opcheck looks for mutation with allclose, which takes no FP8
        return x.float() if x.dtype == torch.float8_e4m3fn else x

    close = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda *x, **rest: close(*map(widened, x), **rest))

    def prepare(x):
        return x.detach().clone().requires_grad_(x.requires_grad and name in DIFFERENTIABLE)

    arguments = pytree.tree_map_only(torch.Tensor, prepare, calls[name])
    verdicts = torch.library.opcheck(getattr(torch.ops.truetile, name).default, arguments)
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_dispatch_mode_changes_no_result(name):
    program = PROGRAMS[name]
    with Recorder():
        watched = effects(program.function, program.arguments("cpu", 7))
    check_effects(watched, effects(program.function, program.arguments("cpu", 7)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_eager_calls_bypass_the_dispatcher(name, monkeypatch):
    monkeypatch.setattr(truetile._torch.operation.Operation, "decode", lambda *_: pytest.fail("op"))
    assert effects(PROGRAMS[name].function, PROGRAMS[name].arguments("cpu", 7))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has dropped it")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
def test_a_jit_trace_computes_on_new_values():
    def step(q, cache):
        tt.kvcache_attention(q, cache[0], cache[1], q, q, cache_seqlens=1)
        return tt.attention(q, cache[0], cache[1], causal=True)

    def arguments(seed):
        torch.manual_seed(seed)
        return half("cpu", 1, 3, 2, 16), half("cpu", 2, 1, 5, 2, 16)

    traced = torch.jit.trace(step, arguments(0), check_trace=False)
    assert torch.equal(traced(*arguments(1)), step(*arguments(1)))


@pytest.mark.parametrize("kind", ["meta", "fake"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_tensors_without_memory_give_shapes(name, kind):
    def layouts(arguments):
        results = tensors_of(PROGRAMS[name].function(*arguments))
        return [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in results]

    arguments = PROGRAMS[name].arguments("cpu", 7)
    empty = FakeTensorMode().from_tensor if kind == "fake" else lambda x: x.to("meta")
    assert layouts(pytree.tree_map_only(torch.Tensor, empty, arguments)) == layouts(arguments)


@pytest.mark.parametrize(
    ("message", "wrong"),
    [
        ("k is on cpu; it must be on meta, like q", {"k": torch.zeros(1, 2, 2, 8)}),
        ("v has 3 axes; 4 are accepted", {"v": torch.zeros(2, 2, 8, device="meta")}),
        ("v has type NoneType", {"v": None}),
        ("sinks has type list", {"sinks": [0.0, 0.0]}),
        ("causal is 'yes'", {"causal": "yes"}),
        ("return_lse is None", {"return_lse": None}),
        ("window is 3; a pair", {"window": 3}),
        ("window is 1.5; a pair", {"window": (1.5, 0)}),
        ("scale is True", {"scale": True}),
    ],
)
def test_what_a_schema_cannot_carry_is_refused_by_name(message, wrong):
    arguments = dict.fromkeys("qkv", torch.zeros(1, 2, 2, 8, device="meta"))
    with pytest.raises(tt.InvalidArgument, match="^" + message):
        tt.attention(**arguments | wrong)


def test_wrong_block_scaled_arguments_are_refused_by_name():
    x = half("meta", 4, 32)
    for message, call in {
        "format is 'int4'": lambda: tt.quantize(x, "int4"),
        "x has 1 axes": lambda: tt.quantize(x[0], "mxfp8", swizzled=True),
        "data has 1 axis": lambda: tt.quantize(x[0], "mxfp8").to_swizzled(),
        "dtype is torch.int8": lambda: tt.dequantize(tt.quantize(x, "mxfp8"), torch.int8),
        "dtype is None": lambda: tt.dequantize(tt.quantize(x, "mxfp8"), None),
        "scales has type int": lambda: tt.BlockScaled(x, 1, "mxfp8"),
    }.items():
        with pytest.raises(tt.InvalidArgument, match="^" + message):
            call()


def test_ops_refuse_the_derivatives_that_they_lack():
    q = half("cpu", 1, 3, 2, 32).requires_grad_()
    with pytest.raises(tt.Unsupported, match="quantize has no derivative"):
        torch.ops.truetile.quantize(q, "mxfp8", "rceil", False)
    with Recorder():
        (gradient,) = torch.autograd.grad(tt.attention(q, q, q).sum(), q, create_graph=True)
        with pytest.raises(tt.Unsupported, match="alibi_slopes requires grad"):
            tt.attention(q, q, q, alibi_slopes=torch.ones(2, requires_grad=True))
    with pytest.raises(tt.Unsupported, match="a second derivative"):
        gradient.sum().backward()
