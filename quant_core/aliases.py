"""Import paths of earlier releases, and the modules that hold their contents now."""

import importlib
import sys
from types import ModuleType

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


def install() -> None:
    for old, new in _IN_PICKLES.items():
        place, _, name = old.rpartition(".")
        module = importlib.import_module(f"{__package__}.{place}")
        setattr(module, name, getattr(module, new))
    for old, places in MOVED.items():
        module, *others = (importlib.import_module(f"{__package__}.{place}") for place in places)
        if others:
            parts, module = (*others, module), ModuleType(f"{__package__}.{old}")
            vars(module).update({k: v for part in parts for k, v in vars(part).items() if not k.startswith("_")})
        sys.modules[f"{__package__}.{old}"] = module
        parent, _, name = f"{__package__}.{old}".rpartition(".")
        setattr(sys.modules[parent], name, module)
