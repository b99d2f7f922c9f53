"""This package holds quantizers for transformers and diffusers. Importing either module registers its quantizer."""
