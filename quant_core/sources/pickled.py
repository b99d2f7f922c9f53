"""PyTorch's own files. They are read with `weights_only` and no other way, since a pickle can run code."""

import pickle
import warnings
from pathlib import Path

import torch
from torch import Tensor

from .. import limits
from ..errors import first_line
from ..tensor import is_plain
from .base import Source
from .safetensors import MARKER


def read_pickled(path: Path, start: bytes, headers_only: bool) -> Source:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except pickle.UnpicklingError as error:
        raise ValueError("it holds more than tensors, and reading that could run code from the file") from error
    except Exception as error:  # A damaged pickle raises almost anything.
        raise ValueError(f"it is cut off or damaged ({first_line(error)})") from error
    for wrapper in ("model", "state_dict"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not isinstance(content, dict):
        raise ValueError("it does not hold a state dict")
    limits.check_count(len(content))
    tensors = {}
    for key, value in content.items():
        if not (
            isinstance(key, str) and isinstance(value, Tensor) and is_plain(value) and value.layout == torch.strided
        ):
            raise ValueError(f"its entry {key!r} is not a plain tensor")
        limits.check_shape(key, value.shape)
        if value.is_meta or value.nbytes > max(value.untyped_storage().nbytes(), limits.MARKER_BYTES):
            raise ValueError(f"{key} declares more values than the file holds")
        tensors[key] = value.detach().to("meta") if headers_only and not MARKER.search(key) else value.detach()
    return Source(tensors)
