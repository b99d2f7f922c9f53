"""Solvers choose the codes and scales that represent a matrix. These are the pack's own; libraries bring others."""
