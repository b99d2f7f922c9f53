"""The nodes: one file each. What they know of ComfyUI beyond its node API is in `host`."""
