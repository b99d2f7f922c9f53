"""Solvers: which codes and scales stand for a matrix. The libraries bring their own; these are the project's."""
