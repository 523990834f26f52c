"""`--quantization truetile`: a checkpoint's experts on `moe`, and quantised layers on `scaled_mm`.

vLLM loads and shards the weights, as parameters with the names that its loaders look for.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

import truetile as tt
from truetile._block_scaled import unchecked
from truetile._formats import PACKING, block_rows
from truetile.integrations._engines import prove_kernels, tile_heights
from truetile.integrations.vllm import _shared
from truetile.integrations.vllm._layouts import Layout, maker_of, refusal
from truetile.nn._layer import weight_parts

FP8, FP8_INPUTS, FP8_BLOCK = "fp8_128x128", "fp8_1x128", [128, 128]
GPT_OSS = "gpt_oss_mxfp4"  # by which vLLM's loaders know that model's packing
_FP8_LAYOUT, _GPT_OSS_LAYOUT = Layout(FP8, scales="weight_scale_inv"), Layout("mxfp4")

_ACTIVATIONS = {"silu": "swiglu", "gelu_tanh": "geglu", "swigluoai": "gpt_oss"}
_OWN_ACTIVATION = ("swiglu_limit", "swiglu_alpha", "swiglu_beta", "apply_router_weight_on_input")


class Config(fp8.Fp8Config):  # type: ignore[misc]
    """Without a layout or a maker, the checkpoint is not quantised."""

    layout: Layout | None = None
    maker: Any = None
    kv_cache_scheme: dict[str, Any] | None = None  # by which vLLM chooses an FP8 cache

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
        if not served and maker_of(hf_quant_cfg) is None:
            raise refusal(f"the quantization_config {hf_quant_cfg}")
        return user_quant

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        is_fp8 = config["quant_method"] == "fp8"
        made = super().from_config(config) if is_fp8 else cls()
        made.maker = maker_of(config)
        if made.maker is None:
            made.layout = _FP8_LAYOUT if is_fp8 else _GPT_OSS_LAYOUT
        else:
            made.kv_cache_scheme = getattr(made.maker.names, "kv_cache_scheme", None)
        return made

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        if self.maker:
            self.maker.names.apply_vllm_mapper(hf_to_vllm_mapper)

    def get_linear_format(self, prefix: str) -> Any:
        if self.maker:
            return self._informed_maker().names.get_linear_format(prefix)
        return super().get_linear_format(prefix)

    def _informed_maker(self) -> Any:
        self.maker.names.packed_modules_mapping = self.packed_modules_mapping  # which models set
        return self.maker

    def get_name(self) -> str:
        return GPT_OSS if self.layout is _GPT_OSS_LAYOUT else "truetile"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return _shared.DTYPES

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if self.maker and isinstance(layer, Attention | MLAAttention):
            return self.maker.names.get_quant_method(layer, prefix)  # for the scales of its cache
        if isinstance(layer, Attention):
            return fp8.Fp8KVCacheMethod(self) if self.layout is _FP8_LAYOUT else None
        if isinstance(layer, RoutedExperts):
            return Experts(layer, self._layout_of(layer, prefix), self.proven)
        if isinstance(layer, linear.LinearBase):
            layout = self._layout_of(layer, prefix)
            if layout is None or layout is _GPT_OSS_LAYOUT:
                return linear.UnquantizedLinearMethod()
            return Linear(layout, self.proven)
        is_head = isinstance(layer, ParallelLMHead) and prefix.endswith("lm_head")
        if self.maker and is_head and self._layout_of(layer, prefix):
            raise tt.Unsupported(
                f"the checkpoint quantises {prefix}; --quantization truetile takes a 16-bit head"
            )
        return None

    def _layout_of(self, layer: Any, prefix: str) -> Any:
        if self.maker:
            return self._informed_maker().layout_of(layer, prefix)
        skipped = fp8.is_layer_skipped(
            prefix,
            self.ignored_layers,
            self.packed_modules_mapping,
            match_mode=self.ignored_layers_match_mode,
        )
        return None if skipped else self.layout


@torch.library.custom_op("truetile_vllm::linear", mutates_args=())  # type: ignore[untyped-decorator]
def _linear(
    x: Tensor, pieces: list[Tensor], widths: list[int], format: str, bias: Tensor | None
) -> Tensor:
    """Opaque to vLLM's compiler, which would drop the settings."""
    out = x.new_empty(len(x), sum(widths))
    with _shared.settings():
        for operands in _products(x, pieces, widths, format, bias, out):
            tt.scaled_mm(**operands)
    return out


_linear.register_fake(lambda x, pieces, widths, *_: x.new_empty(x.shape[0], sum(widths)))


def _products(
    x: Tensor, pieces: list[Tensor], widths: list[int], format: str, bias: Any, out: Tensor
) -> Iterator[dict[str, Any]]:
    """`pieces` has the codes, scales and any global scale of each width of rows in turn."""
    if format == FP8:
        a = tt.quantize(x, FP8_INPUTS)
    else:
        a = x.bfloat16() if x.dtype == torch.float32 else x
    if len(widths) == 1:  # as is usual, and splitting costs microseconds
        yield {"a": a, "b": _weight(format, *pieces), "bias": bias, "out": out}
        return
    biases = [None] * len(widths) if bias is None else bias.split(widths)
    for index, columns in enumerate(out.split(widths, 1)):
        b = _weight(format, *pieces[3 * index : 3 * index + 3])
        yield {"a": a, "b": b, "bias": biases[index], "out": columns}


def _weight(
    format: str, codes: Tensor, scales: Tensor, global_scale: Tensor | None = None
) -> tt.BlockScaled:
    return unchecked(weight_parts(codes, scales, global_scale, format), True)


def _dtypes(format: str) -> tuple[torch.dtype, torch.dtype]:
    """Of the codes and scales in a checkpoint, since vLLM's loaders would convert others."""
    e4m3 = torch.float8_e4m3fn
    scales = {FP8: torch.float32, "nvfp4": e4m3}.get(format, torch.uint8)
    return torch.uint8 if PACKING[format][0] == 2 else e4m3, scales


def _prepared(format: str, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    if format == FP8:
        return codes, scales
    parts = _weight(format, codes.view(torch.uint8), scales.view(torch.uint8)).prepare()._parts
    return parts.data, parts.scales


def _require_whole_blocks(name: str, depth: int) -> None:
    if depth % 32:
        raise tt.Unsupported(
            f"{name} has {depth} inputs on this rank; truetile takes NVFP4 and MX weights with a "
            "multiple of 32"
        )


@linear.register_weight_loader_v2_supported_method
class Linear(linear.LinearMethodBase):  # type: ignore[misc]
    def __init__(self, layout: Layout, proven: set[tuple[Any, ...]]) -> None:
        self.layout, self.format, self.proven = layout, layout.format, proven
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
        layer.input_size_per_partition, self.widths = depth, [*widths]
        if self.format != FP8:
            return self._create_narrow_blocks(layer, depth, loader)
        layer.weight_block_size = FP8_BLOCK
        fp8_utils.validate_fp8_block_shape(layer, input_size, output_size, depth, widths, FP8_BLOCK)
        layer.weight = fp8_utils.create_fp8_weight_parameter(sum(widths), depth, loader)
        layer.weight_scale_inv = fp8_utils.create_fp8_scale_parameter(
            parameter.BlockQuantScaleParameter, widths, depth, FP8_BLOCK, loader
        )

    def _create_narrow_blocks(self, layer: Any, depth: int, loader: Any) -> None:
        _require_whole_blocks(layer.prefix, depth)
        names, axes = (self.layout.codes, self.layout.scales), {"output_dim": 0, "input_dim": 1}
        for name, each, dtype in zip(
            names, PACKING[self.format], _dtypes(self.format), strict=True
        ):
            data = torch.zeros(sum(self.widths), depth // each, dtype=dtype)
            made = parameter.ModelWeightParameter(data=data, weight_loader=loader, **axes)
            layer.register_parameter(name, made)
        for name in filter(None, (self.layout.global_scale, self.layout.input_scale)):
            data = torch.full((len(self.widths),), torch.nan, dtype=torch.float32)
            made = parameter.PerTensorScaleParameter(data=data, weight_loader=loader)
            layer.register_parameter(name, made)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._divide(layer)
        pieces, bias = [getattr(layer, name) for name in self.names], getattr(layer, "bias", None)
        kind = (self.format, *self.widths, *((x.shape, x.dtype) for x in pieces), bias is None)
        if kind not in self.proven:
            self.proven.add(kind)
            x, out = (
                pieces[0].new_zeros(self.most_tokens, width, dtype=self.dtype)
                for width in (layer.input_size_per_partition, sum(self.widths))
            )
            with _shared.settings():
                prove_kernels(
                    (tt.scaled_mm, operands)
                    for n in tile_heights(len(x))
                    for operands in _products(
                        x[:n], pieces, self.widths, self.format, bias, out[:n]
                    )
                )

    def _divide(self, layer: Any) -> None:
        """A product has one global scale, so a fused layer has a piece for each that differs."""
        names = [self.layout.codes, self.layout.scales]
        codes, scales = (getattr(layer, name).data for name in names)
        if self.layout.global_scale is None:
            self.widths, pieces = [len(codes)], [*_prepared(self.format, codes, scales)]
        else:
            names.append(self.layout.global_scale)
            values, runs = self.layout.multipliers(layer).unique_consecutive(return_counts=True)
            self.widths = [int(run.sum()) for run in torch.tensor(self.widths).split(runs.tolist())]
            parts = zip(codes.split(self.widths), scales.split(self.widths), values, strict=True)
            pieces = [x for c, s, v in parts for x in (*_prepared(self.format, c, s), v.clone())]
        self.names = [*names, *(f"piece{n}_{x}" for n in range(1, len(self.widths)) for x in names)]
        for name, piece in zip(self.names, pieces, strict=True):  # plain, for the compiler
            replace_parameter(layer, name, piece)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        pieces = [getattr(layer, name) for name in self.names]
        out = _linear(x.reshape(-1, x.shape[-1]), pieces, self.widths, self.format, bias)
        return out.view(*x.shape[:-1], out.shape[-1])


class Experts(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, layer: Any, layout: Layout | None, proven: set[tuple[Any, ...]]) -> None:
        super().__init__(layer.moe_config)
        self.layout, self.proven = layout, proven
        self.weight_dtype = GPT_OSS if layout is _GPT_OSS_LAYOUT else ""
        self.is_makers = layout not in (None, _FP8_LAYOUT) and layout is not _GPT_OSS_LAYOUT
        self.most_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        lacking = [name for name in _OWN_ACTIVATION if getattr(layer, name) not in (None, False)]
        if layer.activation.value not in _ACTIVATIONS:
            lacking.append(f"the activation {layer.activation.value}")
        if self.moe.moe_parallel_config.use_all2all_kernels:
            lacking.append("all-to-all dispatch")
        # vLLM loads a gate apart from its up projection, and `_join_scales` needs a plain product.
        if self.is_makers and (self.moe.has_bias or layer.activation.value == "swigluoai"):
            lacking.append("biases or gpt-oss's activation in this layout of weights")
        if lacking:
            raise tt.Unsupported(
                f"{layer.layer_name} needs {' and '.join(lacking)}, which truetile's experts lack; "
                "leave out --quantization truetile"
            )
        self.activation = _ACTIVATIONS[layer.activation.value]

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *others: Any
    ) -> tuple[int, int]:
        unit = 32 if self.layout is _GPT_OSS_LAYOUT else 1  # ranks share out whole blocks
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
        def add(name: str, dtype: torch.dtype, *shape: int, **more: str) -> Any:
            made = torch.nn.Parameter(torch.zeros(num_experts, *shape, dtype=dtype), False)
            layer.register_parameter(name, made)
            set_weight_attrs(made, attributes | more)
            return made

        inner, layout = intermediate_size_per_partition, self.layout
        if layout is _FP8_LAYOUT:
            fp8.validate_fp8_block_shape_moe(inner, FP8_BLOCK)
            layer.weight_block_size = FP8_BLOCK
        for name, rows, depth in (("w13", 2 * inner, hidden_size), ("w2", hidden_size, inner)):
            if self.is_makers:
                _require_whole_blocks(layer.layer_name, depth)
            if layout is None:
                add(f"{name}_weight", params_dtype, rows, depth)
            else:
                (per_byte, block), dtypes = PACKING[layout.format], _dtypes(layout.format)
                blocks = -(-rows // block_rows(layout.format)), -(-depth // block)
                add(f"{name}_{layout.codes}", dtypes[0], rows, depth // per_byte)
                add(f"{name}_{layout.scales}", dtypes[1], *blocks, quant_method="block")
                parts = (2,) if name == "w13" else ()
                for key in filter(None, (layout.global_scale, layout.input_scale)):
                    scale = add(f"{name}_{key}", torch.float32, *parts, quant_method="tensor")
                    scale.fill_(torch.nan)
            if self.moe.has_bias:
                add(f"{name}_bias", params_dtype, rows)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if layout := self.layout:
            for name in ("w13", "w2"):
                keys = f"{name}_{layout.codes}", f"{name}_{layout.scales}"
                parts = _prepared(layout.format, *(getattr(layer, key).data for key in keys))
                for key, part in zip(keys, parts, strict=True):
                    replace_parameter(layer, key, part)
            if layout.global_scale:
                self._join_scales(layer, layout)
        up, down = (
            getattr(layer, f"{x}_{layout.codes if layout else 'weight'}") for x in ("w13", "w2")
        )
        if (kind := (layout, up.shape, up.dtype, down.dtype)) not in self.proven:
            self.proven.add(kind)
            x = up.new_zeros(1, layer.hidden_size, dtype=layer.params_dtype)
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

    @staticmethod
    def _join_scales(layer: Any, layout: Layout) -> None:
        """`moe` gives an up projection its gate's scale. The result is linear in the up projection,
        so the down projection's scale makes up the difference."""
        gate, up = layout.multipliers(layer, "w13_").unbind(1)
        down = layout.multipliers(layer, "w2_") * torch.where(gate == up, 1, up / gate)
        replace_parameter(layer, f"w13_{layout.global_scale}", gate.contiguous())
        replace_parameter(layer, f"w2_{layout.global_scale}", down)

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
            "activation_format": FP8_INPUTS if self.layout is _FP8_LAYOUT else None,
        }

    def _projection(self, layer: Any, name: str) -> Any:
        if (layout := self.layout) is None:
            return getattr(layer, f"{name}_weight")
        keys = filter(None, (layout.codes, layout.scales, layout.global_scale))
        return _weight(layout.format, *(getattr(layer, f"{name}_{key}") for key in keys))
