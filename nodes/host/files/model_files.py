"""Lists and finds the models and calibrations in ComfyUI's folders, and names new files."""

import contextlib
import filecmp
import glob
import re
from collections.abc import Iterator
from pathlib import Path

import comfy.utils
import folder_paths

from quant_core.checkpoints import paths
from quant_core.checkpoints.opening import OpenedFile, open_checkpoint
from quant_core.errors import QuantError, nearest
from quant_core.sources import list_models
from quant_core.sources.companions import with_companions

from .outputs import OutputKind, saved_files

_ALL_IN_ONE = "checkpoints"


def _roots(kind: str) -> list[Path]:
    if kind == OutputKind.CALIBRATION:
        return [Path(parent) / kind for parent in (folder_paths.models_dir, folder_paths.get_output_directory())]
    return list(map(Path, folder_paths.get_folder_paths(kind)))


def _in_folders(kind: str) -> Iterator[tuple[str, Path, Path]]:
    """Yield each file's name, root folder and path. ComfyUI's own lists omit GGUF files and sharded folders."""
    if kind == OutputKind.CALIBRATION:
        for root in _roots(kind):
            yield from ((path.relative_to(root).as_posix(), root, path) for path in sorted(root.rglob("*.safetensors")))
        return
    for folder, label in ((kind, ""), (_ALL_IN_ONE, f"{_ALL_IN_ONE}/")):
        for root in _roots(folder):
            yield from ((label + str(path.relative_to(root)), root, path) for path in sorted(list_models(root)))


def listed(kind: str) -> dict[str, Path]:
    """Return the files by their name in a node's list.

    Where several files have one name, the file that ComfyUI would choose gets it, and the others get longer names.
    """
    by_name: dict[str, Path] = {}
    for name, root, path in _in_folders(kind):
        if name in by_name and by_name[name].resolve() == path.resolve():
            continue
        longer_names = (f"{root.parent.name}/{root.name}/{name}", path.as_posix())
        by_name[next(option for option in (name, *longer_names) if option not in by_name)] = path
    known = set(by_name.values())
    return {**by_name, **{name: path for name, path in saved_files(kind).items() if path not in known}}


def model_names(kind: str) -> list[str]:
    return list(listed(kind))


def model_path(kind: str, name: str) -> Path:
    models = {key.replace("\\", "/"): path for key, path in listed(kind).items()}
    path = models.get(name.replace("\\", "/"))
    if path is None:
        hint = f" The nearest name is {nearest(name, models, 1)[0]}." if models else ""
        raise QuantError(f"{name} is not in ComfyUI's {kind} folders. Put it there, and refresh the node's list.{hint}")
    return path


def fingerprint(kind: str, *names: object) -> str:
    """Return a text that changes when one of the named files is deleted or replaced.

    ComfyUI passes None for a name that comes from another node. All files are then covered.
    """
    models = {key.replace("\\", "/"): path for key, path in listed(kind).items()}
    wanted = {str(name).replace("\\", "/") for name in names}
    paths = [path for name, path in models.items() if name in wanted or None in names]
    states = []
    for file in (file for path in paths for file in with_companions(path) or [path]):
        with contextlib.suppress(OSError):
            status = file.stat()
            states.append(f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ino}")
    return "\n".join(states)


def new_names(kind: str, prefix: str, suffix: str = "") -> Iterator[Path]:
    """Yield paths for a new file. Their numbers follow those of all listed files with this name, in any folder.

    An earlier file that the user moved to the models folder therefore cannot hide the new one in a list.
    """
    target = paths.resolve_prefix(Path(folder_paths.get_output_directory()), prefix)
    return paths.numbered(target.with_name(re.sub(r"\.\.+", ".", target.name) + suffix), listed(kind).values())


def first_copy_of(path: Path) -> Path:
    """If an earlier numbered file has the same bytes as this new one, delete the new one. Return the one left."""
    stem = path.name.rsplit("_", 2)[0]
    for other in sorted(path.parent.glob(f"{glob.escape(stem)}_[0-9]*_.safetensors"), reverse=True):
        if other != path and other.is_file() and filecmp.cmp(other, path, shallow=False):
            path.unlink()
            return other
    return path


def whereabouts(kind: str, path: Path, prefix: str, stock_loader: str = "") -> list[str]:
    """Return the lines that tell the user how to find a newly saved file in the loaders' lists."""
    name = next((name for name, other in listed(kind).items() if other == path), path.name)
    lines = [f"Press R to refresh the lists. It is listed as {name}."]
    if stock_loader and not any(map(path.is_relative_to, _roots(kind))):
        lines[0] += f" {stock_loader} lists it only after you move it to models/{kind}."
    if ".." in prefix.replace("\\", "/").rpartition("/")[2]:
        lines.append(
            "Repeated dots in filename_prefix became one dot, because ComfyUI refuses to download such a file."
        )
    return lines


def open_model(path: Path) -> OpenedFile:
    return open_checkpoint(path, fast=True, reader=lambda file: comfy.utils.load_torch_file(str(file)))
