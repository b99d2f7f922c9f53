"""Find the files that are published with a model's weights: configs, a tokenizer, and other parts of its pipeline."""

import contextlib
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..comfy_format.encoder_names import SENTENCEPIECE, TEKKEN, TOKENIZER_JSON
from ..support.limits import HEADER_BYTES
from . import tokenizers
from .base import located, read_json, reading_file, refuse_other_content
from .folders import files_of, own_folder

TOKENIZER_FILES = {
    SENTENCEPIECE: ("spiece.model", "tokenizer.model", "tokenizer.json"),
    TEKKEN: ("tekken.json", "tokenizer.json"),
    TOKENIZER_JSON: ("tokenizer.json",),
}
"""The files from which each kind of tokenizer is read, in order of preference."""
MODEL_PARTS = ("connectors", "text_conditioner")
"""The Diffusers folders of LTX-2 and Anima whose weights ComfyUI counts as part of the diffusion model."""


def _config_file(folder: Path) -> Path:
    return located(folder, "config.json")


def _scheduler_file(folder: Path) -> Path:
    return located(folder.parent, "scheduler", "scheduler_config.json")


def _tokenizer_files(folder: Path, key: str) -> list[Path]:
    """Find tokenizer files in or beside the model's folder. A pipeline's `text_encoder_2` uses `tokenizer_2`."""
    number = match[1] if (match := re.fullmatch(r"text_encoder(_\d)", folder.name)) else ""
    places = [folder, folder / "tokenizer", folder.parent / f"tokenizer{number}", folder.parent / "processor"]
    # `text_encoders` is ComfyUI's folder, not a pipeline's.
    if folder.name.startswith("text_encoder") and folder.name != "text_encoders":
        places.append(folder.parent)
    return [file for place in places for name in TOKENIZER_FILES[key] if (file := located(place, name)).is_file()]


def _json_or_nothing(file: Path) -> dict[str, Any]:
    with reading_file(file):
        return read_json(file) if file.is_file() else {}


def model_config(path: Path) -> dict[str, Any]:
    """Read the config.json of a model that has a folder of its own."""
    return _json_or_nothing(_config_file(folder)) if (folder := own_folder(path)) else {}


def scheduler_config(path: Path) -> dict[str, Any]:
    return _json_or_nothing(_scheduler_file(folder)) if (folder := own_folder(path)) else {}


def part_beside(path: Path, name: str) -> Path | None:
    """Return the pipeline's sibling folder of that name, if it holds a model."""
    folder = own_folder(path)
    return folder.parent / name if folder and folder.name != name and files_of(folder.parent / name) else None


def tokenizer_beside(path: Path, key: str) -> Tensor | None:
    """Read the tokenizer of a model that has a folder of its own, as the bytes that ComfyUI expects under `key`."""
    folder = own_folder(path)
    file = next(iter(_tokenizer_files(folder, key)), None) if folder else None
    if file is None:
        return None
    with reading_file(file):
        refuse_other_content(file)
        if file.stat().st_size > HEADER_BYTES:
            raise ValueError(f"it is larger than the limit of {HEADER_BYTES} bytes")
        if file.suffix.lower() == ".json":
            content = read_json(file)
            if file.stem.lower() == "tokenizer" and key != TOKENIZER_JSON:  # transformers 5 saves only tokenizer.json.
                return tokenizers.from_transformers(content, key)
        return torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)


def with_companions(path: Path) -> list[Path]:
    """List the model's own files, and every other file that loading it may read."""
    files = files_of(path)
    with contextlib.suppress(OSError):
        if folder := own_folder(path):
            files += [file for file in (_scheduler_file(folder),) if file.is_file()]
            files += [file for key in TOKENIZER_FILES for file in _tokenizer_files(folder, key)]
            files += [file for name in MODEL_PARTS for file in files_of(folder.parent / name)]
    return list(dict.fromkeys(files))
