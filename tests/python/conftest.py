import math

import pytest
import torch

import truetile as tt
from truetile._arrays import TorchKind
from truetile._machine import why_no_gpu
from truetile.bench.ceilings import Ceilings

pytest.register_assert_rewrite("support", "gradients", "latent", "operands", "serving")


def pytest_collection_modifyitems(items):
    if reason := why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cuda-2cta", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """Runs a test on the CPU, and on the GPU with clusters forced off and on."""
    with tt.config(two_cta="on" if request.param.endswith("2cta") else "off"):
        yield request.param.removesuffix("-2cta")


@pytest.fixture
def dirty_memory(monkeypatch):
    """Results and scratch start as NaN, so that what is left unwritten shows."""
    empty = TorchKind.empty

    def dirty(*arguments):
        tensor = empty(*arguments)
        if tensor.element_size() == 1:
            tensor.view(torch.uint8).fill_(255)
            return tensor
        return tensor.fill_(math.nan if tensor.is_floating_point() else 255)

    monkeypatch.setattr(TorchKind, "empty", dirty)


@pytest.fixture
def unmeasured_ceilings(monkeypatch):
    monkeypatch.setattr(Ceilings, "measure", lambda machine: Ceilings(1e15, 3e12, 3e12))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Parallel workers would fill it with what their largest tests leave in torch's cache."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 4 * 2**30:
        torch.cuda.empty_cache()
