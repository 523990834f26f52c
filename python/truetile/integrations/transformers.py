"""Importing this module makes "truetile" an attn_implementation and an experts_implementation."""

from typing import Any

import torch
import transformers
from torch.compiler import is_compiling

import truetile as tt
from truetile.integrations import quantizer  # noqa: F401  (which registers itself and the experts)
from truetile.integrations._documents import (
    require_one_cached_document,
    split_at_offsets,
    split_at_restarts,
)
from truetile.integrations._make_mask import make_mask
from truetile.integrations._masks import Mask, Options, PackedMask, Shape, attend_with
from truetile.integrations._models import (
    NAME,
    POSITIONS,
    beside_recurrence,
    check_models_at_load,
    in_one_dtype,
    is_causal_unmasked,
    may_cross,
    reads_text,
)
from truetile.integrations._patterns import refuse

# Keywords that change the result. Models also pass down many that do not concern attention.
_REFUSED = {
    "head_mask": "a mask on the weights",
    "output_attentions": "the weights, which are never formed",
}
_SELECTIONS = ("indices", "block_indices")
# A cache does not say where its documents start. Positions show that it has several, but may lag
# it for other reasons too, so they are looked at only in a layer that has split a row. There this
# attribute says whether it split the latest prompt.
_SPLIT_LATEST = "_truetile_split_latest"


def attention_forward(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    **kwargs: Any,
) -> tuple[Any, None]:
    """An entry of Transformers' AttentionInterface.

    Takes (batch, heads, tokens, dim) tensors, and returns (batch, queries, heads, value_dim).
    """
    for name in kwargs:
        if name in _REFUSED and kwargs[name] is not None and kwargs[name] is not False:
            refuse(f"{name} is given, for {_REFUSED[name]}", "attention without it is accepted")
        if name in _SELECTIONS and kwargs[name] is not None:
            attention_mask = _selected(name, attention_mask)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    q, k, v = in_one_dtype(module, q, k, v)
    options: Options = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if (bias := kwargs.get("position_bias")) is not None:
        options["bias"] = bias
    if dropout or bias is not None or torch.is_grad_enabled():
        options["dropout_p"] = dropout
        options["deterministic"] = (
            bool(kwargs.get("deterministic")) or torch.are_deterministic_algorithms_enabled()
        )

    if (sinks := kwargs.get("sinks")) is None:
        return _attend(module, q, k, v, attention_mask, options, kwargs), None
    # A sink for each query is one more part of its keys, whose values are 0.
    out, lse = _attend(module, q, k, v, attention_mask, options | {"return_lse": True}, kwargs)
    if sinks.shape != (*lse.shape, 1):
        refuse(f"sinks has shape {tuple(sinks.shape)}", "(batch, heads, queries, 1) is accepted")
    return tt.merge_attention([out, torch.zeros_like(out)], [lse, sinks[..., 0].float()])[0], None


def _selected(name: str, mask: Any) -> Any:
    """A model with an indexer has expanded its keys for each head, which `sparse_attention` does
    not take. It also gives its selection as a mask, whose hidden blocks are skipped if it is bool.
    """
    if not isinstance(mask, torch.Tensor):
        refuse(f"{name} is given without a mask tensor", "a selection beside its mask is accepted")
    return mask if mask.dtype == torch.bool else mask == 0


def _attend(
    module: Any,
    q: Any,
    k: Any,
    v: Any,
    attention_mask: Any,
    options: Options,
    kwargs: dict[str, Any],
) -> Any:
    if isinstance(attention_mask, torch.Tensor):  # which says all, as it does to eager attention
        name = "mask" if attention_mask.dtype == torch.bool else "bias"
        return attend_with({name: attention_mask[..., : k.shape[1]]}, q, k, v, options)

    shape = (q.shape[0], 1, q.shape[1], k.shape[1])
    if attention_mask is None:
        mask = _mask_from_keywords(module, shape, q.device, kwargs)
    else:
        mask = _checked(attention_mask, shape)
    if POSITIONS in kwargs:
        kwargs.setdefault("position_ids", kwargs[POSITIONS])
    if kwargs.get("cu_seq_lens_q") is not None:
        if not mask.causal and may_cross(module):
            refuse(
                "cu_seq_lens_q is given, in a model with cross-attention",
                "packed rows in an encoder or a decoder alone are accepted",
            )
        if mask.causal or (attention_mask is not None and reads_text(module)):
            mask = _split_at_offsets(module, mask, kwargs, options)
    elif kwargs.get("position_ids") is not None and mask.shape[2:] == shape[2:]:
        mask = _split_at_positions(module, mask, kwargs)
    return mask.attend(q, k, v, options)


def _mask_from_keywords(module: Any, shape: Shape, device: Any, kwargs: dict[str, Any]) -> Mask:
    """For layers that are given no mask: most in vision models, and a decoder's called alone."""
    mask = Mask(shape=shape, device=device, causal=False, window=(None, None))
    if is_causal_unmasked(module, kwargs.get("is_causal")):
        mask.causal = True
        if (window := kwargs.get("sliding_window")) is not None:
            mask.window = window if isinstance(window, tuple) else (window - 1, None)
        if 1 < shape[2] <= shape[3]:
            mask.by_positions = None
    return mask


def _checked(mask: Any, found: Shape) -> Mask:
    if not isinstance(mask, Mask):
        refuse(f"attention_mask has type {type(mask).__name__}", "a tensor is accepted")
    if mask.shape != found:
        # Cross-attention masks are often made for one query, and left to broadcast.
        same_keys = (mask.shape[0], mask.shape[3]) == (found[0], found[3])
        if mask.positional or isinstance(mask, PackedMask) or not (same_keys or type(mask) is Mask):
            refuse(
                f"the mask was made for shape {mask.shape}, and a layer has {found}",
                "layers with the batch, queries and keys of their mask are accepted",
            )
    checked: Mask = mask
    return checked


def _split_at_offsets(module: Any, mask: Mask, kwargs: dict[str, Any], options: Options) -> Mask:
    for side in "qk":
        if isinstance(longest := kwargs.get(f"max_length_{side}"), int):
            options[f"max_seqlen_{side}"] = longest
    queries, keys = kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k")
    keys = queries if keys is None else keys
    _note(module, True)
    return split_at_offsets(mask, queries, keys, _is_recurrent(module, kwargs))


def _split_at_positions(module: Any, mask: Mask, kwargs: dict[str, Any]) -> Mask:
    split_latest = _noted(module)
    if split_latest is not None and mask.causal and mask.shape[2] < mask.shape[3]:
        require_one_cached_document(mask, kwargs["position_ids"], even_with_holes=split_latest)
    if split_latest and mask.shape[2] > 1:
        _note(module, False)
    if mask.by_positions is False:
        return mask
    if not (mask.causal or (reads_text(module) and not may_cross(module))):
        return mask
    if isinstance(mask.by_positions, Mask):
        return mask.by_positions
    split = split_at_restarts(mask, kwargs["position_ids"], _is_recurrent(module, kwargs))
    if split is not mask:
        _note(module, not is_compiling())  # compiled code splits without looking
    return split


def _note(module: Any, split_latest: bool) -> None:
    # A layer in training may be checkpointed, and then its compiled code can change nothing.
    if isinstance(module, torch.nn.Module) and not (module.training and is_compiling()):
        setattr(module, _SPLIT_LATEST, split_latest)


def _noted(module: Any) -> bool | None:
    if is_compiling():
        return getattr(module, _SPLIT_LATEST, None)
    # Most layers have no note, and a Module is slow to find that it lacks an attribute.
    return getattr(module, "__dict__", {}).get(_SPLIT_LATEST)


def _is_recurrent(module: Any, kwargs: dict[str, Any]) -> bool:
    return kwargs.get("seq_idx") is None and beside_recurrence(module)


transformers.AttentionInterface.register(NAME, attention_forward)
transformers.AttentionMaskInterface.register(NAME, make_mask)
check_models_at_load()
