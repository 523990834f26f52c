"""The ops that have derivatives: attention, varlen_attention and merge_attention."""

from functools import partial
from typing import Any

import torch

from truetile import _core
from truetile._autograd import _arriving, refuse_second_derivative, require_differentiable
from truetile._config import settings
from truetile.ops import _flops
from truetile.ops._batching import Rule, as_one_batch, one_by_one
from truetile.ops._operation import EAGER, Attending, Function, Operation
from truetile.ops._parameters import Values

SCORE_OPTIONS = "bool causal, window window, float scale, float softcap"

_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? alibi_slopes"
_PACKING = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, int max_seqlen_q, int max_seqlen_k"
_OPTIONS = f"{SCORE_OPTIONS}, bool deterministic, float dropout_p, Tensor? dropout_seed"
_PARTS = "Tensor[] outs, Tensor[] lses"
_ARRIVING = "Tensor dout, Tensor? dlse"


def empty_results(q: torch.Tensor, value_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    *batch, queries, heads, _ = q.shape
    return (
        q.new_empty((*batch, queries, heads, value_dim)),
        q.new_empty((*batch, heads, queries), dtype=torch.float32),
    )


def _empty_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Contiguous, as everything that _core allocates."""
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _forward(out: Any, tensors: Values, packing: Values, options: Values) -> Any:
    return _core.attention(EAGER, (*tensors, out), packing, options, True, settings.get())


def _fake_forward(tensors: Values, *_: Values) -> tuple[torch.Tensor, torch.Tensor]:
    return empty_results(tensors[0], tensors[2].shape[-1])


def _forward_with_residual(tensors: Values, packing: Values, options: Values) -> Values:
    chosen = settings.get()
    out, lse, residual = _core.attention_with_residual(EAGER, tensors, packing, options, chosen)
    # Backward may run on a thread that does not see these settings, and a graph passes it nothing
    # but tensors.
    lse.untyped_storage().truetile_settings = chosen
    return out, lse, residual


def _fake_forward_with_residual(tensors: Values, *_: Values) -> Values:
    out, lse = _fake_forward(tensors)
    columns = 0 if out.dtype == torch.float32 else out.shape[-1]
    return out, lse, lse.new_empty((*lse.shape, columns), dtype=torch.uint8)


def _backward(tensors: Values, packing: Values, options: Values, results: Values) -> Values:
    lse = results[1]
    chosen = getattr(lse.untyped_storage(), "truetile_settings", settings.get())
    *dqkv, dsinks = _core.attention_backward(EAGER, tensors, packing, options, results, chosen)
    return *dqkv, lse.new_empty(0) if dsinks is None else dsinks


def _fake_backward(tensors: Values, *_: Values) -> Values:
    q, k, v, sinks, _slopes = tensors
    dsinks = q.new_empty(0 if sinks is None else sinks.shape, dtype=torch.float32)
    return _empty_like(q), _empty_like(k), _empty_like(v), dsinks


def _present(gradients: Values, sinks: Any) -> list[torch.Tensor]:
    """Without sinks, their gradient is an empty tensor that only holds its place."""
    return list(gradients[:3] if sinks is None else gradients)


def _without_residual(backward: Function) -> Function:
    def run(tensors: Values, packing: Values, options: Values, results: Values) -> Any:
        return _present(backward(tensors, packing, options, (*results, None)), tensors[3])

    return run


class Passes:
    """The ops of dense or of packed attention.

    When a gradient is wanted, the forward op gives way to the one that also returns the residual.
    """

    def __init__(self, name: str, packing: str, vmap: Rule) -> None:
        groups = (_TENSORS, packing, _OPTIONS)
        results = f"Tensor out, Tensor lse, {_ARRIVING}"
        self.forward = Attending(
            name,
            groups,
            _forward,
            _fake_forward,
            _flops.attention,
            for_training=lambda *flat: self.with_residual.op(*flat)[:2],
            vmap=vmap,
        )
        self.with_residual: Operation = Operation(
            f"{name}_with_residual",
            groups,
            "(Tensor, Tensor, Tensor)",
            _forward_with_residual,
            _fake_forward_with_residual,
            backward=self._differentiate,
            flops=_flops.attention,
            vmap=vmap,
        )
        backward = partial(
            Operation, backward=refuse_second_derivative, flops=_flops.attention_backward, vmap=vmap
        )
        self.backward_with_residual = backward(
            f"{name}_backward_with_residual",
            (*groups, f"{results}, Tensor residual"),
            "(Tensor, Tensor, Tensor, Tensor)",
            _backward,
            _fake_backward,
        )
        self.backward = backward(
            f"{name}_backward",
            (*groups, results),
            "Tensor[]",
            _without_residual(_backward),
            _without_residual(_fake_backward),
        )

    def _differentiate(self, flat: Values, results: Values, arriving: Values) -> list[torch.Tensor]:
        require_differentiable((*flat[:5], None))
        (out, lse, residual), (dout, dlse, _) = results, arriving
        gradients = self.backward_with_residual.op(
            *flat, out, lse, *_arriving(out, dout, dlse), residual
        )
        return _present(gradients, sinks=flat[3])


dense = Passes("attention", "", as_one_batch)
varlen = Passes("varlen_attention", _PACKING, one_by_one)


def _fake_merge(parts: Values) -> tuple[torch.Tensor, torch.Tensor]:
    outs, lses = parts
    return _empty_like(outs[0]), _empty_like(lses[0], torch.float32)


def _differentiate_merge(flat: Values, results: Values, arriving: Values) -> Any:
    outs, lses = flat
    return merge_backward.op(outs, lses, *_arriving(outs[0], *arriving))


merge = Operation(
    "merge_attention",
    (_PARTS,),
    "(Tensor, Tensor)",
    lambda parts: _core.merge_attention(EAGER, *parts),
    _fake_merge,
    backward=_differentiate_merge,
)
merge_backward = Operation(
    "merge_attention_backward",
    (_PARTS, _ARRIVING),
    "Tensor[]",
    lambda parts, gradients: list(_core.merge_attention_backward(EAGER, *parts, *gradients)),
    lambda parts, _: [*map(_empty_like, parts[0] + parts[1])],
    backward=refuse_second_derivative,
)
