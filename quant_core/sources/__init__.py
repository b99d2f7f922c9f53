"""Sources: the containers that a checkpoint comes in. They give flat tensors, and know nothing of quantization."""

from .base import ENDINGS, Source
from .folders import list_models, open_source

__all__ = ["ENDINGS", "Source", "list_models", "open_source"]
