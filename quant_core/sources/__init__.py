"""Sources read the file formats that a checkpoint comes in. They give flat tensors, which the dialects interpret."""

from .base import ENDINGS, Source
from .folders import list_models, open_source

__all__ = ["ENDINGS", "Source", "list_models", "open_source"]
