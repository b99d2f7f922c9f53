"""Quantizers for transformers and diffusers. Importing `transformers` or `diffusers` from here registers one."""
