from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from truetile import _core
from truetile._values import to_scalar
from truetile.errors import InvalidArgument

# None stands for the settings of the environment.
settings: ContextVar[_core.Settings | None] = ContextVar("truetile_settings", default=None)


def run_with(
    chosen: _core.Settings | None, method: Callable[..., Any], call: dict[str, Any]
) -> Any:
    """Call an operation under these settings, whichever thread this is."""
    token = settings.set(chosen)
    try:
        return method(**call)
    finally:
        settings.reset(token)


@contextmanager
def config(
    *,
    two_cta: Literal["auto", "on", "off"] | None = None,
    kernels: Literal["auto", "portable", "blackwell"] | None = None,
    sm_margin: int | None = None,
    batch_invariant: bool | None = None,
) -> Iterator[None]:
    """Override the planner inside a `with` block, for this thread or asyncio task alone.

    `two_cta` forces two-block clusters on or off, and `kernels` picks the kernel family.
    "blackwell" lets the sm100 family serve before `truetile verify` has approved it.
    `sm_margin` leaves that many SMs to other kernels, such as those of a collective.
    With `batch_invariant`, attention's forward pass gives a sequence the same bits in any batch.
    A setting that is left out keeps its value.
    """
    margin = to_scalar("sm_margin", sm_margin)
    if margin is not None and (type(margin) is not int or not 0 <= margin < 2**31):
        raise InvalidArgument(f"sm_margin is {sm_margin!r}; a number of SMs from 0 up is accepted")
    if not isinstance(batch_invariant, bool | None):
        raise InvalidArgument(f"batch_invariant is {batch_invariant!r}; True or False is accepted")
    changes = two_cta, kernels, margin, batch_invariant
    token = settings.set(_core.change_settings(settings.get(), *changes))
    try:
        yield
    finally:
        settings.reset(token)
