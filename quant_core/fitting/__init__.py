"""Fit to Memory: from a calibration and a size to rules."""
