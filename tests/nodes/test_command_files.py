"""What the command line writes, or refuses to, against the ComfyUI loader that would get the file."""

import json
import re

import comfy.cldm.cldm
import comfy.clip_model
import comfy.ldm.flux.controlnet
import comfy.ldm.flux.redux
import comfy.ldm.lumina.controlnet
import comfy.ldm.qwen_image.controlnet
import comfy.ops
import comfy.sd
import comfy.supported_models
import comfy.text_encoders.t5
import comfy.utils
import families
import gguf
import host
import numpy as np
import producers
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import load_file, save_file
from toy import error

from quant_core import save_calibration
from quant_core.checkpoints.opening import OpenedFile
from quant_core.cli import main
from quant_core.cli.file_plan import FileModel
from quant_core.comfy_format.gguf_shapes import true_shapes
from quant_core.dialects.base import json_tensor
from quant_core.errors import QuantError
from quant_core.families import FAMILIES as TABLE

META = {"device": "meta", "dtype": torch.bfloat16, "operations": comfy.ops.manual_cast}
T5, CLIP = "text_encoders.t5xxl.transformer.", "text_encoders.clip_l.transformer."

READ_QUANTIZED = {row.name: row.encoders for row in TABLE if row.encoders}


@pytest.fixture
def all_in_one(folder, monkeypatch):
    """Flux with a narrow T5-XXL and CLIP-L."""

    def narrow(cls, **sizes):
        build = cls.__init__
        monkeypatch.setattr(cls, "__init__", lambda self, config, *rest: build(self, config | sizes, *rest))

    narrow(comfy.text_encoders.t5.T5, d_model=256, d_ff=256, num_heads=4, num_layers=2)
    narrow(comfy.clip_model.CLIPTextModel, hidden_size=128, intermediate_size=128, num_attention_heads=2)
    model = families.model_on_meta(families.FAMILIES["flux"])
    encoders = model.model_config.clip_target().clip(device="meta", dtype=torch.bfloat16)
    tensors = {f"model.diffusion_model.{k}": v for k, v in families.random_weights(model.diffusion_model).items()}
    tensors |= {f"text_encoders.{key}": value for key, value in families.random_weights(encoders).items()}
    tensors |= {key: value / 8 for key, value in tensors.items() if key.endswith("SelfAttention.q.weight")}
    save_file(tensors, folder / "checkpoints" / "in.safetensors")
    return folder / "checkpoints" / "in.safetensors"


def load_checkpoint(path):
    with torch.inference_mode():
        return comfy.sd.load_checkpoint_guess_config(str(path), output_vae=False)[:2]


def encode(clip):
    with torch.inference_mode():
        return host.stock.CLIPTextEncode().encode(clip, "A red fox sleeps in the snow.")[0][0][0]


def test_an_all_in_one_checkpoints_encoders_are_quantized_where_load_checkpoint_reads_them(all_in_one, capsys):
    output, source = all_in_one.with_name("out.safetensors"), load_file(all_in_one)
    original, original_clip = load_checkpoint(all_in_one)
    for method, limit in (("int8", 0.03), ("nvfp4", 0.3)):
        assert main(["quantize", str(all_in_one), str(output), "--force", "--method", method]) == 0
        summary, written = capsys.readouterr().out, load_file(output)
        assert re.search("quantized.*: t5xxl", summary) and re.search("unchanged.*: clip_l", summary)
        assert all(torch.equal(written[key], value) for key, value in source.items() if key.startswith(CLIP))
        model, clip = load_checkpoint(output)
        t5 = clip.cond_stage_model.t5xxl.transformer
        assert all(
            isinstance(m.weight, QuantizedTensor) for m in (t5.shared, t5.encoder.block[1].layer[0].SelfAttention.k)
        )
        assert 0 < error(encode(clip), encode(original_clip)) < limit
        assert 0 < error(host.sample(model), host.sample(original)) < limit
    ours = host.run("LoadPrequantizedTextEncoder", clip_name=f"checkpoints/{output.name}", type="flux")[0]
    assert error(encode(ours), encode(clip)) < 0.02
    assert main(["quantize", str(all_in_one), "--dry-run", "--json", "--exclude-modules", "text_encoders"]) == 0
    assert not any(row["method"] for row in json.loads(capsys.readouterr().out)["layers"] if row["name"].startswith(T5))


@pytest.mark.parametrize("preset", READ_QUANTIZED)
def test_load_checkpoint_looks_for_markers_in_each_encoder_that_is_quantized(preset, monkeypatch):
    asked, names = set(), "|".join(row.configs for row in TABLE if row.name == preset and row.mark).split("|")
    monkeypatch.setattr(comfy.utils, "detect_layer_quantization", lambda tensors, prefix: asked.add(prefix))
    for config in comfy.supported_models.models:
        if any(base.__name__ in names for base in config.__mro__):
            config.clip_target(config.__new__(config), {})
    assert {f"{name}.transformer." for name in READ_QUANTIZED[preset]} <= asked


def test_a_calibration_from_comfyui_fits_a_gguf_with_a_prefix_to_a_size(flux, folder, capsys):
    models = folder / "diffusion_models"
    weights = {f"model.diffusion_model.{k}": v for k, v in flux.model.diffusion_model.state_dict().items()}
    producers.write_gguf(
        models / "q8.gguf", weights, {key: "Q8_0" for key, value in weights.items() if value.ndim == 2}
    )
    calibration = save_calibration(host.calibrate(flux), folder / "calibration.safetensors")
    budget = int(0.85 * (models / "q8.gguf").stat().st_size)
    flags = [
        "--requantize",
        "--calibration",
        str(calibration),
        "--formats",
        "nvfp4,int8",
        "--size-gb",
        str(budget / 2**30),
    ]
    assert main(["quantize", str(models / "q8.gguf"), str(models / "out.safetensors"), "--json", *flags]) == 0
    assert (
        json.loads(capsys.readouterr().out)["stock"]
        and 0.95 < (models / "out.safetensors").stat().st_size / budget <= 1
    )
    assert 0 < error(host.sample(host.load_stock("out.safetensors")), host.sample(flux)) < 0.2


@pytest.mark.parametrize("kind", ["IQ2_XS", "MXFP4", "int8_blockwise"])
def test_a_layer_of_a_rarer_kind_samples_stays_packed_and_is_saved(kind, flux, folder):
    models, key = folder / "diffusion_models", "double_blocks.0.img_attn.qkv.weight"
    tensors = {name: value.float() for name, value in flux.model.diffusion_model.state_dict().items()}
    if kind == "int8_blockwise":
        codes, scale = torch.randint(-127, 128, (768, 256), dtype=torch.int8), torch.rand(6, 2) / 1000
        marker = {key.replace("weight", "comfy_quant"): json_tensor({"format": kind, "group_size": 128})}
        save_file(tensors | marker | {key: codes, f"{key}_scale": scale}, models / (name := "m.safetensors"))
        tensors[key] = codes * torch.kron(scale, torch.ones(128, 128))
    else:
        data, _ = producers.random_blocks(kind, (768, 256), np.random.default_rng(0))
        ggml = gguf.GGMLQuantizationType[kind]
        scale = [120] if kind == "MXFP4" else np.array([1e-3], np.float16).view(np.uint8)
        data.reshape(-1, gguf.GGML_QUANT_SIZES[ggml][1])[:, : len(scale)] = scale
        others = {name: value for name, value in tensors.items() if name != key}
        producers.write_gguf(
            models / (name := "m.gguf"), others, {}, prepare=lambda w: w.add_tensor(key, data, raw_dtype=ggml)
        )
        tensors[key] = torch.from_numpy(gguf.dequantize(data, ggml))
    save_file(tensors, models / "twin.safetensors")
    model, expected = host.load_prequantized(name), host.sample(host.load_stock("twin.safetensors"))
    assert isinstance(model.model.diffusion_model.get_parameter(key), QuantizedTensor)
    assert all(error(host.sample(m), expected) < 1e-4 for m in (model, host.load_prequantized(host.save(model))))


@pytest.mark.parametrize(("in_diffusers_names", "dialect"), [(True, "comfyui"), (False, "compressed-tensors")])
def test_a_converted_file_that_the_stock_loader_would_misread_stops_it(in_diffusers_names, dialect, flux, folder):
    source, fp8, converted = (folder / "diffusion_models" / f"{name}.safetensors" for name in ("in", "fp8", "out"))
    tensors = load_file(source.with_stem("flux"))
    save_file(families.to_diffusers(tensors) if in_diffusers_names else tensors, source)
    assert main(["quantize", str(source), str(fp8), "--method", "fp8"]) == 0
    assert main(["convert", str(fp8), str(converted), "--dialect", dialect]) == 0
    assert error(host.sample(host.load_prequantized(converted.name)), host.sample(flux)) < 0.05
    with pytest.raises(KeyError, match="Load Prequantized"):
        host.load_stock(converted.name)


def test_a_controlnet_is_not_converted_for_comfyui(folder, capsys):
    scheme = {"weights": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
    producers.write_compressed_tensors(folder / "in", {"controlnet_blocks.0.weight": torch.randn(64, 64)}, {}, scheme)
    assert main(["convert", str(folder / "in"), str(folder / "out.safetensors"), "--dialect", "comfyui"]) == 1
    assert "Load ControlNet" in capsys.readouterr().err and not (folder / "out.safetensors").exists()


def folded(value):
    """As ggml holds it: four sides at most, and no first side of 1."""
    return value.flatten(0, 1) if value.ndim == 5 else value[0] if value.ndim > 1 and len(value) == 1 else value


@pytest.mark.parametrize(("name", "limit"), [("wan", 0.03), ("sd3", 0.03), ("krea2", 0.1)])
def test_a_gguf_with_folded_shapes_gives_a_file_that_the_stock_loader_opens(name, limit, folder):
    family, models = families.FAMILIES[name], folder / "diffusion_models"
    tensors = families.random_weights(families.model_on_meta(family).diffusion_model)
    kinds = {key: "Q8_0" for key, value in tensors.items() if folded(value).ndim == 2 and "modulation" not in key}
    stored = producers.write_gguf(models / "m.gguf", {key: folded(value) for key, value in tensors.items()}, kinds)
    save_file({key: stored[key].view(value.shape) for key, value in tensors.items()}, models / "float.safetensors")
    assert main(["quantize", str(models / "m.gguf"), str(models / "out.safetensors"), "--requantize"]) == 0
    inputs = {"latent": family.latent, "positive": host.conditioning(family.context), "steps": 1}
    got, wanted = (host.sample(host.load_stock(f"{file}.safetensors"), **inputs) for file in ("out", "float"))
    assert 0 < error(got, wanted) < limit


@pytest.mark.parametrize(
    ("mark", "key", "shape"),
    [
        ("head.modulation", "img_emb.emb_pos", (1, 514, 1280)),
        ("head.modulation", "vace_patch_embedding.weight", (256, 96, 1, 2, 2)),
        ("txt_in.individual_token_refiner.x", "img_in.proj.weight", (256, 16, 1, 2, 2)),
    ],
)
def test_the_folded_tensors_of_video_models_variants(mark, key, shape):
    tensors = {mark: torch.empty(1), key.replace("weight", "bias"): torch.empty(256), key: folded(torch.empty(shape))}
    assert true_shapes(tensors) == {key: shape}


def test_sdxls_linear_layers_as_convolutions_get_their_own_shapes_back():
    tensors = families.model_on_meta(families.FAMILIES["sdxl"]).diffusion_model.state_dict()
    stored = {k: v[..., None, None] for k, v in tensors.items() if k.endswith(("proj_in.weight", "proj_out.weight"))}
    assert true_shapes(tensors | stored) == {key: tensors[key].shape for key in stored} != true_shapes(tensors) == {}


def flux_controlnet():
    config = families.model_on_meta(families.FAMILIES["flux"]).model_config.unet_config
    sizes = {key: value for key, value in config.items() if key not in ("image_model", "disable_unet_model_creation")}
    return comfy.ldm.flux.controlnet.ControlNetFlux(**sizes | META)


def sdxl_controlnet():
    sizes = {key: value for key, value in families.SDXL.items() if key != "out_channels"}
    return comfy.cldm.cldm.ControlNet(hint_channels=3, num_head_channels=64, **sizes | META)


def clip_vision():
    sizes = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    sizes |= {"hidden_act": "gelu", "model_type": "clip_vision_model", "num_channels": 3, "patch_size": 14}
    return comfy.clip_model.CLIPVisionModelProjection(sizes | {"image_size": 28}, **META)


@pytest.mark.parametrize(
    ("build", "loader"),
    [
        (flux_controlnet, "Load ControlNet"),
        (sdxl_controlnet, "Load ControlNet"),
        (lambda: comfy.ldm.qwen_image.controlnet.QwenImageControlNetModel(num_layers=1, **META), "Load ControlNet"),
        (lambda: comfy.ldm.lumina.controlnet.ZImage_Control(**META), "Load Model Patch"),
        (clip_vision, "Load CLIP Vision"),
        (lambda: comfy.ldm.flux.redux.ReduxImageEncoder(device="meta"), "Load Style Model"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_model_whose_loader_reads_no_markers_is_refused(build, loader, prefix):
    with torch.device("meta"):
        tensors = {prefix + key: value for key, value in build().state_dict().items()}
    with pytest.raises(QuantError, match=loader):
        FileModel(OpenedFile("m.safetensors", tensors, {}, {}))
