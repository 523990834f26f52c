"""Importing this registers every operation under `torch.ops.truetile`.

The public functions do so themselves when torch traces them. Import it before loading an exported
program.
"""

from truetile._dependencies import require_torch

require_torch()

from truetile._torch.traced import BACKEND as _BACKEND  # noqa: E402

__all__ = ["_BACKEND"]
