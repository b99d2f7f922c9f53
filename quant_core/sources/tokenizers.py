"""Rebuild a tokenizer's own file from GGUF's metadata, as the tensor in which ComfyUI expects it."""

import base64
import json
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Field = Callable[[str], Any]
_NORMAL_PIECE, _CONTROL_PIECE, _ADDED_PIECE, _BYTE_PIECE = 1, 3, 4, 6


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def sentencepiece(field: Field, is_t5: bool) -> dict[str, Tensor]:
    """Of UMT5, and of Gemma 2 and 3."""
    tokens, scores, kinds = (field(f"tokenizer.ggml.{name}") for name in ("tokens", "scores", "token_type"))
    if not (tokens and scores and kinds):
        return {}
    pieces = [
        _message(1, _message(1, token.encode()) + b"\x15" + struct.pack("<f", score) + _number(3, kind))
        for token, score, kind in zip(tokens, scores, kinds, strict=True)
    ]
    trainer = _number(3, 1 if is_t5 else 2) + _number(35, _BYTE_PIECE in kinds)  # Unigram or BPE; byte fallback.
    normalizer = _message(2, bytes(field("tokenizer.ggml.precompiled_charsmap") or b""))
    for number, name in ((3, "add_space_prefix"), (4, "remove_extra_whitespaces")):
        stated = field(f"tokenizer.ggml.{name}")
        normalizer += _number(number, is_t5 if stated is None else bool(stated))
    model = b"".join(pieces) + _message(2, trainer) + _message(3, normalizer)
    return {"spiece_model": _tensor(model)}


def byte_pairs(field: Field) -> dict[str, Tensor]:
    """Gemma 4's tokenizer.json: merges over text whose spaces are `▁`, with single bytes for what they leave."""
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
    return {"tokenizer_json": _tensor(json.dumps(model).encode())}


def tekken(field: Field) -> dict[str, Tensor]:
    """Mistral's tekken.json. The special tokens come first; the rest are in GPT-2's letters for bytes."""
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
    return {"tekken_model": _tensor(json.dumps(model).encode())}


def _varint(value: int) -> bytes:
    if value < 0:
        raise ValueError("its tokenizer is damaged")
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _number(field: int, value: int) -> bytes:
    """A field of a protocol buffer."""
    return _varint(field << 3) + _varint(value)


def _message(field: int, data: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(data)) + data
