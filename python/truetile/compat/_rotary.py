"""`flash_attn.layers.rotary`, in torch's own operations. The arithmetic is float32."""

from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile.compat._arguments import require_absent, require_axes

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
]


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """`cos` and `sin` have a row for each token of `x`, whose last axes are heads and head dim."""
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise tt.InvalidArgument(
            f"cos has {pairs} columns; at most half of the head dim, {x.shape[-1]}, is accepted"
        )
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    real, imaginary = x[..., : 2 * pairs].float().unflatten(-1, shape).unbind(axis)
    cos, sin = cos[..., None, :], sin[..., None, :]
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`cos` and `sin` have a row for each position."""
    tokens = ("batch", "length") if cu_seqlens is None else ("total",)
    require_axes("x", x, (*tokens, "heads", "head_dim"))
    require_axes("cos", cos, ("positions", "pairs"))
    require_axes("sin", sin, cos.shape)
    positions, starts = torch.arange(x.shape[-3], device=x.device), seqlen_offsets
    if cu_seqlens is not None:
        owners = torch.searchsorted(cu_seqlens[1:-1].contiguous(), positions, right=True)
        shifted = positions + (starts - cu_seqlens[:-1])[owners]
        positions = shifted.where(positions < cu_seqlens[-1], 0)  # padding is not turned
    elif isinstance(starts, Tensor):
        positions = positions + starts.reshape(-1, 1)
    elif 0 <= starts <= len(cos) - len(positions):
        positions = positions + starts
    else:
        raise tt.InvalidArgument(
            f"cos has {len(cos)} rows, and seqlen_offsets is {starts}; "
            f"a row for each of the {len(positions)} positions from there on is needed"
        )
    out = apply_rotary_emb_torch(x, cos[positions], sin[positions], interleaved)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """In place. `qkv` has an axis of 3, or else q's, k's and v's heads in turn."""
    q: int | slice = 0
    k: int | slice = 1
    if qkv.ndim == 4 and num_heads_q is not None:
        q, k = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    else:
        require_axes("qkv", qkv, ("batch", "length", 3, "heads", "head_dim"))
    for_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    for part, tables in ((q, (cos, sin)), (k, for_k)):
        apply_rotary_emb(qkv[:, :, part], *tables, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    require_axes("kv", kv, ("batch", "length", 2, "heads", "head_dim"))
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Its tables have FlashAttention's private names, since models read and rebuild them."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        require_absent(scale_base=scale_base)
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.scale, self._seq_len_cached = None, 0
        self._cos_cached = self._sin_cached = torch.empty(0)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return self.base ** (torch.arange(0, self.dim, 2, device=device).float() / -self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        if seqlen <= self._seq_len_cached and (held.device, held.dtype) == (device, dtype):
            return
        with torch.inference_mode(False):  # whose tensors could not be trained on
            is_rounded = self.inv_freq.dtype != torch.float32  # with the rest of its model
            rates = self._compute_inv_freq(device) if is_rounded else self.inv_freq.to(device)
            angles = torch.arange(seqlen, device=device)[:, None] * rates
            self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """In place. With `kv`, the first argument is q alone, and both are returned."""
        if max_seqlen is None:
            max_seqlen = qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        options: Any = {"interleaved": self.interleaved, "seqlen_offsets": seqlen_offset}
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, num_heads_q=num_heads_q, **options)
        q = apply_rotary_emb(qkv, *tables, inplace=True, **options)
        return q, apply_rotary_emb_kv_(kv, *tables, **options)
