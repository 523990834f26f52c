"""The attention kernels in torch, each on the cases that it takes as they are."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from truetile.testing.bench.timing import Work
from truetile.testing.bench.work import as_leaf, backward_alone
from truetile.testing.case import Case
from truetile.testing.machine import Machine, as_torch, find_torch

# Returns the output in truetile's layout.
Peer = Callable[[], Any]


def _sdpa(backend: str | None, case: Case, q: Any, k: Any, v: Any) -> Peer | None:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    # SDPA aligns its causal mask at the start of the sequences.
    if case.packed or case.windowed or (case.causal and case.queries != case.keys):
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    attend = partial(
        scaled_dot_product_attention,
        *(q, k, v),
        is_causal=case.causal,
        scale=case.scale,
        enable_gqa=case.heads != case.kv_heads,
    )

    def run() -> Any:
        if backend is None:
            return attend().transpose(1, 2)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return attend().transpose(1, 2)

    return run


def _flash_attention_2(case: Case, q: Any, k: Any, v: Any) -> Peer | None:
    import torch

    left, right = case.window
    offsets = [
        torch.tensor(each, dtype=torch.int32, device=q.device) if case.packed else None
        for each in (case.query_offsets, case.key_offsets)
    ]
    longest = [max(map(len, side)) for side in zip(*case.sequences, strict=True)]
    attend = partial(
        torch.ops.aten._flash_attention_forward,
        *(q, k, v, *offsets, *longest, 0.0, case.causal, False),
        scale=case.scale,
        window_size_left=left,
        window_size_right=0 if case.causal else right,
    )
    return lambda: attend()[0]


def _flex_attention(case: Case, q: Any, k: Any, v: Any) -> Peer | None:
    import torch
    import torch._functorch.config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if case.packed:
        return None
    unbounded = case.queries + case.keys
    left, right = (unbounded if bound in (None, -1) else bound for bound in case.window)

    def visible(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
        ahead = key - (query + case.keys - case.queries)
        return (-ahead <= left) & (ahead <= (0 if case.causal else right))

    torch.compiler.reset()  # or enough shapes would exhaust its recompilations
    torch._functorch.config.donated_buffer = False  # or its graph could not be run twice
    attend = partial(
        torch.compile(flex_attention, dynamic=False),
        *(tensor.transpose(1, 2) for tensor in (q, k, v)),
        block_mask=create_block_mask(visible, None, None, case.queries, case.keys, q.device),
        scale=case.scale,
        enable_gqa=case.heads != case.kv_heads,
    )
    return lambda: attend().transpose(1, 2)


PEERS: dict[str, Callable[[Case, Any, Any, Any], Peer | None]] = {
    "sdpa": partial(_sdpa, None),
    "cudnn": partial(_sdpa, "CUDNN_ATTENTION"),
    "fa2": _flash_attention_2,
    "flex": _flex_attention,
}


def default_peers(machine: Machine, whole_table: bool = False) -> list[str]:
    """FlexAttention is left out: it compiles for many seconds a case."""
    if not machine.on_gpu:
        return ["sdpa", "bf16"]
    return ["cudnn", "bf16", "fp8"] if whole_table else ["cudnn", "fa2", "bf16", "fp8"]


def make_peer(name: str, case: Case, inputs: dict[str, Any]) -> Work | None:
    """None if the peer is missing or refuses the case."""
    if find_torch() is None or not case.plain_scores or case.deterministic:
        return None
    qkv = [(as_leaf if case.backward else as_torch)(inputs[tensor]) for tensor in "qkv"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each back end that it passes over
        try:
            if (peer := PEERS[name](case, *qkv)) is None:
                return None
            work = backward_alone(peer(), qkv, inputs["dout"]) if case.backward else peer
            work()
        except (RuntimeError, ValueError):
            return None
    return work
