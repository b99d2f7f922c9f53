"""What must be known of ComfyUI without importing it: its prefixes, its families, and which files it opens."""
