"""This package adapts the library to ComfyUI, which the code calls the host. All use of its internals is here."""
