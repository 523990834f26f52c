"""The parts of the plug-ins that need no engine. tests/engines runs the engines themselves."""

import pytest
import torch

import truetile as tt
from truetile.integrations import _engines, sglang, vllm
from truetile.integrations.sglang._step import Step

PAGE, GUESSES = 16, 3
TREE = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()


@pytest.mark.parametrize("plug_in", [vllm, sglang])
def test_an_unknown_version_gets_a_message(plug_in, monkeypatch, caplog):
    monkeypatch.setattr(_engines.metadata, "version", lambda name: "99.1.0")
    plug_in.register()
    assert f"99.1.0, since its plug-in is for {plug_in.__name__.split('.')[-1]}" in caplog.text


@pytest.mark.parametrize("covers_cache", [False, True])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sglangs_steps_verify_trees_of_guesses(place, covers_cache):
    """On a GPU, one graph serves every step. The last request of each is padding."""
    slots = (torch.randperm(20)[:, None] * PAGE + torch.arange(PAGE)).view(5, -1).int().to(place)
    k, v = torch.randn(2, 20 * PAGE, 2, 64, dtype=torch.float16, device=place)
    q = torch.randn(3 * GUESSES, 4, 64, dtype=torch.float16, device=place)
    step, out, graph = Step(slots, PAGE, 4, 2, GUESSES), torch.empty_like(q), None

    def attend():  # in a pool of windows, whose pages are in the opposite order
        tt.paged_attention(q, *flipped, out=out, **step.indices(1))

    flipped = [each.unflatten(0, (-1, PAGE)).flip(0) for each in (k, v)]
    for rows, cached in (([3, 1], [5, 30]), ([0, 4], [61, 16])):
        trees = TREE, TREE.tril() | TREE.tril().roll(1, 0).tril()
        masks = [
            torch.cat([torch.ones(3, n).bool(), t], 1) for n, t in zip(cached, trees, strict=True)
        ]
        lengths = torch.tensor([*cached, 1], device=place) + GUESSES
        step.place_keys(
            torch.tensor([*rows, 0], device=place),
            lengths,
            max(cached) + 3,
            lambda x: 19 * PAGE - x,
        )
        step.place_queries(GUESSES)
        flat = torch.cat([each.flatten() for each in (masks if covers_cache else trees)])
        step.place_trees(flat.to(place), covers_cache)
        if graph is None:
            attend()
        if place == "cuda":
            if graph is None:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    attend()
            graph.replay()
        for row, mask, own, got in zip(rows, masks, q.split(3), out.split(3), strict=False):
            keys = slots[row, : mask.shape[1]]
            operands = (each.transpose(0, 1).float() for each in (own, k[keys], v[keys]))
            expected = torch.nn.functional.scaled_dot_product_attention(
                *operands, mask.to(place), enable_gqa=True
            )
            torch.testing.assert_close(got.float(), expected.transpose(0, 1), rtol=0, atol=2e-3)
