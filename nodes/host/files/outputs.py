"""Finds the files that the save nodes wrote to the output folder, which ComfyUI's loaders do not list."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import folder_paths

from quant_core.calibration.file import HEADER as CALIBRATION_HEADER
from quant_core.checkpoints.state import HEADER
from quant_core.comfy_format.components import TEXT_ENCODER
from quant_core.errors import QuantError, Wording
from quant_core.sources import open_source

from ..text_encoders import kind_of

_SAVED = re.compile(r".*_\d+_\.safetensors")
_MTIME_RESOLUTION_SECONDS = 3
"""Modification times are coarse, so a folder that changed this recently may change again with the same time."""


class OutputKind(Wording):
    """The kinds of saved file. Each value is the name of that kind's folder."""

    MODEL = "diffusion_models"
    ENCODER = "text_encoders"
    CALIBRATION = "calibrations"


@functools.lru_cache(maxsize=4096)
def _entries(folder: Path, version: float) -> tuple[list[Path], list[Path]]:
    """An output folder may hold a hundred thousand pictures, so it is read again only when it has changed."""
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".")]
    files = sorted(Path(entry) for entry in entries if _SAVED.fullmatch(entry.name))
    return files, sorted(Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False))


def _saved_below(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        changed = folder.stat().st_mtime
        files, folders = _entries(folder, changed if time.time() - changed > _MTIME_RESOLUTION_SECONDS else time.time())
        yield from files
        for below in folders:
            yield from _saved_below(below)


@functools.lru_cache(maxsize=4096)
def _kind(path: Path, version: int) -> OutputKind | None:
    try:
        source = open_source(path, headers_only=True)
    except QuantError:
        return None
    if CALIBRATION_HEADER in source.metadata:
        return OutputKind.CALIBRATION
    if HEADER not in source.metadata:
        return None
    has_table = any(TEXT_ENCODER.is_token_table(key.removesuffix(".weight")) for key in source.tensors)
    return OutputKind.ENCODER if has_table and kind_of(source.tensors) else OutputKind.MODEL


def saved_files(kind: str) -> dict[str, Path]:
    """Return the saved files of this kind, by their name in a node's list."""
    output, by_name = Path(folder_paths.get_output_directory()), {}
    for path in _saved_below(output):
        with contextlib.suppress(OSError):
            if _kind(path, path.stat().st_mtime_ns) == kind:
                by_name[f"output/{path.relative_to(output).as_posix()}"] = path
    return by_name
