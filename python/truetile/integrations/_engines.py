"""What the plug-ins for serving engines share."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from importlib import metadata
from typing import Any

import torch

import truetile as tt

Call = tuple[Callable[..., Any], dict[str, Any]]

_COMPILERS = 8  # each takes a core


def is_known(engine: str, series: str) -> bool:
    """Engines change their interfaces between series, in ways that could give wrong results."""
    found = metadata.version(engine)
    known = found.split(".")[:2] == series.split(".")
    if not known:
        logging.getLogger("truetile").warning(
            "truetile offers no back end to %s %s, since its plug-in is for %s %s.x",
            *(engine, found, engine, series),
        )
    return known


def wants_fp8_queries() -> bool:
    """Beside an FP8 cache. They make a prefill faster, and add as much error as the keys do."""
    value = os.environ.get("TRUETILE_FP8_QUERIES") or "0"
    if value not in ("0", "1"):
        raise tt.InvalidArgument(f"TRUETILE_FP8_QUERIES is {value!r}; 0 and 1 are accepted")
    return value == "1"


def doublings(most: int) -> Iterator[int]:
    """Among these sizes, each kernel that any size up to `most` would choose is chosen."""
    yield from (1 << power for power in range((most - 1).bit_length()))
    yield most


def tile_heights(most: int) -> list[int]:
    """As `doublings`, for products, whose kernels follow the count of tiles."""
    steps = (*range(1, 8), *range(8, 256, 8), *range(256, most, 64))
    return [*(rows for rows in steps if rows < most), most]


def empty_batches(
    like: torch.Tensor, most_requests: int, most_tokens: int, pages: int
) -> Iterator[tuple[int, dict[str, torch.Tensor]]]:
    """Counts of tokens, and the indices of a batch of them in which no request has a key."""
    zeros = like.new_zeros(most_requests + 1, pages, dtype=torch.int32)
    for requests in doublings(most_requests):
        indices = {"page_table": zeros[:requests], "kv_lens": zeros[:requests, 0]}
        for each in doublings(max(most_tokens // requests, 1)):
            yield requests * each, indices | {"cu_seqlens_q": zeros[: requests + 1, 0]}


def prove_kernels(calls: Iterable[Call]) -> None:
    """Compile and check, side by side, the kernels that these calls need."""
    distinct: dict[tuple[str | None, ...], Call] = {}
    for operation, arguments in calls:
        plan = tt.explain(operation, **arguments)
        distinct.setdefault((plan.kernel, *plan.helpers), (operation, arguments))
    inference = torch.is_inference_mode_enabled()

    def run(call: Call) -> None:
        operation, arguments = call
        with torch.inference_mode(inference), torch.no_grad():
            operation(**arguments)

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # other threads have other streams
    with ThreadPoolExecutor(_COMPILERS) as pool:
        for result in [pool.submit(copy_context().run, run, call) for call in distinct.values()]:
            result.result()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
