"""Checking and timing attention and varlen_attention, forward and backward."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from typing import Any

import numpy as np

import truetile as tt
from truetile._ops.attention import attention_backward, attention_forward
from truetile.testing.accuracy import Errors, Outcome, require_right
from truetile.testing.arrays import as_torch, beside, find_torch, library_of, same
from truetile.testing.attention_reference import (
    BIASES,
    DROPOUT_SEED,
    Expectation,
    Problem,
    sample,
    whole,
)
from truetile.testing.machine import Machine
from truetile.testing.timing import Bench, Cost, Result, Work, require_agreement, try_peer

GRADIENTS = ("dq", "dk", "dv", "dsinks")
TUNED_DIMS = ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256))
FUSED_DIMS = ((64, 64), (128, 128), (192, 192), (256, 256))
SMALL_DIMS = ((32, 32), (64, 64), (80, 80), (96, 96))
SHORT_DIMS = ((32, 32), (64, 64), (128, 128))
PADDED_DIMS = ((8, 8), (40, 56), (72, 64), (104, 120), (136, 128), (64, 160), (200, 248))
WIDE_DIMS = ((512, 512),)  # which have no dropout on a GPU
PADDED_WIDE_DIMS = ((320, 264), (64, 512), (504, 128))

Run = tuple[tt.Plan, dict[str, Any], bool]  # with the results, and whether they repeat
Peer = Callable[[], Any]  # returns the output in truetile's layout


@dataclass(frozen=True)
class Case(Problem):
    @property
    def has_baseline(self) -> bool:
        return self.packed or self.deterministic or self.dropout > 0

    def wanted_biases(self, arguments: dict[str, Any]) -> dict[str, bool]:
        """The keywords that ask backward for the gradients of a call's biases."""
        return {f"return_d{name}": True for name in BIASES if self.learned and name in arguments}

    def plan(self, arguments: dict[str, Any], arch: str | None = None) -> tt.Plan:
        operation = f"{self.operation}_backward" if self.backward else self.operation
        return tt.explain(operation, **arguments, arch=arch)

    def compute(self, arguments: dict[str, Any], arriving: dict[str, Any]) -> dict[str, Any]:
        """Every result, by name."""
        if self.dropout:
            seed = beside(np.array([DROPOUT_SEED]), arguments["q"])
            arguments = arguments | {"dropout_seed": seed}
        if self.backward:
            wanted = self.wanted_biases(arguments)
            out, lse, backward = _training_forward(arguments, arriving | wanted)
            names = [*GRADIENTS, *(key.removeprefix("return_") for key in wanted)]
            gradients = zip(names, backward(), strict=True)
            return {"out": out, "lse": lse} | {n: g for n, g in gradients if g is not None}
        if self.dropout:
            out, lse = attention_forward(**arguments)
        else:
            out, lse = getattr(tt, self.operation)(**arguments, return_lse=True)
        return {"out": out, "lse": lse}

    def call(self, machine: Machine) -> object:
        return self.compute(self.arguments(machine), self.arriving_gradients(machine))

    def check(self, machine: Machine) -> Iterable[Outcome]:
        arguments, arriving = self.arguments(machine), self.arriving_gradients(machine)
        runs = machine.per_cluster_setting(partial(self._run_twice, arguments, arriving))
        return self._judge(machine, runs)

    def reference_inputs(self, machine: Machine) -> dict[str, Any]:
        return self.as_inputs(self.arguments(machine)) | self.arriving_gradients(machine)

    def as_inputs(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as the reference takes them."""
        return arguments

    def _run_twice(self, arguments: dict[str, Any], arriving: dict[str, Any]) -> Run:
        results, again = (self.compute(arguments, arriving) for _ in range(2))
        promised = results if self.deterministic else ("out", "lse")
        repeatable = all(same(results[name], again[name]) for name in promised)
        # Asked afterwards, so that it names the fallback of a kernel that was disabled.
        return self.plan(arguments), results, repeatable

    def _judge(self, machine: Machine, runs: list[Run]) -> Iterator[Outcome]:
        """Lazy, to leave the references to one thread: many would only fight over the GIL."""
        expectation = Expectation(self, whole(self), self.reference_inputs(machine))
        for plan, results, repeatable in runs:
            yield Outcome.of(self, plan, expectation.errors(results), repeatable)

    def spot_check(self, arguments: dict[str, Any], arriving: dict[str, Any]) -> Errors:
        """Compare a sample of the rows with the reference, and raise if they are off."""
        parts = sample(self)
        # With no gradient arriving at the other rows, the sample alone decides dk and dv.
        sparse = {name: library_of(array).zeros_like(array) for name, array in arriving.items()}
        for (name, array), part in product(arriving.items(), parts):
            part.view(name, sparse[name])[...] = part.view(name, array)
        results = self.compute(arguments, sparse)
        errors = Expectation(self, parts, self.as_inputs(arguments) | sparse).errors(results)
        require_right(self, errors)
        return errors

    def cost_to_time(self) -> Cost:
        if (cost := self.cost()).flops == 0:
            raise tt.InvalidArgument(f"{self} has no visible pairs, so there is nothing to time")
        return cost

    def measure(self, bench: Bench) -> Result:
        cost = self.cost_to_time()
        arguments = bench.with_gain(self.arguments(bench.machine))
        arriving = self.arriving_gradients(bench.machine)
        errors = self.spot_check(arguments, arriving)
        error = max(errors[name].found for name in (GRADIENTS[:3] if self.backward else ["out"]))
        ours = self._work(arguments, arriving)
        result = bench.result(self, self.plan(arguments), error, bench.clock(ours), cost)
        for name in bench.chosen_peers(PEERS if self.plain_scores else ()):
            expected = ours()
            with bench.running(name, self):
                if peer := self._peer(name, arguments | arriving):
                    if not self.dropout:  # for which each library draws its own mask
                        require_agreement(name, self, expected, peer())
                    result.peers_us[name] = bench.clock(peer) * 1e6
        return result

    def _work(self, arguments: dict[str, Any], arriving: dict[str, Any]) -> Work:
        attend = getattr(tt, self.operation)
        if not self.backward:
            return partial(attend, **arguments)
        if find_torch() is None:
            return _training_forward(arguments, arriving | self.wanted_biases(arguments))[-1]
        tensors = {name: as_torch(value) for name, value in arguments.items()}
        names = ["q", "k", "v", *(["sinks"] if self.sinks else [])]
        names += [key.removeprefix("return_d") for key in self.wanted_biases(arguments)]
        leaves = {name: _as_leaf(tensors[name]) for name in names}
        return _backward_alone(attend(**tensors | leaves), list(leaves.values()), arriving["dout"])

    def _peer(self, name: str, inputs: dict[str, Any]) -> Work | None:
        qkv = [(_as_leaf if self.backward else as_torch)(inputs[tensor]) for tensor in "qkv"]
        forward = None if self.deterministic else try_peer(name, partial(PEERS[name], self, *qkv))
        if forward and self.backward:
            return try_peer(name, lambda: _backward_alone(forward(), qkv, inputs["dout"]))
        return forward


class GatherCase(Case):
    """A layout that TMA cannot address is copied, and must give the same bits."""

    def call(self, machine: Machine) -> object:
        arguments = self.arguments(machine)
        return tt.attention(**arguments | {"k": arguments["k"].mT.contiguous().mT})

    def check(self, machine: Machine) -> Iterable[Outcome]:
        passed = same(self.call(machine), tt.attention(**self.arguments(machine)))
        return [Outcome(f"{self} transposed k", "gather", passed)]


def _training_forward(
    arguments: dict[str, Any], arriving: dict[str, Any]
) -> tuple[Any, Any, Callable[[], tuple[Any, ...]]]:
    """The output and LSE of the forward pass that autograd runs, and its backward pass."""
    out, lse, residual = attention_forward(**arguments, return_residual=True)
    saved = {"out": out, "lse": lse, "residual": residual}
    return out, lse, partial(attention_backward, **arguments, **saved, **arriving)


def _as_leaf(array: Any) -> Any:
    return as_torch(array).detach().requires_grad_()


def _backward_alone(out: Any, leaves: Sequence[Any], dout: Any) -> Work:
    """The graph is kept and the gradients are returned, so none is added to an earlier one."""
    import torch

    return partial(torch.autograd.grad, out, leaves, as_torch(dout), retain_graph=True)


def _sdpa(backend: str | None, case: Problem, q: Any, k: Any, v: Any) -> Peer | None:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    # SDPA aligns its causal mask at the start of the sequences.
    if case.packed or case.windowed or (case.causal and case.queries != case.keys):
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    options: dict[str, Any] = {"scale": case.scale, "enable_gqa": case.heads != case.kv_heads}
    attend = partial(sdpa, q, k, v, dropout_p=case.dropout, is_causal=case.causal, **options)

    def run() -> Any:
        with sdpa_kernel(getattr(SDPBackend, backend)) if backend else nullcontext():
            return attend().transpose(1, 2)

    return run


def _packing(case: Problem, q: Any) -> list[Any]:
    """FlashAttention's cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k."""
    import torch

    offsets = [
        torch.tensor(each, dtype=torch.int32, device=q.device) if case.packed else None
        for each in (case.query_offsets, case.key_offsets)
    ]
    return offsets + [max(map(len, side)) for side in zip(*case.sequences, strict=True)]


def _flash_attention_2(case: Problem, q: Any, k: Any, v: Any) -> Peer | None:
    import torch

    left, right = case.window
    attend = partial(
        torch.ops.aten._flash_attention_forward,
        *(q, k, v, *_packing(case, q), case.dropout, case.causal, False),
        scale=case.scale,
        window_size_left=left,
        window_size_right=0 if case.causal else right,
    )
    return lambda: attend()[0]


def flash_options(case: Problem) -> dict[str, Any]:
    """The mask and scale, as FlashAttention-3 takes them."""
    window = tuple(-1 if bound is None else bound for bound in case.window)
    return {"softmax_scale": case.scale, "causal": case.causal, "window_size": window}


def _flash_attention_3(case: Problem, q: Any, k: Any, v: Any) -> Peer | None:
    fa3 = importlib.import_module("flash_attn_interface")
    if case.dropout:
        return None
    if not case.packed:
        return partial(fa3.flash_attn_func, q, k, v, **flash_options(case))
    return partial(fa3.flash_attn_varlen_func, q, k, v, *_packing(case, q), **flash_options(case))


def _flex_attention(case: Problem, q: Any, k: Any, v: Any) -> Peer | None:
    import torch
    import torch._functorch.config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if case.packed or case.dropout:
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


# Each gives None for a case that it does not take as it is.
PEERS: dict[str, Callable[[Problem, Any, Any, Any], Peer | None]] = {
    "sdpa": partial(_sdpa, None),
    "cudnn": partial(_sdpa, "CUDNN_ATTENTION"),
    "fa2": _flash_attention_2,
    "fa3": _flash_attention_3,
    "flex": _flex_attention,
}


_BASE = Case(1, 331, 523, 4, 2, 64, 64)
_MANY_TILES = replace(_BASE, batch=5, queries=70, keys=90, heads=28, kv_heads=4, causal=True)
# Empty sequences, sequences without keys or queries, and ends on and off the edges of tiles.
_PACKED = _BASE.pack((1, 0, 130, 64, 0, 259, 7), (3, 0, 77, 128, 9, 300, 0), margin=3)


def _forward_cases() -> Iterator[Case]:
    yield _BASE
    yield replace(_BASE, queries=523, keys=331, causal=True)
    yield replace(_BASE, batch=2, window=(130, 17), sinks=True)
    yield replace(_BASE, causal=True, softcap=3.0)
    yield replace(_BASE, window=(200, None), alibi=True)
    yield replace(_BASE, causal=True, softcap=20.0, alibi=True, sinks=True)
    yield _MANY_TILES
    yield replace(_PACKED, causal=True, sinks=True)


def _few_query_cases() -> Iterator[Case]:
    """On a GPU, these run on the paged kernels."""
    few = replace(_BASE, batch=2, queries=3, keys=1901, heads=6, causal=True, sinks=True)
    yield few
    yield replace(few, queries=14, heads=2, window=(1500, None))
    yield replace(few, queries=70, softcap=20.0, alibi=True, backward=True)
    yield replace(few, backward=True).pack((1, 0, 5, 2, 1), (2300, 7, 1500, 0, 3000), margin=3)


def _short_cases() -> Iterator[Case]:
    short = replace(_BASE, batch=9, queries=13, keys=16)
    yield replace(short, causal=True, sinks=True)
    yield replace(short, queries=29, keys=23, softcap=20.0, alibi=True, dlse=True)
    yield replace(short, queries=50, keys=61, causal=True)
    yield replace(short, window=(20, 3)).pack((1, 0, 47, 17, 32, 8, 50), margin=3)


def _backward_cases() -> Iterator[Case]:
    yield replace(_BASE, heads=2, deterministic=True)
    yield replace(_BASE, queries=523, keys=331, causal=True, deterministic=True)
    yield replace(_BASE, batch=2, heads=2, window=(130, 17), sinks=True, dlse=True)
    yield replace(_BASE, heads=2, causal=True, softcap=3.0)
    yield replace(_BASE, heads=2, kv_heads=1, window=(200, None), alibi=True)
    yield replace(_MANY_TILES, batch=3)
    yield replace(_PACKED, deterministic=True)
    yield replace(_PACKED, window=(70, 5), softcap=20.0, alibi=True, sinks=True, dlse=True)


def _long_backward_cases() -> Iterator[Case]:
    """Enough keys for the kernel that adds dq atomically, unless the case forbids it."""
    long = replace(_BASE, queries=200, keys=4300, heads=2, kv_heads=1, causal=True, backward=True)
    yield long
    yield replace(long, deterministic=True, sinks=True)
    yield replace(long, keys=700, window=(500, None), dropout=0.2)
    yield replace(long, heads=1, causal=False, dlse=True).pack((131, 70), (4300, 2900), margin=3)


def _stored_ds_cases() -> Iterator[Case]:
    """Enough tiles that Hopper stores dS between its two kernels."""
    many = replace(_BASE, batch=6, queries=139, keys=139, heads=32, kv_heads=32, backward=True)
    yield replace(many, causal=True, sinks=True, deterministic=True)
    yield replace(many, queries=75, softcap=20.0, alibi=True, dlse=True)


def _dropout_cases() -> Iterator[Case]:
    """Blocks that start on and off the spans in which random bits are drawn."""
    small = replace(_BASE, batch=2, queries=141, keys=190, heads=2, kv_heads=1, backward=True)
    yield replace(small, window=(75, 9), sinks=True, dropout=0.1)
    yield replace(_PACKED, heads=2, causal=True, backward=True, dlse=True, dropout=0.5)
    yield replace(small, batch=1, keys=700, backward=False, dropout=0.3)


def _at(
    bases: Iterable[Case], dtypes: tuple[str, ...], dims: tuple[tuple[int, int], ...]
) -> Iterator[Case]:
    # Neighbours need different kernels, so that threads do not wait for each other's compilation.
    for case, dtype, (head_dim, value_dim) in product(bases, dtypes, dims):
        yield replace(case, dtype=dtype, head_dim=head_dim, value_dim=value_dim)


def _both_ways(*forward: Case) -> Iterator[Case]:
    return (replace(case, backward=backward) for case in forward for backward in (False, True))


def cases(machine: Machine) -> Iterator[Case]:
    """Between them they reach every kernel."""
    dtypes = machine.dtypes
    backward = [replace(case, backward=True) for case in _backward_cases()]
    yield from _at(chain(_forward_cases(), backward, _dropout_cases()), dtypes, TUNED_DIMS)
    yield from _at(_few_query_cases(), dtypes, TUNED_DIMS)
    yield from _at(chain(_forward_cases(), backward, _few_query_cases()), dtypes, WIDE_DIMS)
    decodes = replace(_MANY_TILES, batch=130, queries=1, keys=40, heads=20, kv_heads=10)
    four_consumers = replace(_MANY_TILES, batch=9, queries=197, keys=60, causal=False)
    yield from _at([decodes, four_consumers], dtypes, ((64, 64),))
    yield from _at(_both_ways(*_short_cases()), dtypes, SHORT_DIMS)
    # With few tiles two consumers serve, and with many three.
    waves = _BASE, replace(_MANY_TILES, queries=190, keys=223, causal=False, window=(300, 200))
    yield from _at(waves, dtypes, SMALL_DIMS)
    if machine.on_gpu:  # long enough for the widest tiles
        widest = replace(_BASE, queries=841, keys=6901, heads=1, kv_heads=1, causal=True)
        yield from _at([widest], dtypes, TUNED_DIMS + WIDE_DIMS)
        yield from _at(_stored_ds_cases(), dtypes, TUNED_DIMS[3:] + WIDE_DIMS)
    yield from _at(_long_backward_cases(), dtypes, FUSED_DIMS)
    yield from _at(
        _both_ways(Case(2, 150, 277, 3, 1, 8, 8, causal=True)),
        dtypes,
        PADDED_DIMS + PADDED_WIDE_DIMS,
    )
    scaled = (Case(1, 129, 300, 2, 2, 8, 8, causal=True, scale=scale) for scale in (0.0, -0.2))
    capped = replace(_BASE, heads=2, causal=True, softcap=3.0, alibi=True, dropout=0.1)
    yield from _at(_both_ways(*scaled, capped), dtypes, ((64, 64),))
    if machine.on_gpu:
        yield GatherCase(2, 77, 130, 4, 2, 64, 64)
