"""Plugs truetile into other libraries. Each module imports the library that it is named for."""

# Older ones call a mask function with other arguments.
OLDEST_TRANSFORMERS = "5.4"
