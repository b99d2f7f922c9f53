"""Recognise the kinds of model, such as LoRAs and VAEs, whose ComfyUI loaders cannot read quantized layers."""

import re
from collections.abc import Collection

_CONTROLNET = "a ControlNet. Load it with Load ControlNet"
_PATCH = "a model patch. Load it with Load Model Patch"
_VAE = "a VAE. Load it with Load VAE"
_BY_ANY_KEY = (
    (r"lora_(up|down|A|B)|\.lora\.|lokr_w|hada_w|lora\d*\.(up|down)\.|\.diff(_b)?$", "a LoRA. Load it with Load LoRA"),
    (r"^(vae\.|first_stage_model\.)?(decoder\.(conv_in|conv1|up|middle|\d)|post_quant_conv)", _VAE),
    (r"^(controlnet_blocks\.0\.y_rms|control_all_x_embedder|controlnet_patch_embedding)\.|^lllite_", _PATCH),
    (
        r"(^|\.)(controlnet_(blocks|single_blocks|cond_embedding|down_blocks|x_embedder)|zero_convs|input_hint_block|"
        r"after_proj_list|control_img_in)\.|^lora_controlnet$",
        _CONTROLNET,
    ),
)
"""These kinds may contain a diffusion model's own blocks, so they count even in a file of a known family."""
_WITHOUT_FAMILY = (
    (r"^(adapter\.)?body\.\d+\.(resnets|block1|in_conv)\.", _CONTROLNET),
    (r"^(feature_embedder\.mid_layer_norm|audio_proj\.proj1)\.", _PATCH),
    (
        r"^(geo_decoder|pre_block\.attn|vocoder|audio_vae|gs|student\.dconv_encoder|taesd_decoder|vquantizer)\.|"
        r"^decoder\.(transformer_blocks|unpatcher3d|layers\.\d+\.(layers|transformers))\.",
        _VAE,
    ),
    (r"^(id_encoder\.)?fuse_module\.", "a PhotoMaker model. Load it with Load PhotoMaker Model"),
    (
        r"^(vision_model\.encoder\.layers|visual\.transformer\.resblocks)\.|^(encoder\.)?layer\.\d+\.layer_scale2\.",
        "a vision encoder. Load it with Load CLIP Vision",
    ),
    (
        r"^(wav2vec2\.)?feature_extractor\.conv_layers\.|^model\.encoder\.conv1\.",
        "an audio encoder. Load it with Load Audio Encoder",
    ),
    (r"^(redux_down\.|style_embedding$)", "a style model. Load it with Load Style Model"),
    (r"^(module\.)?layers\.0\.residual_group\.", "an upscale model. Load it with Load Upscale Model"),
    (r"(^|\.)position_net\.null_positive_feature$", "a GLIGEN model. Load it with its own loader"),
    (r"^bb\.layers\.", "a model that removes backgrounds. Load it with its own loader"),
    (r"^(head\.upsample_blocks|points_head)\.", "a MoGe model. Load it with its own loader"),
    (r"^(ip_adapter\.\d+\.to_k_ip|image_proj)\.", "an IP-Adapter. Load it with its own loader"),
)
"""Diffusion models and text encoders may hold such parts, so they count only in a file of no known family."""


def other_kind(keys: Collection[str], has_family: bool = True) -> str:
    """Say what kind of file has these keys and how to load it, or return "" if it is none of these kinds."""
    kinds = _BY_ANY_KEY if has_family else (*_BY_ANY_KEY, *_WITHOUT_FAMILY)
    return next((kind for pattern, kind in kinds if any(map(re.compile(pattern).search, keys))), "")
