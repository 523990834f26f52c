import copy
import io

import pytest
import torch
from safetensors.torch import load, save

import truetile as tt

FORMATS = ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "fp8_1x128", "fp8_128x128", "fp8_rowwise"]
in_each_format = pytest.mark.parametrize("format", FORMATS)


def layer_of(device, format="nvfp4", n=48, k=128, **options):
    weight = tt.quantize(torch.randn(n, k, device=device) / 7, format)
    bias = torch.randn(n, device=device, dtype=torch.bfloat16, requires_grad=True)
    return tt.nn.Linear(weight, bias, **options)


def inputs(device, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, 128, device=device).to(dtype)


def values_of(layer):
    return tt.dequantize(layer.weight, "float32")


def assert_near(found, expected):
    """Within the rounding of bfloat16."""
    assert found.shape == expected.shape
    assert (found.float() - expected).norm() <= 2**-8 * expected.norm()


@in_each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("quantizes", [False, True])
def test_results_and_gradients(device, quantizes, dtype, format):
    layer = layer_of(device, format, activation_format=format if quantizes else None)
    x = inputs(device, 3, 7, dtype=dtype).requires_grad_()
    out = layer(x)
    rounded = tt.dequantize(tt.quantize(x.detach().flatten(0, 1), format), "float32").view(x.shape)
    seen = rounded if quantizes else x.float()
    assert out.dtype == dtype
    assert_near(out, seen @ values_of(layer).T + layer.bias)
    dout = torch.randn_like(out)
    out.backward(dout)
    assert_near(x.grad, dout.float() @ values_of(layer))
    assert_near(layer.bias.grad, dout.float().sum((0, 1)))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3, 4)], ids=str)
def test_any_leading_axes(device, shape):
    layer, x = layer_of(device), inputs(device, *shape)
    assert_near(layer(x), x.float() @ values_of(layer).T + layer.bias)


def test_vmap(device):
    layer, x = layer_of(device), inputs(device, 3, 2)
    assert_near(torch.vmap(layer)(x), layer(x).float())


def test_autocast_chooses_the_dtype(device):
    with torch.autocast(device, torch.float16):
        assert layer_of(device)(inputs(device, 2, dtype=torch.float32)).dtype == torch.float16


def test_swizzled_and_split_weights_give_the_same_bits(device):
    layer, x = layer_of(device, "mxfp4"), inputs(device, 5)
    codes = layer.weight[:].data.view(torch.uint8).unflatten(1, (4, 16))
    for weight in (layer.weight.to_swizzled(), tt.BlockScaled(codes, layer.weight.scales, "mxfp4")):
        assert torch.equal(tt.nn.Linear(weight, layer.bias)(x), layer(x))


@in_each_format
def test_it_moves_and_no_change_of_dtype_rounds_its_weight(device, format):
    layer = layer_of("cpu", format)
    before = values_of(layer)
    layer.to(device, torch.float16).float()
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.float32, device)
    assert torch.equal(values_of(layer).cpu(), before)
    assert layer.to("meta")(inputs("meta", 3)).shape == (3, 48)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation_format": "nvfp4"},
        {"activation_format": "nvfp4", "input_scale": 0.01},
        {"format": "fp8_128x128", "activation_format": "fp8_1x128"},
    ],
    ids=str,
)
def test_it_compiles_to_one_graph(device, options):
    torch.compiler.reset()
    layer = layer_of(device, **options)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 20):
        x = inputs(device, 2, tokens).requires_grad_()
        ours, eager = compiled(x), layer(x)
        assert torch.equal(ours, eager)
        assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in (ours, eager)))
        with torch.no_grad():
            assert torch.equal(compiled(x), eager)


@in_each_format
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_goes_through_safetensors(device, assign, format):
    source, x = layer_of(device, format, activation_format=format), inputs(device, 4)
    target = layer_of(device, format)
    address = target.codes.data_ptr()
    state = load(save(source.state_dict()))
    if assign:
        target.to("meta").load_state_dict(state, assign=True)
    else:
        target.load_state_dict(state)
        assert target.codes.data_ptr() == address
    assert torch.equal(target.to(device)(x), source(x))


def test_loading_one_expert_leaves_the_others():
    experts = tt.quantize(torch.randn(2, 48, 128), "nvfp4")
    before = tt.dequantize(experts[1], "float32")
    tt.nn.Linear(experts[0]).load_state_dict(layer_of("cpu").state_dict(), strict=False)
    assert torch.equal(tt.dequantize(experts[1], "float32"), before)


@pytest.mark.parametrize("assign", [False, True])
def test_a_calibrated_input_scale_stays_with_the_layer(device, assign):
    layer, x = layer_of(device, activation_format="nvfp4", input_scale=3e-4), inputs(device, 4)
    a = tt.quantize(x, "nvfp4", global_scale=3e-4)  # which clips
    expected = tt.scaled_mm(a, layer.weight, bias=layer.bias.detach())
    target = layer_of(device)
    for source in (layer, layer_of(device, activation_format="nvfp4", input_scale=1), layer):
        target.load_state_dict(load(save(source.state_dict())), assign=assign)
        assert torch.equal(target.to(device)(x), source(x))
    for other in (layer, layer.shard(0, 1, along="K"), copy.deepcopy(layer).bfloat16()):
        assert torch.equal(other(x), expected)
    target.load_state_dict(layer_of(device, activation_format="nvfp4").state_dict(), assign=assign)
    assert target.input_scale is None


def test_a_weight_with_one_scale_can_be_loaded_over():
    source, x = layer_of("cpu", "fp8_rowwise"), inputs("cpu", 4)
    weight = tt.BlockScaled(
        source.weight[:].data.clone(), torch.ones(()).expand(48, 1), "fp8_rowwise"
    )
    target = tt.nn.Linear(weight, torch.zeros(48))
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(x), source(x))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
def test_copies_and_pickles(format):
    layer, x, file = layer_of("cpu", format), inputs("cpu", 4), io.BytesIO()
    torch.save((layer, layer.weight, layer.state_dict()), file)
    loaded, weight, _ = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(weight) is tt.BlockScaled
    for other in (loaded, copy.deepcopy(layer), tt.nn.Linear(weight, layer.bias)):
        assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize("strict", [False, True])
def test_a_state_dict_of_another_kind_of_layer_is_refused(strict):
    layer, plain = layer_of("cpu"), torch.nn.Linear(128, 48)
    before = values_of(layer)
    for other in (plain, layer_of("cpu", "mxfp4"), layer_of("cpu", k=64)):
        with pytest.raises(RuntimeError, match="weight"):
            layer.load_state_dict(other.state_dict(), strict=strict)
    assert torch.equal(values_of(layer), before)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        plain.load_state_dict(layer.state_dict(), strict=strict)
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight", "bias"]


@in_each_format
def test_shards_make_up_the_whole(device, format):
    n, k = (384, 512) if "128" in format else (48, 128)
    layer, x = layer_of(device, format, n, k), torch.randn(5, k, device=device)
    columns = [layer.shard(rank, 3, along="N")(x) for rank in range(3)]
    terms = [layer.shard(rank, 4, along="K")(part) for rank, part in enumerate(x.chunk(4, 1))]
    for whole in (torch.cat(columns, 1), sum(terms)):
        torch.testing.assert_close(whole, layer(x), rtol=0, atol=1e-4)
    assert (
        layer.shard(1, 3, along="N").weight[:].data.untyped_storage().nbytes() < layer.codes.nbytes
    )


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda layer: tt.nn.Linear(torch.ones(4, 32)), "weight"),
        (lambda layer: tt.nn.Linear(tt.quantize(torch.ones(2, 4, 32), "mxfp8")), "weight"),
        (lambda layer: tt.nn.Linear(tt.quantize(torch.ones(4, 48), "mxfp4")), "weight"),
        (lambda layer: tt.nn.Linear(layer.weight, torch.ones(3)), "bias"),
        (lambda layer: tt.nn.Linear(layer.weight, True), "bias"),
        (lambda layer: tt.nn.Linear(layer.weight, activation_format="mxfp8"), "activation_format"),
        (
            lambda layer: layer_of("cpu", "fp8_1x128", activation_format="mxfp8"),
            "activation_format",
        ),
        (lambda layer: tt.nn.Linear(layer.weight, input_scale=1.0), "input_scale"),
        (lambda layer: layer_of("cpu", activation_format="nvfp4", input_scale=0), "input_scale"),
        (lambda layer: layer_of("cpu", activation_format="nvfp4", input_scale="1"), "input_scale"),
        (lambda layer: layer_of("cpu", "fp8_128x128").shard(0, 2, along="N"), "ranks"),
        (lambda layer: layer_of("cpu", "fp8_1x128").shard(0, 2, along="K"), "ranks"),
        (lambda layer: layer(torch.ones(2, 64)), "x"),
        (lambda layer: layer(torch.ones(128, dtype=torch.float64)), "x"),
        (lambda layer: layer.shard(0, 5, along="N"), "ranks"),
        (lambda layer: layer.shard(0, 8, along="K"), "ranks"),
        (lambda layer: layer.shard(2, 2, along="K"), "rank"),
        (lambda layer: layer.shard(0, 2, along=0), "along"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises(tt.InvalidArgument, match=f"^{name} "):
        call(layer_of("cpu"))


@in_each_format
def test_a_layer_exports_by_itself(format):
    layer, x = layer_of("cpu", format), inputs("cpu", 4)
    with torch.no_grad():
        assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


@in_each_format
def test_writing_to_its_state_dict_changes_codes_and_scales_alike(format):
    source, target, x = layer_of("cpu", format), layer_of("cpu", format), inputs("cpu", 4)
    for key, tensor in target.state_dict().items():
        tensor.copy_(source.state_dict()[key])
    assert torch.equal(target(x), source(x))


@pytest.mark.parametrize(
    ("format", "halves"),
    [
        ("fp8_rowwise", lambda w: (w[0][:, :128], w[0][:, 128:])),
        *(
            (format, lambda w: tt.BlockScaled(w.data, w.scales[:1].expand_as(w.scales), w.format))
            for format in ("fp8_128x128", "mxfp8")
        ),
    ],
)
def test_loading_a_layer_leaves_one_alone_that_was_made_with_the_same_scales(format, halves):
    weights = halves(tt.quantize(torch.randn(2, 48, 256), format))
    first, second = tt.nn.Linear(weights[0]), tt.nn.Linear(weights[1])
    before = values_of(first)
    source = tt.nn.Linear(tt.quantize(100 * torch.randn(second.weight.shape), format))
    second.load_state_dict(source.state_dict())
    assert torch.equal(values_of(first), before)
    assert torch.equal(values_of(second), values_of(source))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_128x128"])
@pytest.mark.parametrize("assign", [False, True])
def test_loading_a_layer_changes_nothing_that_it_was_made_from(device, format, assign):
    weight, other = (tt.quantize(torch.randn(48, 64, device=device), format) for _ in range(2))
    weight, values = weight.prepare(), tt.dequantize(weight, torch.float32)
    first, second = tt.nn.Linear(weight), tt.nn.Linear(weight)
    first.load_state_dict(second.state_dict(), assign=assign)
    first.load_state_dict(tt.nn.Linear(other).state_dict())
    for unchanged in (weight, second.weight):
        assert torch.equal(tt.dequantize(unchanged, torch.float32), values)


def test_the_data_of_a_weight_is_not_taken_for_its_values():
    values = torch.randn(48, 64)
    layer = tt.nn.Linear(tt.quantize(values, "fp8_128x128"))
    for use in (lambda data: data.copy_(values), lambda data: data.float()):
        with pytest.raises(AttributeError, match="is a BlockScaled, not a tensor"):
            use(layer.weight.data)


def test_a_lost_calibration_is_noticed():
    weight = tt.quantize(torch.randn(48, 64), "nvfp4")
    layer = tt.nn.Linear(weight, activation_format="nvfp4", input_scale=0.01)
    state = layer.state_dict()
    del state["quantized.input_scale"]
    with pytest.raises(RuntimeError, match="input_scale' is missing"):
        layer.load_state_dict(state)
