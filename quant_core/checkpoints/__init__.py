"""Checkpoints: open one of any dialect, load it into a module, write one, or convert it."""
