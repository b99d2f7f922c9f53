"""Open a model from a file or a folder of shards, together with the config.json beside it."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..dialects import comfyui
from ..dialects.compressed_config import HEADER
from ..errors import some
from .base import ENDINGS, Source, folded, located, read_json, reading_file, refuse_other_content
from .gguf import read_gguf
from .pickled import read_pickled
from .safetensors import Reader, read_only, read_safetensors
from .shards import is_index, one_of_each_model, read_whole, shard_paths, shards_of

_USUAL_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "model.gguf", "model.pth")
_PUBLISHED_NAME = re.compile(
    r"(diffusion_pytorch_|pytorch_)?model([.-](b?fp?16|\d{5}).*)?\.\w+(\.index.*)?", re.IGNORECASE
)
"""Matches the names that transformers and Diffusers give to the weight files in a model's folder."""
_KEYS_NEEDING_CONFIG = re.compile(r"(.*\.|)(weight_scale(_inv)?|weight_packed|quantized_weight_values|qweight)")
"""Matches the keys whose meaning may depend on a config.json."""


def _read_file(
    path: Path, headers_only: bool, reader: Reader | None, later_parts: Sequence[Path] = (), defer: bool = False
) -> Source:
    """Choose the reader by the file's content, since downloads are often misnamed."""
    start = refuse_other_content(path)
    if start.startswith(b"GGUF"):
        return read_gguf(path, headers_only, not headers_only and reader is not read_only, later_parts, defer)
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")) and start[8:9] != b"{":
        return read_pickled(path, start, headers_only)
    return read_safetensors(path, start, headers_only, reader)


def _indexes_and_models(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Pick the shard indexes and the model files from the names, ignoring the `._` metadata files of macOS."""
    names = sorted(name for name in names if not name.startswith("._"))
    return [name for name in names if is_index(name)], [name for name in names if name.lower().endswith(ENDINGS)]


def _entry_point(path: Path) -> Path:
    """Return the shard index or the single file to open for a path. Any shard selects its whole model."""
    if not path.exists():
        raise ValueError("it does not exist")
    folder = path if path.is_dir() else path.parent
    indexes, files = _indexes_and_models(file.name for file in folder.iterdir())
    if not path.is_dir():
        return next((folder / name for name in indexes if folded(path.name) in shards_of(folder / name)), path)
    files = one_of_each_model(name for name in files if (folder / name).is_file())
    usual = [file for name in _USUAL_NAMES for file in files if file.lower() == name]
    choices = indexes or usual[:1] or files
    if len(choices) != 1:
        found = f"several: {some(choices)}" if choices else "none"
        raise ValueError(f"a folder must hold one model or one shard index, and this has {found}")
    return folder / choices[0]


def _config(folder: Path, source: Source) -> dict[str, Any]:
    """Read the quantization config. Many models may share a folder, so it is read only if the file's keys need one."""
    layers = [match[1] for match in map(_KEYS_NEEDING_CONFIG.fullmatch, source.tensors) if match]
    if HEADER in source.metadata or all(layer + "comfy_quant" in source.tensors for layer in layers):
        return {}
    path = located(folder, "config.json")
    try:
        content = read_json(path) if path.is_file() else {}
    except ValueError:
        if comfyui.HEADER in source.metadata:
            return {}
        raise
    config = content.get(HEADER) or content.get("compression_config") or {}
    if not isinstance(config, dict):
        raise ValueError(f"the {HEADER} in {path.name} is not a JSON object")
    return config


def files_of(path: Path) -> list[Path]:
    """List the files that `open_source` may read for a path."""
    try:
        entry = _entry_point(path)
        files = [entry, located(entry.parent, "config.json"), *shard_paths(entry).values()]
    except (ValueError, OSError):
        return []
    return [file for file in dict.fromkeys(files) if file.is_file()]


def own_folder(path: Path) -> Path | None:
    """Return the model's folder, or None if other models share it, since its config or tokenizer could be theirs."""
    folder = Path(os.path.normpath((path if path.is_dir() else path.parent).absolute()))
    if path.is_dir() or _PUBLISHED_NAME.fullmatch(path.name):
        return folder
    _, files = _indexes_and_models(file.name for file in folder.iterdir())
    return folder if len(one_of_each_model(files)) == 1 else None


def open_source(path: Path, headers_only: bool = False, reader: Reader | None = None, defer: bool = False) -> Source:
    with reading_file(path):
        entry = _entry_point(path)
        if entry.suffix.lower() == ".gguf" and (parts := list(shard_paths(entry).values())):
            # Only the first part has the metadata.
            source = _read_file(parts[0], headers_only, reader, parts[1:], defer)
        else:
            source = read_whole(entry, lambda file: _read_file(file, headers_only, reader, (), defer))
        source.config = _config(entry.parent, source)
        return source


def list_models(root: Path) -> Iterator[Path]:
    """Yield every model below a folder. A sharded model is yielded once: as its folder, index or first shard."""
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        above = {path.resolve() for path in (folder, *folder.parents)}  # A link to one of these is a loop.
        folders[:] = [f for f in folders if not f.startswith(".") and (folder / f).resolve() not in above]
        indexes, models = _indexes_and_models(files)
        shards = {shard for index in indexes for shard in shards_of(folder / index)}
        yield from [folder] if len(indexes) == 1 and folder != root else (folder / index for index in indexes)
        yield from (folder / file for file in one_of_each_model(m for m in models if folded(m) not in shards))
