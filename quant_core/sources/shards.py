"""Read a model that is split into shards, which an index lists or which have numbered names."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath

from ..dialects import comfyui
from ..errors import Damaged, some
from ..support import limits
from .base import Source, folded, located, read_json

_INDEX = re.compile(r"\.(safetensors|sft|pth)\.index(\.\w+)?\.json$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5}).*\.(?:safetensors|sft|gguf))", re.IGNORECASE)


def is_index(name: str) -> bool:
    return _INDEX.search(name) is not None


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise ValueError(f"{index.name} has no weight_map")
    limits.check_count(len(weight_map))
    return weight_map


def shards_of(index: Path) -> set[str]:
    """Return the normalized names of an index's shards, or an empty set if the index is damaged."""
    with contextlib.suppress(OSError, ValueError):
        return {folded("/".join(PureWindowsPath(name).parts)) for name in set(_weight_map(index).values())}
    return set()


def one_of_each_model(names: Iterable[str]) -> list[str]:
    """Sort the names, and keep only the first of each set of numbered shards."""
    models: dict[object, str] = {}
    for name in sorted(names):
        match = _NUMBERED.fullmatch(folded(name))
        models.setdefault((match[1], match[3]) if match else name, name)
    return list(models.values())


def _merge(source: Source, shard: Source) -> None:
    if twice := shard.tensors.keys() & source.tensors.keys():
        raise ValueError(f"{some(sorted(twice))} is in more than one shard")
    source.tensors |= shard.tensors
    source.deferred |= shard.deferred
    limits.check_count(len(source.tensors))
    headers = [part.metadata[comfyui.HEADER] for part in (source, shard) if comfyui.HEADER in part.metadata]
    source.metadata |= shard.metadata
    if len(set(headers)) == 2:  # Each shard may list only its own layers.
        first, second = (json.loads(header).get("layers") for header in headers)
        source.metadata[comfyui.HEADER] = json.dumps({"layers": first | second})


def shard_paths(entry: Path) -> dict[str, Path]:
    """Find the shards, by name, that belong to an index or to a numbered shard. A single file has none."""
    if is_index(entry.name):
        names = sorted(set(_weight_map(entry).values()))
    elif (match := _NUMBERED.fullmatch(entry.name)) and 0 < int(match[2]) <= int(match[4]):
        names = [f"{match[1]}{number + 1:05}{match[3]}" for number in range(int(match[4]))]
    else:
        return {}
    paths = {}
    for name in names:
        # Check the name and not the resolved path, since Hugging Face's cache links every shard to another folder.
        spelled = PureWindowsPath(name)
        if spelled.anchor or ".." in spelled.parts or ":" in name or "\0" in name:
            raise ValueError(f"{entry.name} names the shard {name!r}, which is outside its folder")
        paths[name] = located(entry.parent, *spelled.parts)
        if not paths[name].is_file():
            raise Damaged(f"the shard {name} is missing")
    return paths


def read_whole(entry: Path, read: Callable[[Path], Source]) -> Source:
    """Read the whole model for an index, a numbered shard or a single file. `read` reads one file."""
    paths, source = shard_paths(entry), Source({})
    if not paths:
        return read(entry)
    for name, path in paths.items():
        try:
            _merge(source, read(path))
        except ValueError as error:
            raise (Damaged if isinstance(error, Damaged) else ValueError)(f"in the shard {name}, {error}") from error
    weight_map = _weight_map(entry) if is_index(entry.name) else {}
    if absent := [key for key in weight_map if key not in source.tensors]:
        raise Damaged(f"the shard {weight_map[absent[0]]} lacks {some(absent)}")
    return source
