"""Whole models with attn_implementation="truetile", against eager attention."""

import json
from collections import Counter
from itertools import accumulate

import pytest
import torch

import truetile as tt
from against_eager import (
    CACHE,
    DECODERS,
    TOKENS,
    batch_of,
    check_against_eager,
    check_error,
    generation,
    model_of,
    ready,
    training,
    transformers,
    variant,
    with_gradients,
)
from serving import on_each_device
from tiny_models import WORDS
from truetile.cli import main

pytestmark = on_each_device
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M"
LENGTHS = [[9, 1, 14], [24], [3, 21]]  # of the sequences in each packed row


@pytest.mark.parametrize("padding", ["unpadded", "both"])
@pytest.mark.parametrize("architecture", [*DECODERS, "modernbert"])
def test_training(device, architecture, padding):
    check_against_eager(model_of(architecture), device, training(*batch_of(padding, device)))


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "modernbert"])
def test_training_with_holes(device, architecture):
    check_against_eager(model_of(architecture), device, training(*batch_of("holes", device)))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # 5.17 has no other name
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    model = model_of("gpt_oss").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_against_eager(model, device, training(*batch_of("both", device)))


def packed_rows(device):
    """Tokens, position_ids, and a run that takes each sequence alone."""
    tokens, _ = batch_of("unpadded", device)
    lengths = [length for row in LENGTHS for length in row]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(-1, TOKENS)

    def one_by_one(model):
        parts = [model(part[None]).logits[0] for part in tokens.flatten().split(lengths)]
        return with_gradients(model, torch.cat(parts).view(*tokens.shape, -1))

    return tokens, positions.to(device), one_by_one


@pytest.mark.parametrize(
    "shown_by", ["position_ids", "position_ids with a cache", "position_ids with ones", "offsets"]
)
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss"])
def test_packed_rows(device, architecture, shown_by):
    tokens, positions, one_by_one = packed_rows(device)
    inputs = {"position_ids": positions, "use_cache": "cache" in shown_by}
    if shown_by == "offsets":  # rotary embedding depends on distances alone
        ends = accumulate((length for row in LENGTHS for length in row), initial=0)
        offsets = torch.tensor(list(ends), dtype=torch.int32, device=device)
        inputs = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": TOKENS}
        inputs["use_cache"] = False

    def run(model):
        ones = torch.ones_like(tokens) if "ones" in shown_by else None
        return with_gradients(model, model(tokens, attention_mask=ones, **inputs).logits)

    check_against_eager(model_of(architecture), device, run, one_by_one)


# Each row's documents, by their positions. None is a token of padding.
DOCUMENTS = {
    "right": [[range(15), range(25), *[None] * 4], [range(30), range(14)]],
    "left": [[None, None, range(1), range(1), range(40)], [*[None] * 9, range(35)]],
    "between": [[range(15), None, None, range(25), None, None], [range(20), range(3, 27)]],
    "none": [[range(15), range(29)], [range(4, 24), range(2, 26)]],
}


def documents(padding, device):
    """A model's inputs, and a run that takes each document alone."""
    parts = [part for row in DOCUMENTS[padding] for part in row]
    positions = torch.tensor([p for part in parts for p in part or [-1]], device=device).view(2, -1)
    tokens, real = torch.randint(3, WORDS, positions.shape).to(device), positions >= 0
    lengths = [len(part) for part in parts if part]

    def one_by_one(model):
        alone = zip(tokens[real].split(lengths), positions[real].split(lengths), strict=True)
        logits = [model(part[None], position_ids=at[None]).logits[0] for part, at in alone]
        return with_gradients(model, torch.cat(logits))

    return tokens, real.long(), positions.clamp(min=0), one_by_one


@pytest.mark.parametrize("padding", DOCUMENTS)
@pytest.mark.parametrize("architecture", ["llama", "mistral", "bert"])
def test_packed_rows_beside_an_attention_mask(device, architecture, padding):
    tokens, real, positions, one_by_one = documents(padding, device)
    run = training(tokens, real, position_ids=positions)
    check_against_eager(model_of(architecture), device, run, one_by_one)


@pytest.mark.parametrize("padding", ["right", "none"])
@pytest.mark.parametrize("architecture", ["mistral", "bert"])
def test_packed_rows_beside_an_attention_mask_when_compiled(device, backend, architecture, padding):
    tokens, real, positions, one_by_one = documents(padding, device)

    def run(model):
        model.compile(fullgraph=True, backend=backend)
        return training(tokens, real, position_ids=positions)(model)

    check_against_eager(model_of(architecture), device, run, one_by_one)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("architecture", "padding"), [("llama", "right"), ("mistral", "none")])
def test_packed_rows_in_a_static_cache(device, backend, architecture, padding, compiled):
    tokens, real, positions, one_by_one = documents(padding, device)

    @torch.no_grad()
    def run(model):
        cache = transformers.StaticCache(model.config, max_cache_len=64)
        if compiled:
            model.compile(fullgraph=True, backend=backend)
        mask = None if padding == "none" else real
        logits = model(tokens, mask, position_ids=positions, **{CACHE: cache}).logits
        return {"logits": logits[real.bool()]}

    model = model_of(architecture)
    check_against_eager(model, device, run, lambda m: {"logits": one_by_one(m)["logits"]})


@pytest.mark.parametrize(
    ("architecture", "positions"),
    [
        ("llama", [0, 1, 2, *[3] * 10, *range(40, 51)]),  # an image's tokens, and a jump ahead
        ("bert", [0] * TOKENS),  # a set
    ],
)
def test_positions_that_split_nothing(device, architecture, positions):
    positions = torch.tensor([positions], device=device)
    run = training(*batch_of("right", device), position_ids=positions)
    check_against_eager(model_of(architecture), device, run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["unpadded", "left", "right"])
@pytest.mark.parametrize("architecture", DECODERS)
def test_generate(device, architecture, padding, cache):
    tokens, real = batch_of(padding, device)
    if padding == "right":  # or its last query would see no key, and eager's answer be arbitrary
        real[2, :-4] = 1
    run = generation(tokens, real, 8, cache_implementation=cache)
    check_against_eager(model_of(architecture), device, run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("architecture", "padding"), [("gemma2", "left"), ("gpt_oss", "holes")])
def test_chunked_prefill(device, architecture, padding, cache):
    run = generation(
        *batch_of(padding, device), 3, cache_implementation=cache, prefill_chunk_size=5
    )
    check_against_eager(model_of(architecture), device, run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_past_the_window_from_a_short_prompt(device, cache):
    tokens, real = (tensor[:, -4:] for tensor in batch_of("left", device))
    run = generation(tokens, real, cache_implementation=cache)
    check_against_eager(model_of("mistral"), device, run)


@pytest.mark.parametrize("padding", ["unpadded", "both", "holes"])
def test_encoder_decoder(device, padding):
    tokens, real = batch_of(padding, device)
    model = model_of("bart")

    def train(model):
        logits = model(tokens, attention_mask=real, decoder_input_ids=tokens[:, :18]).logits
        return with_gradients(model, logits)

    check_against_eager(model, device, train)
    for cache in ("dynamic", "static"):
        check_against_eager(model, device, generation(tokens, real, 4, cache_implementation=cache))


@pytest.fixture
def backend(device):
    """Inductor is too slow to start on a CPU."""
    yield "eager" if device == "cpu" else "inductor"
    torch.compiler.reset()


def test_generate_compiles_one_graph_for_a_static_cache(device, backend):
    mode = None if device == "cpu" else "reduce-overhead"
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=mode)
    config._compile_all_devices = True
    inputs = (*batch_of("left", device), 5)
    run = generation(
        *inputs, cache_implementation="static", compile_config=config, disable_compile=False
    )
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    check_against_eager(model_of("llama"), device, run, generation(*inputs))
    assert graphs["unique_graphs"] == before + 1


@pytest.mark.parametrize("rows", ["padded", "packed", "packed with a cache"])
def test_training_compiles_to_a_full_graph(device, backend, rows):
    tokens, positions, run_eager = packed_rows(device)
    run = training(tokens, None, position_ids=positions, use_cache="cache" in rows)
    if rows == "padded":
        run = run_eager = training(*batch_of("both", device))

    def compiled(model):
        model.compile(fullgraph=True, backend=backend)
        return run(model)

    check_against_eager(model_of("gemma2"), device, compiled, run_eager)


def test_autocast(device):
    """Rotary embedding leaves q and k in float32."""
    model, (tokens, real) = model_of("llama"), batch_of("left", device)

    def run(implementation, autocast):
        own = variant(model, implementation, device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            logits = own(tokens, attention_mask=real, use_cache=False).logits[real.bool()]
            with torch.no_grad():
                last = own(tokens, attention_mask=real).logits[:, -1]
        return with_gradients(own, torch.cat([logits, last]))

    check_error(run("truetile", True), run("eager", True), run("eager", False))


@pytest.mark.parametrize("padding", ["unpadded", "left"])
@pytest.mark.parametrize("grad", [False, True])
def test_dropout_follows_the_seed_and_the_mode(device, padding, grad):
    model, (tokens, real) = ready("llama", device, attention_dropout=0.3), batch_of(padding, device)

    def logits(seed):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(grad):
            return model(tokens, attention_mask=real).logits

    assert torch.equal(logits(1), logits(2))
    model.train()
    assert torch.equal(logits(1), logits(1))
    assert not torch.equal(logits(1), logits(2))


def test_each_step_is_one_call_of_the_operation_that_suits_it(device, monkeypatch):
    calls = Counter()

    def count(name, operation):
        def counted(*arguments, **options):
            calls[name] += 1
            return operation(*arguments, **options)

        monkeypatch.setattr(tt, name, counted)

    for name in ("attention", "varlen_attention", "kvcache_attention"):
        count(name, getattr(tt, name))
    model = ready("llama", device, num_hidden_layers=1)
    for run, expected in [
        (training(*batch_of("unpadded", device)), {"attention": 1}),
        (training(batch_of("unpadded", device)[0], None, use_cache=True), {"attention": 1}),
        (training(*batch_of("both", device)), {"attention": 1}),
        (generation(*batch_of("unpadded", device), 3), {"attention": 1, "kvcache_attention": 2}),
        (generation(*batch_of("left", device), 3), {"attention": 1, "kvcache_attention": 2}),
    ]:
        calls.clear()
        run(model)
        assert calls == expected


@pytest.fixture
def real_model():
    """One short request decides, since the loaders would go on trying."""
    import huggingface_hub as hub

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(REAL_MODEL, "config.json"), timeout=5)
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        pytest.skip(f"{REAL_MODEL} is out of reach: {error}")
    return REAL_MODEL


def test_a_real_model(device, real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        real_model, dtype=torch.float32, attn_implementation="truetile"
    )
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The capital of France is", "Water boils at a hundred degrees, and it freezes at"]
    tokens, real = tokenizer(prompts, padding=True, return_tensors="pt").to(device).values()
    check_against_eager(model, device, generation(tokens, real, 3))


def test_the_benchmark(device, tmp_path, capsys, unmeasured_ceilings, monkeypatch):
    from truetile.testing.bench import transformers as suite

    monkeypatch.setattr(suite, "ON_GPU", suite.ON_CPU)
    command = ["bench", "transformers", "--device", device]
    assert main([*command, "--json", str(tmp_path / "report.json")]) == 0
    figures = json.loads((tmp_path / "report.json").read_text())["transformers"]["figures"]
    assert {"training step, ms", "batch of 1, generate, tokens/s"} < figures.keys()
    assert all(min(values["truetile"], values["sdpa"]) > 0 for values in figures.values())

    real = tt.attention
    monkeypatch.setattr(tt, "attention", lambda *a, **k: real(*a, **k | {"causal": False}))
    assert main(command) == 1
    assert "truetile and sdpa disagree" in capsys.readouterr().err
