"""A packed model while ComfyUI runs it: its module tree, its patcher, its layers and their adapters."""
