"""Modules that plug truetile into other libraries when they are imported."""
