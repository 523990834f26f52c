from __future__ import annotations

import copy
import json
import math
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from truetile import _prepare
from truetile._block_scaled import BlockScaled, require_block_scaled
from truetile._dispatch import backend_of
from truetile._formats import OWN_DTYPES, PACKING, Parts, has_float_scales
from truetile._state_dict import stored_shape
from truetile._values import to_flag, to_scalar
from truetile.errors import InvalidArgument, Unsupported

STORED = "quantized."  # the prefix of the weight's stored form in a layer's state dict
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# These are integers or empty, so that a change of the model's dtype rounds none of them.
# Those that may be None come last, or torch.export miscounts the others.
_BUFFERS = ("codes", "scale_codes", "like_inputs", "global_scale_bits", "input_scale_bits")
_SETTLING = threading.Lock()  # a layer's first calls may come from several threads


def depth_unit(format: str, activation_format: str | None) -> int:
    """Of which scaled_mm needs K to be a multiple."""
    return 16 * max(PACKING[format][0], PACKING[activation_format or format][0])


def check_formats(format: object, activation_format: object) -> None:
    if not isinstance(format, str) or format not in PACKING:
        raise InvalidArgument(f"format is {format!r}; {', '.join(PACKING)} are accepted")
    partners = [each for each in PACKING if OWN_DTYPES[each][1] == OWN_DTYPES[format][1]]
    if activation_format not in (None, *partners):
        raise InvalidArgument(
            f"activation_format is {activation_format!r}; with {format} weights, "
            f"{', '.join(partners)} and None are accepted"
        )


def stored_options(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Any]:
    """A layer's keywords. Its state dict holds all but the input's scale as JSON."""
    key = f"{prefix}{STORED}options"
    try:
        options = json.loads(bytes(tensors[key].tolist()))
        keywords = {name: options[name] for name in ("activation_format", "fast")}
        if options["calibrated"]:
            key = f"{prefix}{STORED}input_scale"
            keywords["input_scale"] = tensors[key]
        return keywords
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{key!r} is missing or damaged ({error!r})") from None


_NO_TENSOR = (
    "the weight of a truetile.nn.Linear is a BlockScaled, not a tensor; if a module uses its "
    "layer's weight directly, name that layer in the `skip` of quantize_"
)


class Weight(BlockScaled):
    """Model code and LoRA libraries ask a layer's weight for the dtype of the layer's inputs."""

    __slots__ = ("dtype",)
    dtype: torch.dtype
    requires_grad = False

    @property
    def data(self) -> Weight:
        """As in torch, the same values. Code that expects those must not get the bare codes."""
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {_NO_TENSOR}")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(_NO_TENSOR)

    __matmul__ = __torch_function__

    def __reduce__(self) -> tuple[Any, ...]:
        # torch cannot save the layer's bits and a float view of them.
        return BlockScaled, tuple(
            part.clone() if isinstance(part, Tensor) and part.dtype == torch.float32 else part
            for part in self._plain_parts()
        )


class Layer(torch.nn.Module):  # type: ignore[misc]
    """Holds a block-scaled weight: its layout on each device, and its stored form."""

    _AXES: ClassVar[tuple[str, ...]]
    # The device for which the weight's layout was chosen. It is chosen once on each, since CUDA
    # graphs hold its address.
    _settled_on: torch.device | None = None

    def __init__(
        self,
        weight: BlockScaled,
        bias: Tensor | None = None,
        *,
        activation_format: str | None = None,
        fast: bool = False,
        input_scale: float | Tensor | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        require_block_scaled("weight", weight)
        self.activation_format, self.fast = activation_format, to_flag("fast", fast)
        for name in _BUFFERS:
            self.register_buffer(name, None)
        self._hold(weight)
        if input_scale is not None:
            self._calibrate(input_scale)
        if bias is not None:
            self._check_bias(bias)
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias, bias.requires_grad)
        self.register_parameter("bias", bias)
        self.like_inputs = self.codes.new_empty(0, dtype=getattr(bias, "dtype", torch.bfloat16))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """None of its own is saved. Accelerate fails on an absent one that is not persistent."""
        super().register_buffer(name, tensor, tensor is None if name in _BUFFERS else persistent)

    def _hold(self, weight: BlockScaled) -> None:
        check_formats(weight.format, self.activation_format)
        unit = depth_unit(weight.format, self.activation_format)
        if (
            not weight._library.is_torch
            or len(weight.shape) != len(self._AXES)
            or weight.shape[-1] % unit
        ):
            raise InvalidArgument(
                f"weight is {weight!r}; torch tensors of shape ({', '.join(self._AXES)}) are "
                f"accepted, where K is a multiple of {unit}"
            )
        self.format, scale = weight.format, weight.global_scale
        self.out_features, self.in_features = weight.shape[-2:]
        # Copies, since loading into the layer would change all that share these.
        self.codes, self.scale_codes = _buffers_of(weight, own=True)
        self.global_scale_bits = None if scale is None else scale.detach().clone().view(torch.int32)
        self._settled_on = None
        self._settle()

    def _settle(self) -> None:
        """Gives the weight the layout that suits its device, if it is new there."""
        if backend_of("weight", self.codes).is_traced:
            return
        with _SETTLING:
            device = self.codes.device
            if device != self._settled_on and not _prepare.is_capturing(self.codes):
                self._lay_out(Weight.prepare if _prepare.helps_on(device) else Weight.to_linear)
            self._settled_on = device

    def _lay_out(self, change: Callable[[Weight], BlockScaled]) -> None:
        weight = self.weight
        with torch.inference_mode(False):  # whose tensors could be neither trained on nor loaded
            if (changed := change(weight)) is weight:
                return
            buffers = _buffers_of(changed)
        if self.codes.is_cuda and not backend_of("weight", self.codes).is_traced:
            # Other streams may reuse the old memory, or read the new.
            torch.cuda.current_stream(weight.device).synchronize()
        self.codes, self.scale_codes = buffers

    def _apply(self, function: Callable[[Tensor], Tensor], *rest: Any, **options: Any) -> Layer:
        device = self.codes.device
        if self.weight.prepared and function(self.codes.new_empty(0)).device.type != device.type:
            self._lay_out(Weight.to_linear)  # while it is on the GPU, which is quicker at this
        super()._apply(function, *rest, **options)
        if self.codes.device != device:
            self._settled_on = None
        if device.type != "meta":  # or there are no values yet
            self._settle()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__() | {"_settled_on": None}
        buffers = dict(self._buffers)
        if self.weight.prepared:
            buffers["codes"], buffers["scale_codes"] = _buffers_of(self.weight.to_linear())
        # torch cannot save the bits of floats beside a state dict's view of them.
        state["_buffers"] = {
            name: buffer.clone() if getattr(buffer, "dtype", None) == torch.int32 else buffer
            for name, buffer in buffers.items()
        }
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Layer:
        """Not by way of __getstate__, so that the weight stays as it is."""
        layer = memo[id(self)] = object.__new__(type(self))
        layer.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return layer

    def _calibrate(self, scale: Any) -> None:
        if self.activation_format != "nvfp4":
            raise InvalidArgument(
                f"input_scale is given, and activation_format is {self.activation_format!r}; "
                "only 'nvfp4' accepts one"
            )
        if isinstance(scale, Tensor) and scale.is_meta and self.codes.is_meta:
            scale = 1
        number, limits = to_scalar("input_scale", scale), torch.finfo(torch.float32)
        if type(number) not in (int, float) or not limits.tiny <= number <= limits.max:
            raise InvalidArgument(
                f"input_scale is {scale!r}; one positive, finite float32 is accepted"
            )
        self.input_scale_bits = self.codes.new_full((), number, dtype=torch.float32).view(
            torch.int32
        )

    def _check_bias(self, bias: Any) -> None:
        if not isinstance(bias, Tensor):
            raise InvalidArgument(
                f"bias has type {type(bias).__name__}; a torch.Tensor is accepted"
            )
        shape = self.weight.shape[:-1]
        if (bias.shape, bias.device) != (shape, self.codes.device) or (bias.dtype not in FLOATS):
            raise InvalidArgument(
                f"bias is {bias.dtype} of shape {tuple(bias.shape)} on {bias.device}; float16, "
                f"bfloat16 or float32 of shape {shape} on {self.codes.device} "
                "is accepted"
            )

    def _parts(self) -> tuple[Tensor, Tensor, Tensor | None, str]:
        """The data, scales, global scale and format."""
        buffers = self._buffers  # which is quicker than by attribute
        scales = buffers["scale_codes"]
        if has_float_scales(self.format):
            scales = scales.view(torch.float32)
        return buffers["codes"], scales, _as_float(buffers["global_scale_bits"]), self.format

    @property
    def input_scale(self) -> Tensor | None:
        return _as_float(self.input_scale_bits)

    @property
    def weight(self) -> Weight:
        weight = object.__new__(Weight)
        weight._parts, weight._held_as_bytes = weight_parts(*self._parts()), True
        # The constructor asks before it knows.
        weight.dtype = getattr(self.like_inputs, "dtype", torch.bfloat16)
        return weight

    def settled_weight(self) -> Weight:
        """In the layout that suits its device."""
        self._follow_buffers()
        return self.weight

    def _follow_buffers(self) -> None:
        # Accelerate moves buffers without telling their module.
        if not is_compiling() and self._buffers["codes"].device != self._settled_on:
            self._settle()

    def _checked(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise InvalidArgument(f"x has type {type(x).__name__}; a torch.Tensor is accepted")
        if x.shape[-1:] != (self.in_features,) or x.dtype not in FLOATS:
            raise InvalidArgument(
                f"x is {x.dtype} of shape {tuple(x.shape)}; float16, bfloat16 or float32 with a "
                f"last axis of {self.in_features} is accepted"
            )
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return x

    def _options(self) -> str:
        names = ("format", "activation_format", "fast")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        floats = {} if self.input_scale is None else {"input_scale": self.input_scale}
        weight: BlockScaled = self.weight
        home = weight.device if weight.prepared else None
        if weight.prepared and self.codes.is_cuda:  # or it would hold the whole model twice
            weight = weight.to("cpu")
        if weight.global_scale is not None:  # a view like the rest, since no other layer shares it
            floats["global_scale"] = weight.global_scale.reshape(stored_shape(weight.global_scale))
        for key, tensor in (weight.state_dict() | floats).items():
            state[prefix + STORED + key] = tensor
        keywords = {"activation_format": self.activation_format, "fast": self.fast}
        options = json.dumps(keywords | {"calibrated": self.input_scale is not None})
        state[f"{prefix}{STORED}options"] = torch.tensor(
            [*options.encode()], dtype=torch.uint8, device="cpu"
        )
        # Loaders refuse a weight of the wrong shape, but some make up one that is missing.
        # Its device tells where a weight that went to the CPU belongs.
        state[prefix + "weight"] = torch.tensor(math.nan, dtype=self.like_inputs.dtype, device=home)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        stored = {key: state.pop(key) for key in [*state] if key.startswith(prefix + STORED)}
        unquantized = state.pop(prefix + "weight", None)
        if stored:
            try:
                weight = BlockScaled.from_state_dict(stored, prefix + STORED)
                assign = metadata.get("assign_to_params_buffers", False)
                if (
                    assign
                    and weight.device.type == "cpu"
                    and getattr(unquantized, "is_cuda", False)
                ):
                    weight = weight.to(unquantized.device)
                self._load(type(self)(weight, **stored_options(stored, prefix)), assign)
            except InvalidArgument as error:
                errors.append(f"{prefix}weight: {error}")
        elif unquantized is not None:
            errors.append(f"{prefix}weight is not quantised; load it before quantising the layer")
        else:
            missing.append(prefix + "weight")
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def _load(self, loaded: Layer, assign: bool) -> None:
        own, weight = self.weight, loaded.weight
        if (weight.shape, weight.format) != (own.shape, own.format):
            raise InvalidArgument(f"it is {weight!r}, where the layer has {own!r}")
        self.activation_format, self.fast = loaded.activation_format, loaded.fast
        if assign:
            self._hold(weight)
            self.input_scale_bits = loaded.input_scale_bits
            self.like_inputs = self.codes.new_empty(0, dtype=own.dtype)
            return
        self._overwrite(weight)
        scale = 1 if weight.global_scale is None else weight.global_scale
        if (
            own.global_scale is not None
            and own.global_scale.numel() >= torch.as_tensor(scale).numel()
        ):
            own.global_scale[...] = scale
        elif loaded.global_scale_bits is not None:
            self.global_scale_bits = loaded.global_scale_bits.to(own.device)
        if loaded.input_scale_bits is None:
            self.input_scale_bits = None
        elif self.input_scale_bits is None:
            self.input_scale_bits = loaded.input_scale_bits.to(own.device)
        else:
            self.input_scale_bits.copy_(loaded.input_scale_bits)
        self._settle()

    def _overwrite(self, weight: BlockScaled) -> None:
        """In place and in the present layout, as CUDA graphs expect."""
        own = self.weight
        if own.prepared and not weight.prepared and not _prepare.decodes_quickly(weight._parts):
            warnings.warn(
                "the loaded weight has a NaN or a scale above 2, so its layer holds it in new "
                "memory, unprepared; capture any CUDA graph of that layer again",
                RuntimeWarning,
                stacklevel=2,
            )
            with torch.inference_mode(False):  # or backward could not save them
                self.codes, self.scale_codes = (
                    part.to(own.device, copy=True) for part in _buffers_of(weight)
                )
            return
        weight = weight.to(own.device)._repacked() if own.prepared else weight.to_linear()
        codes, scale_codes = _buffers_of(weight)
        self.codes.copy_(codes)
        self.scale_codes.copy_(scale_codes)


def _buffers_of(weight: BlockScaled, own: bool = False) -> tuple[Tensor, Tensor]:
    """A layer's codes and scale_codes."""
    if weight.prepared:
        codes, scales = weight._parts.data, weight._parts.scales
    else:
        weight = weight.to_linear()
        codes, scales = (
            weight._codes.view(torch.uint8).flatten(len(weight.shape) - 1),
            weight.scales.detach(),
        )
    bits = torch.int32 if has_float_scales(weight.format) else torch.uint8
    buffers = codes, scales.view(bits)
    if not own:
        return buffers
    with torch.inference_mode(False):  # whose tensors could be neither trained on nor loaded
        codes, scales = (part.clone(memory_format=torch.contiguous_format) for part in buffers)
    return codes, scales


def weight_parts(codes: Tensor, scales: Tensor, global_scale: Tensor | None, format: str) -> Parts:
    """Only repacked codes are int32, and only their scales are swizzled."""
    return Parts(codes, scales, format, codes.dtype == torch.int32, global_scale)


def _as_float(bits: Tensor | None) -> Tensor | None:
    return None if bits is None else bits.view(torch.float32)
