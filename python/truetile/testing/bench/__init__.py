"""Timing truetile beside the kernels that ship in torch."""
