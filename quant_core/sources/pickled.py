"""The reader for PyTorch's pickled files. It only ever loads with `weights_only`, since a pickle can run code."""

import io
import mmap
import pickle
import pickletools
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import Damaged, first_line
from ..support import limits
from ..tensor import is_plain
from .base import Source
from .safetensors import MARKER

_STATE_DICT_NAMES = re.compile(
    r"collections OrderedDict|(builtins|__builtin__) set|_codecs encode|torch\.storage UntypedStorage|"
    r"torch\._utils _rebuild_(tensor(_v[23])?|parameter(_with_state)?)|torch\._tensor _rebuild_from_type_v2|"
    r"torch (\w+Storage|Tensor|Size|device|(u?int|b?float)\w+|bool)"
)
_LEGACY_PICKLES = 5
"""The number of pickles at the start of a file from before PyTorch 1.6."""


class _RefusedError(ValueError):
    """A check here refused the file. Unlike the errors from a damaged pickle, its message is passed on unchanged."""


def _check_names(file: Any) -> None:
    """Allow only the globals of a state dict. `weights_only` also allows `bytearray(size)`, which can fill the RAM."""
    for operation, argument, _ in pickletools.genops(file):
        if operation.name == "GLOBAL" and not _STATE_DICT_NAMES.fullmatch(str(argument)):
            raise pickle.UnpicklingError(argument)


def _check_container(path: Path, is_archive: bool) -> None:
    if not is_archive:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for _ in range(_LEGACY_PICKLES):
                _check_names(data)
        return
    with zipfile.ZipFile(path) as archive:
        pickles = [entry for entry in archive.infolist() if entry.filename.lower().endswith("/data.pkl")]
        if not pickles or any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise _RefusedError("it is a ZIP archive that PyTorch did not write, so unpack it first")
        for entry in pickles:
            if entry.file_size > limits.HEADER_BYTES:
                raise _RefusedError(f"its header is past the limit of {limits.HEADER_BYTES} bytes")
            _check_names(io.BytesIO(archive.read(entry)))


def read_pickled(path: Path, start: bytes, headers_only: bool) -> Source:
    try:
        _check_container(path, start.startswith(b"PK"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except _RefusedError:
        raise
    except pickle.UnpicklingError as error:
        raise ValueError("it holds more than tensors, and reading that could run code from the file") from error
    except Exception as error:  # A damaged pickle raises almost anything.
        raise Damaged(f"it is cut off or damaged ({first_line(error)})") from error
    for wrapper in ("model", "module", "state_dict"):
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
    limits.check_total(sum(tensor.nbytes for tensor in tensors.values()), path.stat().st_size)
    return Source(tensors)
