"""Undo the changes that llama.cpp's converter makes to a text encoder's names, row order and tokenizer."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from ..errors import Unreadable
from ..support.libraries import require
from . import delta_net, tokenizers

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
_GEMMA_4 = _GEMMA | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_QWEN_35 = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_NAMES = {
    "gemma4": _GEMMA_4,
    "qwen35": _QWEN_35,
    **dict.fromkeys(("t5", "t5encoder"), _T5),
    **dict.fromkeys(("llama", "mistral3", "qwen2", "qwen2vl", "qwen3", "qwen3vl"), _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3"), _GEMMA),
}
ARCHITECTURE = "llama_cpp.architecture"
WITH_VISION = ("qwen2vl", "qwen3vl", "qwen35", "gemma3", "gemma4")
_BLOCK = re.compile(r"(enc\.)?blk\.(\d+)\.(\w+)")
_BLOCK_PARAMETERS = {
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "layer_output_scale.weight": "layer_scalar",
}
"""ComfyUI's names for the tensors of a block that are not the weight or bias of a layer."""
_ARCHITECTURES_BY_KEY = (
    (r"enc\.(blk|output_norm)\.", ("t5encoder", "t5")),
    (r"blk\.\d+\.ssm_alpha\.", ("qwen35",)),
    (r"blk\.\d+\.layer_output_scale\.", ("gemma4",)),
    (r"blk\.\d+\.post_ffw_norm\.", ("gemma3", "gemma2", "gemma4")),
    (r"blk\.\d+\.attn_q_norm\.", ("qwen3", "qwen3vl", "qwen35")),
    (r"blk\.\d+\.attn_q\.bias", ("qwen2", "qwen2vl", "llama")),
    (r"blk\.\d+\.attn_q\.", ("llama", *_NAMES)),
)
"""Key patterns with the architectures that have them, likeliest first. The first row that matches a file decides."""
_LLAMA_CPP_NAME = re.compile(r"(enc\.)?(blk\.\d|(token_embd|output_norm)\.)")
_USUAL_HEAD_WIDTH, _USUAL_QUERY_WIDTH = 128, 4096
"""The head size and query width of every Llama and Mistral in ComfyUI."""


def has_llama_cpp_names(keys: Collection[str]) -> bool:
    return any(map(_LLAMA_CPP_NAME.match, keys))


def _architecture(fields: Mapping[str, Any], keys: Collection[str]) -> str:
    """Determine the architecture. Some converters write a name of their own in that field, a wrong one, or none."""
    stated = str(fields.get("general.architecture"))
    if stated not in _NAMES and stated in require("gguf").MODEL_ARCH_NAMES.values():
        return stated  # Many of llama.cpp's models have Llama's keys, and yet compute differently.
    fitting = next(
        (names for pattern, names in _ARCHITECTURES_BY_KEY if any(map(re.compile(pattern).match, keys))), (stated,)
    )
    if stated in fitting:
        return stated
    if described := [name for name in fitting if f"{name}.block_count" in fields]:
        return described[0]
    return "gemma2" if fitting[0] == "gemma3" and "blk.0.attn_q_norm.weight" not in keys else fitting[0]


class LlamaCppCorrections:
    """The corrections for one file. Only a file with llama.cpp's names went through its converter, and needs them.

    Image and video models keep their names, as do encoders that other tools have written.
    """

    def __init__(self, fields: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._fields, self._architecture = fields, _architecture(fields, shapes)
        self._has_usual_heads = shapes.get("blk.0.attn_q.weight", ())[:1] == (_USUAL_QUERY_WIDTH,)
        self._names = _NAMES.get(self._architecture, {}) if has_llama_cpp_names(shapes) else {}

    def _setting(self, name: str) -> Any:
        """Read a metadata field. Its prefix is the real architecture's name, or the one that the converter wrote."""
        prefixes = (self._architecture, self._fields.get("general.architecture"))
        return next((self._fields[key] for prefix in prefixes if (key := f"{prefix}.{name}") in self._fields), None)

    def _heads(self, name: str, rows: int) -> Any:
        heads = self._setting("attention.head_count")
        if ".k_proj." in name:
            heads = self._setting("attention.head_count_kv") or heads
        if heads is None and self._has_usual_heads:
            return rows // _USUAL_HEAD_WIDTH
        return heads

    def name(self, name: str) -> str | None:
        """Return ComfyUI's name for a tensor, or None for the RoPE frequencies, which ComfyUI computes itself."""
        layer, _, part = name.rpartition(".")
        if self._names and layer == "rope_freqs":
            return None
        bare = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        if self._names and bare and bare[2] in _BLOCK_PARAMETERS:
            return f"model.layers.{bare[1]}.{_BLOCK_PARAMETERS[bare[2]]}"
        block = _BLOCK.fullmatch(layer)
        if block and block[3] in self._names:
            return f"{'encoder.block' if block[1] else 'model.layers'}.{block[2]}.{self._names[block[3]]}.{part}"
        return f"{self._names[layer]}.{part}" if layer in self._names else name

    def finish(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._names is _QWEN_35:
            return delta_net.restored(tensors, self._setting)
        # The original T5 has no gated feed-forward, and calls its one input layer `wi`.
        if self._names is _T5 and not any(".wi_0." in key for key in tensors):
            return {key.replace(".wi_1.", ".wi."): value for key, value in tensors.items()}
        return tensors

    def metadata(self) -> dict[str, str]:
        """Record the architecture of a vision-language model, whose vision tower is in a separate mmproj file."""
        return {ARCHITECTURE: self._architecture} if self._architecture in WITH_VISION else {}

    def shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Restore the leading dimension of size 1 that GGUF drops from Z-Image's padding tokens."""
        return (1, *shape) if name.endswith("_pad_token") and len(shape) == 1 else shape

    def values(self, name: str, data: Tensor) -> Tensor:
        """Undo the converter's changes to a tensor, given as floats or as one row of quantized bytes per row."""
        is_shifted = self._names is _GEMMA or (self._names is _QWEN_35 and ".linear_attn." not in name)
        if is_shifted and name.endswith("norm.weight") and name.startswith("model."):
            return data.float() - 1
        if self._names and self._architecture in ("llama", "mistral3") and re.search(r"\.[qk]_proj\.", name):
            heads = self._heads(name, len(data))
            if heads is None:
                raise Unreadable(
                    "its metadata lacks the number of attention heads, on which the order of its rows depends",
                    "Use a file from llama.cpp's own converter",
                )
            if not isinstance(heads, int) or heads < 1 or len(data) % (2 * heads):
                raise ValueError(f"its head count of {heads} does not fit {name}")
            # The converter interleaves the two halves of each head.
            return data.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        return data

    def tokenizer(self, field: Callable[[str], Any]) -> dict[str, Tensor]:
        """Rebuild the tokenizer from the metadata, for the encoders whose tokenizer ComfyUI does not ship."""
        names = _NAMES.get(self._architecture)
        if names is _LLAMA and field("tokenizer.ggml.pre") == "tekken":
            return tokenizers.tekken(field)
        if names is _GEMMA_4:
            return tokenizers.byte_pairs(field)
        return tokenizers.sentencepiece(field, names is _T5) if names in (_T5, _GEMMA) else {}
