"""This package loads files into ComfyUI's model patchers, and saves patchers to files."""
