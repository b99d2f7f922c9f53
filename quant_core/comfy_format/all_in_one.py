"""Find the text encoders in an all-in-one checkpoint, and tell which of them Load Checkpoint reads when quantized."""

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from .identity import ModelIdentity, identify
from .prefixes import CHECKPOINT, behind

_ENCODER = re.compile(r"((?:text_encoders|cond_stage_model|conditioner\.embedders)(?:\.\w+)?)\.(?:transformer|model)\.")


def encoders_in(tensors: Mapping[str, Tensor], model: ModelIdentity) -> tuple[list[ModelIdentity], list[str]]:
    """Return the encoders that may be quantized, and the prefixes of the others."""
    names = {match[0]: match[1] for match in map(_ENCODER.match, tensors) if match and model.prefix == CHECKPOINT}
    readable = model.family.encoders if model.family else ()
    found = []
    for prefix in (prefix for prefix, name in names.items() if name in readable):
        own = identify(behind(prefix, tensors))
        found.append(replace(own, prefix=prefix + own.prefix))
    return found, [prefix for prefix, name in names.items() if name not in readable]
