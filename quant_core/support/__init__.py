"""Utilities for devices, optional libraries, limits and cancelling. Nothing here depends on quantization."""
