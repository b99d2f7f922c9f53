"""The models in ComfyUI's folders."""

from pathlib import Path

import comfy.utils
import folder_paths

from quant_core.checkpoints.opening import Opened, open_checkpoint
from quant_core.errors import QuantError, nearest
from quant_core.sources import list_models

_ALL_IN_ONE = "checkpoints"


def _models(kind: str) -> dict[str, Path]:
    """The models by the name that a list shows. ComfyUI's own lists leave out GGUF files and folders of shards."""
    found: dict[str, Path] = {}
    for folder, label in ((kind, ""), (_ALL_IN_ONE, f"{_ALL_IN_ONE}/")):
        for root in map(Path, folder_paths.get_folder_paths(folder)):
            for path in sorted(list_models(root)):
                found.setdefault(label + str(path.relative_to(root)), path)
    return found


def model_names(kind: str) -> list[str]:
    return list(_models(kind))


def model_path(kind: str, name: str) -> Path:
    models = {key.replace("\\", "/"): path for key, path in _models(kind).items()}
    path = models.get(name.replace("\\", "/"))
    if path is None:
        hint = f" The nearest name is {nearest(name, models, 1)[0]}." if models else ""
        raise QuantError(f"{name} is not in ComfyUI's {kind} folders. Put it there, and refresh the node's list.{hint}")
    return path


def open_model(path: Path) -> Opened:
    return open_checkpoint(path, fast=True, reader=lambda file: comfy.utils.load_torch_file(str(file)))
