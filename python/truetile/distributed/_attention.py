import contextvars
from typing import Any

import torch

from truetile._dispatch import backend_of
from truetile._ops.attention import Window, attention
from truetile._ops.explain import explain
from truetile._torch.autograd import arriving, first_derivative
from truetile._values import to_flag, to_scalar
from truetile.distributed._passes import UNMASKED, Passes
from truetile.distributed._ring import Ring, require_tensor
from truetile.errors import InvalidArgument


@torch.compiler.disable  # type: ignore[untyped-decorator]
def ring_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: Any = None,
    causal: bool = False,
    window: Window = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Compute this rank's shard of `truetile.attention` on the whole sequence.

    Every rank of the group makes the same call, with shards of the same shapes, and every rank runs
    backward if any does. The arguments that are not listed here are those of `attention`.

    Args:
        q: (batch, queries, heads, head_dim). With `causal` or `window`, this is what `shard` takes
            from the whole. Without a mask, any division of the sequence will do.
        k: (batch, keys, kv_heads, head_dim). With a mask, it has the positions of q.
        v: (batch, keys, kv_heads, value_dim).
        group: A process group. By default, all ranks.
        window: In positions of the whole sequence.
        sinks: (heads,), the same on every rank. Its gradient is the share of this rank's queries,
            to be summed over ranks like that of any other replicated parameter.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, tensor)
    ring = Ring(group, "q", q)
    backend = backend_of("q", q)
    q, k, v = backend.autocast((q, k, v))
    scale, softcap = to_scalar("scale", scale), to_scalar("softcap", softcap)
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "deterministic": deterministic}
    keywords = {"causal": causal, "window": window, "sinks": sinks, **options}
    if explain("attention", q, k, v, **keywords).kernel is None:  # it checks every argument
        attention(q, k, v, **keywords)  # for its error
    return_lse = to_flag("return_lse", return_lse)
    window = _whole_window(causal, window, q.shape[1], k.shape[1])
    if ring.size == 1:
        results = attention(q, k, v, **keywords, return_lse=True)
        return results if return_lse else results[0]

    call = ring.agree(
        {
            "the call": "ring_attention",
            "the shape of q": tuple(q.shape),
            "the shape of k": tuple(k.shape),
            "the shape of v": tuple(v.shape),
            "the type of q": f"{q.dtype} on {q.device.type}",
            "causal": bool(causal),
            "window": window,
            "scale": None if scale is None else float(scale),
            "softcap": float(softcap or 0),
            "sinks": "None" if sinks is None else "given",
            "whether a gradient is wanted": backend.wants_gradient((q, k, v, sinks)),
        }
    )
    results = RingAttention.apply(Passes(ring, window, options), call, q, k, v, sinks)
    return results if return_lse else results[0]


class RingAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, passes: Passes, call: int, *tensors: Any) -> Any:
        with torch.autocast(passes.ring.device.type, enabled=False):
            out, lse = passes.forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, out, lse)
        # Backward may run on another thread, which does not see this one's tt.config.
        ctx.constants = (passes, call, contextvars.copy_context())
        return out.to(tensors[0].dtype), lse

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
        passes, call, context = ctx.constants
        *tensors, out, lse = ctx.saved_tensors
        # Two layers' tensors would fit each other's buffers, so the ranks' order must be checked.
        passes.ring.agree({"the call": f"the backward pass of call {call}"})
        if dout is None:
            dout = torch.zeros_like(out, dtype=tensors[0].dtype)
        arguments = (*tensors, out, lse, *arriving(out, dout, dlse))
        gradients = first_derivative(
            lambda: context.run(passes.backward, *arguments), (tensors, dout, dlse)
        )
        return None, None, *gradients


def _whole_window(causal: bool, window: Window, queries: int, keys: int) -> Window:
    """The mask in one form, once it is known to suit shards of these lengths."""
    left, right = (None if bound is None or bound == -1 else int(bound) for bound in window)
    window = (left, 0 if causal else right)
    if window != UNMASKED and (queries != keys or queries % 2):
        raise InvalidArgument(
            f"q has length {queries} and k has {keys}; with causal or window, "
            "equal and even lengths are accepted, as truetile.distributed.shard gives"
        )
    return window
