"""Lets `torch.load(weights_only=True)` build a class, whether torch is imported before or after.

Importing torch to tell it would cost seconds, and programs that use only NumPy need none.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def allow_in_torch_load(allowed: type) -> None:
    if (torch := sys.modules.get("torch")) is not None:
        _allow(torch, allowed)
    else:
        sys.meta_path.insert(0, _TorchFinder(allowed))


def _allow(torch: ModuleType, allowed: type) -> None:
    # A torch that is too old is refused when it is first used, and not here.
    if add := getattr(getattr(torch, "serialization", None), "add_safe_globals", None):
        add([allowed])


class _TorchFinder:
    """Finds torch as the finders after it would, with a loader that also allows the class."""

    def __init__(self, allowed: type) -> None:
        self.allowed = allowed

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _TorchLoader(spec, self.allowed)  # type: ignore[assignment]
                return spec
        return None


class _TorchLoader:
    def __init__(self, spec: ModuleSpec, allowed: type) -> None:
        self.spec, self.allowed = spec, allowed
        self.loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, torch: ModuleType) -> None:
        self.spec.loader = torch.__loader__ = self.loader
        self.loader.exec_module(torch)
        _allow(torch, self.allowed)
