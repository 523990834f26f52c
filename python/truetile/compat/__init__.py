"""Other libraries' functions, under their own names and signatures."""

from truetile._dependencies import require_torch

require_torch()
