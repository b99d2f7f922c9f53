"""This package runs a packed model inside ComfyUI. It holds the module tree, patcher, layers and adapters."""
