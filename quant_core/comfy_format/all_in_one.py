"""The text encoders in an all-in-one checkpoint, and those of them that Load Checkpoint reads when quantized."""

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from .families import Identity, identify
from .prefixes import CHECKPOINT

_ENCODER = re.compile(r"(?:text_encoders\.(\w+)|cond_stage_model|conditioner\.embedders\.\d+)\.(?:transformer|model)\.")
READ_QUANTIZED = {
    "Flux.1": ("t5xxl",),
    "Flux.2": ("qwen3_4b", "qwen3_8b", "mistral3_24b"),
    "Chroma": ("t5xxl",),
    "SD3.5": ("t5xxl",),
    "LTX": ("t5xxl",),
    "Wan 2.x": ("umt5xxl",),
    "HunyuanVideo": ("llama", "qwen25_7b"),
    "Z-Image and Lumina 2": ("gemma2_2b", "qwen3_4b"),
    "Qwen-Image": ("qwen25_7b",),
    "Krea 2": ("qwen3vl_4b",),
    "MiniMax H3": ("qwen3vl_32b",),
    "Anima": ("qwen3_06b",),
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
