import math

import pytest
import torch

import truetile as tt
from gradients import assert_same, check_gradients, dense_problem, differentiate, explain_backward
from support import HALF_DTYPES, MASKS, TUNED_DIMS, has_sm90

pytestmark = pytest.mark.usefixtures("dirty_memory")


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_tuned_dims(device, dtype, dims, mask):
    problem = dense_problem(device, 263, 327, batch=1, heads=(2, 2), dims=dims, dtype=dtype)
    check_gradients(problem, **MASKS[mask])


@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_every_head_dim(device, dim):
    check_gradients(dense_problem(device, 70, 90, batch=1, dims=(dim, dim)), causal=True)
    check_gradients(dense_problem(device, 70, 90, batch=1, dims=(dim, 264 - dim)))


@pytest.mark.parametrize("mask", MASKS)
def test_float32_on_the_cpu(mask):
    check_gradients(dense_problem("cpu", 300, 333, dtype=torch.float32), **MASKS[mask])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 500), (500, 1), (64, 64), (128, 129), (257, 127), (385, 384)]
)
def test_lengths(device, queries, keys, causal):
    check_gradients(dense_problem(device, queries, keys, batch=1, dims=(128, 128)), causal=causal)


@pytest.mark.parametrize("heads", [(28, 4), (40, 8), (24, 4), (64, 4), (71, 1)], ids=str)
def test_head_ratios(device, heads):
    check_gradients(dense_problem(device, 33, 70, heads=heads), causal=True)


def test_grouped_heads_with_more_key_tiles_than_multiprocessors(device):
    check_gradients(dense_problem(device, 20, 140, batch=75, heads=(6, 2), dims=(16, 16)))


@pytest.mark.parametrize("dims", [(128, 128), (192, 128), (192, 192), (256, 256)], ids=str)
@pytest.mark.parametrize(
    # 320 and 600 rows make odd counts of tiles of 64 and of 128, so a block is left without a peer.
    ("queries", "keys", "window"),
    [
        (320, 320, (100, 0)),
        (600, 600, (0, 1)),
        (320, 600, (37, 140)),
        (600, 320, (200, 0)),
        (600, 600, (None, 70)),
        (130, 600, (63, None)),
    ],
    ids=str,
)
def test_windows_with_odd_tile_counts(device, request, dims, queries, keys, window):
    problem = dense_problem(device, queries, keys, batch=1, heads=(2, 1), dims=dims)
    check_gradients(problem, window=window)
    forced_on = request.node.callspec.params["device"] == "cuda-2cta"
    assert explain_backward(problem, window=window).two_cta == forced_on


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("softcap", [0.5, 50.0])
def test_softcap(device, dtype, softcap):
    problem = dense_problem(device, dtype=dtype)
    check_gradients(problem, q=4 * problem["q"], softcap=softcap, causal=True)


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_alibi(device, shape, mask):
    slopes = torch.rand(shape, device=device) / 4
    check_gradients(dense_problem(device), alibi_slopes=slopes, **MASKS[mask])


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=str)
def test_sinks(device, dtype):
    sinks = torch.tensor([-math.inf, -3, 4, 200], dtype=dtype, device=device)
    dsinks = check_gradients(dense_problem(device, 210, 150), sinks=sinks, causal=True)["dsinks"]
    assert (dsinks.dtype, dsinks[0]) == (dtype, 0)


@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
def test_every_option_with_a_gradient_through_lse(device, dims):
    sinks, slopes = torch.randn(4).to(device), torch.rand(4).to(device) / 8
    problem = dense_problem(device, 210, 150, batch=1, dims=dims, dlse=True)
    check_gradients(problem, window=(90, 9), softcap=8.0, sinks=sinks, alibi_slopes=slopes)


def test_a_gradient_through_lse_alone(device):
    problem = dense_problem(device, dlse=True)
    expected = check_gradients(problem, dout=0 * problem["dout"])
    q, k, v = (problem[name].requires_grad_() for name in "qkv")
    tt.attention(q, k, v, return_lse=True)[1].backward(problem["dlse"])
    assert torch.equal(q.grad, expected["dq"])
    assert torch.equal(k.grad, expected["dk"])
    assert (v.grad == 0).all()


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    ("heads", "mask"),
    [((1, 1), {}), ((2, 1), {"causal": True}), ((2, 2), {"window": (3000, 50)})],
    ids=str,
)
def test_long_keys_take_the_fused_kernel(device, dtype, dim, heads, mask):
    problem = dense_problem(
        device, 200, 4300, batch=1, heads=heads, dims=(dim, dim), dtype=dtype, dlse=True
    )
    check_gradients(problem, **mask)
    if has_sm90(device):
        fused, repeatable = (
            explain_backward(problem, **mask, deterministic=x) for x in (False, True)
        )
        assert fused.kernel != repeatable.kernel


@pytest.mark.gpu
@pytest.mark.parametrize("two_cta", ["off", "on"])
@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
@pytest.mark.parametrize("mask", ["full", "causal", "band"])
def test_many_tiles(two_cta, dims, mask):
    problem = dense_problem("cuda", 1100, 3333, batch=1, heads=(16, 8), dims=dims) | MASKS[mask]
    with tt.config(two_cta=two_cta):
        first = check_gradients(problem)
        for _ in range(5):
            assert_same(differentiate(**problem), first, atomic_dq=True)


@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
def test_fifty_deterministic_runs_give_the_same_bits(device, dims):
    lengths = (500, 2700) if device == "cuda" else (20, 70)
    problem = dense_problem(device, *lengths, batch=1, heads=(16, 2), dims=dims)
    problem |= {"causal": True, "sinks": torch.randn(16).to(device), "deterministic": True}
    first = check_gradients(problem)
    for _ in range(49):
        assert_same(differentiate(**problem), first)


@pytest.mark.gpu
def test_partial_scores_are_read_before_the_twin_sends_more():
    """With softcap, S and dP pass through one inbox in quick succession."""
    problem = dense_problem("cuda", 397, 529, heads=(4, 2), dims=(504, 504), dtype=torch.float16)
    problem |= {"window": (150, 21), "softcap": 5.0}
    with tt.config(batch_invariant=True):
        first = check_gradients(problem)
        for _ in range(300):
            assert_same(differentiate(**problem), first)


@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 1), (torch.float16, 1), (torch.float16, 2**-4)]
)
def test_the_sum_over_a_kv_heads_query_heads_is_rounded_once(device, kernels, dtype, size):
    """With one key every weight is 1, so dv is the sum of dout, which float32 holds exactly."""
    q, k, v = (
        torch.zeros(1, rows, heads, 64).to(device, dtype)
        for rows, heads in ((30, 8), (1, 1), (1, 1))
    )
    dout = (torch.randint(-255, 256, q.shape) * size / 4).to(device, dtype)
    dout[:, 0] *= 16
    with tt.config(kernels=kernels):
        dv = differentiate(q=q, k=k, v=v, dout=dout)["dv"]
    assert torch.equal(dv, dout.double().sum((1, 2), keepdim=True).to(dtype))
