"""Timing truetile beside the attention kernels that ship in torch."""
