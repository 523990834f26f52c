"""Sequences and head dims so small that they get tiles of their own."""

import random

import pytest
import torch

import truetile as tt
from gradients import check_gradients, dense_problem, explain_backward, packed_problem
from support import HALF_DTYPES, MASKS, check_attention, random_qkv

pytestmark = pytest.mark.usefixtures("dirty_memory")


@pytest.mark.parametrize(
    ("batch", "length", "dim", "tile"),
    [
        (4096, 16, 64, "d64_v64_16x16"),
        (1024, 32, 64, "d64_v64_32x16"),
        (4096, 49, 32, "d32_v32_32x32"),
        (512, 50, 64, "d64_v64_32x32"),
        (512, 77, 64, "d64_v64_128x96"),
        (256, 197, 64, "d64_v64_256x64"),
        (1, 700, 64, "d64_v64_128x128"),
        (256, 128, 32, "d32_v32_128x128"),
        (32, 729, 72, "d80_v80_192x112"),
    ],
)
def test_the_tile_suits_the_length(batch, length, dim, tile):
    q = torch.empty(dim, dtype=torch.bfloat16).expand(batch, length, 20, dim)
    assert tt.explain(tt.attention, q, q, q, arch="sm_90").kernel.endswith(tile)


def test_so_does_that_of_backward():
    assert explain_backward(dense_problem("cpu", 9, 9), arch="sm_90").kernel.endswith("16x16")


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(32, 16), (24, 64), (128, 128)], ids=str)
@pytest.mark.parametrize(
    "lengths", [(1, 1), (16, 16), (7, 15), (17, 3), (31, 32), (45, 48), (64, 49)]
)
@pytest.mark.parametrize("causal", [False, True])
def test_dense(causal, lengths, dims):
    check_gradients(dense_problem("cuda", *lengths, batch=70, dims=dims), causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [20, 64, 3000])
def test_packed_with_one_sequence_that_may_be_long(longest):
    lengths = [*random.Random(0).choices(range(21), k=150), longest]
    check_gradients(packed_problem("cuda", lengths, unused=(1, 40)), window=(300, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("dims", [(32, 32), (16, 24), (64, 64), (72, 72), (80, 40)], ids=str)
@pytest.mark.parametrize("length", [77, 128, 190, 250])
@pytest.mark.parametrize("mask", MASKS)
def test_many_tiles_of_small_dims(mask, length, dims, dtype):
    qkv = random_qkv("cuda", length, length, batch=33, heads=(8, 4), dims=dims, dtype=dtype)
    check_attention(*qkv, **MASKS[mask])
