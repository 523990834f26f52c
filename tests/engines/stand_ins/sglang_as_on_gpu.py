"""Makes SGLang take, on a CPU, the paths that it takes on a GPU."""

from contextlib import nullcontext
from copy import copy
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend
from sglang.srt.platforms import current_platform
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_leaves


def speculate():
    """Its Triton kernels are interpreted in place of compiled ones. Masks cover the cache."""
    kernels = "spec_tree", "eagle", "cache_locs", "reconstruct_tree"
    for name in (*(f"speculative.{each}" for each in kernels), "kvcache.cache_move"):
        vars(import_module(f"sglang.kernels.ops.{name}")).update(_is_cpu=False, _is_xpu=True)
    workers = "eagle_utils", "eagle_worker_common", "ngram_worker"
    for name in (*(f"speculative.{each}" for each in workers), "mem_cache.allocation"):
        import_module(f"sglang.srt.{name}")._is_cpu = False
    torch.cuda.synchronize = lambda *_: None


def allow_trees_in_pages():
    """It does for a draft on truetile, if the target has one of its own back ends for GPUs."""
    from sglang.srt.arg_groups import speculative_hook

    class View:
        attention_backend = "triton"

        def __init__(self, server_args):
            self.real = view_of(server_args)

        def __getattr__(self, name):
            return getattr(self.real, name)

    view_of, speculative_hook.resolved_view = speculative_hook.resolved_view, View


def allow_fp8_caches():
    """On a CPU, it keeps them for a back end of its own."""
    from sglang.srt.mem_cache import kv_cache_configurator, kv_cache_dtype

    platform = copy(current_platform)
    kv_cache_configurator.current_platform = kv_cache_dtype.current_platform = platform
    platform.is_cpu = lambda: False


def capture_graphs(log):
    """Its own graph runners capture and replay. `log` gets the name of each that replays."""
    from sglang.srt.layers.moe import fused_moe_native as experts
    from sglang.srt.model_executor import forward_mode
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup as setup
    from sglang.srt.model_executor.runner import decode_cuda_graph_runner as decode
    from sglang.srt.speculative import eagle_draft_cuda_graph_runner as draft
    from sglang.srt.speculative import eagle_worker_v2 as eagle

    def of_target(model_runner, **_):
        runner = decode.DecodeCudaGraphRunner(model_runner)
        return setup.GraphCapture(
            runner=runner, memory_phase="decode", memory_usage_gb=0, capture_time=0
        )

    def of_draft(worker):
        worker.cuda_graph_runner = draft.EAGLEDraftCudaGraphRunner(worker)
        worker.cuda_graph_runner_for_draft_extend = None  # as for any outside back end

    experts.moe_forward_native = partial(_as_one_kernel, experts.moe_forward_native)
    forward_mode.ForwardMode.is_cpu_graph = forward_mode.ForwardMode.is_cuda_graph
    setup.current_platform = SimpleNamespace(capabilities=SimpleNamespace(graph_capture=True))
    setup.capture_decode_graph, eagle.EagleDraftWorker._capture_cuda_graphs = of_target, of_draft
    decode.resolve_decode_backend = draft.resolve_decode_backend = lambda x: _Graphs(x, log)
    decode.get_or_create_global_graph_capture_stream = lambda: None
    decode.graph_capture = lambda stream: nullcontext(SimpleNamespace(stream=None))


def _as_one_kernel(function, *arguments):
    """SGLang's experts for CPUs branch on their data."""
    graph = dispatch._get_current_dispatch_mode()
    with dispatch._disable_current_modes():
        result = function(*arguments)
    if graph is not None:
        graph.calls.append((function, arguments, {}, [result]))
    return result


class _Graph(dispatch.TorchDispatchMode):
    """As in a CUDA graph, a replay runs the captured operations on the same memory, and none of
    the Python that chose them."""

    def __init__(self, forward):
        super().__init__()
        self.calls = []
        with self:
            self.result = forward()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket not in (torch.ops.aten.item, torch.ops.aten.nonzero)
        assert operation is not torch.ops.aten._local_scalar_dense.default
        result = operation(*arguments, **options or {})
        if not operation.is_view:
            self.calls.append((operation, arguments, options or {}, tree_leaves(result)))
        return result

    @torch.inference_mode()
    def replay(self):
        for operation, arguments, options, kept in self.calls:
            for old, new in zip(kept, tree_leaves(operation(*arguments, **options)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)
        return self.result


class _Graphs(BaseGraphBackend):
    supports_shared_read_events = False

    def __init__(self, runner, log):
        self.graphs, self.name, self.log = {}, type(runner).__name__, log

    def capture_session(self, stream=None):
        return nullcontext()

    replay_session = capture_session

    def capture_one(self, shape_key, forward_fn, **_):
        self.graphs[shape_key] = _Graph(forward_fn)

    def can_run(self, forward_batch, shape_key):
        return shape_key in self.graphs

    def replay(self, shape_key, static_forward_batch, **_):
        with self.log.open("a") as file:
            print(self.name, file=file)
        return self.graphs[shape_key].replay()

    def cleanup(self):
        self.graphs.clear()
