"""Import paths of earlier releases, and the modules that hold their contents now."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "adoption": ("dialects.adoption", "pipeline.repack"),
    "cache": ("checkpoints.cache",),
    "cancel": ("support.cancel",),
    "checkpoint": ("checkpoints.opening",),
    "convert": ("checkpoints.convert",),
    "devices": ("support.devices",),
    "files": ("checkpoints.files",),
    "foreign": ("checkpoints.foreign",),
    "guard": ("comfy_format.guard",),
    "guidance": ("planning.guidance",),
    "libraries": ("support.libraries",),
    "limits": ("support.limits",),
    "loading": ("checkpoints.loading",),
    "measure": ("pipeline.measure",),
    "paths": ("checkpoints.paths",),
    "planning.fit": ("fitting.fit",),
    "planning.keys": ("comfy_format.families", "pipeline.survey"),
    "quantize_file": ("cli.quantize_file",),
    "report": ("pipeline.report",),
    "state": ("checkpoints.state",),
    "terminal": ("cli.terminal",),
}
_IN_PICKLES = {"solvers.error_feedback.Inputs": "Hessian"}


def _module(old: str) -> ModuleType:
    module, *others = (importlib.import_module(f"{__package__}.{place}") for place in MOVED[old])
    if others:
        parts, module = (*others, module), ModuleType(f"{__package__}.{old}")
        vars(module).update({k: v for part in parts for k, v in vars(part).items() if not k.startswith("_")})
    return module


class _Finder:
    """For an old path that is imported before the library itself."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader) if package == __package__ and old in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _module(module.__name__.partition(".")[2])


def install_finder() -> None:
    finder: Any = _Finder()
    sys.meta_path.append(finder)


def install() -> None:
    """Makes the old paths attributes of their packages too."""
    for old, new in _IN_PICKLES.items():
        place, _, name = old.rpartition(".")
        module = importlib.import_module(f"{__package__}.{place}")
        setattr(module, name, getattr(module, new))
    for old in MOVED:
        importlib.import_module(f"{__package__}.{old}")
