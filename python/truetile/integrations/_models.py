"""Which versions of Transformers and which models can be served, and what their layers ask for."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import transformers
from packaging.version import Version
from transformers import PreTrainedModel

from truetile.errors import Unsupported
from truetile.integrations import OLDEST_TRANSFORMERS

NAME = "truetile"
POSITIONS = "truetile_position_ids"  # a keyword that reaches every attention layer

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
            for part in model.modules():  # a switch does not ask the model within
                if isinstance(part, transformers.PreTrainedModel):
                    _hand_down_positions(part)
        return chosen

    transformers.PreTrainedModel.get_correct_attn_implementation = checked


def _hand_down_positions(model: Any) -> None:
    """Some text models keep position_ids from their layers, which would then join documents."""
    config, forward = model.config, type(model).forward
    signature = inspect.getfullargspec(inspect.unwrap(forward))
    if not signature.varkw or not hasattr(config, "vocab_size"):
        return
    if config.sub_configs or config.is_encoder_decoder:
        return
    add = functools.partial(_add_positions, signature.args[1:])
    # A hook survives pickling, and serves a model whose forward Accelerate has replaced.
    if not hasattr(model, POSITIONS):
        setattr(model, POSITIONS, True)
        model.register_forward_pre_hook(add, with_kwargs=True)
    if hasattr(forward, POSITIONS):
        return

    # But a call of forward() itself skips hooks.
    @functools.wraps(forward)
    def with_positions(self: Any, *arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = add(self, arguments, keywords)
        return forward(self, *arguments, **keywords)

    setattr(with_positions, POSITIONS, True)
    type(model).forward = with_positions


def _add_positions(names: list[str], model: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    positions = (dict(zip(names, arguments, strict=False)) | keywords).get("position_ids")
    if positions is not None and model.config._attn_implementation == NAME:
        keywords = keywords | {POSITIONS: positions}
    return arguments, keywords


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


# What a layer's module says about the attention that it asks for.

HALVES = (torch.bfloat16, torch.float16)
RECURRENT = ("conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent")


def is_causal_unmasked(module: Any, keyword: bool | None) -> bool:
    """Whether a layer that is given no mask is causal."""
    causal = getattr(module, "is_causal", False) if keyword is None else keyword
    return bool(causal) and not _eager_only(type(module).__module__)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _eager_only(source: str) -> bool:
    """Eager attention never reads `is_causal`, so models that know no other leave it wrong."""
    models: list[Any] = [
        found
        for found in getattr(sys.modules.get(source), "__dict__", {}).values()
        if isinstance(found, type) and issubclass(found, PreTrainedModel)
        if found.__module__ == source
    ]
    return bool(models) and not any(m._supports_sdpa or m._supports_flash_attn for m in models)


def may_cross(module: Any) -> bool:
    """Whether the keys of a layer that is not causal may belong to another sequence."""
    config = getattr(module, "config", None)
    flags = ("is_encoder_decoder", "is_decoder", "add_cross_attention")
    return "Cross" in type(module).__name__ or any(getattr(config, flag, False) for flag in flags)


def reads_text(module: Any) -> bool:
    """A model of text and images hands the text's keywords to its vision tower too."""
    return not hasattr(module, "config") or hasattr(module.config, "vocab_size")


def beside_recurrence(module: Any) -> bool:
    """Whether the model also mixes tokens by other means than attention."""
    config = getattr(module, "config", None)
    lists = [getattr(config, name, None) or () for name in ("layer_types", "layers_block_type")]
    return any(kind in RECURRENT for kinds in lists for kind in kinds)


def in_one_dtype(module: Any, q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    """Rotary embedding, or a norm kept in float32, widens q and k, and a cache then widens v."""
    dtype = v.dtype
    if torch.is_autocast_enabled(device := "cuda" if q.is_cuda else "cpu"):
        dtype = torch.get_autocast_dtype(device)
    elif dtype == torch.float32 and isinstance(module, torch.nn.Module):
        dtype = _dtype_of_weights(module)
    if q.dtype == k.dtype == v.dtype == dtype:
        return q, k, v
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _dtype_of_weights(module: Any) -> Any:
    for weight in module.parameters():
        if weight.ndim > 1 and weight.dtype in HALVES:
            return weight.dtype
    config: Any = getattr(module, "config", None)
    quantized = getattr(config, "_is_quantized", False)
    return config.dtype if quantized and config.dtype in HALVES else torch.float32
