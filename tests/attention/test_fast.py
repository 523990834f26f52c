"""attention(fast=True), which Hopper serves with q and k in int8."""

import math

import pytest
import torch

import truetile as tt
from support import LAYOUTS, plain_attention, random_qkv

HOPPER = {"arch": "sm_90", "compiler": "13.0"}
on_hopper = [pytest.mark.gpu, pytest.mark.sm90]


def long_qkv(device="cuda", dim=128, dtype=torch.bfloat16):
    return random_qkv(device, 3100, 3333, heads=(4, 2), dims=(dim, dim), dtype=dtype)


def error_of(q, k, v, **options):
    """Relative, on some of the rows."""
    assert "int8qk" in tt.explain(tt.attention, q, k, v, fast=True, **options).kernel
    out, lse = tt.attention(q, k, v, fast=True, return_lse=True, **options)
    exact, exact_lse = plain_attention(q[:, ::7].double(), k.double(), v.double(), **options)
    torch.testing.assert_close(lse[..., ::7], exact_lse.float(), rtol=0.02, atol=0.02)
    return float((out[:, ::7] - exact).norm() / exact.norm())


@pytest.mark.parametrize("dim", [pytest.param(dim, marks=on_hopper) for dim in (104, 128, 256)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
class TestOnHopper:
    def test_error_grows_with_the_logits(self, dim, dtype):
        q, k, v = long_qkv(dim=dim, dtype=dtype)
        assert error_of(q, k, v) < 0.012
        assert error_of(3 * q, k, v) < 0.028

    def test_a_mean_of_the_keys_costs_nothing(self, dim, dtype):
        q, k, v = long_qkv(dim=dim, dtype=dtype)
        mean = 20 * torch.randn_like(k[:, :1])
        out, lse = tt.attention(q, k + mean, v, fast=True, return_lse=True)
        exact, exact_lse = plain_attention(q[:, ::7].double(), (k + mean).double(), v.double())
        assert (out[:, ::7] - exact).norm() < 0.012 * exact.norm()
        torch.testing.assert_close(lse[..., ::7], exact_lse.float(), rtol=0, atol=0.01)

    def test_outlier_channels_and_rows(self, dim, dtype):
        q, k, v = long_qkv(dim=dim, dtype=dtype)
        k[..., 9] *= 10
        q[..., 9] /= 10
        q[:, ::2] /= 100
        assert error_of(q, k, v, sinks=torch.full((4,), 8.0, device="cuda")) < 0.016

    def test_a_huge_logit_in_a_late_block(self, dim, dtype):
        q, k, v = long_qkv(dim=dim, dtype=dtype)
        q[..., 0], k[:, 77, :, 0] = 200, 30000
        out = tt.attention(q, k, v, fast=True)
        torch.testing.assert_close(out, v[:, 77:78].repeat_interleave(2, 2).expand_as(out))

    @pytest.mark.parametrize("spread", [100, 500, 2000])
    def test_huge_logits_pick_one_key(self, dim, dtype, spread):
        q, k, v = long_qkv(dim=dim, dtype=dtype)
        q, k = spread * q, spread * k
        out, lse = tt.attention(q, k, v, fast=True, return_lse=True)
        exact, exact_lse = plain_attention(q[:, ::7].double(), k.double(), v.double())
        assert out.isfinite().all()
        torch.testing.assert_close(lse[..., ::7], exact_lse.float(), rtol=0.02, atol=0)
        # Rounding decides between keys that are within 1% of each other.
        assert ((out[:, ::7] - exact).abs().amax(-1) < 0.02).float().mean() > 0.9

    def test_broadcast_keys_change_no_bit(self, dim, dtype):
        q, k, v = long_qkv(dim=dim, dtype=dtype)
        for part in (k[:1], k[:, :, :1], k[:1, :, :1]):
            views = part.expand_as(k), part.expand_as(k).contiguous()
            results = [tt.attention(q, x, v, fast=True, return_lse=True) for x in views]
            assert all(map(torch.equal, *results))

    def test_zeros_and_values_that_are_not_finite(self, dim, dtype):
        q, k, v = long_qkv(dim=dim, dtype=dtype)
        q[0, 0], q[0, 5, 1, 2], k[1, 1000, 1, 2] = 0, math.nan, math.inf
        out = tt.attention(q, k, v, fast=True)
        expected = torch.zeros_like(out, dtype=torch.bool)
        expected[0, 5, 1] = expected[1, :, 2:] = True
        assert torch.equal(out.isnan(), expected)
        torch.testing.assert_close(out[0, 0, ::2], v[0].mean(0), rtol=2**-7, atol=1e-5)

    def test_strides_and_other_sequences_change_no_bit(self, dim, dtype):
        qkv = long_qkv(dim=dim, dtype=dtype)
        out = tt.attention(*qkv, fast=True)
        for layout in LAYOUTS.values():
            assert torch.equal(tt.attention(*(layout(x[1:]) for x in qkv), fast=True), out[1:])


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window": (9, 9)},
        {"softcap": 5.0},
        {"scale": -0.1},
        {"bias": torch.ones(3333)},
        {"dropout_p": 0.1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_only_plain_long_rows_are_rounded(options):
    q, k, v = long_qkv("cpu")

    def kernel(*qkv, **options):
        return tt.explain(tt.attention, *qkv, **options, **HOPPER).kernel

    assert "int8qk" in kernel(q, k, v, fast=True)
    assert "int8qk" not in kernel(q, k, v)
    assert kernel(q, k, v, fast=True, **options) == kernel(q, k, v, **options)
    assert kernel(q, k[:, :500], v[:, :500], fast=True) == kernel(q, k[:, :500], v[:, :500])


def test_a_call_that_is_not_rounded_is_exact(device):
    q, k, v = random_qkv(device)
    for options in ({}, {"mask": torch.rand(150, 210, device=device) < 0.5}):
        assert torch.equal(
            tt.attention(q, k, v, fast=True, **options), tt.attention(q, k, v, **options)
        )


def test_it_has_no_derivative():
    q, k, v = random_qkv("cpu", 5, 9)
    with pytest.raises(tt.Unsupported, match="8 bits has no derivative"):
        tt.attention(q.requires_grad_(), k, v, fast=True)
    with pytest.raises(tt.InvalidArgument, match=r"^fast is 'yes'"):
        tt.attention(k, k, v, fast="yes")
