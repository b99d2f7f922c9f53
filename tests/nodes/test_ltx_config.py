"""LTX models, which ComfyUI builds from a `config` that only their original files have."""

import json

import families
import host
import producers
import pytest
import torch
from published import network_of, on_meta, write_model

# isort: split
import comfy.ops
from comfy.ldm.lightricks.av_model import LTXAVModel

from quant_core.cli import main
from quant_core.comfy_format.encoder_names import encoder_keys
from quant_core.errors import QuantError

LTX_2 = {"rope_type": "split", "frequencies_precision": "float64", "causal_temporal_positioning": True}
LTX_2 |= {"use_middle_indices_grid": True, "av_ca_timestep_scale_multiplier": 1000.0}
LTX_23 = LTX_2 | {"apply_gated_attention": True, "cross_attention_adaln": True, "caption_proj_before_connector": True}
LTX_23 |= {"caption_projection_first_linear": False, "connector_apply_gated_attention": True}
LTX_23 |= {"connector_num_layers": 3, "audio_connector_attention_head_dim": 64}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 128, "audio_num_attention_heads": 2}
SIZES = HEADS | {"cross_attention_dim": 256, "caption_channels": 256, "audio_cross_attention_dim": 128, "num_layers": 1}


@torch.inference_mode()
def output(network, width):
    generator = torch.Generator().manual_seed(0)
    video, audio, text = (
        torch.randn(s, generator=generator) for s in ((1, 128, 2, 2, 2), (1, 8, 4, 16), (1, 8, width))
    )
    text, step = network.preprocess_text_embeds(text, unprocessed=True), torch.tensor([0.5])
    return torch.cat([part.flatten() for part in network([video, audio], (step, step), text, None)])


@pytest.mark.parametrize(("settings", "width"), [(LTX_2, 256), (LTX_23, 384)], ids=["2", "2.3"])
def test_ltx_2_without_its_config_runs_as_published(settings, width, folder, monkeypatch):
    original, models = LTXAVModel.__init__, folder / "diffusion_models"
    monkeypatch.setattr(LTXAVModel, "__init__", lambda self, **given: original(self, **given | SIZES))
    settings = settings | {"connector_num_attention_heads": 2}
    twin = LTXAVModel(**settings, dtype=torch.float32, device="cpu", operations=comfy.ops.manual_cast)
    tensors = families.random_weights(twin, torch.float32)
    twin.load_state_dict(tensors)
    producers.write_gguf(models / "m.gguf", tensors, {}, "ltxv")
    assert torch.allclose(output(network_of("m.gguf"), width), output(twin, width), atol=1e-4)

    flags = ["--method", "fp8", "--target-modules", "transformer_blocks.0.ff"]
    assert main(["quantize", str(models / "m.gguf"), str(models / "small.safetensors"), *flags]) == 0
    built = host.load_stock("small.safetensors").model.model_config.unet_config
    assert settings.items() <= built.items()


@pytest.mark.parametrize("is_23", [False, True], ids=["2", "2.3"])
def test_ltx_2_from_diffusers_takes_the_connectors_beside_it(is_23, folder):
    root = folder / "diffusion_models" / "ltx"
    newer = dict.fromkeys(("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod"), is_23)
    theirs = on_meta(
        "LTX2VideoTransformer3DModel", **SIZES, **newer, use_prompt_embeddings=not is_23, rope_type="split"
    )
    name, tensors = write_model(root / "transformer", theirs)
    with pytest.raises(QuantError, match="connectors"):
        host.load_prequantized(name)
    sizes = {"video_connector_num_attention_heads": 2, "audio_connector_num_attention_heads": 2}
    newer = dict.fromkeys(("video_gated_attn", "audio_gated_attn", "per_modality_projections", "proj_bias"), is_23)
    sizes |= {
        "video_hidden_dim": 256,
        "audio_hidden_dim": 128,
        "audio_connector_attention_head_dim": 64 if is_23 else 128,
    }
    connectors = on_meta("LTX2TextConnectors", caption_channels=256, text_proj_in_factor=2, **sizes, **newer)
    tensors |= write_model(root / "connectors", connectors)[1]

    model, report = host.run("LoadPrequantized", model_name=name).result
    assert "Not used" not in report and LTX_2.items() <= model.model.model_config.unet_config.items()
    count = sum(value.numel() for key, value in tensors.items() if "text_proj_in" not in key)
    assert sum(value.numel() for value in model.model.diffusion_model.parameters()) == count
    projection = "text_embedding_projection." + ("video_aggregate_embed.weight" if is_23 else "aggregate_embed.weight")
    assert projection in encoder_keys(connectors.state_dict()).values()


def test_ltx_video_takes_a_config_from_its_own_folder(folder):
    own = folder / "diffusion_models" / "ltx"
    own.mkdir()
    tensors = families.random_weights(families.model_on_meta(families.FAMILIES["ltx"]).diffusion_model)
    producers.write_gguf(own / "m.gguf", tensors, {}, "ltxv")
    settings = families.LTX_CONFIG["transformer"] | {"causal_temporal_positioning": True}
    for config in (settings, {"transformer": settings}):
        (own / "config.json").write_text(json.dumps(config))
        assert network_of("ltx/m.gguf").causal_temporal_positioning
