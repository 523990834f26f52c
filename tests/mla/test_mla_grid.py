"""The 1,152 cases of SGLang's cutlass_mla_decode test: all on a GPU, and a sample on the CPU."""

import random
from itertools import product

import pytest
import torch

from latent import reference
from truetile.compat.sgl_kernel import cutlass_mla_decode, cutlass_mla_get_workspace_size

pytestmark = pytest.mark.usefixtures("dirty_memory")

AXES = {
    "dtype": ["bfloat16", "float16"],
    "mean_length": [128, 1024, 4096],
    "batch": [1, 2, 4],
    "varlen": [False, True],
    "page_size": [1, 16, 64, 128],
    "heads": [16, 32, 64, 128],
    "splits": [-1, 1],
}
GRID = list(product(*AXES.values()))
CASES = [("cpu", *case) for case in random.Random(0).sample(GRID, 16)]
CASES += [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in GRID]


@pytest.mark.parametrize(("device", *AXES), CASES)
def test_grid(request, device, dtype, mean_length, batch, varlen, page_size, heads, splits):
    pick = random.Random(request.node.name)
    generator = torch.Generator(device).manual_seed(pick.getrandbits(32))
    floats = {"device": device, "dtype": getattr(torch, dtype), "generator": generator}
    spread = mean_length / 2 if varlen else 0
    lengths = [max(int(pick.gauss(mean_length, spread)), 2) for _ in range(batch)]
    slots = -(-max(lengths) // 128) * 128
    pages = slots // page_size

    # Scores reach about 900, at which scaling q in 16 bits fails.
    q = 100 * torch.randn(batch, heads, 576, **floats)
    problem = {
        "q_nope": q[..., :512].transpose(0, 1).contiguous().transpose(0, 1),
        "q_pe": q[..., 512:].contiguous(),
        "kv_cache": torch.randn(batch * pages, page_size, 576, **floats),
        "kv_lens": torch.tensor(lengths, dtype=torch.int32, device=device),
        # Drawn with replacement, so that pages repeat.
        "page_table": torch.randint(
            batch * pages, (batch, pages), dtype=torch.int32, device=device, generator=generator
        ),
    }
    size = cutlass_mla_get_workspace_size(slots, batch, num_kv_splits=splits)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    out = cutlass_mla_decode(*problem.values(), workspace, 192**-0.5, splits)

    exact, _ = reference(problem | {"scale": 192**-0.5})
    assert (out.dtype, out.is_contiguous()) == (q.dtype, True)
    torch.testing.assert_close(out.double(), exact[:, 0], atol=1e-2, rtol=1e-2)
