"""Offers the compat modules under the names of the packages that they stand in for."""

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module, metadata
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from truetile._values import to_flag
from truetile.errors import InvalidArgument

# Each module, and the compat modules whose `__all__` it has.
_MODULES = {
    "flash_attn": ["flash_attn"],
    "flash_attn.bert_padding": ["_padding"],
    "flash_attn.cute": ["flash_attn_cute"],
    "flash_attn.cute.interface": ["flash_attn_cute"],
    "flash_attn.flash_attn_interface": ["flash_attn", "_flash_passes"],
    "flash_attn.layers": [],
    "flash_attn.layers.rotary": ["_rotary"],
    "flash_attn_interface": ["flash_attn_interface"],
    "flash_attn_3": [],
    "flash_attn_3.flash_attn_interface": ["flash_attn_interface"],
    "flash_mla": ["flash_mla"],
    "deep_gemm": ["deep_gemm"],
}
# Each distribution's version, and its packages. Those that share a package go together.
_GROUPS = [
    ({"flash-attn": "2.8.3", "flash-attn-4": "4.0.0"}, ["flash_attn"]),
    ({"flash-attn-3": "3.0.0"}, ["flash_attn_interface", "flash_attn_3"]),
    ({"flash-mla": "1.0.0"}, ["flash_mla"]),
    ({"deep-gemm": "2.1.1"}, ["deep_gemm"]),
]


def install(*, replace: bool = False) -> list[str]:
    """Let this process import flash_attn, flash_attn_interface, flash_mla and deep_gemm.

    Call it before importing a package that looks for them. Returns the names that truetile serves.

    Args:
        replace: Also stand in for those that are really installed. None may be imported yet.
    """
    replace, served = to_flag("replace", replace), _FINDER.versions
    wanted = [group for group in _GROUPS if group[1][0] not in served]
    if not replace:
        wanted = [group for group in wanted if not any(map(_exists, group[1]))]
    for name in (name for _, packages in wanted for name in packages):
        if name in sys.modules:
            raise InvalidArgument(f"replace is True, but {name} is imported; call install earlier")
    for versions, packages in wanted:
        marked = {name: f"{version}+truetile" for name, version in versions.items()}
        _FINDER.distributions += [_Distribution(*each, packages) for each in marked.items()]
        served |= dict.fromkeys(packages, next(iter(marked.values())))
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    return [*served]


def _exists(name: str) -> bool:
    return name in sys.modules or find_spec(name) is not None


class _Distribution(metadata.Distribution):
    def __init__(self, name: str, version: str, packages: Sequence[str]) -> None:
        self._texts = {
            "METADATA": f"Name: {name}\nVersion: {version}\n",
            "top_level.txt": "\n".join(packages),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path


class _Finder(metadata.DistributionFinder, Loader):
    def __init__(self) -> None:
        self.versions: dict[str, str] = {}  # of each package that is served
        self.distributions: list[_Distribution] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        served = name in _MODULES and name.partition(".")[0] in self.versions
        return ModuleSpec(name, self, origin="truetile", is_package=True) if served else None

    def exec_module(self, module: ModuleType) -> None:
        names = {"__version__": self.versions[module.__name__.partition(".")[0]]}
        for source in (import_module(f"{__package__}.{x}") for x in _MODULES[module.__name__]):
            names |= {name: getattr(source, name) for name in source.__all__}
        vars(module).update(names)

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        name = getattr(context, "name", None)
        for distribution in self.distributions:
            if name is None or name.lower().replace("_", "-") == distribution.metadata["Name"]:
                yield distribution


_FINDER = _Finder()
