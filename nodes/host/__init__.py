"""All knowledge of ComfyUI's internals."""
