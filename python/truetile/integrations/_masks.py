"""What a forward pass hands to its layers in place of a mask tensor: the way to serve that mask.

q, k and v are (batch, tokens, heads, dim) here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map

import truetile as tt
from truetile._ops.attention import Window
from truetile.errors import Unsupported
from truetile.integrations._patterns import refuse

# The keywords of tt.attention. They hold dropout_p just if the call needs dropout, a bias or a
# derivative, which tt.kvcache_attention lacks.
Options = dict[str, Any]
Shape = tuple[int, int, int, int]  # (batch, 1, queries, keys)

FEW_QUERIES = 16  # up to here, dense attention would leave most of a tile's rows empty
_NOT_A_TENSOR = (
    'the model works on the attention mask itself, and with attn_implementation="truetile" that '
    'is no tensor; use "eager" or "sdpa" for this model'
)


class NotATensor(Unsupported, AttributeError):
    """Also an AttributeError, so that hasattr() works on a mask."""


@dataclass(eq=False, kw_only=True)
class Mask:
    """Every key is real, and the last query sits at the last key."""

    # Transformers takes what has four axes for a finished mask.
    shape: Shape
    device: Any
    causal: bool
    window: Window
    # These rows, split where position_ids restart. None while that is still to be looked for.
    by_positions: "Mask | bool | None" = False
    checked: Any = None  # the cu_seq_lens_q or position_ids that an earlier layer found right
    real: Any = None  # (batch, keys), false at padding; None if there is none
    ndim = 4

    @property
    def positional(self) -> bool:
        """Whether what a query sees depends on where it is."""
        return self.causal or self.window != (None, None)

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("shape", "device", "causal", "window")}

    def own_keys(self) -> Any:
        """(batch, queries): the key that each query's token made."""
        batch, _, queries, keys = self.shape
        return torch.arange(keys - queries, keys, device=self.device).expand(batch, -1)

    def attend(self, q: Any, k: Any, v: Any, options: Options) -> Any:
        if q.shape[1] <= FEW_QUERIES < k.shape[1] and "dropout_p" not in options:
            return self._on_cache(q, k, v, options)
        return tt.attention(q, k, v, causal=self.causal, window=self.window, **options)

    def _on_cache(self, q: Any, k: Any, v: Any, options: Options) -> Any:
        # Left padding needs caches that are laid out alike, as DeepSeek's expanded ones are not.
        (k_row, k_slot, _, k_column), (v_row, v_slot, _, v_column) = k.stride(), v.stride()
        unlike = options.get("cache_leftpad") is not None and k_row * v_slot != v_row * k_slot
        if unlike or k_column != 1 or v_column != 1:
            k, v = (cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (k, v))
        return tt.kvcache_attention(q, k, v, causal=self.causal, window=self.window, **options)

    def to(self, device: Any = None, *_: Any, **__: Any) -> "Mask":
        """Accelerate calls this where layers are on several devices. A dtype changes nothing."""
        if not isinstance(device, torch.device | str | int) or torch.device(device) == self.device:
            return self
        moved = tree_map(lambda part: part.to(device) if hasattr(part, "to") else part, vars(self))
        return replace(self, **moved | {"device": torch.device(device)})

    def __getattr__(self, name: str) -> NoReturn:
        raise NotATensor(f"{_NOT_A_TENSOR} (it asked for .{name})")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(_NOT_A_TENSOR)

    def _used_as_tensor(self, *_: Any) -> NoReturn:
        raise Unsupported(_NOT_A_TENSOR)

    __getitem__ = __invert__ = __add__ = __mul__ = __rsub__ = __lt__ = __gt__ = _used_as_tensor
    # By default `mask == 0` would be False, which a model could take for a mask that hides nothing.
    __eq__ = __ne__ = _used_as_tensor
    __hash__ = object.__hash__


@dataclass(eq=False, kw_only=True)
class PackedMask(Mask):
    """The rows, laid end to end, hold sequences that do not see each other."""

    query_offsets: Any
    key_offsets: Any
    starts: Any = None  # (batch, tokens), where the offsets were made from these

    def attend(self, q: Any, k: Any, v: Any, options: Options) -> Any:
        if "bias" in options:
            return self._with_bias(q, k, v, options)
        hints = {"max_seqlen_q": q.shape[1], "max_seqlen_k": k.shape[1]}
        flat = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
        offsets = (self.query_offsets, self.key_offsets)
        out = tt.varlen_attention(
            *flat, *offsets, causal=self.causal, window=self.window, **hints | options
        )
        if "return_lse" in options:
            return out[0].unflatten(0, q.shape[:2]), out[1].unflatten(1, q.shape[:2]).transpose(
                0, 1
            )
        return out.unflatten(0, q.shape[:2])

    def _with_bias(self, q: Any, k: Any, v: Any, options: Options) -> Any:
        if self.starts is None:
            refuse("cu_seq_lens_q is given, beside a position bias", "position_ids are accepted")
        return SpanMask(**self.fields()).split(self.starts).attend(q, k, v, options)


@dataclass(eq=False, kw_only=True)
class SpanMask(Mask):
    """Some keys are padding, a static cache is not full, or the rows hold documents."""

    filled: Any = None  # (batch,), the key after the last query's own; None for the last
    # (batch,) each: where the real keys start and stop, if they are known to be adjacent.
    span: tuple[Any, Any] | None = None
    on_cache: bool = False  # whether tt.kvcache_attention gives every query its keys
    documents: tuple[Any, Any] | None = None  # (batch, queries): each one's first key, and its end
    ready: Options | None = None  # keywords(), made ahead for all layers

    def own_keys(self) -> Any:
        own = super().own_keys()
        return own if self.filled is None else own + (self.filled[:, None] - self.shape[3])

    def split(self, restarts: Any) -> "SpanMask":
        documents = documents_of(self, restarts)
        return replace(self, documents=documents, on_cache=False, by_positions=False).prepared()

    def prepared(self) -> "SpanMask":
        self.ready = self._keywords()
        return self

    def _keywords(self) -> Options:
        """Memory is linear in the tokens: holes are a mask's one row, or else a bias's."""
        if self.documents is None and self.filled is None:
            mask = tt.Mask.from_tensor(self.real[:, None, None])
            return {"mask": mask, "causal": self.causal, "window": self.window}
        own, keys = self.own_keys(), self.shape[3]
        left, right = self.window[0], 0 if self.causal else self.window[1]
        first = torch.zeros_like(own) if left is None else own - left
        end = torch.full_like(own, keys) if right is None else own + right + 1
        if self.documents is not None:
            first, end = first.maximum(self.documents[0]), end.minimum(self.documents[1])
        if self.span is not None:
            first, end = first.maximum(self.span[0][:, None]), end.minimum(self.span[1][:, None])
        mask = tt.Mask.from_intervals(first[:, None, :, None], end[:, None, :, None], keys)
        if self.real is None or self.span is not None:
            return {"mask": mask}
        return {"mask": mask, "bias": torch.where(self.real, 0, -torch.inf)[:, None, None].float()}

    def attend(self, q: Any, k: Any, v: Any, options: Options) -> Any:
        if self.ready is None and self.on_cache and "dropout_p" not in options:
            start, stop = self.span or (None, self.filled)
            return self._on_cache(
                q, k, v, options | {"cache_leftpad": start, "cache_seqlens": stop}
            )
        return attend_with(self.ready or self._keywords(), q, k, v, options)


@dataclass(eq=False, kw_only=True)
class FunctionMask(SpanMask):
    """Any other mask. `causal` then says only what kind of layer it is for."""

    shows: Callable[[Any, Any, Any], Any]  # of a row, a query and a key, each counted from 0

    @property
    def positional(self) -> bool:
        return True

    def _keywords(self) -> Options:
        def visible(row: Any, _: Any, query: Any, key: Any) -> Any:
            shown = self.shows(row, query, key)
            if self.real is not None:
                shown = shown & self.real[row, key]
            if self.documents is not None:
                first, end = self.documents
                shown = shown & (first[row, query] <= key) & (key < end[row, query])
            return shown

        batch, _, queries, keys = self.shape
        return {
            "mask": tt.Mask.from_function(visible, batch, None, queries, keys, device=self.device)
        }


def documents_of(mask: Mask, restarts: Any) -> tuple[Any, Any]:
    """Cached keys count as part of the first."""
    own, keys = mask.own_keys(), mask.shape[3]
    first = torch.where(restarts, own, 0).cummax(1).values
    later = torch.nn.functional.pad(torch.where(restarts, own, keys)[:, 1:], (0, 1), value=keys)
    return first, later.flip(1).cummin(1).values.flip(1)


def attend_with(masking: Options, q: Any, k: Any, v: Any, options: Options) -> Any:
    keywords = {**options, **masking}
    if "bias" in options and "bias" in masking:
        keywords["bias"] = options["bias"] + masking["bias"]
    return tt.attention(q, k, v, **keywords)
