"""Every mask is served as eager attention would apply it."""

import random
from functools import partial
from inspect import signature
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import truetile as tt
from against_eager import (
    CACHE,
    HAS_BLOCKS,
    SETTINGS,
    TOKENS,
    WINDOW,
    batch_of,
    check_against_eager,
    generation,
    integration,
    model_of,
    transformers,
    variant,
    with_gradients,
)
from serving import on_each_device
from tiny_models import tiny_model
from truetile.integrations import _documents, _make_mask

masking = transformers.masking_utils


def random_mask_arguments(draw, device):
    queries, cached = draw.choice([1, 1, 3, 20]), draw.choice([0, 2, 25])
    causal, window = draw.random() < 0.7, draw.choice([None, 1, 4, 30])
    unfilled, forgotten = draw.choice([0, 5]) * causal, draw.randint(0, cached)
    function = masking.causal_mask_function if causal else masking.bidirectional_mask_function
    if window:
        kind = "causal" if causal else "bidirectional"
        function = getattr(masking, f"sliding_window_{kind}_mask_function")(window)
    total = cached + queries
    real = torch.ones(3, total, dtype=torch.bool)
    left, right, holes = (draw.random() < 0.5 for _ in range(3))
    for row in real:
        row[: draw.randint(0, total) * left] = False
        row[total - draw.randint(0, total // 2) * right :] = False
        row[draw.randrange(total)] &= not holes
    return {
        "batch_size": 3,
        "q_length": queries,
        "kv_length": total - forgotten + unfilled,
        "q_offset": torch.tensor(cached, device=device) if unfilled and cached else cached,
        "kv_offset": forgotten,
        "mask_function": function,
        "attention_mask": real.to(device) if draw.random() < 0.9 else None,
        "device": device,
    }


@on_each_device
@pytest.mark.parametrize("grad", [False, True])
def test_random_masks_show_each_query_its_keys(device, grad):
    """With equal scores and one-hot values, the output lists the keys that a query saw."""
    draw, kinds = random.Random(grad), set()
    dtype = torch.float32 if device == "cpu" else torch.float16
    for _ in range(300):
        arguments = random_mask_arguments(draw, device)
        queries, keys = arguments["q_length"], arguments["kv_length"]
        expected = masking.sdpa_mask(**arguments, allow_is_causal_skip=False)[:, 0]
        q, k = (torch.ones(3, 2, size, 64, dtype=dtype, device=device) for size in (queries, keys))
        v = torch.eye(keys, 64, dtype=dtype, device=device).repeat(3, 2, 1, 1)
        with torch.set_grad_enabled(grad):
            mask = integration.make_mask(**arguments)
            if torch.is_tensor(arguments["q_offset"]):
                arguments["q_offset"] += queries  # as a static cache does before attention
            out, _ = integration.attention_forward(None, q.requires_grad_(grad), k, v, mask)
        kinds.add(type(mask).__name__)
        assert out.isfinite().all()
        weights = expected / expected.sum(2, keepdim=True).clamp(min=1)
        torch.testing.assert_close(out[:, :, 1, :keys].float(), weights, rtol=2e-3, atol=0)
    assert kinds == {"Mask", "SpanMask"}


def random_documents(draw, real):
    """Positions, with any value at padding, and the document of each token."""
    positions, documents = (torch.zeros(real.shape, dtype=torch.long) for _ in range(2))
    for row, flags in enumerate(real.tolist()):
        document = position = 0
        for index, is_real in enumerate(flags):
            if is_real and position and draw.random() < 0.2:
                document, position = document + 1, 0
            positions[row, index] = position if is_real else draw.choice([0, 1, 99])
            documents[row, index] = document
            position += is_real
    return positions.to(real.device), documents.to(real.device)


@on_each_device
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_random_restarts_show_each_query_its_document(device, grad, traced, monkeypatch):
    """The cache counts as part of the call's first document."""
    if traced:
        for module in (_documents, _make_mask):
            monkeypatch.setattr(module, "is_tracing", lambda tensor: True)
    draw, kinds = random.Random(grad), set()
    dtype = torch.float32 if device == "cpu" else torch.float16
    for _ in range(400):
        arguments = random_mask_arguments(draw, device)
        queries, keys, real = map(arguments.get, ("q_length", "kv_length", "attention_mask"))
        mask = integration.make_mask(**arguments)
        if queries == 1 or not (mask.causal or queries == keys):
            continue
        cached = int(arguments["q_offset"]) - arguments["kv_offset"]
        owed = torch.ones(3, queries, device=device) > 0 if real is None else real[:, -queries:]
        positions, documents = random_documents(draw, owed)
        if not mask.causal and positions.max() == positions.min():
            continue
        of_keys = torch.nn.functional.pad(documents, (cached, keys - cached - queries))
        expected = masking.sdpa_mask(**arguments, allow_is_causal_skip=False)[:, 0]
        expected = expected & (documents[:, :, None] == of_keys[:, None])
        q, k = (torch.ones(3, 2, size, 64, dtype=dtype, device=device) for size in (queries, keys))
        v = torch.eye(keys, 64, dtype=dtype, device=device).repeat(3, 2, 1, 1)
        with torch.set_grad_enabled(grad):
            mask = integration.make_mask(**arguments)
            layer = (None, q.requires_grad_(grad), k, v, mask)
            out, _ = integration.attention_forward(*layer, position_ids=positions)
            again, _ = integration.attention_forward(*layer, position_ids=positions)
        kinds.add(type(mask.by_positions).__name__)
        assert torch.equal(out, again)
        weights = expected / expected.sum(2, keepdim=True).clamp(min=1)
        torch.testing.assert_close(out[:, :, 1, :keys].float(), weights, rtol=2e-3, atol=0)
    assert kinds >= {"PackedMask", "SpanMask"}


CONFIG = transformers.LlamaConfig(attention_chunk_size=8, attn_implementation="truetile")
EAGER = transformers.LlamaConfig(attention_chunk_size=8, attn_implementation="eager")


def mask_from(creator, real=None, tokens=12, config=CONFIG, **arguments):
    return creator(config, torch.empty(1, tokens, 0), real, **{CACHE: None}, **arguments)


def skip_if_unknown(arguments):
    if "block_sequence_ids" in arguments and not HAS_BLOCKS:
        pytest.skip("this version of Transformers has no block_sequence_ids")
    if any(name.endswith("_mask_function") for name in arguments) and torch.__version__ < "2.6":
        pytest.skip("Transformers takes a mask function only from torch 2.6")


IMAGE = torch.tensor([[-1, -1, 0, 0, 0, -1, -1, -1, -1, -1, -1, -1]])
OVERLAYS = {
    "chunks": (masking.create_chunked_causal_mask, {}),
    "image": (masking.create_causal_mask, {"block_sequence_ids": IMAGE}),
    "packed image": (
        masking.create_causal_mask,
        {"block_sequence_ids": IMAGE, "position_ids": torch.arange(12)[None] % 7},
    ),
    "or": (masking.create_causal_mask, {"or_mask_function": lambda *i: i[3] < 2}),
    "and": (masking.create_causal_mask, {"and_mask_function": lambda *i: i[3] > 2}),
    "holes": (masking.create_causal_mask, {"real": IMAGE < 0}),
    "padded chunks": (masking.create_chunked_causal_mask, {"real": torch.arange(12)[None] > 1}),
}


def keys_seen(mask, tokens=12):
    q = torch.ones(1, 1, tokens, 16)
    out, _ = integration.attention_forward(None, q, q, torch.eye(tokens, 16)[None, None], mask)
    return out.transpose(1, 2)[..., :tokens] > 0


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", OVERLAYS)
def test_overlays_show_each_query_its_keys(name, compiled, fresh_compiler):
    creator, arguments = OVERLAYS[name]
    skip_if_unknown(arguments)
    if compiled and name != "holes" and torch.__version__ < "2.6":
        pytest.skip("torch compiles a function mode only from 2.6")

    def seen():
        return keys_seen(mask_from(creator, **arguments))

    found = torch.compile(seen, fullgraph=True, backend="eager")() if compiled else seen()
    assert torch.equal(found, mask_from(creator, config=EAGER, **arguments) == 0)


def test_a_step_without_padding_computes_one_thing_from_its_mask():
    computed = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            result = op(*arguments, **keywords or {})
            if torch.is_tensor(result) and not op.is_view:
                computed.append(op)
            return result

    real = torch.ones(2, 30, dtype=torch.bool)
    with Recording():
        mask = _make_mask.make_mask(2, 1, 30, q_offset=29, attention_mask=real)
    assert mask.real is None
    assert len(computed) == 1


def test_an_unknown_mask_function_is_evaluated():
    def causal_mask_function(batch, head, query, key):
        return key < query

    mask = integration.make_mask(1, 4, 4, mask_function=causal_mask_function)
    assert torch.equal(keys_seen(mask, 4)[0, 0], torch.ones(4, 4).tril(-1) > 0)


@pytest.mark.parametrize(
    ("creator", "arguments"),
    [
        (masking.create_chunked_causal_mask, {"tokens": 8}),
        (masking.create_causal_mask, {"block_sequence_ids": IMAGE.clamp(max=-1)}),
    ],
)
def test_overlays_that_change_nothing_are_served(creator, arguments):
    skip_if_unknown(arguments)
    mask = mask_from(creator, **arguments)
    assert (type(mask).__name__, mask.causal, mask.window) == ("Mask", True, (None, None))


@on_each_device
def test_a_ready_made_mask(device):
    tokens, _ = batch_of("unpadded", device)
    visible = (torch.rand(3, 1, TOKENS, TOKENS) < 0.5) | torch.eye(TOKENS, dtype=torch.bool)

    def run(model, as_floats=True):
        mask = visible.to(device)
        if as_floats:
            mask = torch.where(mask, 0, torch.finfo(model.dtype).min).to(model.dtype)
        return with_gradients(model, model(tokens, attention_mask=mask).logits)

    check_against_eager(model_of("gemma2"), device, run)
    check_against_eager(model_of("llama"), device, partial(run, as_floats=False), run)


@on_each_device
@pytest.mark.parametrize("padding", ["right", "both", "holes"])
@pytest.mark.parametrize("architecture", ["gemma2", "bert"])
def test_padding_that_sees_a_key_gets_eagers_result(device, architecture, padding):
    tokens, real = batch_of(padding, device)
    # Gemma's window leaves the later padding no key.
    sees = (
        torch.nn.functional.max_pool1d(
            torch.nn.functional.pad(real.float(), (WINDOW - 1, 0)), WINDOW, 1
        )
        > 0
    )

    def run(model):
        return with_gradients(model, model(tokens, attention_mask=real).logits[sees])

    check_against_eager(model_of(architecture), device, run)


@on_each_device
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_llama_4_generates_past_the_end_of_a_chunk(device, cache):
    chunked = signature(transformers.masking_utils.create_chunked_causal_mask).parameters
    if cache == "static" and HAS_BLOCKS and "block_sequence_ids" not in chunked:
        pytest.skip("in this version, generate() cannot make this mask for any attention")
    settings = SETTINGS["llama"] | {"intermediate_size_mlp": 64, "moe_layers": []}
    model = tiny_model("llama4_text", **settings, attention_chunk_size=TOKENS + 3)
    check_against_eager(
        model, device, generation(*batch_of("left", device), cache_implementation=cache)
    )


@on_each_device
@pytest.mark.skipif(not HAS_BLOCKS, reason="in this version, T5 has attention code of its own")
def test_t5_learns_its_position_bias_and_generates(device):
    model = tiny_model(
        "t5",
        "AutoModelForSeq2SeqLM",
        d_kv=16,
        d_ff=64,
        num_heads=4,
        num_decoder_layers=2,
        decoder_start_token_id=0,
    )
    tokens, real = batch_of("right", device)

    def run(model):
        return with_gradients(model, model(tokens, real, decoder_input_ids=tokens[:, :9]).logits)

    check_against_eager(model, device, run)
    check_against_eager(model, device, generation(tokens, real))


OFFSETS = torch.tensor([0, 3 * TOKENS], dtype=torch.int32)


@pytest.mark.parametrize(
    ("message", "architecture", "padding", "inputs"),
    [
        ("output_attentions", "llama", "left", {"output_attentions": True}),
        ("cu_seq_lens_q is given, beside padding", "llama", "left", {"cu_seq_lens_q": OFFSETS}),
    ],
)
def test_inexpressible_inputs_are_refused(message, architecture, padding, inputs):
    tokens, real = batch_of(padding, "cpu")
    model = variant(model_of(architecture), "truetile", "cpu")
    with pytest.raises(tt.Unsupported, match=message):
        model(tokens, **{"attention_mask": real} | inputs)


def test_a_position_bias_joins_packed_rows():
    q, k, v = torch.randn(3, 1, 9, 2, 8)
    heads_first, bias = (tensor.transpose(1, 2) for tensor in (q, k, v)), torch.randn(1, 2, 9, 9)
    keywords = {"is_causal": True, "position_ids": torch.tensor([[*range(4), *range(5)]])}
    out, _ = integration.attention_forward(None, *heads_first, None, position_bias=bias, **keywords)
    last = tt.attention(q[:, 4:], k[:, 4:], v[:, 4:], causal=True, bias=bias[..., 4:, 4:])
    torch.testing.assert_close(out[:, 4:], last)


def test_a_mask_for_other_keys_is_refused():
    q = torch.ones(1, 2, 4, 8)
    with pytest.raises(tt.Unsupported, match=r"made for shape \(1, 1, 3, 3\)"):
        integration.attention_forward(None, q, q, q, integration.make_mask(1, 3, 3))


def test_a_model_with_attention_of_its_own_is_refused():
    model = tiny_model("bloom", n_head=4, attn_implementation="truetile")
    with pytest.raises(tt.Unsupported, match="works on the attention mask itself"):
        model(batch_of("unpadded", "cpu")[0])


@pytest.mark.parametrize(
    "use", [lambda m: m == 0, lambda m: m[:, 0], lambda m: 1.0 - m, lambda m: m.float()]
)
def test_a_mask_does_not_pass_for_a_tensor(use):
    with pytest.raises(tt.Unsupported, match="is no tensor"):
        use(integration.make_mask(1, 3, 3))


def test_a_mask_moves_with_its_layer():
    mask = integration.make_mask(
        3, 1, TOKENS, TOKENS - 1, 0, attention_mask=batch_of("holes", "cpu")[1]
    )
    moved = mask.to("meta", non_blocking=True)
    assert moved.real.is_meta
    assert moved.ready["mask"].device.type == "meta"
    assert mask.to("cpu") is mask


@pytest.mark.parametrize(
    ("is_causal", "keywords", "options"),
    [
        (True, {}, {"causal": True}),
        (True, {"is_causal": False}, {}),
        (None, {}, {}),  # the layer does not say
        (True, {"sliding_window": 3}, {"causal": True, "window": (2, None)}),
        (False, {"sliding_window": 3}, {}),  # as in eager attention and SDPA
    ],
)
def test_layers_without_a_mask_follow_their_keywords(is_causal, keywords, options):
    q, k, v = torch.randn(3, 2, 9, 2, 8)
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    module = SimpleNamespace() if is_causal is None else SimpleNamespace(is_causal=is_causal)
    out, _ = integration.attention_forward(module, *heads_first, None, **keywords)
    assert torch.equal(out, tt.attention(q, k, v, **options))


def test_a_causal_layer_without_a_mask_is_split_at_restarts():
    q, k, v = torch.randn(3, 1, 9, 2, 8)
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    keywords = {"is_causal": True, "position_ids": torch.tensor([[*range(4), *range(5)]])}
    out, _ = integration.attention_forward(None, *heads_first, None, **keywords)
    torch.testing.assert_close(out[:, 4:], tt.attention(q[:, 4:], k[:, 4:], v[:, 4:], causal=True))
