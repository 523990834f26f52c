"""The plug-in for SGLang: `--attention-backend truetile`."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from truetile.integrations._engines import is_known

SERIES = "1.0"

_DRAFT_FACTORY = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"


def register() -> None:
    """SGLang calls this in each of its processes."""
    if not is_known("sglang", SERIES):
        return
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    add_attention_backend_choices(["truetile"])
    register_attention_backend("truetile")(_backend)
    register_resolution_hook("handle_model_specific_adjustments")(_with_sinks)


def _with_sinks(server_args: Any, adjust: Callable[[Any], None]) -> None:
    """For gpt-oss, SGLang has a closed list of the back ends that have sinks and windows."""
    from sglang.srt.arg_groups import model_hook

    names = model_hook.attention_backends_of(model_hook.resolved_view(server_args))
    if (
        "truetile" not in names
        or model_hook.model_config_of(server_args).hf_config.model_type != "gpt_oss"
    ):
        return adjust(server_args)
    listed = ["triton" if name == "truetile" else name for name in names]
    with patch.object(model_hook, "attention_backends_of", return_value=listed):
        return adjust(server_args)


def _backend(runner: Any) -> Any:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from truetile.integrations.sglang.attention import Backend

    if runner.is_draft_worker:  # so an engine that does not ask for us has no hook
        HookRegistry.register(_DRAFT_FACTORY, _offer_drafts, HookType.BEFORE)
        HookRegistry.apply_hooks()
    return Backend(runner)


def _offer_drafts(
    factory: Any, phase: str, makers: dict[str, Any], *others: Any, **options: Any
) -> None:
    """SGLang takes a draft model's back ends from a table of its own, not from its registry."""
    from truetile.integrations.sglang.attention import Backend, Drafts

    runner, sizes = factory.draft_model_runner, (factory.topk, factory.speculative_num_steps)
    decodes = options.get("stamps_children")
    makers["truetile"] = lambda: (
        "truetile",
        Drafts(runner, *sizes) if decodes else Backend(runner),
    )
