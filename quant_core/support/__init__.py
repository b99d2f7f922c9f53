"""Devices, optional libraries, limits and Cancel. Nothing here knows of quantization."""
