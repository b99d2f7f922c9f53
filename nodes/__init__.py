"""The ComfyUI nodes, one in each file. All use of ComfyUI's internals beyond its node API is in `host`."""
