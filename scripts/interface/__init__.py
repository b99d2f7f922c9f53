"""ComfyUI's real interface in a headless Chromium: it makes the templates and the pictures, and the tests drive it."""
