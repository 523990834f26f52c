"""torch layers with block-scaled weights."""

from truetile._dependencies import require_torch

require_torch()

from truetile.nn._grouped_linear import GroupedLinear  # noqa: E402
from truetile.nn._linear import Linear  # noqa: E402
from truetile.nn._quantize import quantize_  # noqa: E402

__all__ = ["GroupedLinear", "Linear", "quantize_"]
