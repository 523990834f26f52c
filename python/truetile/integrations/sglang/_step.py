"""A step's indices, from those that SGLang keeps. It needs nothing of SGLang's own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


class Step:
    """Each step overwrites the same memory, which CUDA graphs read. Nothing waits for the GPU."""

    def __init__(
        self,
        req_to_token: Tensor,
        page_size: int,
        most_requests: int,
        tables: int,
        guesses: int,
        depth: int = 1,
    ) -> None:
        """A draft model decodes `depth` times in a step, with one more key each time."""
        self.page_size, self.first_slots = page_size, req_to_token[:, ::page_size]
        self.tables = req_to_token.new_zeros(tables, most_requests, self.first_slots.shape[1])
        self.kv_lens = req_to_token.new_zeros(depth, most_requests)
        self.offsets = req_to_token.new_zeros(most_requests + 1)
        self.trees = req_to_token.new_zeros(most_requests, guesses, guesses, dtype=torch.bool)
        self.requests, self.has_trees = 0, False

    def place_keys(
        self,
        rows: Tensor,
        kv_lens: Tensor,
        longest: int,
        in_window_pool: Callable[[Tensor], Tensor],
    ) -> None:
        """A second table is for the layers whose keys lie in the pool of sliding windows."""
        self.kv_lens[0, : len(rows)] = kv_lens
        self._place_pages(self.first_slots[rows, : -(-longest // self.page_size)], in_window_pool)

    def place_branches(
        self,
        rows: Tensor,
        cached: Tensor,
        longest: int,
        in_window_pool: Callable[[Tensor], Tensor],
        branches: int,
    ) -> None:
        """Each branch of a draft is a request: the whole pages of the cache, then its own."""
        depth, size = len(self.kv_lens), self.page_size
        count = partial(torch.arange, device=rows.device)
        lengths = self.kv_lens[:, : len(rows) * branches].unflatten(1, (-1, branches))
        lengths.copy_(cached[:, None] + count(1, depth + 1)[:, None, None])
        pages = min(-(-(longest + depth) // size), self.first_slots.shape[1])
        if branches == 1:
            return self._place_pages(self.first_slots[rows, :pages], in_window_pool)
        columns, cached = count(pages), cached[:, None, None]
        own = (cached % size + depth + size) // size  # SGLang leaves room for one more token
        columns = columns + (columns >= cached // size) * own * count(branches)[:, None]
        columns = columns.clamp(max=self.first_slots.shape[1] - 1)
        slots = self.first_slots[rows[:, None, None], columns]
        return self._place_pages(slots.flatten(0, 1), in_window_pool)

    def _place_pages(self, slots: Tensor, in_window_pool: Callable[[Tensor], Tensor]) -> None:
        self.requests, self.has_trees = len(slots), False
        for index, table in enumerate(self.tables[:, : len(slots), : slots.shape[1]]):
            table.copy_((in_window_pool(slots) if index else slots) // self.page_size)

    def place_queries(self, counts: Tensor | int) -> None:
        ends = self.offsets[1 : self.requests + 1]
        if isinstance(counts, int):
            torch.arange(counts, counts * self.requests + 1, counts, out=ends)
        else:
            torch.cumsum(counts, 0, dtype=ends.dtype, out=ends)

    def place_trees(self, mask: Tensor, covers_cache: bool) -> None:
        """`mask` has each request's matrix in turn, but may lack those of the padding."""
        trees = self.trees[: self.requests]
        guesses, self.has_trees = trees.shape[1], True
        widths = self.kv_lens[0, : self.requests].long()
        if not covers_cache:
            widths = torch.full_like(widths, guesses)
        row_ends = widths[:, None].expand(-1, guesses).flatten().cumsum(0)
        places = row_ends.view(-1, guesses, 1) + torch.arange(-guesses, 0, device=mask.device)
        trees.copy_(mask.flatten()[places.clamp(max=mask.numel() - 1)])

    def indices(self, table: int, depth: int = 0) -> dict[str, Tensor]:
        count = self.requests
        trees = {"mask": self.trees[:count].flatten(0, 1)} if self.has_trees else {}
        return trees | {
            "page_table": self.tables[table, :count],
            "kv_lens": self.kv_lens[depth, :count],
            "cu_seqlens_q": self.offsets[: count + 1],
        }
