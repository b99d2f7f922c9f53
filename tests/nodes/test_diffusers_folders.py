"""Models under Diffusers' names. The names come from its classes, and the order of rows from its own converters."""

import json

import families
import host
import pytest
import torch
from published import network_of, on_meta, write_folder, write_model

# isort: split
import comfy.model_detection
import comfy.utils
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load_file, save_file

from quant_core import iter_dequantized
from quant_core.calibration import save_calibration
from quant_core.checkpoints.completing import completed
from quant_core.checkpoints.opening import OpenedFile, open_checkpoint
from quant_core.cli import main
from quant_core.comfy_format.diffusers_names import assemblies, naming_of
from quant_core.errors import QuantError

ONE_OF_EACH = {"num_layers": 1, "num_single_layers": 1}
WAN = {"num_attention_heads": 2, "ffn_dim": 512, "num_layers": 1}
WAN_I2V = WAN | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 256}
SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SD3 = {"num_layers": 4, "num_attention_heads": 4, "caption_projection_dim": 256, "pos_embed_max_size": 16}
CLASSES = {
    "Flux": ("FluxTransformer2DModel", ONE_OF_EACH | {"guidance_embeds": True}),
    "Flux2": ("Flux2Transformer2DModel", ONE_OF_EACH),
    "Chroma": ("ChromaTransformer2DModel", ONE_OF_EACH),
    "LongCatImage": ("LongCatImageTransformer2DModel", ONE_OF_EACH),
    "HunyuanVideo": ("HunyuanVideoTransformer3DModel", ONE_OF_EACH),
    "HunyuanVideo15": ("HunyuanVideo15Transformer3DModel", {"num_layers": 1, "use_meanflow": True}),
    "HunyuanImage21": (
        "HunyuanImageTransformer2DModel",
        ONE_OF_EACH | {"text_embed_2_dim": 1472, "guidance_embeds": True, "use_meanflow": True},
    ),
    "WAN21_T2V": ("WanTransformer3DModel", WAN),
    "WAN21_I2V": ("WanTransformer3DModel", WAN_I2V | {"pos_embed_seq_len": 514}),
    "WAN21_Vace": ("WanVACETransformer3DModel", WAN | {"vace_layers": [0]}),
    "WAN22_Animate": ("WanAnimateTransformer3DModel", {"num_layers": 5, "added_kv_proj_dim": 5120}),
    "LTXV": ("LTXVideoTransformer3DModel", {"num_layers": 1}),
    "ZImage": ("ZImageTransformer2DModel", {"n_layers": 1}),
    "Lumina2": ("Lumina2Transformer2DModel", {"num_layers": 1}),
    "Ideogram4": ("Ideogram4Transformer2DModel", {"num_layers": 1}),
    "Krea2": ("Krea2Transformer2DModel", {"num_layers": 1}),
    "MiniMaxH3": ("MiniMaxH3Transformer3DModel", {"num_layers": 1}),
    "CosmosT2IPredict2": ("CosmosTransformer3DModel", {"num_attention_heads": 16, "extra_pos_embed_type": None}),
    "SD3": ("SD3Transformer2DModel", SD3 | {"dual_attention_layers": (0,), "qk_norm": "rms_norm"}),
    "PixArtSigma": ("PixArtTransformer2DModel", {"num_layers": 1, "caption_channels": 4096, "sample_size": 64}),
    "AuraFlow": ("AuraFlowTransformer2DModel", {"num_mmdit_layers": 1, "num_single_dit_layers": 1}),
    "SDXL": ("UNet2DConditionModel", SDXL),
    "SD15": ("UNet2DConditionModel", {"cross_attention_dim": 768}),
}
"""By ComfyUI's class for the model."""
CONVERTERS = {
    "Flux": "flux_transformer_checkpoint",
    "Flux2": "flux2_transformer_checkpoint",
    "Chroma": "chroma_transformer_checkpoint",
    **dict.fromkeys(("WAN21_T2V", "WAN21_Vace"), "wan_transformer"),
    "LTXV": "ltx_transformer_checkpoint",
    "ZImage": "z_image_transformer_checkpoint",
    "Lumina2": "lumina2",
    "Krea2": "krea2_transformer_checkpoint",
    "MiniMaxH3": "minimax_h3_transformer_checkpoint",
    "CosmosT2IPredict2": "cosmos_transformer_checkpoint",
    "SD3": "sd3_transformer_checkpoint",
}
HOST_TABLES = {
    "SDXL": comfy.utils.unet_to_diffusers,
    "SD15": comfy.utils.unet_to_diffusers,
    "AuraFlow": comfy.utils.auraflow_to_diffusers,
    "PixArtSigma": comfy.utils.pixart_to_diffusers,
}


def error(result, expected):
    return ((result.float() - expected.float()).norm() / expected.float().norm()).item()


def renamed(tensors):
    made = assemblies(naming_of(tensors), tensors)
    return {own: assembly.make([tensors[key] for key in assembly.keys]) for own, assembly in made.items()}


def labelled(tensors):
    """Each row of each tensor has a number of its own. Matrices are one column wide, to save memory."""
    labels = {}
    for number, (key, value) in enumerate(tensors.items()):
        rows = torch.arange(len(value), dtype=torch.float64) + number * 1e6
        labels[key] = rows[:, None] if value.ndim > 1 and key.endswith(".weight") else rows
        if value.ndim > 1 and not key.endswith(".weight"):
            labels[key] = torch.arange(value.numel(), dtype=torch.float64).view(value.shape) + number * 1e6
    return labels


@pytest.mark.parametrize("family", CLASSES)
def test_every_tensor_goes_to_its_place_in_comfyuis_model(family):
    name, settings = CLASSES[family]
    theirs = on_meta(name, **settings).state_dict()
    ours = renamed(theirs)
    computed = {"rope.inv_freq": torch.empty(16)} if family == "MiniMaxH3" else {}
    config = comfy.model_detection.model_config_from_unet(ours | computed, "")
    assert type(config).__name__.startswith(family)
    config.set_inference_dtype(torch.bfloat16, None)
    network = config.get_model({}, device="meta").diffusion_model
    assert dict(network.named_parameters()).keys() <= ours.keys() <= network.state_dict().keys()
    shapes = {key: value.squeeze().shape for key, value in network.state_dict().items()}
    assert all(value.squeeze().shape == shapes[key] for key, value in ours.items())

    labels = labelled(theirs)
    if family in CONVERTERS:
        is_flux = family in ("Flux", "Flux2", "Chroma")  # Their original files call a norm's weight `scale`.
        original = {
            key.removesuffix("weight") + "scale" if is_flux and value.ndim == 1 and "bias" not in key else key: value
            for key, value in renamed(labels).items()
        }
        convert = getattr(converters, f"convert_{CONVERTERS[family]}_to_diffusers")
        back = convert(original, config={})
        assert back.keys() == labels.keys() and all(torch.equal(back[key], labels[key]) for key in labels)
    elif family in HOST_TABLES:
        table, ours = HOST_TABLES[family](config.unet_config), renamed(labels)
        for key, value in labels.items():
            own, rows, *change = (table[key], None) if isinstance(table[key], str) else table[key]
            assert torch.equal(ours[own].narrow(*rows) if rows else ours[own], change[0](value) if change else value)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("OvisImageTransformer2DModel", ONE_OF_EACH),
        ("BriaTransformer2DModel", ONE_OF_EACH),
        ("HunyuanVideoFramepackTransformer3DModel", ONE_OF_EACH | {"has_clean_x_embedder": True}),
        ("SkyReelsV2Transformer3DModel", {"num_layers": 1, "inject_sample_info": True}),
        ("CosmosTransformer3DModel", {"num_layers": 1}),
        ("AnyFlowTransformer3DModel", {"num_layers": 1}),
        ("HeliosTransformer3DModel", {"num_layers": 1}),
        ("QwenImageTransformer2DModel", {"num_layers": 1}),
    ],
)
def test_a_model_with_similar_names_is_not_taken_for_another(name, settings):
    assert naming_of(on_meta(name, **settings).state_dict()) is None


def written_with_twin(folder, name, settings, **options):
    """The folder's name in the loader's list, and Diffusers' model with the weights that the folder holds."""
    empty = on_meta(name, **settings)
    listed, decoded = write_model(folder / "diffusion_models" / "pipeline" / "transformer", empty, **options)
    twin = type(empty).from_config(empty.config)
    twin.load_state_dict(decoded)
    return listed, twin


def test_wan_in_nf4_computes_what_diffusers_does(folder):
    name, theirs = written_with_twin(folder, "WanTransformer3DModel", WAN, quantized=lambda key: "blocks." in key)
    latent, step, text = torch.randn(1, 16, 2, 4, 4), torch.tensor([500.0]), torch.randn(1, 8, 4096)
    model = host.load_prequantized(name)
    with torch.inference_mode():
        assert error(model.model.diffusion_model(latent, step, text), theirs(latent, step, text).sample) < 0.01
    family = families.FAMILIES["wan"]
    assert torch.equal(
        families.sample(host.load_prequantized(host.save(model)), family), families.sample(model, family)
    )


def test_klein_in_nf4_computes_what_diffusers_does(folder):
    settings = ONE_OF_EACH | {"num_attention_heads": 2, "joint_attention_dim": 256, "guidance_embeds": False}
    name, theirs = written_with_twin(folder, "Flux2Transformer2DModel", settings, quantized=lambda key: True)
    tokens, step, text = torch.randn(1, 6, 128), torch.tensor([0.5]), torch.randn(1, 8, 256)
    places, text_places = torch.rand(1, 6, 4) * 8, torch.rand(1, 8, 4) * 8
    with torch.inference_mode():
        expected = theirs(tokens, text, step, places, text_places).sample
        assert error(network_of(name).forward_orig(tokens, places, text, text_places, step, None), expected) < 0.01


def test_hunyuan_video_computes_what_diffusers_does(folder):
    settings = ONE_OF_EACH | {"num_attention_heads": 2, "text_embed_dim": 64}
    name, theirs = written_with_twin(folder, "HunyuanVideoTransformer3DModel", settings)
    latent, text, pooled = torch.randn(1, 16, 2, 4, 4), torch.randn(1, 8, 64), torch.randn(1, 768)
    step, mask = torch.tensor([500.0]), torch.ones(1, 8, dtype=torch.long)
    with torch.inference_mode():
        expected = theirs(latent, step, text, mask, pooled, step).sample
        assert error(network_of(name)(latent, step, text, y=pooled, guidance=step / 1000), expected) < 1e-3


def test_hunyuan_video_15_computes_what_diffusers_does(folder):
    settings = {"num_layers": 1, "num_attention_heads": 2, "text_embed_dim": 64}
    name, theirs = written_with_twin(folder, "HunyuanVideo15Transformer3DModel", settings)
    latent, step, mask = torch.randn(1, 65, 2, 2, 2), torch.tensor([500.0]), torch.ones(1, 8, dtype=torch.long)
    text, glyphs, picture = (torch.randn(1, 8, width) for width in (64, 1472, 1152))
    with torch.inference_mode():
        others = {"encoder_hidden_states_2": glyphs, "encoder_attention_mask_2": mask, "image_embeds": picture}
        expected = theirs(latent, step, text, mask, **others).sample
        assert error(network_of(name)(latent, step, text, txt_byt5=glyphs, clip_fea=picture), expected) < 1e-3


def test_minimax_gets_the_frequencies_that_diffusers_computes(folder):
    sizes = {"hidden_size": 256, "ffn_dim": 256, "text_dim": 64, "time_embed_hidden_dim": 64, "time_embed_dim": 64}
    theirs = on_meta("MiniMaxH3Transformer3DModel", num_layers=1, num_attention_heads=2, rope_theta=500.0, **sizes)
    name, _ = write_model(folder / "diffusion_models" / "h3", theirs)
    assert torch.allclose(network_of(name).rope.inv_freq, type(theirs).from_config(theirs.config).rope.inv_freq)


def meta_completed(folder, tensors, config=None):
    """What a folder gains, for models that are too large to write whole."""
    write_folder(folder, {"a": torch.ones(1)}, config)
    return completed(OpenedFile("m", dict(tensors), {}, {}), folder, open_checkpoint)[0].tensors


def test_settings_in_diffusers_configs_reach_comfyui(folder):
    root = folder / "diffusion_models"
    edit = on_meta("QwenImageTransformer2DModel", num_layers=1, zero_cond_t=True)
    config = comfy.model_detection.detect_unet_config(meta_completed(root / "edit", edit.state_dict(), edit.config), "")
    assert config["default_ref_method"] == "index_timestep_zero"

    (root / "xl" / "scheduler").mkdir(parents=True)
    scheduler = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    (root / "xl" / "scheduler" / "scheduler_config.json").write_text(json.dumps(scheduler))
    tensors = renamed(meta_completed(root / "xl" / "unet", on_meta("UNet2DConditionModel", **SDXL).state_dict()))
    config = comfy.model_detection.model_config_from_unet(tensors, "")
    assert config.model_type(tensors).name == "V_PREDICTION" and config.sampling_settings["zsnr"]


def test_anima_takes_its_text_conditioner_from_the_folder_beside_it(folder):
    root = folder / "diffusion_models" / "anima"
    conditioner = {key: torch.ones(1, 1) for key in on_meta("AnimaTextConditioner").state_dict()}
    write_folder(root / "text_conditioner", conditioner)
    name, settings = CLASSES["CosmosT2IPredict2"]
    ours = renamed(meta_completed(root / "transformer", on_meta(name, **settings).state_dict()))
    config = comfy.model_detection.model_config_from_unet(ours, "")
    config.set_inference_dtype(torch.bfloat16, None)
    assert type(config).__name__ == "Anima"
    assert dict(config.get_model({}, device="meta").diffusion_model.named_parameters()).keys() == ours.keys()


def test_a_class_whose_names_are_not_known_is_named(folder):
    sizes = {"num_attention_heads": 2, "num_cross_attention_heads": 1, "cross_attention_dim": 64, "caption_channels": 8}
    sana = on_meta("SanaTransformer2DModel", num_layers=1, **sizes)
    name, _ = write_folder(
        folder / "diffusion_models" / "sana", families.random_weights(sana), json.loads(sana.to_json_string())
    )
    with pytest.raises(QuantError, match="SanaTransformer2DModel") as caught:
        host.load_prequantized(name)
    assert "update" not in str(caught.value).lower() and "download it" not in str(caught.value).lower()


def test_a_calibration_from_comfyui_serves_a_file_with_diffusers_names(flux, folder, capsys):
    models = folder / "diffusion_models"
    tensors = load_file(models / "flux.safetensors")
    save_file(families.to_diffusers(tensors), models / "theirs.safetensors")
    calibration = ["--calibration", str(save_calibration(host.calibrate(flux), folder / "calibration.safetensors"))]

    def quantized(source, name, *flags):
        assert main(["quantize", str(models / f"{source}.safetensors"), str(models / name), *flags]) == 0
        return dict(iter_dequantized(models / name))

    # This method rounds each row by itself, so it must give the same weights whether or not they are joined.
    flags, key = ["--method", "int8", "--target-modules"], "transformer_blocks.0.attn.to_k.weight"
    expected = families.to_diffusers(quantized("flux", "a.safetensors", *flags, "img_attn.qkv", *calibration))[key]
    assert error(quantized("theirs", "b.safetensors", *flags, "attn.to_k", *calibration)[key], expected) < 1e-3
    assert error(quantized("theirs", "c.safetensors", *flags, "attn.to_k")[key], expected) > 3e-3

    size = (models / "theirs.safetensors").stat().st_size - 100_000
    quantized("theirs", "d.safetensors", "--size-gb", str(size / 2**30), "--target-modules", "attn.to_k", *calibration)
    assert (models / "d.safetensors").stat().st_size <= size
    assert error(host.sample(host.load_prequantized("d.safetensors")), host.sample(flux)) < 0.1

    wrapped = {f"transformer.{key}": value for key, value in families.to_diffusers(tensors).items()}
    save_file(wrapped, models / "wrapped.safetensors")
    assert main(["quantize", str(models / "wrapped.safetensors"), "--dry-run", *calibration]) == 0

    others = {key: torch.randn_like(value) for key, value in families.to_diffusers(tensors).items()}
    save_file(others, models / "other.safetensors")
    assert main(["quantize", str(models / "other.safetensors"), "--dry-run", *calibration]) == 1
    assert "another model" in capsys.readouterr().err
