"""Removes the vision and audio parts that a text encoder's files lack, so that using one is a clear error."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from quant_core.errors import QuantError

PARTS = {
    "image": ("visual", "vision_model", "multi_modal_projector"),
    "audio": ("audio_model", "audio_projector"),
}
"""The modules of an encoder that read each kind of input."""


class MissingPart(nn.Module):
    """Takes the place of a module whose weights no file had, and raises when it is called."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise QuantError(self.message)


def _checked_preprocess_embed(
    messages: Mapping[str, str], encoder: Any, embed: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Replaces `preprocess_embed`, which may use other attributes of a missing part before it calls `forward`."""
    if message := messages.get("audio" if embed.get("type") == "audio" else "image"):
        raise QuantError(message)
    return type(encoder).preprocess_embed(encoder, embed, *args, **kwargs)


def modules_for(encoder: nn.Module, kind: str) -> list[str]:
    return [name for name in PARTS[kind] if encoder._modules.get(name) is not None]


def lacking(encoder: nn.Module, kind: str, missing: Collection[str]) -> list[str]:
    """Return the keys of the missing parameters in the modules that read this kind of input."""
    own = (
        f"{name}.{key}"
        for name in modules_for(encoder, kind)
        for key, _ in encoder.get_submodule(name).named_parameters()
    )
    return [key for key in own if key in missing]


def leave_out(encoder: Any, messages: Mapping[str, str]) -> None:
    """Remove the modules for each kind of input in `messages`, which gives the error to raise for that kind."""
    for kind, message in messages.items():
        for name in modules_for(encoder, kind):
            setattr(encoder, name, MissingPart(message))
    if messages:
        encoder.preprocess_embed = functools.partial(_checked_preprocess_embed, dict(messages), encoder)
