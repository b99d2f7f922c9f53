"""A file, or a folder of shards, with the config.json that lies beside it."""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from .. import limits
from ..dialects.compressed_config import HEADER
from ..errors import QuantError, some
from .base import ENDINGS, Source, read_json, refuse_other_content
from .gguf import read_gguf
from .pickled import read_pickled
from .safetensors import Reader, read_safetensors

_INDEX = ".index.json"
_USUAL_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "model.gguf", "model.pth")


def _read_file(path: Path, headers_only: bool, reader: Reader | None) -> Source:
    """By content, not by name: downloads are often misnamed."""
    start = refuse_other_content(path)
    if start.startswith(b"GGUF"):
        return read_gguf(path, headers_only)
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")) and start[8:9] != b"{":
        return read_pickled(path, start, headers_only)
    return read_safetensors(path, start, headers_only, reader)


def _indexes(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name.lower().endswith(".safetensors" + _INDEX))


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise ValueError(f"{index.name} has no weight_map")
    limits.check_count(len(weight_map))
    return weight_map


def _is_inside(name: str) -> bool:
    """By name alone, since a hub's cache holds every shard as a link to another folder."""
    spelled = PureWindowsPath(name)
    return not (spelled.anchor or ".." in spelled.parts or ":" in name or "\0" in name)


def _read_shards(index: Path, headers_only: bool, reader: Reader | None) -> Source:
    weight_map, source = _weight_map(index), Source({})
    for name in sorted(set(weight_map.values())):
        if not _is_inside(name):
            raise ValueError(f"{index.name} names the shard {name!r}, which is outside its folder")
        path = index.parent.joinpath(*PureWindowsPath(name).parts)
        if not path.is_file():
            raise ValueError(f"the shard {name} is missing")
        try:
            shard = _read_file(path, headers_only, reader)
        except ValueError as error:
            raise ValueError(f"in the shard {name}, {error}") from error
        if twice := shard.tensors.keys() & source.tensors.keys():
            raise ValueError(f"{some(sorted(twice))} is in more than one shard")
        source.tensors |= shard.tensors
        source.metadata |= shard.metadata
    if absent := [key for key in weight_map if key not in source.tensors]:
        raise ValueError(f"the shard {weight_map[absent[0]]} lacks {some(absent)}")
    return source


def _shards_of(index: Path) -> set[str]:
    with contextlib.suppress(OSError, ValueError):
        return set(_weight_map(index).values())
    return set()


def _entry_point(path: Path) -> Path:
    """The index or the one file that stands for a path. A shard stands for its whole model."""
    if not path.exists():
        raise ValueError("it does not exist")
    if not path.is_dir():
        return next((index for index in _indexes(path.parent) if path.name in _shards_of(index)), path)
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in ENDINGS and file.is_file())
    usual = [file for name in _USUAL_NAMES for file in files if file.name.lower() == name]
    choices = _indexes(path) or usual[:1] or files
    if len(choices) != 1:
        found = f"several: {some(choice.name for choice in choices)}" if choices else "none"
        raise ValueError(f"a folder must hold one model or one shard index, and this has {found}")
    return choices[0]


def files_of(path: Path) -> list[Path]:
    """The files that `open_source` may read for a path."""
    try:
        entry = _entry_point(path)
    except (ValueError, OSError):
        return []
    shards = sorted(_shards_of(entry)) if entry.name.lower().endswith(_INDEX) else []
    names = [entry.name, "config.json", *(name for name in shards if _is_inside(name))]
    return [file for name in names if (file := entry.parent.joinpath(*PureWindowsPath(name).parts)).is_file()]


def open_source(path: Path, headers_only: bool = False, reader: Reader | None = None) -> Source:
    try:
        entry = _entry_point(path)
        read = _read_shards if entry.name.lower().endswith(_INDEX) else _read_file
        source = read(entry, headers_only, reader)
        config = entry.with_name("config.json")
        # Many models may share a folder, so its config.json matters only to a file whose keys call for one.
        if (
            HEADER not in source.metadata
            and config.is_file()
            and any("weight_" in k or "qweight" in k for k in source.tensors)
        ):
            content = read_json(config)
            source.config = dict(content.get(HEADER) or content.get("compression_config") or {})
        return source
    except QuantError:
        raise
    except (ValueError, TypeError, RuntimeError, AttributeError, OSError, struct.error) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)[:400]
        raise QuantError(f"{path.name} cannot be read: {cause}. Fetch it again, or choose another file.") from error


def list_models(root: Path) -> Iterator[Path]:
    """Every model below a folder. One in shards is listed once: as its folder, or else as its index."""
    for name, folders, files in os.walk(root, followlinks=True):
        folders[:] = [folder for folder in folders if not folder.startswith(".")]
        folder = Path(name)
        indexes = [folder / file for file in files if file.lower().endswith(".safetensors" + _INDEX)]
        shards = {shard for index in indexes for shard in _shards_of(index)}
        yield from [folder] if len(indexes) == 1 and folder != root else indexes
        yield from (folder / file for file in files if file.lower().endswith(ENDINGS) and file not in shards)
