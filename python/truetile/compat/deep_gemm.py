"""DeepGEMM's dense and M-grouped GEMMs, the helpers for their operands, and its indexer.

This module is its own `utils`. Scales are float32, as on Hopper.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

import truetile as tt
from truetile._dispatch import backend_of
from truetile._formats import scales_shape
from truetile.compat._arguments import REFUSALS, count, flag, renamed, require_axes, require_tensor
from truetile.compat._indexer_scores import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
)

__all__ = [
    "align",
    "ceil_div",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_paged_mqa_logits_metadata",
    "get_tma_aligned_size",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp8",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
    "utils",
]

utils = sys.modules[__name__]

Operand = tuple[torch.Tensor, torch.Tensor]  # values and scales
Recipe = Sequence[int] | None

_layout = {"alignment": 128}  # of an expert's first row in the contiguous layout


def _gemm(layout: str) -> Callable[..., None]:
    """In "nt", K is last in both operands. The other letter transposes its operand."""

    def gemm(
        a: Operand,
        b: Operand,
        d: torch.Tensor,
        c: torch.Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "nk" if layout[0] == "n" else "mn",
        disable_ue8m0_cast: bool = False,
        alpha: float | None = None,
    ) -> None:
        """Write c + alpha * a b^T to d, where a is (M, K) and b is (N, K) once it is transposed.

        Args:
            a, b: float8_e4m3fn values and float32 scales, with any strides. K is a multiple of 16.
            d: (M, N), bfloat16 or float32, with a last stride of 1.
            c: Like `d`, which it may be.
            recipe: The rows of a, the rows of b and the columns that share a scale. By default
                (1, 128, 128). Rows are 1 or 128, and columns 128.
            recipe_a, recipe_b: In place of `recipe`, the rows and columns of each operand.
            compiled_dims, disable_ue8m0_cast: Unused. No size is compiled into a kernel, and no
                scale is rounded.
        """
        a_format, b_format = _formats(recipe, recipe_a, recipe_b)
        left = _wrap("a", a, a_format, transposed=layout[0] == "t")
        right = _wrap("b", b, b_format, transposed=layout[1] == "n")
        _require_result("d", d, left, right, (torch.bfloat16, torch.float32))
        if c is not None:
            _require_result("c", c, left, right, (d.dtype,))
            _require_separate_rows(d)
        try:
            if c is None:
                tt.scaled_mm(left, right, alpha=alpha, out=d)
                return
            # In float32, so that the sum is rounded once.
            product = tt.scaled_mm(left, right, alpha=alpha, out_dtype=torch.float32)
        except REFUSALS as error:
            raise renamed(error, {"out": "d"}) from None
        if c is d:
            d.add_(product)
        else:  # c may overlap d in part, which torch does not always notice
            d.copy_(product.add_(c))

    gemm.__name__ = gemm.__qualname__ = f"fp8_gemm_{layout}"
    return gemm


fp8_gemm_nt = fp8_fp4_gemm_nt = _gemm("nt")
fp8_gemm_nn = fp8_fp4_gemm_nn = _gemm("nn")
fp8_gemm_tn = fp8_fp4_gemm_tn = _gemm("tn")
fp8_gemm_tt = fp8_fp4_gemm_tt = _gemm("tt")


def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: torch.Tensor,
    grouped_layout: torch.Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """Write each expert's rows of a, (M, K), times its b, (G, N, K), to d, (M, N).

    An expert starts on a multiple of `get_mk_alignment_for_contiguous_layout()`. `grouped_layout`
    has the expert of each row, or -1 for padding; with `use_psum_layout`, the row where each
    expert ends. The padding's rows of d may get anything.
    """
    a_format, b_format = _formats(recipe, recipe_a, recipe_b)
    left, right = _wrap("a", a, a_format), _wrap("b", b, b_format, grouped=True)
    _contiguous(left, right, d, grouped_layout, use_psum_layout, expected_m_for_psum_layout)


def m_grouped_fp8_gemm_nt_masked(
    a: Operand,
    b: Operand,
    d: torch.Tensor,
    masked_m: torch.Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Write the first masked_m[g] rows of a[g] times b[g] to d[g], and leave its other rows.

    `a` is (G, M, K), `b` is (G, N, K), and `expected_m` only chooses the kernel.
    """
    a_format, b_format = _formats(recipe, recipe_a, recipe_b)
    if a_format != "fp8_1x128":
        raise tt.Unsupported("the recipe gives a blocks of 128x128; 1x128 is accepted with a mask")
    left, right = _wrap("a", a, a_format, grouped=True), _wrap("b", b, b_format, grouped=True)
    rows = tt.BlockScaled(left.data.flatten(0, 1), left.scales.flatten(0, 1), a_format)
    _masked(rows, left.shape, right, d, masked_m, expected_m)


def m_grouped_bf16_gemm_nt_contiguous(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    grouped_layout: torch.Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """As `m_grouped_fp8_gemm_nt_contiguous`, with plain tensors."""
    _contiguous(a, b, d, grouped_layout, use_psum_layout, expected_m_for_psum_layout)


def m_grouped_bf16_gemm_nt_masked(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    masked_m: torch.Tensor,
    expected_m: int,
    compiled_dims: str = "nk",
) -> None:
    """As `m_grouped_fp8_gemm_nt_masked`, with plain tensors."""
    require_axes("a", a, ("G", "M", "K"))
    require_tensor("b", b)
    _masked(a.flatten(0, 1), a.shape, b, d, masked_m, expected_m)


m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked


def get_mk_alignment_for_contiguous_layout() -> int:
    return _layout["alignment"]


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """For the whole process. Any positive number serves."""
    if count("new_value", new_value) == 0:
        raise tt.InvalidArgument("new_value is 0; a positive integer is accepted")
    _layout["alignment"] = count("new_value", new_value)


def per_token_cast_to_fp8(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Operand:
    """Quantise (M, K) with a scale for every 128 values of a row."""
    _require_off("use_packed_ue8m0", use_packed_ue8m0)
    return _cast(x, "fp8_1x128", use_ue8m0, gran_k)


def per_block_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> Operand:
    """Quantise (N, K) with a scale for every block of 128 by 128."""
    return _cast(x, "fp8_128x128", use_ue8m0, gran_k)


def per_channel_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> Operand:
    """Quantise (K, M) with a scale for every 128 values of a column. K is contiguous after it."""
    require_axes("x", x, ("K", "columns"))
    values, scales = _cast(x.T.contiguous(), "fp8_1x128", use_ue8m0, gran_k)
    return values.T, scales.T


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return y * ceil_div(x, y)


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """The fewest elements, `x` or more, that fill whole units of 16 bytes."""
    if element_size not in (1, 2, 4, 8, 16):
        raise tt.InvalidArgument(f"element_size is {element_size!r}; a divisor of 16 is accepted")
    return align(x, 16 // element_size)


def get_mn_major_tma_aligned_tensor(sf: torch.Tensor) -> torch.Tensor:
    """Return `sf` itself, since these GEMMs read scales in any layout."""
    _require_float_scales("sf", sf)
    return sf


def transform_sf_into_required_layout(
    sf: torch.Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
) -> torch.Tensor:
    """Check that `sf` suits (mn, k) values, and return it.

    `recipe` is that of one operand, or that of both, from which `is_sfa` chooses.
    """
    if isinstance(recipe, (tuple, list)) and len(recipe) == 3:
        format = _formats(recipe, None, None)[0 if flag("is_sfa", is_sfa) else 1]
    else:
        format = _format("recipe", recipe)
    groups = () if num_groups is None else (count("num_groups", num_groups),)
    _require_float_scales("sf", sf)
    require_axes("sf", sf, scales_shape((*groups, count("mn", mn), count("k", k)), format, False))
    return sf


def _contiguous(
    a: Any, b: Any, d: torch.Tensor, table: torch.Tensor, has_ends: bool, expected: int | None
) -> None:
    require_tensor("grouped_layout", table)
    layout = "ends" if flag("use_psum_layout", has_ends) else "ids"
    _grouped(
        a, b, d, table=table, layout=layout, pitch=_layout["alignment"], expected_rows=expected
    )


def _masked(
    rows: Any, shape: Sequence[int], b: Any, d: torch.Tensor, counts: torch.Tensor, expected: int
) -> None:
    """`rows` are those of all experts, and `shape` is what they had."""
    require_axes("d", d, (*shape[:2], "N"))
    require_axes("masked_m", counts, shape[:1])  # type: ignore[arg-type]
    if b.shape[:1] != tuple(shape[:1]):
        raise tt.InvalidArgument(f"b has shape {tuple(b.shape)}; ({shape[0]}, N, K) is accepted")
    if min(shape[:2]) > 1 and d.stride(0) != shape[1] * d.stride(1):
        raise tt.InvalidArgument(f"d has strides {d.stride()}; evenly spaced rows are accepted")
    options = {"pitch": shape[1], "expected_rows": count("expected_m", expected)}
    _grouped(rows, b, d.flatten(0, 1), table=counts, layout="counts", **options)


def _grouped(a: Any, b: Any, d: torch.Tensor, **layout: Any) -> None:
    require_tensor("d", d)
    backend = backend_of("d", d)
    left, right = (each._parts if isinstance(each, tt.BlockScaled) else each for each in (a, b))
    backend.refuse_gradient("a grouped GEMM of DeepGEMM", (left, right, d))
    backend.ops.padded_grouped_mm(a=left, b=right, d=d, **layout)


def _formats(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> tuple[str, str]:
    if recipe_a is not None or recipe_b is not None:
        if recipe is not None:
            raise tt.InvalidArgument(
                "recipe is given beside recipe_a or recipe_b; None is accepted"
            )
        return _format("recipe_a", recipe_a), _format("recipe_b", recipe_b)
    if recipe is None:
        return "fp8_1x128", "fp8_128x128"
    if not isinstance(recipe, (tuple, list)) or len(recipe) != 3:
        raise tt.InvalidArgument(f"recipe is {recipe!r}; three integers or None are accepted")
    a_rows, b_rows, columns = recipe
    return _format("recipe", (a_rows, columns)), _format("recipe", (b_rows, columns))


def _format(name: str, block: Recipe) -> str:
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise tt.InvalidArgument(f"{name} is {block!r}; a pair of integers is accepted")
    rows, columns = block
    if rows not in (1, 128) or columns != 128:
        raise tt.Unsupported(
            f"{name} asks for blocks of {rows!r}x{columns!r}; 1x128 and 128x128 are accepted"
        )
    return "fp8_1x128" if rows == 1 else "fp8_128x128"


def _wrap(
    name: str, operand: Operand, format: str, transposed: bool = False, grouped: bool = False
) -> tt.BlockScaled:
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        raise tt.InvalidArgument(
            f"{name} has type {type(operand).__name__}; a pair of values and scales is accepted"
        )
    values, scales = operand
    step = -1 if transposed else 1
    require_axes(
        f"{name}[0]", values, ("G",) * grouped + ("M" if name == "a" else "N", "K")[::step]
    )
    if values.dtype != torch.float8_e4m3fn:
        is_fp4 = values.dtype == torch.int8  # as DeepGEMM packs it
        raise (tt.Unsupported if is_fp4 else tt.InvalidArgument)(
            f"{name}[0] has dtype {values.dtype}; torch.float8_e4m3fn is accepted"
        )
    _require_float_scales(f"{name}[1]", scales)
    if transposed:
        values = values.T
    require_axes(f"{name}[1]", scales, scales_shape(values.shape, format, False)[::step])
    try:
        return tt.BlockScaled(values, scales.T if transposed else scales, format)
    except REFUSALS as error:
        raise renamed(error, {"data": f"{name}[0]", "scales": f"{name}[1]"}) from None


def _require_float_scales(name: str, scales: torch.Tensor) -> None:
    require_tensor(name, scales)
    if scales.dtype != torch.float32:
        is_packed = scales.dtype == torch.int32  # for Blackwell
        raise (tt.Unsupported if is_packed else tt.InvalidArgument)(
            f"{name} has dtype {scales.dtype}; torch.float32 is accepted"
        )


def _require_result(
    name: str, tensor: torch.Tensor, a: tt.BlockScaled, b: tt.BlockScaled, dtypes: tuple[Any, ...]
) -> None:
    require_axes(name, tensor, (a.shape[0], b.shape[0]))
    if tensor.dtype not in dtypes or tensor.device != a.device:
        raise tt.InvalidArgument(
            f"{name} is {tensor.dtype} on {tensor.device}; {' or '.join(map(str, dtypes))} on "
            f"{a.device} is accepted"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise tt.Unsupported(
            f"{name} requires grad, and these GEMMs have no derivative; call them under "
            "torch.no_grad()"
        )


def _require_separate_rows(d: torch.Tensor) -> None:
    """As `scaled_mm` does of its `out`."""
    rows, columns = d.shape
    if d.numel() and ((columns > 1 and d.stride(1) != 1) or (rows > 1 and d.stride(0) < columns)):
        raise tt.InvalidArgument(
            f"d has strides {d.stride()}; only a last stride of 1 is accepted, with rows that do "
            "not overlap"
        )


def _require_off(name: str, value: object) -> None:
    if flag(name, value):
        raise tt.Unsupported(
            f"{name} is True; only False is accepted, since truetile does not round these scales "
            "to powers of two"
        )


def _cast(x: torch.Tensor, format: str, use_ue8m0: bool, gran_k: int) -> Operand:
    require_axes("x", x, ("rows", "K"))
    _require_off("use_ue8m0", use_ue8m0)
    if gran_k != 128:
        raise tt.Unsupported(f"gran_k is {gran_k!r}; 128 is accepted")
    quantized = tt.quantize(x.detach(), format)  # which may be a layer's parameter
    return quantized.data, quantized.scales
