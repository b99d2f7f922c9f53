"""The parts of an encoder that its files leave out. They take no memory, and using one is an error."""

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
    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise QuantError(self.message)


def _checked(messages: Mapping[str, str], encoder: Any, embed: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """ComfyUI may ask a tower for more than its `forward`."""
    if message := messages.get("audio" if embed.get("type") == "audio" else "image"):
        raise QuantError(message)
    return type(encoder).preprocess_embed(encoder, embed, *args, **kwargs)


def modules_for(encoder: nn.Module, kind: str) -> list[str]:
    return [name for name in PARTS[kind] if encoder._modules.get(name) is not None]


def lacking(encoder: nn.Module, kind: str, missing: Collection[str]) -> list[str]:
    """The parameters for this kind of input that no file had."""
    own = (
        f"{name}.{key}"
        for name in modules_for(encoder, kind)
        for key, _ in encoder.get_submodule(name).named_parameters()
    )
    return [key for key in own if key in missing]


def leave_out(encoder: Any, messages: Mapping[str, str]) -> None:
    """`messages` has the error for each kind of input that the encoder is not to take."""
    for kind, message in messages.items():
        for name in modules_for(encoder, kind):
            setattr(encoder, name, MissingPart(message))
    if messages:
        encoder.preprocess_embed = functools.partial(_checked, dict(messages), encoder)
