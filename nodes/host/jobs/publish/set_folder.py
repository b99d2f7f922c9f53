"""The folder of a published set. Each file's header says what it was made from, so a stopped run can resume."""

import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

import folder_paths

from quant_core.checkpoints import state
from quant_core.checkpoints.parts import part_file, remove_stale_parts
from quant_core.checkpoints.paths import resolve_prefix
from quant_core.errors import QuantError, cut, format_size
from quant_core.sources import open_source

from ...files.outputs import OutputKind

ENTRY = "published"
"""The key under which the header entry `quant_core` holds the `PublishedFigures`."""
CARD = "README.md"
_LONGEST_NAME = 80


@dataclass(frozen=True)
class PublishedFigures:
    """The figures for the model card that a published file has in its header."""

    key: str
    """A digest of the weights and the settings that the set is made from. No prompt goes into it."""
    bits: float
    """The bits per weight of the quantized layers."""
    error: float | None
    against_copy: bool
    device: str
    """The type of the device that measured the error."""
    scale: Mapping[str, Any] | None
    """The fields of Auto Quantize's `ReferenceErrors`."""


@dataclass(frozen=True)
class ModelFile:
    """A published model file, with its header."""

    path: Path
    header: Mapping[str, Any]
    metadata: Mapping[str, str]

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        metadata = open_source(path, headers_only=True).metadata
        return cls(path, state.read_header(metadata), metadata)

    @property
    def record(self) -> PublishedFigures:
        return PublishedFigures(**self.header[ENTRY])


def label_of(bits: float) -> str:
    return "int8" if bits == 8 else f"{bits:g}bit"


def _existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.parents) if each.exists())


@dataclass(frozen=True)
class SetFolder:
    """The folder below ComfyUI's output folder into which one set is published."""

    path: Path

    @classmethod
    def named(cls, name: str) -> "SetFolder":
        """Only the name's letters, digits, dots and dashes reach the path. The loaders list the files there."""
        plain = re.sub(r"\.\.+", ".", re.sub(r"[^\w.-]+", "-", name)).strip(".-")
        if not plain or len(plain.encode()) > _LONGEST_NAME:
            raise QuantError(f"name needs 1 to {_LONGEST_NAME} letters or digits, such as my-model.")
        try:
            return cls(
                resolve_prefix(Path(folder_paths.get_output_directory()), f"{OutputKind.MODEL}/{plain}/{CARD}").parent
            )
        except QuantError as error:
            raise QuantError(
                f"The name {cut(name, 120)!r} is reserved on Windows, or its folder is a link that leads out of the "
                "output folder. Give another name."
            ) from error

    def __str__(self) -> str:
        return f"output/{OutputKind.MODEL}/{self.path.name}"

    def model_path(self, bits: float) -> Path:
        return self.path / f"{self.path.name}-{label_of(bits)}.safetensors"

    def sheet_path(self, sizes: Iterable[float]) -> Path:
        return self.path / f"pictures-{'-'.join(map(label_of, sizes))}.jpg"

    def require_own(self, key: str) -> None:
        """Raise unless every model file that is there belongs to the set with this key."""
        if self.path.exists() and not self.path.is_dir():
            raise QuantError(f"{self} is a file, and was left as it is. Give another name.")
        for path in sorted(self.path.glob("[!.]*.safetensors")):
            entry = ModelFile.read(path).header.get(ENTRY)
            if not isinstance(entry, dict) or entry.get("key") != key:
                raise QuantError(
                    f"{self} already holds {path.name}, which was made from another model or with other settings. "
                    "Nothing was changed. Give another name, or move that folder away."
                )

    def require_room(self, files: int, cached: int, cache: Path) -> None:
        """Raise unless the disk can hold `files` bytes here, and `cached` more if the cache is on the same disk."""
        if self.path.is_dir():
            remove_stale_parts(self.path)
        here = _existing(self.path)
        shares_disk = cache.is_dir() and cache.stat().st_dev == here.stat().st_dev
        needed, free = files + (cached if shares_disk else 0), shutil.disk_usage(here).free
        if needed > free:
            raise QuantError(
                f"The files take {format_size(files)}, and making them needs {format_size(needed)} in all. The output "
                f"folder's disk has {format_size(free)} free. Free some disk space, or give fewer sizes."
            )

    def write_card(self, text: str) -> Path:
        """A card that differs from the one that is there, which the user may have edited, gets a numbered name."""
        content, names = text.encode(), chain([CARD], (f"README-{number}.md" for number in count(2)))
        path = next(p for p in map(self.path.joinpath, names) if not p.exists() or p.read_bytes() == content)
        if not path.exists():
            with part_file(path, len(content)) as part:
                part.file.write(content)
        return path
