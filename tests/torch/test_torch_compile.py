"""torch.compile and torch.export."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import truetile as tt
from programs import PROGRAMS, Module, check_effects, effects, half, tensors_of
from support import run_python
from truetile import _core
from truetile._config import settings
from truetile._torch import registry

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BACKENDS = {"cpu": "aot_eager", "cuda": "inductor"}  # inductor is slow to build for the CPU

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compile_for(device, function, **options):
    return torch.compile(function, fullgraph=True, backend=BACKENDS[device], **options)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_serves_every_length(name, where):
    program = PROGRAMS[name]
    compiled = compile_for(where, program.function, dynamic=True)
    for n in (11, 13):
        expected = effects(program.function, program.arguments(where, n))
        check_effects(effects(compiled, program.arguments(where, n)), expected)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_cuda_graph_trees_replay_on_new_values(name):
    program = PROGRAMS[name]
    arguments = program.arguments("cuda", 11)
    for tensor in tensors_of(arguments):
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(program.function, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # warm up, record, and replay twice
        torch.manual_seed(seed)
        fresh = program.make("cuda", 11)
        for static, new in zip(tensors_of(arguments), tensors_of(fresh), strict=True):
            dtype = torch.uint8 if new.element_size() == 1 else new.dtype
            static.detach().view(dtype).copy_(new.detach().view(dtype))
        torch.compiler.cudagraph_mark_step_begin()
        check_effects(effects(compiled, arguments), effects(program.function, fresh))
    assert not counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


@pytest.mark.parametrize(
    ("name", "caches", "where"),
    [
        ("serve", [2], "cpu"),
        pytest.param("serve", [2], "cuda", marks=pytest.mark.gpu),
        pytest.param("generate", [2, 3], "cuda", marks=pytest.mark.gpu),
    ],
)
@torch._inductor.config.patch(enable_auto_functionalized_v2=True)  # the default from torch 2.6
def test_inductor_hands_over_caches_where_they_lie(name, caches, where, monkeypatch):
    def spy(operation, flat):
        call = decode(operation, flat)
        given = [call[key] for key in ("k_cache", "v_cache") if type(call.get(key)) is torch.Tensor]
        seen.update(cache.untyped_storage().data_ptr() for cache in given)
        return call

    program, seen, decode = PROGRAMS[name], set(), registry.Operation.decode
    expected = effects(program.function, program.arguments(where, 11))
    monkeypatch.setattr(registry.Operation, "decode", spy)
    arguments = program.arguments(where, 11)
    compiled = torch.compile(program.function, fullgraph=True, dynamic=True)
    actual, (code,) = run_and_get_code(effects, compiled, arguments)
    check_effects(actual, expected)
    assert seen == {arguments[index].untyped_storage().data_ptr() for index in caches}
    if torch.__version__ >= "2.6":  # 2.5 copies a scale that is a tensor of one element
        assert "_fused" not in code  # no kernel of inductor's own, so no copy back either


@pytest.mark.parametrize("where", DEVICES)
def test_checkpointing_recomputes_the_same_dropout(where):
    """With v = I the output is the weights that were kept, and dv is their transpose times dout."""

    def block(q, v):
        return tt.attention(q * 2, q, v, dropout_p=0.5)

    def twice(q, v):
        return [checkpoint(block, q, v, use_reentrant=False) for _ in range(2)]

    compiled = compile_for(where, twice)
    q = half(where, 1, 16, 1, 16).mul(0.3).requires_grad_()
    v = torch.eye(16).to(q)[None, :, None].requires_grad_()
    masks = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        outs = compiled(q, v)
        (dv,) = torch.autograd.grad(outs, v, [v.detach()] * 2)
        torch.testing.assert_close(dv[0, :, 0], sum(outs)[0, :, 0].T)
        masks.append([out == 0 for out in outs])
    assert 0.3 < masks[0][0].float().mean() < 0.7
    assert not torch.equal(*masks[0])
    assert not torch.equal(masks[0][0], masks[1][0])
    assert torch.equal(masks[0][0], masks[2][0])


@pytest.mark.gpu
def test_each_replay_draws_new_dropout():
    q = half("cuda", 1, 64, 2, 64)
    compiled = torch.compile(
        lambda q: tt.attention(q, q, q, dropout_p=0.5), fullgraph=True, mode="reduce-overhead"
    )
    outs = [compiled(q).clone() for _ in range(4)]
    assert not torch.equal(outs[2], outs[3])
    assert not counters["inductor"]["cudagraph_skips"]


def test_settings_are_read_at_run_time_and_reach_backward(monkeypatch):
    def spy(original):
        return lambda **call: seen.append(settings.get()) or original(**call)

    seen = []
    for name in ("_forward", "_backward"):
        monkeypatch.setattr(registry.dense, name, spy(getattr(registry.dense, name)))
    q = half("cpu", 1, 3, 2, 8).requires_grad_()
    compiled = compile_for("cpu", lambda q: tt.attention(q, q, q).sum())
    for kernels in ("portable", "auto"):
        with tt.config(kernels=kernels):
            loss = compiled(q)
        with ThreadPoolExecutor(1) as another_thread:
            another_thread.submit(loss.backward).result()
    assert None not in seen
    assert [_core.kernels_setting(chosen) == "portable" for chosen in seen] == [
        True,
        True,
        False,
        False,
    ]
    assert counters["stats"]["unique_graphs"] == 1


def test_bad_arguments_end_in_truetiles_errors():
    def attend(q, k, **options):
        return tt.attention(q, k, k, **options)

    q = half("cpu", 1, 3, 2, 8)
    with pytest.raises(tt.InvalidArgument, match=r"^k has dtype"):
        compile_for("cpu", attend)(q, q.float())
    quoted = "causal is 'yes'" if torch.__version__ >= "2.9" else None
    with pytest.raises(torch._dynamo.exc.Unsupported, match=quoted):
        compile_for("cpu", attend)(q, q, causal="yes")
    with pytest.raises(tt.InvalidArgument, match=r"^causal is 'yes'"):
        torch.compile(attend, backend="eager")(q, q, causal="yes")


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_export(name, strict):
    if (name, strict) == ("multiply", True) and torch.__version__ < "2.11":
        pytest.skip("strict export can neither take FP4 nor return what quantize made")
    program = PROGRAMS[name]
    exported = torch.export.export(
        Module(program.function), program.arguments("cpu", 7), strict=strict
    )
    expected = effects(program.function, program.arguments("cpu", 7))
    check_effects(effects(exported.module(), program.arguments("cpu", 7)), expected)


@pytest.mark.parametrize("how", ["export", "compile"])
def test_halves_of_one_buffer_are_both_written_by_either_functionalisation(how):
    program = PROGRAMS["serve"]
    expected = effects(program.function, program.arguments("cpu", 7))
    with torch._inductor.config.patch(enable_auto_functionalized_v2=how == "export"):
        if how == "export":
            exported = torch.export.export(Module(program.function), program.arguments("cpu", 7))
            traced = exported.run_decompositions().module()
        else:
            traced = torch.compile(program.function, fullgraph=True)
        check_effects(effects(traced, program.arguments("cpu", 7)), expected)


@torch._inductor.config.patch(enable_auto_functionalized_v2=False)
def test_the_older_functionalisation_writes_a_contiguous_input_at_an_offset():
    def arguments():
        q, k, k_cache, v_cache, *others = program.arguments("cpu", 7)
        pools = [torch.stack([-cache, cache]) for cache in (k_cache, v_cache)]
        return q, k, pools[0][1], pools[1][1], *others

    program = PROGRAMS["generate"]
    compiled = torch.compile(program.function, fullgraph=True)
    check_effects(effects(compiled, arguments()), effects(program.function, arguments()))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        weight = tt.quantize(torch.randn(64, 32), "mxfp4")
        self.register_buffer("data", weight.data.view(torch.uint8))
        self.weight = tt.BlockScaled(self.data.clone(), weight.scales.view(torch.uint8), "mxfp4")

    def forward(self, x):
        wrapped = tt.BlockScaled(self.data, self.weight.scales, "mxfp4")
        y = tt.scaled_mm(tt.quantize(x, "mxfp4").to_swizzled(), self.weight)
        q = (y + tt.scaled_mm(x, wrapped)).unflatten(1, (2, 32))[None]
        return tt.attention(q, q, q, window=(x.shape[0] - 2, 0))


def test_a_new_process_compiles_its_first_call_and_loads_an_exported_program(tmp_path):
    layer, x = Layer(), half("cpu", 9, 32)
    dynamic = {"x": {0: torch.export.Dim("tokens", min=3)}}
    exported = torch.export.export(layer, (half("cpu", 5, 32),), dynamic_shapes=dynamic)
    torch.export.save(exported, tmp_path / "layer.pt2")
    torch.save((x, layer(x)), tmp_path / "values.pt")
    printed = run_python(
        f"""
        import sys
        import truetile as tt
        assert "torch" not in sys.modules
        import torch

        q = torch.ones(1, 3, 2, 8)
        attend = torch.compile(lambda q: tt.attention(q, q, q), fullgraph=True, backend="eager")
        print(torch.equal(attend(q), tt.attention(q, q, q)))
        with torch._dynamo.config.patch(error_on_recompile=True):
            attend(q)

        import truetile.ops
        x, expected = torch.load({str(tmp_path / "values.pt")!r})
        layer = torch.export.load({str(tmp_path / "layer.pt2")!r}).module()
        print(torch.equal(layer(x), expected))
        """
    )
    assert printed.split() == ["True", "True"]
