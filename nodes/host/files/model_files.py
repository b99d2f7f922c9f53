"""The models and calibrations in ComfyUI's folders."""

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
    """Each file's name, its folder and its path. ComfyUI's own lists leave out GGUF files and folders of shards."""
    if kind == OutputKind.CALIBRATION:
        for root in _roots(kind):
            yield from ((path.relative_to(root).as_posix(), root, path) for path in sorted(root.rglob("*.safetensors")))
        return
    for folder, label in ((kind, ""), (_ALL_IN_ONE, f"{_ALL_IN_ONE}/")):
        for root in _roots(folder):
            yield from ((label + str(path.relative_to(root)), root, path) for path in sorted(list_models(root)))


def listed(kind: str) -> dict[str, Path]:
    """The files by the name that a list shows. Of several with one name, ComfyUI's own choice keeps it."""
    found: dict[str, Path] = {}
    for name, root, path in _in_folders(kind):
        if name in found and found[name].resolve() == path.resolve():
            continue
        further = (f"{root.parent.name}/{root.name}/{name}", path.as_posix())
        found[next(option for option in (name, *further) if option not in found)] = path
    known = set(found.values())
    return {**found, **{name: path for name, path in saved_files(kind).items() if path not in known}}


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
    """Changes when a file is deleted or replaced. A name that comes from another node is None, and may be any."""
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
    """Numbered past every listed file of that name, so that one that was moved cannot hide the new one."""
    target = paths.resolve_prefix(Path(folder_paths.get_output_directory()), prefix)
    return paths.numbered(target.with_name(re.sub(r"\.\.+", ".", target.name) + suffix), listed(kind).values())


def first_copy_of(path: Path) -> Path:
    """The file that was just saved, unless an earlier number holds the same bytes. Then the new one is deleted."""
    stem = path.name.rsplit("_", 2)[0]
    for other in sorted(path.parent.glob(f"{glob.escape(stem)}_[0-9]*_.safetensors"), reverse=True):
        if other != path and other.is_file() and filecmp.cmp(other, path, shallow=False):
            path.unlink()
            return other
    return path


def whereabouts(kind: str, path: Path, prefix: str, stock_loader: str = "") -> list[str]:
    """Lines on how the loaders come to list a file that was just saved."""
    name = next((name for name, other in listed(kind).items() if other == path), path.name)
    lines = [f"Press R to refresh the lists. It is listed as {name}."]
    if stock_loader and not any(map(path.is_relative_to, _roots(kind))):
        lines[0] += f" {stock_loader} lists it only after you move it to models/{kind}."
    if ".." in prefix.replace("\\", "/").rpartition("/")[2]:
        lines.append("Its name has one dot where the prefix has several, as ComfyUI would not let you download it.")
    return lines


def open_model(path: Path) -> OpenedFile:
    return open_checkpoint(path, fast=True, reader=lambda file: comfy.utils.load_torch_file(str(file)))
