"""This package is Publish Quantized Set: it writes a folder of model files in several sizes, with a model card."""
