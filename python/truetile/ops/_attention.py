"""The ops that have derivatives: attention, varlen_attention and merge_attention."""

from typing import Any

import torch

from truetile import _core
from truetile._autograd import _arriving, halves, refuse_second_derivative, require_differentiable
from truetile._config import settings
from truetile.ops._operation import EAGER, Attending, Operation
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
    chosen = settings.get()
    out, lse = _core.attention(EAGER, (*tensors, out), packing, options, True, chosen)
    # Backward may run on a thread that does not see these settings, and a graph passes it nothing
    # but tensors.
    lse.untyped_storage().truetile_settings = chosen
    return out, lse


def _backward(tensors: Values, packing: Values, options: Values, results: Values) -> list[Any]:
    chosen = getattr(results[1].untyped_storage(), "truetile_settings", settings.get())
    gradients = _core.attention_backward(EAGER, tensors, packing, options, results, chosen)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_backward(tensors: Values, *_: Values) -> list[torch.Tensor]:
    *qkv, sinks, _slopes = tensors
    dsinks = [] if sinks is None else [_empty_like(sinks, torch.float32)]
    return [*map(_empty_like, qkv), *dsinks]


class Passes:
    """The ops of dense or of packed attention."""

    def __init__(self, name: str, packing: str) -> None:
        groups = (_TENSORS, packing, _OPTIONS)
        self.forward = Attending(
            name,
            groups,
            _forward,
            lambda tensors, *_: empty_results(tensors[0], tensors[2].shape[-1]),
            backward=self._differentiate,
            setup_context=self._save,
        )
        self.backward = Operation(
            f"{name}_backward",
            (*groups, f"Tensor out, Tensor lse, {_ARRIVING}"),
            "Tensor[]",
            _backward,
            _fake_backward,
            refuse_second_derivative,
        )

    @staticmethod
    def _save(ctx: Any, inputs: Values, output: Values) -> None:
        require_differentiable((*inputs[:5], None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*output, *(x if torch.is_tensor(x) else None for x in inputs))
        ctx.constants = [None if torch.is_tensor(x) else x for x in inputs]

    def _differentiate(self, ctx: Any, dout: Any, dlse: Any) -> Values:
        out, lse, *saved = ctx.saved_tensors
        inputs = [c if x is None else x for x, c in zip(saved, ctx.constants, strict=True)]
        gradients = self.backward.op(*inputs, out, lse, *_arriving(out, dout, dlse))
        return *gradients, *[None] * (len(inputs) - len(gradients))


dense = Passes("attention", "")
varlen = Passes("varlen_attention", _PACKING)


def _fake_merge(parts: Values) -> tuple[torch.Tensor, torch.Tensor]:
    outs, lses = parts
    return _empty_like(outs[0]), _empty_like(lses[0], torch.float32)


def _save_parts(ctx: Any, inputs: Values, output: Values) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _differentiate_merge(ctx: Any, dout: Any, dlse: Any) -> Values:
    outs, lses = halves(ctx.saved_tensors)
    return halves(merge_backward.op(outs, lses, *_arriving(outs[0], dout, dlse)))


merge = Operation(
    "merge_attention",
    (_PARTS,),
    "(Tensor, Tensor)",
    lambda parts: _core.merge_attention(EAGER, *parts),
    _fake_merge,
    _differentiate_merge,
    _save_parts,
)
merge_backward = Operation(
    "merge_attention_backward",
    (_PARTS, _ARRIVING),
    "Tensor[]",
    lambda parts, gradients: list(_core.merge_attention_backward(EAGER, *parts, *gradients)),
    lambda parts, _: [*map(_empty_like, parts[0] + parts[1])],
    refuse_second_derivative,
)
