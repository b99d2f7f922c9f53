"""The text encoders in an all-in-one checkpoint, and those of them that Load Checkpoint reads when quantized."""

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from .families import Identity, identify
from .prefixes import CHECKPOINT

_ENCODER = re.compile(r"((?:text_encoders|cond_stage_model|conditioner\.embedders)(?:\.\w+)?)\.(?:transformer|model)\.")


def _behind(*names: str, root: str = "text_encoders") -> tuple[str, ...]:
    return tuple(f"{root}.{name}" for name in names)


READ_QUANTIZED = {
    "Flux.1": _behind("t5xxl"),
    "Flux.2": _behind("qwen3_4b", "qwen3_8b", "mistral3_24b"),
    "Chroma": _behind("t5xxl", root="cond_stage_model"),
    "SD3.5": _behind("t5xxl"),
    "LTX": _behind("t5xxl"),
    "Wan 2.x": _behind("umt5xxl"),
    "HunyuanVideo": _behind("llama", "qwen25_7b"),
    "Z-Image and Lumina 2": _behind("gemma2_2b", "qwen3_4b"),
    "Qwen-Image": _behind("qwen25_7b"),
    "Krea 2": _behind("qwen3vl_4b"),
    "MiniMax H3": _behind("qwen3vl_32b"),
    "Anima": _behind("qwen3_06b", root="cond_stage_model"),
}
"""By the family's preset. For any other encoder it builds float layers, which would take codes for weights."""


def encoders_in(tensors: Mapping[str, Tensor], model: Identity) -> tuple[list[Identity], list[str]]:
    """The encoders that may be quantized, and the prefixes of the others."""
    names = {match[0]: match[1] for match in map(_ENCODER.match, tensors) if match and model.prefix == CHECKPOINT}
    readable = READ_QUANTIZED.get(model.family.preset, ()) if model.family else ()
    found = []
    for prefix in (prefix for prefix, name in names.items() if name in readable):
        own = identify({key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)})
        found.append(replace(own, prefix=prefix + own.prefix))
    return found, [prefix for prefix, name in names.items() if name not in readable]
