import math
from dataclasses import replace

import pytest
import torch

import truetile as tt
from fake_gpu import FakeGpu, build_driver
from truetile import _dispatch, _prepare
from truetile._torch.library import TorchLibrary
from truetile.testing.machine import Machine, why_no_gpu
from truetile.testing.timing import Ceilings
from truetile.testing.verify import OPERATIONS

pytest.register_assert_rewrite("support", "gradients", "latent", "lists", "operands", "serving")


def pytest_addoption(parser):
    parser.addoption("--all-kernels", action="store_true", help="compile all, and not a sample")


def forces_clusters(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("device") == "cuda-2cta" or parameters.get("two_cta") == "on"


def pytest_collection_modifyitems(items):
    no_gpu = why_no_gpu()
    families = [] if no_gpu else Machine("cuda").families
    for item in items:
        if not item.get_closest_marker("gpu"):
            continue
        if no_gpu:
            item.add_marker(pytest.mark.skip(reason=no_gpu))
        elif item.get_closest_marker("sm90") and "sm90" not in families:
            item.add_marker(pytest.mark.skip(reason="the sm90 family is not in use"))
        elif forces_clusters(item) and families == ["portable"]:
            item.add_marker(pytest.mark.skip(reason="the portable family has no clusters"))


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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sm90])])
def preparing(request, monkeypatch):
    """A device on which prepare() repacks. The CPU stands in for one, since it reads the result."""
    if request.param == "cpu":
        monkeypatch.setattr(_prepare, "helps_on", lambda device: device.type == "cpu")
    return request.param


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build_driver(folder)
    return folder


@pytest.fixture
def fake_gpu(fake_driver, tmp_path):
    return FakeGpu(fake_driver, tmp_path / "cache")


@pytest.fixture
def drop_exchange_api(monkeypatch):
    """Returns a function after which torch seems to lack it, as its older versions do."""

    def drop():
        monkeypatch.setattr(TorchLibrary, "exchange_api", None)
        monkeypatch.setattr(_dispatch, "_backends", {})

    return drop


@pytest.fixture
def dirty_memory(monkeypatch):
    """Results and scratch start as NaN, so that what is left unwritten shows."""
    empty = TorchLibrary.empty

    def dirty(*arguments):
        tensor = empty(*arguments)
        if tensor.element_size() == 1:
            tensor.view(torch.uint8).fill_(255)
            return tensor
        return tensor.fill_(math.nan if tensor.is_floating_point() else 255)

    monkeypatch.setattr(TorchLibrary, "empty", dirty)
    monkeypatch.setattr(TorchLibrary, "empty_makes_scratch", True)


@pytest.fixture
def fresh_compiler():
    from torch._dynamo.utils import counters
    from torch._functorch import config as autograd_config
    from torch._inductor import config

    torch.compiler.reset()
    counters.clear()
    # These caches do not notice a change to an op's fake or derivative.
    with (
        config.patch(fx_graph_cache=False, compile_threads=1),
        autograd_config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture
def unmeasured_ceilings(monkeypatch):
    monkeypatch.setattr(Ceilings, "measure", lambda machine: Ceilings(1e15, 3e12, 3e12))


@pytest.fixture
def verify_only(monkeypatch):
    """Gives `truetile verify` these cases of each operation named, in place of all."""

    def use(**cases):
        for name, operation in OPERATIONS.items():
            few = replace(operation, cases=lambda machine, name=name: cases.get(name, []))
            monkeypatch.setitem(OPERATIONS, name, few)

    return use


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Parallel workers would fill it with what their largest tests leave in torch's cache."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 4 * 2**30:
        torch.cuda.empty_cache()
