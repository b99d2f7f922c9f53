"""Undo what llama.cpp's converter does to a text encoder: its names, its row order, and its tokenizer's form."""

import base64
import json
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_T5 = {
    "token_embd": "shared",
    "enc.output_norm": "encoder.final_layer_norm",
    "attn_q": "layer.0.SelfAttention.q",
    "attn_k": "layer.0.SelfAttention.k",
    "attn_v": "layer.0.SelfAttention.v",
    "attn_o": "layer.0.SelfAttention.o",
    "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
    "attn_norm": "layer.0.layer_norm",
    "ffn_gate": "layer.1.DenseReluDense.wi_0",
    "ffn_up": "layer.1.DenseReluDense.wi_1",
    "ffn_down": "layer.1.DenseReluDense.wo",
    "ffn_norm": "layer.1.layer_norm",
}
_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_norm": "input_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_norm": "post_attention_layernorm",
}
_GEMMA = _LLAMA | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_NAMES = {
    **dict.fromkeys(("t5", "t5encoder"), _T5),
    **dict.fromkeys(("llama", "mistral3", "qwen2", "qwen2vl", "qwen3", "qwen3vl"), _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3"), _GEMMA),
}
ARCHITECTURE = "llama_cpp.architecture"
WITH_VISION = ("qwen2vl", "qwen3vl", "qwen35", "gemma3", "gemma4")
_BLOCK = re.compile(r"(enc\.)?blk\.(\d+)\.(\w+)")
_NORMAL_PIECE, _BYTE_PIECE = 1, 6


class Fixes:
    """The corrections for one file's architecture. Image and video models keep their names, and need almost none."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields, self._architecture = fields, str(fields.get("general.architecture"))
        self._names = _NAMES.get(self._architecture, {})

    def name(self, name: str) -> str | None:
        """ComfyUI's name for a tensor. None for the rotary factors, which ComfyUI computes itself."""
        layer, _, part = name.rpartition(".")
        if self._names and layer == "rope_freqs":
            return None
        block = _BLOCK.fullmatch(layer)
        if block and block[3] in self._names:
            return f"{'encoder.block' if block[1] else 'model.layers'}.{block[2]}.{self._names[block[3]]}.{part}"
        return f"{self._names[layer]}.{part}" if layer in self._names else name

    def finish(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The first T5 has no gate, and calls its one input layer `wi`."""
        if self._names is _T5 and not any(".wi_0." in key for key in tensors):
            return {key.replace(".wi_1.", ".wi."): value for key, value in tensors.items()}
        return tensors

    def metadata(self) -> dict[str, str]:
        """What the tensors do not tell: that pictures are read by a part in another file."""
        return {ARCHITECTURE: self._architecture} if self._architecture in WITH_VISION else {}

    def shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """GGUF drops a leading 1, which Z-Image's padding tokens have."""
        return (1, *shape) if name.endswith("_pad_token") and len(shape) == 1 else shape

    def values(self, name: str, data: Tensor) -> Tensor:
        """Takes floats, or blocks with one row of bytes for each row of the matrix."""
        if self._names is _GEMMA and name.endswith("norm.weight"):
            return data.float() - 1
        if self._architecture in ("llama", "mistral3") and re.search(r"\.[qk]_proj\.", name):
            heads = self._fields.get(f"{self._architecture}.attention.head_count")
            if ".k_proj." in name:
                heads = self._fields.get(f"{self._architecture}.attention.head_count_kv", heads)
            if not isinstance(heads, int) or heads < 1 or len(data) % (2 * heads):
                raise ValueError(f"its head count of {heads} does not fit {name}")
            # The converter interleaves the two halves of each head.
            return data.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        return data

    def tokenizer(self, field: Callable[[str], Any]) -> dict[str, Tensor]:
        """ComfyUI needs the SentencePiece model of UMT5 and Gemma, as the tensor `spiece_model`."""
        if self._names is _LLAMA and field("tokenizer.ggml.pre") == "tekken":
            return _tekken(field("tokenizer.ggml.tokens"), field("tokenizer.ggml.token_type"))
        if self._names is not _T5 and self._names is not _GEMMA:
            return {}
        tokens, scores, kinds = (field(f"tokenizer.ggml.{name}") for name in ("tokens", "scores", "token_type"))
        if not (tokens and scores and kinds):
            return {}
        pieces = [
            _message(1, _message(1, token.encode()) + b"\x15" + struct.pack("<f", score) + _number(3, kind))
            for token, score, kind in zip(tokens, scores, kinds, strict=True)
        ]
        is_t5 = self._names is _T5
        trainer = _number(3, 1 if is_t5 else 2) + _number(35, _BYTE_PIECE in kinds)  # Unigram or BPE; byte fallback.
        normalizer = _message(2, bytes(field("tokenizer.ggml.precompiled_charsmap") or b""))
        for number, name in ((3, "add_space_prefix"), (4, "remove_extra_whitespaces")):
            stated = field(f"tokenizer.ggml.{name}")
            normalizer += _number(number, is_t5 if stated is None else bool(stated))
        model = b"".join(pieces) + _message(2, trainer) + _message(3, normalizer)
        return {"spiece_model": torch.frombuffer(bytearray(model), dtype=torch.uint8)}


def _tekken(tokens: list[str] | None, kinds: list[int] | None) -> dict[str, Tensor]:
    """Mistral's tekken.json. The special tokens come first; the rest are in GPT-2's letters for bytes."""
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
    return {"tekken_model": torch.frombuffer(bytearray(json.dumps(model).encode()), dtype=torch.uint8)}


def _varint(value: int) -> bytes:
    if value < 0:
        raise ValueError("its tokenizer is damaged")
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _number(field: int, value: int) -> bytes:
    """A field of a protocol buffer."""
    return _varint(field << 3) + _varint(value)


def _message(field: int, data: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(data)) + data
