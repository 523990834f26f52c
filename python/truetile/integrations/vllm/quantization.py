"""`--quantization truetile`: a checkpoint's experts on `moe`, and its FP8 layers on `scaled_mm`.

vLLM loads and shards the weights, as parameters with the names that its loaders look for.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.parameter import BlockQuantScaleParameter
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

import truetile as tt
from truetile import _prepare
from truetile._block_scaled import unchecked
from truetile._formats import PACKING, block_rows
from truetile.integrations._engines import prove_kernels, tile_heights
from truetile.integrations.vllm import _shared
from truetile.nn._layer import weight_parts

FP8, FP8_INPUTS, FP8_BLOCK = "fp8_128x128", "fp8_1x128", [128, 128]
GPT_OSS = "gpt_oss_mxfp4"  # by which vLLM's loaders know that model's packing

_ACTIVATIONS = {"silu": "swiglu", "gelu_tanh": "geglu", "swigluoai": "gpt_oss"}
_OWN_ACTIVATION = ("swiglu_limit", "swiglu_alpha", "swiglu_beta", "apply_router_weight_on_input")


class Config(fp8.Fp8Config):  # type: ignore[misc]
    """Without a format, the checkpoint is not quantised."""

    format: str | None = None

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.proven: set[tuple[Any, ...]] = set()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != "truetile":
            return None
        method = hf_quant_cfg["quant_method"]
        if method == "fp8":
            stored = hf_quant_cfg.get("store_dtype") or hf_quant_cfg.get("expert_dtype")
            served = hf_quant_cfg.get("weight_block_size") == FP8_BLOCK and stored in (None, "fp8")
        else:
            served = method in ("mxfp4", GPT_OSS) and hf_config.model_type == "gpt_oss"
        if not served:
            raise tt.Unsupported(
                f"the checkpoint's quantization_config is {hf_quant_cfg}; --quantization truetile "
                "takes FP8 in blocks of 128 by 128, gpt-oss's MXFP4, or no quantisation"
            )
        return user_quant

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        is_fp8 = config["quant_method"] == "fp8"
        made = super().from_config(config) if is_fp8 else cls()
        made.format = FP8 if is_fp8 else "mxfp4"
        return made

    def get_name(self) -> str:
        return GPT_OSS if self.format == "mxfp4" else "truetile"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return _shared.DTYPES

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, Attention):
            return fp8.Fp8KVCacheMethod(self) if self.format == FP8 else None
        if not isinstance(layer, linear.LinearBase | RoutedExperts):
            return None
        skipped = fp8.is_layer_skipped(
            prefix,
            self.ignored_layers,
            self.packed_modules_mapping,
            match_mode=self.ignored_layers_match_mode,
        )
        format = None if skipped else self.format
        if isinstance(layer, RoutedExperts):
            return Experts(layer, format, self.proven)
        return Linear(self.proven) if format == FP8 else linear.UnquantizedLinearMethod()


@torch.library.custom_op("truetile_vllm::linear", mutates_args=())  # type: ignore[untyped-decorator]
def _linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Opaque to vLLM's compiler, which would drop the settings."""
    with _shared.settings():
        product: Tensor = tt.scaled_mm(**_operands(x, codes, scales, bias))
    return product


_linear.register_fake(lambda x, codes, scales, bias: x.new_empty(x.shape[0], codes.shape[0]))


def _operands(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> dict[str, Any]:
    a, b = tt.quantize(x, FP8_INPUTS), _weight(codes, scales, FP8)
    return {"a": a, "b": b, "bias": bias, "out_dtype": x.dtype}


def _weight(codes: Tensor, scales: Tensor, format: str) -> tt.BlockScaled:
    return unchecked(weight_parts(codes, scales, None, format), True)


@linear.register_weight_loader_v2_supported_method
class Linear(linear.LinearMethodBase):  # type: ignore[misc]
    def __init__(self, proven: set[tuple[Any, ...]]) -> None:
        self.proven = proven
        self.most_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        depth, widths = input_size_per_partition, output_partition_sizes
        loader, self.dtype = attributes["weight_loader"], params_dtype
        layer.input_size_per_partition, layer.weight_block_size = depth, FP8_BLOCK
        fp8_utils.validate_fp8_block_shape(layer, input_size, output_size, depth, widths, FP8_BLOCK)
        layer.weight = fp8_utils.create_fp8_weight_parameter(sum(widths), depth, loader)
        layer.weight_scale_inv = fp8_utils.create_fp8_scale_parameter(
            BlockQuantScaleParameter, widths, depth, FP8_BLOCK, loader
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("weight", "weight_scale_inv"):  # as plain parameters, for the compiler
            replace_parameter(layer, name, getattr(layer, name).data)
        parts = layer.weight, layer.weight_scale_inv, getattr(layer, "bias", None)
        if (kind := (layer.weight.shape, parts[2] is None)) not in self.proven:
            self.proven.add(kind)
            x = layer.weight.new_zeros(self.most_tokens, layer.weight.shape[1], dtype=self.dtype)
            with _shared.settings():
                prove_kernels(
                    (tt.scaled_mm, _operands(x[:rows], *parts)) for rows in tile_heights(len(x))
                )

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = _linear(x.reshape(-1, x.shape[-1]), layer.weight, layer.weight_scale_inv, bias)
        return out.view(*x.shape[:-1], out.shape[-1])


class Experts(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, layer: Any, format: str | None, proven: set[tuple[Any, ...]]) -> None:
        super().__init__(layer.moe_config)
        self.format, self.proven = format, proven
        self.weight_dtype = GPT_OSS if format == "mxfp4" else ""
        self.scale_suffix = "weight_scale_inv" if format == FP8 else "weight_scale"
        self.most_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        lacking = [name for name in _OWN_ACTIVATION if getattr(layer, name) not in (None, False)]
        if layer.activation.value not in _ACTIVATIONS:
            lacking.append(f"the activation {layer.activation.value}")
        if self.moe.moe_parallel_config.use_all2all_kernels:
            lacking.append("all-to-all dispatch")
        if lacking:
            raise tt.Unsupported(
                f"{layer.layer_name} needs {' and '.join(lacking)}, which truetile's experts lack; "
                "leave out --quantization truetile"
            )
        self.activation = _ACTIVATIONS[layer.activation.value]

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *others: Any
    ) -> tuple[int, int]:
        unit = 32 if self.format == "mxfp4" else 1  # ranks share out whole blocks
        return hidden_size, -(-intermediate_size_per_partition // unit) * unit

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        def add(name: str, dtype: torch.dtype, *shape: int, **more: str) -> None:
            parameter = torch.nn.Parameter(torch.zeros(num_experts, *shape, dtype=dtype), False)
            layer.register_parameter(name, parameter)
            set_weight_attrs(parameter, attributes | more)

        inner = intermediate_size_per_partition
        if self.format == FP8:
            fp8.validate_fp8_block_shape_moe(inner, FP8_BLOCK)
            layer.weight_block_size = FP8_BLOCK
        dtypes = (torch.float8_e4m3fn, torch.float32) if self.format == FP8 else (torch.uint8,) * 2
        for name, rows, depth in (("w13", 2 * inner, hidden_size), ("w2", hidden_size, inner)):
            if self.format is None:
                add(f"{name}_weight", params_dtype, rows, depth)
            else:
                per_byte, block = PACKING[self.format]
                blocks = -(-rows // block_rows(self.format)), -(-depth // block)
                add(f"{name}_weight", dtypes[0], rows, depth // per_byte)
                add(f"{name}_{self.scale_suffix}", dtypes[1], *blocks, quant_method="block")
            if self.moe.has_bias:
                add(f"{name}_bias", params_dtype, rows)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def process_weights_after_loading(self, layer: Any) -> None:
        device = layer.w2_weight.device
        for name in ("w13", "w2") if self.format and _prepare.helps_on(device) else ():
            if (weight := self._projection(layer, name).prepare()).prepared:
                replace_parameter(layer, f"{name}_weight", weight._parts.data)
                replace_parameter(layer, f"{name}_{self.scale_suffix}", weight._parts.scales)
        if (kind := (layer.w13_weight.shape, layer.w2_weight.dtype)) not in self.proven:
            self.proven.add(kind)
            x = torch.zeros(1, layer.hidden_size, dtype=layer.params_dtype, device=device)
            ids = x.new_full((self.most_tokens, layer.top_k), -1, dtype=torch.int32)
            x, weights, fixed = x.repeat(len(ids), 1), ids.float(), self._operands(layer)
            with _shared.settings():
                prove_kernels(
                    (
                        tt.moe,
                        fixed | {"x": x[:n], "expert_ids": ids[:n], "expert_weights": weights[:n]},
                    )
                    for n in tile_heights(len(ids))
                )

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **unused: Any
    ) -> Tensor:
        if layer.expert_map is not None:  # which gives -1 for the experts of other ranks
            topk_ids = layer.expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        with _shared.settings():
            return tt.moe(
                x, expert_ids=topk_ids, expert_weights=topk_weights, **self._operands(layer)
            )

    def _operands(self, layer: Any) -> dict[str, Any]:
        return {
            "up": self._projection(layer, "w13"),
            "down": self._projection(layer, "w2"),
            "up_bias": getattr(layer, "w13_bias", None),
            "down_bias": getattr(layer, "w2_bias", None),
            "activation": self.activation,
            "activation_format": FP8_INPUTS if self.format == FP8 else None,
        }

    def _projection(self, layer: Any, name: str) -> Any:
        held = getattr(layer, f"{name}_weight")
        if self.format is None:
            return held
        return _weight(held, getattr(layer, f"{name}_{self.scale_suffix}"), self.format)
