"""Publish Quantized Set: a folder of files in several sizes, with a model card."""
