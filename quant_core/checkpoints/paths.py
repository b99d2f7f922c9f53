"""File names that users type."""

import itertools
import re
import time
from collections.abc import Iterator
from pathlib import Path

from ..errors import QuantError

_FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_DATES = {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H", "minute": "%M", "second": "%S"}
"""What ComfyUI's own save nodes replace in a prefix."""
_LONGEST_NAME = 200


def resolve_prefix(folder: Path, prefix: str) -> Path:
    """The path that `prefix` names inside `folder`. Windows' rules apply everywhere, so that workflows travel."""
    now = time.localtime()
    dated = re.sub(f"%({'|'.join(_DATES)})%", lambda match: time.strftime(_DATES[match[1]], now), prefix)
    parts = dated.strip().replace("\\", "/").removesuffix(".safetensors").split("/")
    problem = ""
    if not parts[-1].strip("."):
        problem = "has no file name"
    elif not parts[0] or ".." in parts or re.match("[A-Za-z]:", parts[0]):
        problem = "points outside the output folder"
    elif found := _FORBIDDEN.search(prefix.strip()):
        problem = f"holds {found[0]!r}, which a file name cannot"
    elif any(_DEVICE.fullmatch(part) or (part != "." and part.endswith((".", " "))) for part in parts[:-1]) or (
        "." in parts[-1] and _DEVICE.fullmatch(parts[-1])
    ):
        problem = "has a name that Windows does not allow"
    elif any(len(part.encode(errors="replace")) > _LONGEST_NAME for part in parts):
        problem = "is too long"
    elif not folder.joinpath(*parts).parent.resolve().is_relative_to(folder.resolve()):
        problem = "points outside the output folder"
    if problem:
        raise QuantError(f"The filename_prefix {prefix!r} {problem}. Use a name such as 'diffusion_models/my_model'.")
    return folder.joinpath(*parts)


def numbered(prefix: Path) -> Iterator[Path]:
    """Names in ComfyUI's style, from the number after the highest one in use."""
    pattern = re.compile(rf"{re.escape(prefix.name)}_(\d+)_\.safetensors", re.IGNORECASE)
    siblings = prefix.parent.iterdir() if prefix.parent.is_dir() else ()
    used = [int(match[1]) for path in siblings if (match := pattern.fullmatch(path.name))]
    for number in itertools.count(max(used, default=0) + 1):
        yield prefix.with_name(f"{prefix.name}_{number:05}_.safetensors")
