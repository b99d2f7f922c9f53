"""Auto Quantize: size, calibration, plan, packing and a measured error, each done once."""
