"""Rename a text encoder that transformers saved to ComfyUI's keys, and tell which tokenizer ComfyUI expects with it."""

import re
from collections.abc import Collection, Mapping

from torch import Tensor

SENTENCEPIECE, TEKKEN, TOKENIZER_JSON = TOKENIZERS = ("spiece_model", "tekken_model", "tokenizer_json")
"""The keys under which an encoder's file holds its tokenizer's file, as bytes."""

_MULTIMODAL = (
    (r"(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"(model\.)?language_model\.(model\.)?", "model."),
    (r"model\.visual\.", "visual."),
    (r"(model\.)?vision_tower\.(vision_model\.)?", "vision_model."),
    (r"(model\.)?(multi_modal_projector|embed_vision)\.", "multi_modal_projector."),
    (r"(model\.)?audio_tower\.", "audio_model."),
    (r"(model\.)?embed_audio\.", "audio_projector."),
)
"""Renames for a language model with vision or audio towers, whose prefixes vary by class and transformers version."""
_WITHOUT_HEAD = ((r"(?=(embed_tokens\w*|layers|norm|per_layer_\w+)\.)", "model."),)
_BARE_CLIP = ((r"(?=(embeddings|encoder|final_layer_norm)\.)", "text_model."),)
_TIED_TABLE = ((r"encoder\.embed_tokens\.", "shared."),)
"""T5 has its token embedding under two names, and a file may hold either."""
_LTX_PROJECTION = (
    (r"text_proj_in\.", "text_embedding_projection.aggregate_embed."),
    (r"(video|audio)_text_proj_in\.", r"text_embedding_projection.\1_aggregate_embed."),
)
"""Renames for the `connectors` folder of an LTX-2 pipeline."""
_PILE_T5_INNER_WIDTH = 5120
_MISTRAL_WIDTHS = (3072, 5120)


def _rules(keys: Collection[str]) -> tuple[tuple[str, str], ...]:
    if any(re.match(r"(model\.)?(language_model\.|vision_tower\.)|model\.visual\.", key) for key in keys):
        return _MULTIMODAL
    # ComfyUI uses gpt-oss's keys as they are.
    if "layers.0.input_layernorm.weight" in keys and "layers.0.self_attn.sinks" not in keys:
        return _WITHOUT_HEAD
    if "embeddings.token_embedding.weight" in keys:
        return _BARE_CLIP
    if "encoder.embed_tokens.weight" in keys and "shared.weight" not in keys:
        return _TIED_TABLE
    return _LTX_PROJECTION if "video_connector.learnable_registers" in keys else ()


def encoder_keys(keys: Collection[str]) -> dict[str, str]:
    """Map each of a file's keys to the key in ComfyUI's encoder."""
    rules, renamed = _rules(keys), {}
    for key in keys:
        matches = ((match, new) for old, new in rules if (match := re.match(old, key)))
        renamed[key] = next((match.expand(new) + key[match.end() :] for match, new in matches), key)
    return renamed


def with_encoder_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {own: tensors[key] for key, own in encoder_keys(tensors).items()}


def tokenizer_key(tensors: Mapping[str, Tensor]) -> str | None:
    """Return which of `TOKENIZERS` an encoder with ComfyUI's keys needs, or None if ComfyUI ships its tokenizer."""

    def rows(key: str) -> int:
        return len(tensors[key]) if key in tensors and tensors[key].ndim else 0

    # Unlike T5, UMT5 has this bias in every block.
    if "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight" in tensors:
        is_pile_t5 = rows("encoder.block.0.layer.1.DenseReluDense.wi_1.weight") == _PILE_T5_INNER_WIDTH
        return None if is_pile_t5 else SENTENCEPIECE
    if "model.layers.0.layer_scalar" in tensors or "layers.0.self_attn.sinks" in tensors:  # Gemma 4 and gpt-oss
        return TOKENIZER_JSON
    gemma = (
        "model.layers.0.post_feedforward_layernorm.weight",
        "model.encoder.layers.0.pre_self_attn_layernorm.weight",
    )
    if any(key in tensors for key in gemma):
        return SENTENCEPIECE
    is_qwen = any(f"model.layers.0.{name}" in tensors for name in ("self_attn.q_norm.weight", "self_attn.k_proj.bias"))
    has_attention = "model.layers.0.self_attn.k_proj.weight" in tensors
    if has_attention and not is_qwen and rows("model.layers.0.post_attention_layernorm.weight") in _MISTRAL_WIDTHS:
        return TEKKEN
    return None
