"""Finds the layers whose statistics do not come from the user's prompts, and so can be saved in full."""

import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from quant_core.calibration.replay import tensors_in

_PATCH_AREAS = (1, 4, 16, 64)
"""The numbers of latent positions that one image token may cover."""
_CROSS_ATTENTION = re.compile(r"cross|attn2")
"""Cross-attention outputs one token for each image token, but each is a mixture of the prompt's tokens."""


class TokenCounts:
    """Identifies a diffusion model's layers that see only the image, by the number of tokens that they get."""

    def __init__(self) -> None:
        self._positions = self._text_tokens = 0

    def note_call(self, args: Any, kwargs: dict[str, Any]) -> None:
        latent, context = tensors_in(args)[0], kwargs.get("context")
        text_tokens = math.prod(context.shape[:-1]) if isinstance(context, Tensor) else latent.numel()
        self._positions = max(self._positions, latent.numel() // latent.shape[1])
        self._text_tokens = max(self._text_tokens, text_tokens)

    def picture_layers(self, most_tokens: Mapping[str, int]) -> set[str]:
        """Return the image-only layers. A token count that could also include the prompt does not qualify."""
        counts = {self._positions // area for area in _PATCH_AREAS if self._positions % area == 0}
        counts = {count for count in counts if count > self._text_tokens and count - self._text_tokens not in counts}
        return {name for name, count in most_tokens.items() if count in counts and not _CROSS_ATTENTION.search(name)}
