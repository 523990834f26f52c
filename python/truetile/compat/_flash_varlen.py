"""The ragged batches of FlashAttention-3 and 4.

Queries and keys are each packed, with offsets, or padded, without. `seqused` keeps only the start
of each sequence. The rows that it leaves out become sequences of their own, which have no keys or
no queries, so they get output and gradient 0 and nothing is gathered or read on the host.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile._values import SCALES
from truetile.compat._arguments import require_axes, require_indices

Lengths = tuple[Any, Any]  # cu_seqlens and seqused, each a tensor or None
Options = dict[str, Any]


def attend(
    q: Tensor, k: Tensor, v: Tensor, queries: Lengths, keys: Lengths, options: Options
) -> Any:
    """`options` are those of `tt.varlen_attention`."""
    (cu_seqlens_q, seqused_q), (cu_seqlens_k, seqused_k) = queries, keys
    uses_all = seqused_q is None and seqused_k is None
    if uses_all and cu_seqlens_q is not None and cu_seqlens_k is not None:
        return tt.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    q_side = _Side("q", q, queries, q, None)
    k_side = _Side("k", k, keys, q, q_side.count)
    require_axes("v", v, (*k.shape[:-1], "value_dim"))
    q_offsets, k_offsets = q_side.offsets, k_side.offsets
    if not uses_all:
        q_cuts, k_cuts = q_side.cuts(), k_side.cuts()
        q_offsets = q_side.divided(q_cuts, q_offsets[1:])
        k_offsets = k_side.divided(k_cuts, k_cuts)
        options = {**options}
        for name in SCALES:
            if isinstance(scale := options.get(name), Tensor) and scale.ndim == 2:
                require_axes(name, scale, (q_side.count, "kv_heads"))
                options[name] = scale.repeat_interleave(3, 0)
    try:
        results = tt.varlen_attention(
            q.flatten(0, -3), k.flatten(0, -3), v.flatten(0, -3), q_offsets, k_offsets, **options
        )
    except tt.InvalidArgument as error:
        q_side.explain(error)
        k_side.explain(error)
        raise
    return q_side.restored(results)


def attend_paged(
    q: Tensor, k: Tensor, v: Tensor, queries: Lengths, table: Tensor, lengths: Any, options: Options
) -> Any:
    """`options` are those of `tt.paged_attention`. Without `lengths`, every page is full."""
    if lengths is None:
        require_axes("page_table", table, ("batch", "max_pages"))
        require_axes("k", k, ("pages", "page_size", "kv_heads", "head_dim"))
        lengths = table.new_full(table.shape[:1], table.shape[1] * k.shape[1])
    cu_seqlens_q, seqused_q = queries
    if seqused_q is None:
        return tt.paged_attention(q, k, v, table, lengths, cu_seqlens_q=cu_seqlens_q, **options)
    side = _Side("q", q, queries, q, None)
    require_axes("page_table", table, (side.count, "max_pages"))
    require_indices("seqused_k", lengths, side.count, q)
    # The requests that hold the unused queries follow those that they are cut from.
    requests = table.repeat_interleave(2, 0), _interleaved(lengths, torch.zeros_like(lengths))
    offsets = side.divided(side.cuts())
    try:
        results = tt.paged_attention(
            q.flatten(0, -3), k, v, *requests, cu_seqlens_q=offsets, **options
        )
    except tt.InvalidArgument as error:
        side.explain(error)
        if str(error).startswith(("page_table[", "kv_lens[")):  # the same fault, by its own index
            tt.paged_attention(q, k, v, table, lengths, cu_seqlens_q=cu_seqlens_q, **options)
        raise
    return side.restored(results)


def _interleaved(*columns: Tensor) -> Tensor:
    return torch.stack(columns, 1).flatten()


class _Side:
    """Where the sequences of the queries, or of the keys, lie."""

    def __init__(
        self, name: str, rows: Tensor, lengths: Lengths, q: Tensor, count: int | None
    ) -> None:
        offsets, used = lengths
        if offsets is None:
            batch = "batch" if count is None else count
            require_axes(name, rows, (batch, "length", "heads", "head_dim"))
            starts = torch.arange(rows.shape[0] + 1, dtype=torch.int32, device=q.device)
            offsets = starts * rows.shape[1]
        else:
            require_axes(name, rows, ("total", "heads", "head_dim"))
            entries = "batch + 1" if count is None else count + 1
            require_indices(f"cu_seqlens_{name}", offsets, entries, q)
            if offsets.shape[0] == 0:
                raise tt.InvalidArgument(f"cu_seqlens_{name} is empty; (batch + 1,) is accepted")
        self.name, self.shape, self.offsets, self.used = name, rows.shape[:-2], offsets, used
        self.count = offsets.shape[0] - 1
        if used is not None:
            require_indices(f"seqused_{name}", used, self.count, q)

    def cuts(self) -> Tensor:
        """Where the used rows end. A count beyond its sequence gives -1, which is a bad offset."""
        if self.used is None:
            return self.offsets[1:]
        cuts = self.offsets[:-1] + self.used
        return cuts.masked_fill(cuts > self.offsets[1:], -1)

    def divided(self, *cuts: Tensor) -> Tensor:
        """The offsets, with each sequence divided at its cuts."""
        return torch.cat([_interleaved(self.offsets[:-1], *cuts), self.offsets[-1:]])

    def restored(self, results: Any) -> Any:
        """Packed results, in the layout that these queries came in."""
        if len(self.shape) == 1:
            return results
        if isinstance(results, Tensor):
            return results.unflatten(0, self.shape)
        out, lse = results
        return self.restored(out), lse.unflatten(1, self.shape).transpose(0, 1).contiguous()

    def explain(self, error: tt.Error) -> None:
        """If `error` is about a divided offset, raise one about the caller's own entry.

        The operation has then read the offsets on the host already.
        """
        name = f"cu_seqlens_{self.name}"
        if not str(error).startswith(f"{name}["):
            return
        offsets, rows = self.offsets.tolist(), self.shape.numel()
        for index, (floor, offset) in enumerate(pairwise([0, *offsets])):
            if not floor <= offset <= rows:
                raise tt.InvalidArgument(
                    f"{name}[{index}] is {offset}; {floor} to {rows} is accepted"
                ) from None
        for index, used in enumerate([] if self.used is None else self.used.tolist()):
            length = offsets[index + 1] - offsets[index]
            if not 0 <= used <= length:
                raise tt.InvalidArgument(
                    f"seqused_{self.name}[{index}] is {used}; 0 to the length of its sequence, "
                    f"{length}, is accepted"
                ) from None
