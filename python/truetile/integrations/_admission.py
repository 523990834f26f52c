"""Refuses the versions of Transformers, and the models, that cannot be served."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import transformers
from packaging.version import Version

from truetile.errors import Unsupported
from truetile.integrations import OLDEST_TRANSFORMERS

NAME = "truetile"

if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
    raise Unsupported(
        f"Transformers is {transformers.__version__}; {OLDEST_TRANSFORMERS} and later are "
        f"accepted. Run: pip install 'transformers>={OLDEST_TRANSFORMERS}'"
    )


def check_models_at_load() -> None:
    """Transformers checks a model against its own implementations here, and offers no hook."""
    choose = transformers.PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def checked(model: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = choose(model, *arguments, **keywords)
        if chosen == NAME:
            for table in _layer_tables(type(model)):
                table.setdefault(NAME, functools.partial(_refuse_layer, table["eager"]))
        return chosen

    transformers.PreTrainedModel.get_correct_attn_implementation = checked


def _layer_tables(model_class: type) -> Iterator[dict[str, Any]]:
    """Some models look up a class of layer by the implementation's name, in a table of their own.

    The refusal goes into the table, since other parts of the model may never look there.
    """
    for base in model_class.__mro__:
        for name, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            if name.endswith("_CLASSES") and isinstance(table, dict) and "eager" in table:
                yield table


def _refuse_layer(layer: type, *_: Any, **__: Any) -> NoReturn:
    raise Unsupported(
        f"{layer.__name__} has attention code of its own; layers that call Transformers' "
        'AttentionInterface are accepted. Use attn_implementation="eager" for this model, or for '
        "this part of it"
    )
