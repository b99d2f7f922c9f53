"""Import paths of earlier releases, and the modules that hold their contents now."""

import importlib
import sys
from types import ModuleType

MOVED = {
    "guard": ("comfy_format.guard",),
    "planning.keys": ("comfy_format.families", "pipeline.survey"),
}


def install() -> None:
    for old, places in MOVED.items():
        module, *others = (importlib.import_module(f"{__package__}.{place}") for place in places)
        if others:
            parts, module = (*others, module), ModuleType(f"{__package__}.{old}")
            vars(module).update({k: v for part in parts for k, v in vars(part).items() if not k.startswith("_")})
        sys.modules[f"{__package__}.{old}"] = module
        parent, _, name = f"{__package__}.{old}".rpartition(".")
        setattr(sys.modules[parent], name, module)
