"""The back end for Transformers' experts, and what its expert modules hold."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, activations
from transformers.integrations import moe as their_moe

import truetile as tt
from truetile.integrations._models import NAME
from truetile.nn._grouped_linear import GroupedLinear

_ACTIVATIONS = {
    torch.nn.SiLU: "swiglu",
    activations.SiLUActivation: "swiglu",
    activations.GELUTanh: "geglu",
    activations.NewGELUActivation: "geglu",
}


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """An entry of Transformers' ExpertsInterface."""
    names = projections_of(module)
    up, down = (weight_of(module, name) for name in names)
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    ids = top_k_index
    if getattr(module, "_is_expert_parallel", True):  # which gives other ranks' experts this id
        ids = ids.masked_fill(ids == up.shape[0], -1)
    tensors = hidden_states, top_k_weights, up, down, *biases
    trains = torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in tensors
    )
    activation = _activation_of(module)
    if trains or activation is None:
        return _in_steps(module, hidden_states, ids, top_k_weights, biases)
    x = hidden_states
    if x.is_cuda and x.dtype == torch.float32 and isinstance(up, tt.BlockScaled):
        x = x.bfloat16()  # as in truetile.nn.Linear
    return tt.moe(
        x,
        up,
        down,
        ids,
        top_k_weights,
        up_bias=biases[0],
        down_bias=biases[1],
        activation=activation,
        activation_format=getattr(getattr(module, names[0]), "activation_format", None),
    ).to(hidden_states.dtype)


def is_experts(module: Any) -> bool:
    """Whether Transformers' `use_experts_implementation` made it."""
    return all(hasattr(module, name) for name in ("is_transposed", "has_gate", "_apply_gate"))


def projections_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def weight_of(module: Any, name: str) -> Any:
    """As (E, N, K)."""
    held = getattr(module, name)
    if isinstance(held, GroupedLinear):
        return held.settled_weight()
    return held.mT if module.is_transposed else held


def hold(module: Any, name: str, layer: GroupedLinear, dtype: torch.dtype) -> None:
    """Puts the layer in the place of a projection, which only this back end can then serve."""
    layer.like_inputs = layer.like_inputs.to(dtype)
    delattr(module, name)
    module.add_module(name, layer)
    module.config._experts_implementation = NAME


def _activation_of(module: Any) -> str | None:
    """That of tt.moe, if the module computes nothing else."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return None
    if type(module)._apply_gate is their_moe._default_apply_gate:
        return _ACTIVATIONS.get(type(module.act_fn))
    is_gpt_oss = type(module).__name__ == "GptOssExperts"
    return "gpt_oss" if is_gpt_oss and (module.alpha, module.limit) == (1.702, 7) else None


def _in_steps(module: Any, x: Tensor, ids: Tensor, weights: Tensor, biases: list[Any]) -> Tensor:
    """Two grouped products around the module's own activation. It has every gradient."""
    names = projections_of(module)
    count = weight_of(module, names[0]).shape[0]
    experts, order = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(count + 1, device=x.device).to(experts))
    bias_rows = experts.clamp(0, count - 1)

    def project(rows: Tensor, index: int) -> Tensor:
        held, bias = getattr(module, names[index]), biases[index]
        if not isinstance(held, GroupedLinear):
            return tt.grouped_mm(rows, weight_of(module, names[index]), offsets, bias=bias)
        return held(rows, offsets) if bias is None else held(rows, offsets) + bias[bias_rows]

    hidden = project(x[order // ids.shape[1]], 0)
    results = project(module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden), 1)
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results, bias_rows)
    terms = results[order.argsort()].unflatten(0, ids.shape).float() * weights[..., None]
    terms = terms.masked_fill(((ids < -1) | (ids >= count))[..., None], torch.nan)
    return terms.masked_fill((ids == -1)[..., None], 0).sum(1).to(x.dtype)


def _register() -> None:
    """Transformers 5.4 checks the name against a fixed list, and not against its registry."""
    their_moe.ExpertsInterface.register(NAME, experts_forward)
    choose = PreTrainedModel.get_correct_experts_implementation

    @functools.wraps(choose)
    def accepting(model: Any, requested_experts: str | None) -> Any:
        return NAME if requested_experts == NAME else choose(model, requested_experts)

    PreTrainedModel.get_correct_experts_implementation = accepting


_register()
