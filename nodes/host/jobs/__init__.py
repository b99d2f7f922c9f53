"""This package holds the long jobs that the nodes run: quantize, calibrate, compare and publish."""
