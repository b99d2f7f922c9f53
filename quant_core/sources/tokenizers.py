"""Rebuild a tokenizer's own file from GGUF's metadata or a tokenizer.json, as the tensor that ComfyUI expects."""

import base64
import json
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..comfy_format.encoder_names import SENTENCEPIECE, TEKKEN, TOKENIZER_JSON
from ..errors import Unreadable

Field = Callable[[str], Any]
_NORMAL_PIECE, _UNKNOWN_PIECE, _CONTROL_PIECE, _ADDED_PIECE, _BYTE_PIECE = 1, 2, 3, 4, 6
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_CONTROLS = ("<pad>", "<s>", "</s>", "<bos>", "<eos>")
_PIECE_FIELDS = {46: "<bos>", 47: "<eos>"}
"""The SentencePiece trainer fields that name Gemma's start and end tokens, which are not `<s>` and `</s>`."""


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _kind(token: str, stated: int) -> int:
    """Correct a token's type.

    Converters mark all special tokens as control pieces, which SentencePiece never matches.
    """
    if token == "<unk>":
        return _UNKNOWN_PIECE
    if token in _CONTROLS and stated != _NORMAL_PIECE:
        return _CONTROL_PIECE
    return _ADDED_PIECE if stated == _CONTROL_PIECE else stated


def sentencepiece(field: Field, is_t5: bool) -> dict[str, Tensor]:
    """Build the SentencePiece model of UMT5, Gemma 2 or Gemma 3."""
    tokens, scores, kinds = (field(f"tokenizer.ggml.{name}") for name in ("tokens", "scores", "token_type"))
    if not (tokens and scores and kinds):
        return {}
    pieces = [
        _message(1, _message(1, token.encode()) + b"\x15" + struct.pack("<f", score) + _number(3, _kind(token, kind)))
        for token, score, kind in zip(tokens, scores, kinds, strict=True)
    ]
    trainer = _number(3, 1 if is_t5 else 2) + _number(35, _BYTE_PIECE in kinds)  # Unigram or BPE; byte fallback.
    trainer += b"".join(_message(number, name.encode()) for number, name in _PIECE_FIELDS.items() if name in tokens)
    normalizer = _message(2, bytes(field("tokenizer.ggml.precompiled_charsmap") or b""))
    for number, name in ((3, "add_space_prefix"), (4, "remove_extra_whitespaces")):
        stated = field(f"tokenizer.ggml.{name}")
        normalizer += _number(number, is_t5 if stated is None else bool(stated))
    model = b"".join(pieces) + _message(2, trainer) + _message(3, normalizer)
    return {SENTENCEPIECE: _tensor(model)}


def byte_pairs(field: Field) -> dict[str, Tensor]:
    """Build Gemma 4's tokenizer.json: byte-pair encoding with `▁` for spaces, and with byte fallback."""
    tokens, kinds, merges = (field(f"tokenizer.ggml.{name}") for name in ("tokens", "token_type", "merges"))
    if not (tokens and kinds and merges):
        return {}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": token, "special": kind == _CONTROL_PIECE, **flags}
        for number, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (_CONTROL_PIECE, _ADDED_PIECE)
    ]
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    model = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": [merge.split(" ") for merge in merges],
        },
    }
    return {TOKENIZER_JSON: _tensor(json.dumps(model).encode())}


def tekken(field: Field) -> dict[str, Tensor]:
    """Build Mistral's tekken.json. The special tokens come first, and the rest use GPT-2's byte-to-Unicode mapping."""
    tokens, kinds = field("tokenizer.ggml.tokens"), field("tokenizer.ggml.token_type")
    if not tokens or not kinds:
        return {}
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    byte_of = dict(enumerate((byte for byte in range(256) if byte not in printable), start=256))
    special = kinds.index(_NORMAL_PIECE)
    spelled = (base64.b64encode(token.translate(byte_of).encode("latin-1")).decode() for token in tokens[special:])
    model = {
        "config": {"default_vocab_size": len(tokens), "default_num_special_tokens": special},
        "vocab": [{"rank": rank, "token_bytes": text} for rank, text in enumerate(spelled)],
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(tokens[:special])],
    }
    return {TEKKEN: _tensor(json.dumps(model).encode())}


def _steps(stage: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """Flatten a tokenizer.json's normalizer or pre-tokenizer, which may be a nested sequence, into its steps."""
    inner = (stage or {}).get("normalizers") or (stage or {}).get("pretokenizers")
    return [step for part in inner for step in _steps(part)] if inner else [stage or {}]


def _pieces(content: Mapping[str, Any]) -> list[tuple[str, float, int]]:
    """Return each token's text, score and type, in the order of their ids."""
    model = content["model"]
    if model["type"] == "Unigram":
        scored = dict(enumerate(model["vocab"]))
    else:  # SentencePiece applies the merge whose result has the highest score, so the score is minus the rank.
        merges = ["".join(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
        ranks = {token: rank for rank, token in reversed(list(enumerate(merges)))}
        scored = {number: (token, -ranks.get(token, len(merges))) for token, number in model["vocab"].items()}
    pieces = {
        number: (token, score, _BYTE_PIECE if model.get("byte_fallback") and _BYTE.fullmatch(token) else _NORMAL_PIECE)
        for number, (token, score) in scored.items()
    }
    for added in content.get("added_tokens") or ():
        pieces[added["id"]] = (added["content"], 0, _CONTROL_PIECE if added.get("special") else _ADDED_PIECE)
    return [pieces[number] for number in range(len(pieces))]


def from_transformers(content: Mapping[str, Any], key: str) -> Tensor:
    """Convert a tokenizer.json to a SentencePiece model or to Mistral's tekken.json, as `key` requires."""
    steps = {step.get("type"): step for name in ("normalizer", "pre_tokenizer") for step in _steps(content.get(name))}
    if content.get("model", {}).get("type") not in ("Unigram", "BPE") or ("ByteLevel" in steps) != (key == TEKKEN):
        raise Unreadable(
            "it is not the kind of tokenizer that this text encoder uses",
            "Replace it with the one that was published with the text encoder",
        )
    tokens, scores, kinds = map(list, zip(*_pieces(content), strict=True))
    is_t5, spaces = content["model"]["type"] == "Unigram", steps.get("Metaspace")
    fields = {
        "tokens": tokens,
        "scores": scores,
        "token_type": kinds,
        "precompiled_charsmap": base64.b64decode(steps.get("Precompiled", {}).get("precompiled_charsmap") or ""),
        "add_space_prefix": spaces is not None and spaces.get("prepend_scheme") != "never",
    }
    field = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}.get
    return (tekken(field) if key == TEKKEN else sentencepiece(field, is_t5))[key]


def _varint(value: int) -> bytes:
    if value < 0:
        raise ValueError("its tokenizer is damaged")
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _number(field: int, value: int) -> bytes:
    """Encode an integer field of a protocol buffer."""
    return _varint(field << 3) + _varint(value)


def _message(field: int, data: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(data)) + data
