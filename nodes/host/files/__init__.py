"""Between files and patchers."""
