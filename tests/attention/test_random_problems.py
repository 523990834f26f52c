"""Seeded draws of shapes, masks, layouts and packing, forward and backward."""

import random

import pytest
import torch

from gradients import check_gradients, dense_problem, packed_problem
from support import HALF_DTYPES, LAYOUTS, TUNED_DIMS

pytestmark = pytest.mark.usefixtures("dirty_memory")


def draw_length(pick):
    beside_a_tile_edge = 64 * pick.randint(1, 6) + pick.randint(-1, 1)
    return pick.choice([pick.randint(1, 20), pick.randint(1, 600), beside_a_tile_edge])


def draw_problem(pick, device, **shape):
    if pick.random() < 0.5:
        lengths = draw_length(pick), draw_length(pick)
        return dense_problem(device, *lengths, batch=pick.randint(1, 3), **shape)
    others = pick.randint(0, 4)
    sides = [
        [draw_length(pick) * (pick.random() < 0.8) for _ in range(others)] + [draw_length(pick)]
        for _ in "qk"
    ]
    unused = tuple(pick.choice([0, pick.randint(1, 200)]) for _ in range(2))
    hints = {f"max_seqlen_{side}": pick.choice([None, pick.randint(1, 900)]) for side in "qk"}
    return packed_problem(device, *sides, unused=unused, **shape) | hints


def lay_out(pick, tensor):
    layout = pick.choice([*LAYOUTS.values(), *[torch.clone] * len(LAYOUTS)])
    return layout(tensor) if tensor.ndim == 4 else layout(tensor[None])[0]


@pytest.mark.parametrize("seed", range(64))
def test_random_problem(device, seed):
    pick = random.Random(seed)
    kv_heads = pick.randint(1, 3)
    heads = kv_heads * pick.randint(1, 3)
    problem = draw_problem(
        pick,
        device,
        heads=(heads, kv_heads),
        dims=pick.choice([*TUNED_DIMS, (40, 24), (136, 200)]),
        dtype=pick.choice(HALF_DTYPES),
        dlse=pick.random() < 0.3,
    )
    check_gradients(
        problem | {name: lay_out(pick, problem[name]) for name in ("q", "k", "v", "dout")},
        causal=pick.random() < 0.5,
        window=tuple(pick.choice([None, -1, 0, pick.randint(1, 400)]) for _ in range(2)),
        scale=pick.choice([None, 0.05]),
        softcap=pick.choice([None, None, 10.0]),
        sinks=pick.choice([None, torch.randn(heads).to(device)]),
        alibi_slopes=pick.choice([None, None, torch.rand(heads).to(device) / 8]),
        deterministic=pick.random() < 0.5,
    )
