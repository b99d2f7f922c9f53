"""The long jobs: quantize, calibrate and compare."""
