"""Checking every kernel against a float64 reference that shares no code with it."""
