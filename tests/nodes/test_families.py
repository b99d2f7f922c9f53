import re

import comfy.model_detection
import comfy.supported_models
import families
import host
import pytest
import torch
from safetensors import safe_open
from toy import error

from quant_core import families as table
from quant_core.comfy_format.identity import identify
from quant_core.pipeline.survey import survey_file

SMALL = ["flux", "flux2", "wan", "sd3", "ltx"]
LTX = families.FAMILIES["ltx"].shapes
VIDEO = {
    "txt_in.individual_token_refiner.blocks.0.norm1.weight": (3072,),
    "txt_in.input_embedder.weight": (3072, 4096),
    "img_in.proj.weight": (3072, 16, 1, 2, 2),
    "final_layer.linear.weight": (64, 3072),
    "vector_in.in_layer.weight": (3072, 768),
    "guidance_in.in_layer.weight": (3072, 256),
    "double_blocks.0.x": (1,),
}
QWEN_IMAGE_21 = {
    "txt_in.text_norm.weight": (256,),
    "modulation.1.weight": (1024, 256),
    "transformer_blocks.0.attn.norm_q.weight": (128,),
    "transformer_blocks.0.img_mlp.gate_up.weight": (1536, 256),
    "img_in.weight": (256, 64),
    "proj_out.weight": (64, 256),
}
ANIMA = {
    "blocks.0.mlp.layer1.weight": (1,),
    "llm_adapter.blocks.0.cross_attn.q_proj.weight": (1,),
    "x_embedder.proj.1.weight": (2048, 68),
}
FULL = {family.preset: family for family in families.FAMILIES.values()} | {
    preset: families.Family(preset, shapes)
    for preset, shapes in {
        "Wan 2.x": families.FAMILIES["wan"].shapes
        | {"img_emb.proj.0.bias": (1280,), "patch_embedding.weight": (256, 36, 1, 2, 2)},
        "LTX": LTX
        | {"audio_adaln_single.linear.weight": (1, 1), "transformer_blocks.0.attn2.to_k.weight": (4096, 4096)},
        "Flux.2": families.FAMILIES["flux2"].shapes | {"guidance_in.in_layer.weight": (256, 256)},
        "Chroma": families.flux_shapes() | {"distilled_guidance_layer.norms.0.weight": (5120,)},
        "HunyuanVideo": VIDEO,
        "HiDream": {"caption_projection.0.linear.weight": (1, 1)},
        "Qwen Image 2.1": QWEN_IMAGE_21,
        "Anima": ANIMA,
    }.items()
}


@pytest.mark.parametrize(
    "preset",
    {row.name: row for row in table.FAMILIES if row.keep and row.mark}.values(),
    ids=lambda preset: preset.name,
)
def test_a_presets_names_exist_in_comfyuis_model_class(preset):
    if preset.name == "Qwen Image 2.1" and not hasattr(comfy.supported_models, "QwenImage21"):
        pytest.skip("this ComfyUI lacks the model")
    assert all(hasattr(comfy.supported_models, name) for name in preset.configs.split("|"))
    model = families.model_on_meta(FULL[preset.name])
    assert table.family_for([cls.__name__ for cls in type(model.model_config).__mro__]).name == preset.name
    modules = dict(model.diffusion_model.named_modules())
    for kept in re.split(r"\|(?![^(]*\))", preset.keep):
        assert any(re.fullmatch(rf"(.*\.)?{kept}", name) for name in modules), kept
    shapes = {name: m.weight.shape for name, m in modules.items() if isinstance(m, torch.nn.Linear)}
    assert any(preset.protects(name, shape) is None for name, shape in shapes.items())
    # The command line has only the keys to go by.
    tensors = model.diffusion_model.state_dict()
    found = identify(tensors)
    layers = survey_file(tensors, found)
    taken = {x.name for x in layers if not x.skip_reason and not preset.protects(x.name, x.shape)}
    assert found.family.name == preset.name and not found.in_diffusers_names
    assert taken == {name for name, shape in shapes.items() if not preset.protects(name, shape)}
    read = host.pack_module("host.detection").widths_read(tensors, FULL[preset.name].metadata)
    assert {key for key in read if key.endswith(".weight")} == {f"{x.name}.weight" for x in layers if x.width_is_read}


def test_qwen_image_21_is_known_by_its_keys():
    found = identify({key: torch.empty(shape, device="meta") for key, shape in QWEN_IMAGE_21.items()})
    preset = table.family_for(["QwenImage21", "QwenImage"])
    assert found.family.name == preset.name == "Qwen Image 2.1" and found.widths_read() == {"img_in"}
    taken = [name for name in found.matrices if not preset.protects(name, QWEN_IMAGE_21[f"{name}.weight"])]
    assert taken == ["transformer_blocks.0.img_mlp.gate_up"]


def detected(path):
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in list(file.keys())}
        return comfy.model_detection.detect_unet_config(tensors, "", metadata=file.metadata())


@pytest.mark.parametrize("name", families.FAMILIES)
@pytest.mark.quick("^(?!qwen_image|z_image|sdxl)")
def test_quantize_sample_save_and_reload(folder, name, monkeypatch):
    # Flux.2 pads its prompt to 512 tokens, and above this limit the int8 kernel may differ from ComfyUI's by a code.
    monkeypatch.setattr("quant_core.kernels.activations._REFERENCE_TOKENS", 1024)
    family, path = families.FAMILIES[name], folder / "diffusion_models" / "float.safetensors"
    source = host.load_stock(families.write(family, path))

    def sample(model):
        return families.sample(model, family)

    expected = sample(source)
    # Without protection, the layers by which ComfyUI recognises the model are on offer too.
    cases = [("fouroversix_nvfp4", False)]
    if name in SMALL:
        cases += [("comfy_kitchen_int8_w8a8", True), ("bitsandbytes_nf4", False), ("torchao_int8_w8a16", False)]
    for method, protect in cases:
        model, report = host.quantize_with_report(
            source, method, target_modules=family.targets, protect_sensitive=protect
        )
        assert f"Preset: {family.preset}" in report or not protect
        result = sample(model)
        assert 0 < error(result, expected) < (0.05 if "int8" in method else 0.6 if name == "krea2" else 0.4)
        saved = host.save(model)
        assert torch.equal(sample(host.load_prequantized(saved)), result)
        if method.startswith(("comfy", "four")):
            assert detected(path.with_name(saved)) == detected(path)
            assert torch.equal(sample(host.load_stock(saved)), result)
        else:
            with pytest.raises(KeyError, match="Load Prequantized"):
                host.load_stock(saved)
        path.with_name(saved).unlink()
    del source, model
    path.unlink()


def test_w4a4_warns_where_it_is_known_to_fail(folder):
    wan = host.load_stock(families.write(families.FAMILIES["wan"], folder / "diffusion_models" / "wan.safetensors"))
    assert "ruin" in host.quantize_with_report(wan, "comfy_kitchen_int4_w4a4")[1]


def test_the_width_that_is_read_in_a_video_unet():
    video = {
        "use_temporal_attention": True,
        "use_temporal_resblock": True,
        "extra_ff_mix_layer": True,
        "use_spatial_context": True,
    }
    video |= {"merge_strategy": "learned_with_images", "merge_factor": 0.0, "video_kernel_size": [3, 1, 1]}
    config = (
        families.SDXL
        | video
        | {"in_channels": 8, "context_dim": 1024, "adm_in_channels": 768, "channel_mult": [1, 2, 4, 4]}
    )
    config |= {"num_res_blocks": [2] * 4, "transformer_depth": [1] * 6 + [0] * 2, "transformer_depth_middle": 1}
    config |= {"transformer_depth_output": [1] * 9 + [0] * 3}
    tensors = families.model_on_meta(families.Family("", {}, config=config)).diffusion_model.state_dict()
    assert any(".time_stack." in key for key in tensors)
    read = host.pack_module("host.detection").widths_read(tensors, {})
    assert read == {f"{name}.weight" for name in identify(tensors).widths_read()}
