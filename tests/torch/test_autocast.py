import pytest
import torch

import truetile as tt
from programs import half, ints

pytestmark = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "compiled"), [(torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True)]
)
def test_attention_casts_q_k_and_v(where, dtype, compiled):
    def attend(q, k, v):
        options = {"sinks": sinks, "alibi_slopes": slopes, "deterministic": True}
        out, lse = tt.attention(q, k, v, return_lse=True, **options)
        return out, lse, tt.varlen_attention(q[0], k[0], v[0], offsets, offsets)

    def with_gradients(results):
        return *results, *torch.autograd.grad(results[0].sum() + results[1].sum(), (*qkv, sinks))

    qkv = [
        torch.randn(1, 9, 2, 16).to(where, each).requires_grad_()
        for each in (torch.float32, torch.float16, torch.bfloat16)
    ]
    sinks, slopes = torch.randn(2, device=where).requires_grad_(), torch.rand(2, device=where)
    offsets = ints(where, [0, 4, 9])
    expected = with_gradients(attend(*(x.to(dtype) for x in qkv)))
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    with torch.autocast(where, dtype):
        results = function(*qkv)
    same(with_gradients(results), expected)
    with pytest.raises(tt.Error, match="float32"):  # without autocast, nothing is cast
        function(*qkv)


def test_what_autocast_leaves_alone(where):
    q = torch.randn(1, 9, 2, 16).to(where, torch.float16)
    with torch.autocast(where, torch.bfloat16):
        assert "bfloat16" in tt.explain(tt.attention, q.float(), q, q).problem
        into_out = tt.attention(q.float(), q, q, out=torch.empty_like(q))
        with pytest.raises(tt.InvalidArgument, match=r"^q has dtype torch\.float64"):
            tt.attention(q.double(), q, q)
        with pytest.raises(tt.InvalidArgument, match=r"^k has type NoneType"):
            tt.attention(q, None, q)
    same(into_out, tt.attention(q, q, q))
    if where == "cuda":
        with torch.autocast("cpu", torch.bfloat16):
            same(tt.attention(q, q, q), into_out)


@pytest.mark.parametrize("cache_dtype", [torch.float16, torch.float8_e4m3fn])
def test_queries_and_new_keys_follow_the_cache(where, cache_dtype):
    def serve(q, latent):
        cache = [torch.zeros(2, 16, 2, 32).to(where, cache_dtype) for _ in "kv"]
        requests = (ints(where, [[0], [1]]), ints(where, [2, 2]))
        tt.append_kv(q[:, 0], q[:, 0], *cache, ints(where, [0, 16]))
        return (
            tt.kvcache_attention(q, *cache, q, q, cache_seqlens=1),
            tt.paged_attention(q, *cache, *requests),
            tt.mla_decode(latent[..., :512], latent[..., 512:], pool, *requests, scale=0.1),
        )

    q, latent = half(where, 2, 1, 2, 32), half(where, 2, 3, 576)
    pool = half(where, 2, 16, 576).to(cache_dtype)
    with torch.autocast(where, torch.bfloat16):
        actual = serve(q.float(), latent.float())
    dtype = torch.float16 if cache_dtype == torch.float16 else torch.bfloat16
    same(actual, serve(q.to(dtype), latent.to(dtype)))


def test_scaled_mm_casts_only_float32(where):
    a, b = torch.randn(5, 64, device=where), tt.quantize(half(where, 16, 64), "mxfp4")
    with torch.autocast(where, torch.bfloat16):
        actual = tt.scaled_mm(a, b), tt.scaled_mm(a.half(), b)
    same(actual, (tt.scaled_mm(a.bfloat16(), b), tt.scaled_mm(a.half(), b)))
