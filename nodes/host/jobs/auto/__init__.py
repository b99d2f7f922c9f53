"""This package is Auto Quantize: it chooses a size, calibrates, plans, quantizes and measures the error."""
