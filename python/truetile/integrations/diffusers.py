"""Importing this module makes set_attention_backend("truetile") available in Diffusers."""

from typing import Any

from diffusers.models import attention_dispatch

from truetile.compat.sdpa import scaled_dot_product_attention
from truetile.errors import Unsupported

NAME = "truetile"


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """Diffusers' native back end, on our kernels. The tensors are (batch, tokens, heads, dim)."""
    if return_lse or _parallel_config is not None:
        raise Unsupported(
            f"{'return_lse' if return_lse else 'context parallelism'} is asked of the truetile "
            "back end of Diffusers; attention on one device, without the LSE, is accepted"
        )
    if attn_mask is not None and tuple(attn_mask.shape) == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options = (attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return scaled_dot_product_attention(q, k, v, *options).transpose(1, 2)


def _register() -> None:
    """Diffusers takes only the names in an enum, and offers no way to add one."""
    names = attention_dispatch.AttentionBackendName
    member: Any = str.__new__(names, NAME)
    member._name_, member._value_ = NAME.upper(), NAME
    names._member_map_[member._name_] = names._value2member_map_[NAME] = member
    attention_dispatch._AttentionBackendRegistry.register(member)(attention)


_register()
