"""The names that the docs promise, and the order of the package's imports."""

import ast
import graphlib
import importlib
import inspect
import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PACKAGE = ROOT / "python/truetile"


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports_of(path, modules):
    """Those inside functions too. `from package import module` counts as the module."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in named)


def test_no_import_cycle():
    paths = {module_of(path): path for path in PACKAGE.rglob("*.py")}
    modules = {*paths, "truetile._core"}
    graph = {name: modules & {*imports_of(path, modules)} for name, path in paths.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert (
        order.index("truetile._core") < order.index("truetile._ops.mla") < order.index("truetile")
    )


def released(language):
    return (HERE / f"released_{language}_names.txt").read_text().splitlines()


def resolve(name):
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for attribute in filter(None, path.split(".")):
        found = getattr(found, attribute)
    return found


@pytest.mark.parametrize("line", released("python"), ids=lambda line: line.partition("(")[0])
def test_released_python_names_keep_their_parameters(line):
    """A function may gain keywords."""
    name, _, parameters = line.partition("(")
    if "transformers" in name:
        pytest.importorskip("transformers")
    found = resolve(name)
    if parameters:
        now = inspect.signature(found).parameters.values()
        bare = [str(each.replace(annotation=each.empty)) for each in now]
        positional, _, keywords = parameters.removesuffix(")").partition("*; ")
        assert "".join(f"{each}; " for each in bare).startswith(positional)
        assert set(filter(None, keywords.split("; "))) <= set(bare)
    assert found is not None


def test_released_cpp_names_are_declared():
    headers = "".join(path.read_text() for path in (ROOT / "include/truetile").glob("*.hpp"))
    declared = set(re.findall(r"\w+", re.sub(r"//.*", "", headers)))
    assert set(" ".join(released("cpp")).split()) - declared == set()
