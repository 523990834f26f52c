"""Which layers a checkpoint of ModelOpt or compressed-tensors quantises, and under which keys.

vLLM's own configurations match the layers' names, since they know how it fuses and renames them.
"""

from typing import Any, NamedTuple

from vllm.model_executor.layers.fused_moe import RoutedExperts

import truetile as tt
from truetile._formats import PACKING


class Layout(NamedTuple):
    format: str
    codes: str = "weight"
    scales: str = "weight_scale"
    global_scale: str | None = None
    input_scale: str | None = None  # which is loaded, and not used

    def multipliers(self, layer: Any, prefix: str = "") -> Any:
        """compressed-tensors stores the numbers that it divides by."""
        stored = getattr(layer, f"{prefix}{self.global_scale}").data
        if stored.isnan().any():
            raise tt.InvalidArgument(f"the checkpoint lacks a {self.global_scale} that NVFP4 needs")
        return 1 / stored if self.global_scale == "weight_global_scale" else stored


def refusal(cause: str) -> tt.Unsupported:
    return tt.Unsupported(
        f"the checkpoint has {cause}; --quantization truetile takes FP8 in blocks of 128 by 128, "
        "gpt-oss's MXFP4, the NVFP4, MXFP4 and MXFP8 of ModelOpt and compressed-tensors, or no "
        "quantisation"
    )


_MODELOPT = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4"),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), "mxfp4"),
    "MXFP8": "mxfp8",
}
_COMPRESSED = {
    "nvfp4-pack-quantized": Layout(
        "nvfp4", "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"
    ),
    "mxfp4-pack-quantized": Layout("mxfp4", "weight_packed"),
    "mxfp8-quantized": Layout("mxfp8"),
}


class ModelOpt:
    def __init__(self, config: dict[str, Any]) -> None:
        from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config

        config = config.get("quantization", config)  # as in hf_quant_config.json
        algorithm = str(config.get("quant_algo")).upper()
        if (format := _MODELOPT.get(algorithm)) is None:
            raise refusal(f"ModelOpt's {algorithm}")
        if config.get("group_size") not in (None, PACKING[format][1]):
            raise refusal(f"{algorithm} in blocks of {config['group_size']}")
        for name in ("pre_quant_scale", "weight_scale_encoding"):
            if config.get(name):
                raise refusal(f"a {name}")
        global_scale = "weight_scale_2" if format == "nvfp4" else None
        self.layout = Layout(format, global_scale=global_scale, input_scale="input_scale")
        excluded = config.get("ignore", config.get("exclude_modules"))
        self.names = ModelOptNvFp4Config(exclude_modules=[*(excluded or ())])

    def layout_of(self, layer: Any, prefix: str) -> Layout | None:
        return None if self.names.is_layer_excluded(prefix) else self.layout


class CompressedTensors:
    def __init__(self, config: dict[str, Any]) -> None:
        from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

        if config.get("transform_config"):
            raise refusal("a transform_config")
        self.names = compressed_tensors.CompressedTensorsConfig.from_config(dict(config))
        for target, scheme in self.names.target_scheme_map.items():
            weights, stored = scheme["weights"], scheme["format"] or self.names.quant_format
            if stored not in _COMPRESSED:
                raise refusal(f"the format {stored} for {target}")
            if weights.group_size != PACKING[_COMPRESSED[stored].format][1]:
                raise refusal(f"{stored} in blocks of {weights.group_size}")

    def layout_of(self, layer: Any, prefix: str) -> Layout | None:
        names = [prefix]
        if isinstance(layer, RoutedExperts):
            self.names._add_fused_moe_to_target_scheme_map()
            parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            names = [f"{prefix}.0.{part}" for part in parts if part]
        schemes = (self.names.get_scheme_dict(layer, name) for name in names)
        layout, *others = {_COMPRESSED[each["format"]] if each else None for each in schemes}
        if others:
            raise tt.Unsupported(
                f"the checkpoint has several formats in {prefix}; truetile's experts take one"
            )
        return layout


def maker_of(config: dict[str, Any]) -> ModelOpt | CompressedTensors | None:
    if config["quant_method"].startswith("modelopt"):
        return ModelOpt(config)
    return CompressedTensors(config) if config["quant_method"] == "compressed-tensors" else None
