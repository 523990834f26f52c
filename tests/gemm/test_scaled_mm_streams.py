"""scaled_mm under threads, streams and graphs, and the memory that it takes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import truetile as tt
from products import FAST_SHAPE, normal_values, opposed, random_operands
from support import run_python
from truetile.testing.formats import FORMATS


def quantize_and_multiply(x, w, format="mxfp8", **options):
    return tt.scaled_mm(tt.quantize(x, format), tt.quantize(w, format), **options)


def test_eight_threads_at_once(device):
    problems = [random_operands(device, 1 + 40 * index, 200, 1024) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: tt.scaled_mm(*pair), problems * 4))
    with tt.config(two_cta="auto"):  # as in the threads
        assert all(map(torch.equal, results, [tt.scaled_mm(*pair) for pair in problems] * 4))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(9, 512, 4096), FAST_SHAPE], ids=str)
def test_calls_follow_the_current_stream_and_keep_their_own_route(shape):
    plain = normal_values("cuda", *shape)
    problems = [plain, opposed(*plain, 12)] * 2
    expected = [quantize_and_multiply(x, w, fast=True) for x, w in problems]
    results = []
    for x, w in problems:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            late_x = torch.zeros_like(x)
            torch.cuda._sleep(20_000_000)
            results.append(quantize_and_multiply(late_x.copy_(x), w, fast=True))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "fast"), [(9, False), (300, False), (4096, True)])
def test_a_call_waits_for_the_calls_that_make_its_operands(m, fast):
    x, w = normal_values("cuda", m, 4096, 4096)

    def chain(between):
        result = x
        for layer in range(6):
            a = tt.quantize(result, "mxfp8") if fast or layer == 0 else result
            b = tt.quantize(weights[layer % 2], "mxfp8")
            between()
            result = tt.scaled_mm(a, b, alpha=1 / 64, fast=fast)
            between()
            result = tt.scaled_mm(result, b, alpha=1 / 64)
        return result

    weights = w, -w.T.contiguous()
    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)
    assert torch.equal(chain(lambda: None), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("m", [9, 300])
def test_graph_replays_on_new_data_after_larger_calls(m, format):
    x, w = normal_values("cuda", m, 520, 2080)
    options = {"alpha": torch.ones(1, device="cuda"), "bias": torch.zeros(520, device="cuda")}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = quantize_and_multiply(x, w, format, **options)
    for size in (1, 100, 0.01):
        tt.scaled_mm(*random_operands("cuda", 700, 900, 4096, format, format))
        for tensor in (x, w, *options.values()):
            tensor.normal_(std=size)
        graph.replay()
        assert torch.equal(out, quantize_and_multiply(x, w, format, **options))


@pytest.mark.gpu
@pytest.mark.sm90
def test_each_replay_chooses_its_route():
    x, w = normal_values("cuda", *FAST_SHAPE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = quantize_and_multiply(x, w, fast=True)
    for exponent in (0, 12, 0, 12, 12, 0):
        new_values = opposed(*normal_values("cuda", *FAST_SHAPE), exponent)
        for tensor, values in zip((x, w), new_values, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert torch.equal(out, quantize_and_multiply(x, w, fast=True))
        assert torch.equal(out, quantize_and_multiply(x, w)) == (exponent > 0)


@pytest.mark.gpu
@pytest.mark.sm90
def test_the_fast_route_among_other_threads_kernels_and_on_held_multiprocessors():
    """The products fold their later rows themselves, and two of them then take the exact route."""
    problems = []
    for size in (1, 2.0**20, 3, 2.0**30):
        x, w = normal_values("cuda", 6000, 7000, 2080)
        x[-1, :32] *= size
        problems.append((tt.quantize(x, "mxfp8"), tt.quantize(w, "mxfp8")))
    expected = [tt.scaled_mm(a, b, fast=True) for a, b in problems]

    def differences(pair, right):
        return sum((tt.scaled_mm(*pair, fast=True) != right).sum() for _ in range(50)).item()

    torch.cuda.synchronize()
    for _ in range(6):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)
    with ThreadPoolExecutor(4) as pool:  # all on the default stream
        assert not any(pool.map(differences, problems, expected))


@pytest.mark.gpu
def test_first_use_during_graph_capture(tmp_path):
    code = """
        import torch, truetile as tt
        x = torch.randn(4096, 4096, device="cuda").bfloat16()
        def step():
            b = tt.quantize(x, "mxfp8")
            return tt.scaled_mm(x[:3], b), tt.scaled_mm(b, b, fast=True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step()
        graph.replay()
        print(all(map(torch.equal, captured, step())))
    """
    assert run_python(code, TRUETILE_CACHE_DIR=tmp_path) == "True"


def scratch_bytes(a, b, fast):
    out = tt.scaled_mm(a, b, fast=fast)
    torch.cuda.reset_peak_memory_stats()
    tt.scaled_mm(a, b, fast=fast, out=out)
    statistics = torch.cuda.memory_stats()
    return statistics["requested_bytes.all.peak"] - statistics["requested_bytes.all.current"]


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "swizzled"), [(1024, ""), (1056, ""), (1056, "ab")])
@pytest.mark.parametrize(
    "pair", [("mxfp8", "mxfp8"), ("nvfp4", "nvfp4"), ("bfloat16", "mxfp4"), ("float16", "mxfp8")]
)
def test_few_tokens_take_no_scratch_in_proportion_to_the_weights(pair, k, swizzled):
    for m in (1, 128):
        a, b = random_operands("cuda", m, 32768, k, *pair, swizzled)
        two_terms_of_a_whole_tile = 2 * 2 * 128 * (k + 128)
        assert two_terms_of_a_whole_tile < b.scales.nbytes
        assert scratch_bytes(a, b, fast=True) <= two_terms_of_a_whole_tile


@pytest.mark.gpu
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(129, 7168, 2048), FAST_SHAPE, (8352, 1536, 2880)])
def test_many_tokens_take_at_most_the_widened_operands(m, n, k, fast):
    row_scales_and_flags = 16 * (m + n)
    limit = 2 * (m + n) * k + row_scales_and_flags
    assert scratch_bytes(*random_operands("cuda", m, n, k), fast) <= limit
