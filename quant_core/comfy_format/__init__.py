"""Facts about ComfyUI that are needed without importing it: its key names and prefixes, and which files it opens."""
