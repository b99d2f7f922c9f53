"""Validate and expand the `filename_prefix` that a user types, and number the files as ComfyUI does."""

import itertools
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import QuantError, cut

_FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_DATES = {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H", "minute": "%M", "second": "%S"}
"""The placeholders, such as `%year%`, that ComfyUI's own save nodes replace in a prefix."""
_DATE_FIELDS = {"y": "tm_year", "M": "tm_mon", "d": "tm_mday", "h": "tm_hour", "m": "tm_min", "s": "tm_sec"}
"""The letters that ComfyUI's interface replaces inside `%date:...%`."""
_LONGEST_NAME = 200


def _dated(prefix: str) -> str:
    now = time.localtime()

    def field(letters: re.Match[str]) -> str:
        number = f"{getattr(now, _DATE_FIELDS[letters[0][0]]):0{len(letters[0])}}"
        return number[-2:] if letters[0] == "yy" else number

    prefix = re.sub("%date:([^%]*)%", lambda form: re.sub("yyyy|yy|MM?|dd?|hh?|mm?|ss?", field, form[1]), prefix)
    return re.sub(f"%({'|'.join(_DATES)})%", lambda match: time.strftime(_DATES[match[1]], now), prefix)


def resolve_prefix(folder: Path, prefix: str) -> Path:
    """Return the path that `prefix` names inside `folder`.

    Windows' rules apply everywhere, so workflows are portable.
    """
    dated = _dated(prefix)
    parts = dated.strip().replace("\\", "/").removesuffix(".safetensors").split("/")
    problem = ""
    if not parts[-1].strip("."):
        problem = "has no file name"
    elif not parts[0] or ".." in parts or re.match("[A-Za-z]:", parts[0]):
        problem = "points outside the output folder"
    elif found := _FORBIDDEN.search(dated.strip()):
        problem = f"holds {found[0]!r}, which is not allowed in a file name"
    elif any(_DEVICE.fullmatch(part) or (part != "." and part.endswith((".", " "))) for part in parts[:-1]) or (
        "." in parts[-1] and _DEVICE.fullmatch(parts[-1])
    ):
        problem = "has a name that Windows does not allow"
    elif any(len(part.encode(errors="replace")) > _LONGEST_NAME for part in parts):
        problem = "is too long"
    elif not folder.joinpath(*parts).parent.resolve().is_relative_to(folder.resolve()):
        problem = "points outside the output folder"
    if problem:
        raise QuantError(
            f"The filename_prefix {cut(prefix, 120)!r} {problem}. Use a name such as 'diffusion_models/my_model'."
        )
    return folder.joinpath(*parts)


def numbered(prefix: Path, others: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield numbered names in ComfyUI's style, starting after the highest number in the folder or among `others`."""
    pattern = re.compile(rf"{re.escape(prefix.name)}_(\d+)_\.safetensors", re.IGNORECASE)
    siblings = prefix.parent.iterdir() if prefix.parent.is_dir() else ()
    used = [int(match[1]) for path in (*siblings, *others) if (match := pattern.fullmatch(path.name))]
    for number in itertools.count(max(used, default=0) + 1):
        yield prefix.with_name(f"{prefix.name}_{number:05}_.safetensors")
