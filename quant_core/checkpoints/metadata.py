"""Choose which of the original file's metadata is copied into a file that is made from it.

What describes the model and its licence is copied, even under unknown names, since a loader may build the model from
it. Prompts, workflows, training records and paths are left out, whether they are recognised by name or by content.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

_STALE_HASHES = ("modelspec.hash_sha256", "sshs_model_hash", "sshs_legacy_hash")
_TOOL_RECORDS = re.compile(r"(ss_(?!base_model_version$)|ot_|sd_merge_).*|parameters|modelspec\.thumbnail")
"""Matches what kohya's scripts, OneTrainer and AUTOMATIC1111 record. A thumbnail may embed its workflow."""
_PRIVATE_NAME = re.compile(
    r"(^|_)(prompts?|workflows?|datasets?|pnginfo)(_|$)"
    r"|(^|_)(captions?|tag_frequency|dirs?|directory|folders?|paths?|cwd|argv|command|user_?name|host_?name)$"
)
_GENERATION = re.compile(r'"(class_type|widgets_values)\\*"|Negative prompt:|Steps: \d+, Sampler:')
"""Matches a ComfyUI graph, or AUTOMATIC1111's generation parameters."""
_PATH = re.compile(
    r"""(?: \b[A-Za-z]:(?:\\|/(?!/)) | \bfile:/ | \\\\[\w.?$-]+\\    # A drive, a file URL or a network share.
          | (?<![^\s"'(=,;\[]) (?: (?:~|\.\.?)[/\\] | /[\w.-]+/ | [\w.%-]+\\[\w .-]+\\ )
          | (?<=:) /[\w.-]+/
        ) .*  # A folder's name may hold spaces, so the rest of the line goes too.
    """,
    re.VERBOSE,
)
_MAX_DEPTH = 32
"""JSON that is nested more deeply than this is dropped. No model config is that deep."""


def _is_private(name: str, value: Any) -> bool:
    """Return whether an entry's name marks it as private. A number or boolean, like `max_prompt_length`, never is."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    is_named = _TOOL_RECORDS.fullmatch(name) or _PRIVATE_NAME.search(words) or _PATH.search(name)
    return bool(is_named) and isinstance(value, str | list | dict)


def _public_text(text: str, depth: int) -> str | None:
    if _GENERATION.search(text):
        return None
    try:
        value = json.loads(text)
    except RecursionError:
        return None
    except ValueError:
        value = None
    if isinstance(value, str | list | dict):
        public = _public_part(value, depth + 1)
        if public == value:
            return text
        return json.dumps(public) if public else None
    return None if _PATH.match(text) else _PATH.sub("[path]", text)


def _public_part(value: Any, depth: int) -> Any:
    """Return a JSON value without its private members, or None if all of it is private."""
    if depth > _MAX_DEPTH:
        return None
    if isinstance(value, str):
        return _public_text(value, depth)
    if isinstance(value, list):
        return [_public_part(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    members = {name: _public_part(item, depth + 1) for name, item in value.items() if not _is_private(name, item)}
    return {name: item for name, item in members.items() if item is not None or value[name] is None}


def carried_over(metadata: Mapping[str, str]) -> dict[str, str]:
    return _public_part({key: text for key, text in metadata.items() if key not in _STALE_HASHES}, 0)
