"""Finds the text encoders in a file, and renames their tensors to the names that ComfyUI expects."""

import re
from pathlib import Path

import comfy.utils
import sentencepiece
from torch import Tensor

from quant_core.checkpoints.opening import OpenedFile
from quant_core.comfy_format.encoder_names import SENTENCEPIECE, TOKENIZERS, tokenizer_key, with_encoder_names
from quant_core.comfy_format.prefixes import behind
from quant_core.errors import QuantError
from quant_core.sources.companions import TOKENIZER_FILES

from .vision import EncoderFile

_IN_CHECKPOINT = re.compile(
    r"(text_encoders\.\w+|conditioner\.embedders\.\d+|text_encoder_\d|"
    r"(cond_stage_model|text_encoder|te)(\.(\d|clip_\w|\w*t5\w*|\w+(?=\.transformer\.)(?<!\.model)))?)\."
)
"""What ComfyUI, the original checkpoints and stable-diffusion.cpp put in front of an encoder's keys."""
_LTX_PROJECTION = "text_embedding_projection."


def _unwrapped(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the key prefix that an all-in-one checkpoint puts on an encoder, and convert OpenCLIP's names."""
    for prefix in ("", "model."):
        if f"{prefix}transformer.resblocks.0.ln_1.weight" in tensors:
            return comfy.utils.clip_text_transformers_convert(behind(prefix, tensors), "", "")
    if inside := behind("transformer.", tensors):
        return inside | {key: tensors[key] for key in ("text_projection",) if key in tensors}
    return tensors


def encoders_in(path: Path, opened: OpenedFile) -> list[EncoderFile]:
    """Return the file's text encoders. Only an all-in-one checkpoint has more than one.

    LTX-2's text projection counts as an encoder, as it does in ComfyUI.
    """
    tensors = opened.tensors
    by_prefix: dict[str, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        if (match := _IN_CHECKPOINT.match(key)) and _LTX_PROJECTION not in key:
            by_prefix.setdefault(match[0], {})[key.removeprefix(match[0])] = value
    with_layers = (part for part in by_prefix.values() if any(value.ndim == 2 for value in part.values()))
    parts = [with_encoder_names(_unwrapped(part)) for part in with_layers]
    if not parts:
        return [EncoderFile(path, with_encoder_names(_unwrapped(tensors)), opened.metadata)]
    tokenizers = {key.removeprefix("text_encoders."): v for key, v in tensors.items() if key.endswith(TOKENIZERS)}
    encoders = [EncoderFile(path, tokenizers | part, opened.metadata) for part in parts]
    projection = behind(_LTX_PROJECTION, tensors) | behind(f"text_encoders.{_LTX_PROJECTION}", tensors)
    if projection:
        encoders.append(EncoderFile(path, {_LTX_PROJECTION + key: v for key, v in projection.items()}, opened.metadata))
    return encoders


def require_tokenizer(encoder: EncoderFile) -> None:
    key = tokenizer_key(encoder.tensors)
    if key and key not in encoder.tensors:
        raise QuantError(
            f"It has no tokenizer, and ComfyUI does not include one for this encoder. Move {encoder.path.name} into a "
            f"folder of its own. Then put the model's {' or '.join(TOKENIZER_FILES[key])} into that folder, or into a "
            "folder named tokenizer next to it."
        )
    if key == SENTENCEPIECE:
        try:
            sentencepiece.SentencePieceProcessor(model_proto=encoder.tensors[key].numpy().tobytes())
        except (RuntimeError, TypeError) as error:
            raise QuantError(
                "Its tokenizer is cut off, or is not a SentencePiece model. Download the tokenizer again."
            ) from error
