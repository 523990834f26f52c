"""Other libraries' functions, under their own names and signatures."""

from truetile._dependencies import require_torch
from truetile.compat._install import install

__all__ = ["install"]

require_torch()
