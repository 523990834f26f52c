from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from truetile import _core

# None stands for the settings of the environment.
settings: ContextVar[_core.Settings | None] = ContextVar("truetile_settings", default=None)


@contextmanager
def config(
    *,
    two_cta: Literal["auto", "on", "off"] | None = None,
    kernels: Literal["auto", "portable"] | None = None,
) -> Iterator[None]:
    """Override the planner inside a `with` block, for this thread or asyncio task alone.

    `two_cta` forces two-block clusters on or off, and `kernels` picks the kernel family.
    A setting that is left out keeps its value.
    """
    token = settings.set(_core.change_settings(settings.get(), two_cta, kernels))
    try:
        yield
    finally:
        settings.reset(token)
