"""Supply the `config` that ComfyUI builds an LTX model from, which GGUF and Diffusers files lack.

ComfyUI's defaults are those of the first LTX-Video. A later model runs with them, but gives wrong results.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

CONFIG = "config"
_HEAD_WIDTH = 128
_SMALL_WIDTH = 2048
"""The width of LTX-Video 2B. From 0.9.5 on it uses causal temporal positioning, which no tensor shows."""
_LTX_2 = {
    "rope_type": "split",
    "frequencies_precision": "float64",
    "causal_temporal_positioning": True,
    "use_middle_indices_grid": True,
    "av_ca_timestep_scale_multiplier": 1000.0,
}
"""The settings that no tensor shows, and on which the published configs of LTX-2 and LTX-2.3 agree."""
_FROM_DIFFUSERS = {
    **{name: name for name in ("num_attention_heads", "attention_head_dim", "caption_channels", "rope_type")},
    **{name: name for name in ("audio_num_attention_heads", "audio_attention_head_dim", "audio_cross_attention_dim")},
    "timestep_scale_multiplier": "timestep_scale_multiplier",
    "cross_attn_timestep_scale_multiplier": "av_ca_timestep_scale_multiplier",
    "rope_theta": "positional_embedding_theta",
    "causal_temporal_positioning": "causal_temporal_positioning",
}


def _connector(tensors: Mapping[str, Tensor], module: str, prefix: str) -> dict[str, Any]:
    """Infer the settings of one of LTX-2's two text connectors. The settings' names begin with `prefix`."""
    blocks = f"{module}.transformer_1d_blocks."
    query, gate = (tensors.get(f"{blocks}0.attn1.{name}.weight") for name in ("to_q", "to_gate_logits"))
    if query is None:
        return {}
    heads = max(1, len(query) // _HEAD_WIDTH if gate is None else len(gate))
    return {
        f"{prefix}num_attention_heads": heads,
        f"{prefix}attention_head_dim": len(query) // heads,
        "connector_num_layers": sum(bool(re.fullmatch(rf"{blocks}\d+\.attn1\.to_q\.weight", key)) for key in tensors),
        "connector_apply_gated_attention": gate is not None,
    }


def _shown_by_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {
        "apply_gated_attention": "transformer_blocks.0.attn1.to_gate_logits.weight" in tensors,
        "cross_attention_adaln": "transformer_blocks.0.prompt_scale_shift_table" in tensors,
        "caption_proj_before_connector": "caption_projection.linear_2.weight" not in tensors,
        "caption_projection_first_linear": "caption_projection.linear_1.weight" in tensors,
        **_connector(tensors, "video_embeddings_connector", "connector_"),
        **_connector(tensors, "audio_embeddings_connector", "audio_connector_"),
    }


def _parsed(metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata.get(CONFIG, "{}")))
    except (ValueError, TypeError, RecursionError):
        return {}


def supplied_config(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], read_beside: Callable[[], Mapping[str, Any]]
) -> tuple[dict[str, str], list[str]]:
    """Return the metadata to add to a model that has ComfyUI's keys, and notes for the report.

    `read_beside` gives the folder's config.json, which is Diffusers' own or a copy of the original file's header entry.
    """
    attention = tensors.get("transformer_blocks.0.attn2.to_k.weight")
    config = _parsed(metadata)
    if attention is None or "patchify_proj.weight" not in tensors or config.get("transformer"):
        return {}, []
    beside = read_beside()
    if isinstance(beside.get("transformer"), dict):
        return {CONFIG: json.dumps(config | dict(beside))}, ["The model's config was read from config.json."]
    settings = {own: beside[name] for name, own in _FROM_DIFFUSERS.items() if name in beside}
    if "audio_adaln_single.linear.weight" in tensors:
        settings = _LTX_2 | _shown_by_tensors(tensors) | settings
        fact = "The file has no config for ComfyUI, so LTX-2's published settings are used."
    elif len(attention) > _SMALL_WIDTH:
        settings = {"causal_temporal_positioning": True} | settings
        fact = "The file has no config for ComfyUI, so the published settings of LTX-Video 13B are used."
    elif "causal_temporal_positioning" in settings:
        fact = "The model's config was read from config.json."
    else:
        fact = (
            "The file has no config for ComfyUI, so the settings of LTX-Video 2B 0.9.1 are used. If the model is 0.9.5 "
            'or later, put it in a folder of its own, with {"causal_temporal_positioning": true} in a config.json.'
        )
    return {CONFIG: json.dumps(config | {"transformer": settings})} if settings else {}, [fact]
