"""Plugs truetile into other libraries. Each module imports the library that it is named for."""

from truetile._dependencies import require_torch

require_torch()

# Older ones call a mask function with other arguments.
OLDEST_TRANSFORMERS = "5.4"
