"""Positions and offsets that could join two documents, or cut one in two."""

import inspect
from types import MethodType

import pytest
import torch

import truetile as tt
from against_eager import batch_of, check_against_eager, generation, model_of, ready, variant
from programs import ints
from tiny_models import WORDS

TEXT = torch.randint(3, WORDS, (1, 20), generator=torch.Generator().manual_seed(0))
TWO_DOCUMENTS = torch.tensor([[*range(8), *range(12)]])


def offsets(*values):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), ints("cpu", values))


@torch.no_grad()
def in_two_calls(model, positions, cut, first=None):
    first = model if first is None else first
    cache = first(TEXT[:, :cut], position_ids=positions[:, :cut]).past_key_values
    return model(TEXT[:, cut:], position_ids=positions[:, cut:], past_key_values=cache).logits


@pytest.mark.parametrize(("cut", "compiled"), [(12, False), (19, False), (19, True)])
def test_a_cache_of_several_documents_is_not_continued(cut, compiled):
    if compiled and torch.__version__ < "2.6":
        pytest.skip("this torch cannot compile a whole model of Transformers")
    model = ready("llama", "cpu")
    first = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    with pytest.raises(tt.Unsupported, match="continue a cache that holds several documents"):
        in_two_calls(model, TWO_DOCUMENTS, cut, first)


@torch.no_grad()
def test_nor_is_one_that_ends_in_padding():
    model, real = ready("llama", "cpu"), torch.tensor([[1] * 16 + [0] * 3 + [1]])
    inputs = {"position_ids": TWO_DOCUMENTS[:, :19], "attention_mask": real[:, :19]}
    cache = model(TEXT[:, :19], **inputs).past_key_values
    with pytest.raises(tt.Unsupported, match="continue a cache that holds several documents"):
        model(TEXT[:, 19:], real, torch.tensor([[8]]), past_key_values=cache)


@pytest.mark.parametrize("padding", ["unpadded", "left", "right"])
def test_a_model_that_has_packed_rows_still_generates(padding):
    generate = generation(*batch_of(padding, "cpu"), 4, prefill_chunk_size=10)

    def run(model):
        model(TEXT, position_ids=TWO_DOCUMENTS)
        return generate(model)

    check_against_eager(model_of("llama"), "cpu", run)


def test_positions_may_pass_through_zero_after_a_cache():
    def run(model):
        return {"logits": in_two_calls(model, torch.arange(-11, 9)[None], 8)}

    check_against_eager(model_of("llama"), "cpu", run)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_one_sequence_in_another_order_is_not_split(architecture):
    middle_last = torch.tensor([[*range(6), *range(14, 20), *range(6, 14)]])

    def run(model):
        inputs = {"position_ids": middle_last, "attention_mask": torch.ones_like(TEXT)}
        return {"logits": model(TEXT, **inputs).logits.detach()}

    check_against_eager(model_of(architecture), "cpu", run)


def test_offsets_are_refused_where_recurrent_layers_would_join_the_documents():
    with pytest.raises(tt.Unsupported, match="recurrent layers would join the documents"):
        ready("lfm2", "cpu")(TEXT, **offsets(0, 8, 20), use_cache=False)


def test_offsets_that_leave_out_a_row_or_a_cache_are_refused():
    model = ready("llama", "cpu")
    with pytest.raises(tt.Unsupported, match="leave out a row or a cache"):
        model(TEXT.repeat(2, 1), **offsets(0, 8, 20), use_cache=False)
    cache = model(TEXT[:, :8]).past_key_values
    with pytest.raises(tt.Unsupported, match="leave out a row or a cache"):
        model(TEXT[:, 8:], **offsets(0, 12), past_key_values=cache)


@torch.no_grad()
@pytest.mark.parametrize("inputs", [{}, {"attention_mask": torch.ones_like(TEXT)}])
@pytest.mark.parametrize("architecture", ["gpt_bigcode", "modernbert"])
def test_documents_are_apart_in_a_model_that_keeps_positions_from_its_layers(architecture, inputs):
    model = ready(architecture, "cpu")
    packed = model(TEXT, position_ids=TWO_DOCUMENTS, **inputs).logits
    torch.testing.assert_close(packed[:, 8:], model(TEXT[:, 8:]).logits)


@torch.no_grad()
@pytest.mark.parametrize("route", ["keyword", "position", "forward", "replaced forward"])
def test_and_however_such_a_model_is_called(route):
    whole = model_of("modernbert")
    if route == "replaced forward":
        inner = whole.base_model
        inner.forward = MethodType(inspect.unwrap(type(inner).forward), inner)
    model = variant(whole, "truetile", "cpu").base_model
    if route == "position":
        place = list(inspect.signature(model.forward).parameters).index("position_ids")
        packed = model(TEXT, *[None] * (place - 1), TWO_DOCUMENTS)
    else:
        packed = (model.forward if route == "forward" else model)(TEXT, position_ids=TWO_DOCUMENTS)
    alone = model(TEXT[:, 8:])
    torch.testing.assert_close(packed.last_hidden_state[:, 8:], alone.last_hidden_state)
