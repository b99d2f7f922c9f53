"""Writes small files with random weights that take the place of the templates' model, text encoder and VAE.

The demo's own model has no text encoder and no VAE, so running a template on it would leave that wiring untried.
"""

import json
import sys
from pathlib import Path

import gguf
import torch
from devtools import workflows
from devtools.server import Server
from safetensors.torch import load_file, save_file

from . import family_templates, graphs
from .browser import Interface

MODEL, ENCODER, VAE = "small_flux.safetensors", "clip_l.safetensors", "tiny_vae.safetensors"
GGUF = "small_flux-Q4_0.gguf"
ENCODER_LAYERS = "layers.0.self_attn"
_TEXT_WIDTH = 768
_FITTED_SHARE = 0.48
_CALIBRATION = "calibrations/calibration"
# What a user would change in a template for these files: some values wherever they are, and some widgets by name.
_REPLACED: dict[object, object] = {
    graphs.MODEL: MODEL,
    graphs.ENCODER: ENCODER,
    graphs.VAE: VAE,
    graphs.GGUF: GGUF,
    family_templates.WAN_HIGH: MODEL,
    family_templates.WAN_LOW: MODEL,
    family_templates.WAN_ENCODER: ENCODER,
    family_templates.WAN_VAE: VAE,
    "wan": "stable_diffusion",
    "lumina2": "stable_diffusion",
    "layers.0": "double_blocks.0",
    "layers.*.feed_forward": "*_mlp",
}
_SET = {"width": 64, "height": 64, "steps": 2, "step": 1, "effort": "quick"}
_SMALL_LATENT = graphs.node("EmptySD3LatentImage", width=64, height=64)
# What takes the place of each output of a node that the small files do not suit.
_INSTEAD = {
    "EmptyHunyuanLatentVideo": [_SMALL_LATENT],
    "CheckpointLoaderSimple": [
        graphs.node("UNETLoader", unet_name=MODEL),
        graphs.node("CLIPLoader", clip_name=ENCODER, type="stable_diffusion"),
        graphs.node("VAELoader", vae_name=VAE),
    ],
}


def use_host(host: Path) -> None:
    """Call this first: the files are made from ComfyUI's own classes."""
    sys.path.insert(0, str(host))
    import comfy.cli_args

    comfy.cli_args.args.cpu = True


def _write(module: torch.nn.Module, path: Path) -> None:
    generator, tensors = torch.Generator().manual_seed(0), {}
    for key, like in module.state_dict().items():
        values = torch.randn(like.shape, generator=generator)
        if like.ndim > 1:
            values /= like[0].numel() ** 0.5
        else:
            values = values * 0.05 + (0 if key.endswith("bias") else 1)
        tensors[key] = values.bfloat16()
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)


def write_flux(path: Path, double_blocks: int, single_blocks: int, width: int = 256) -> None:
    import comfy.model_detection

    shapes: dict[str, tuple[int, ...]] = {"img_in.weight": (width, 64), "txt_in.weight": (width, _TEXT_WIDTH)}
    shapes["vector_in.in_layer.weight"] = (width, _TEXT_WIDTH)
    shapes |= {f"double_blocks.{i}.img_attn.norm.key_norm.weight": (128,) for i in range(double_blocks)}
    shapes |= {f"single_blocks.{i}.linear1.weight": (1, 1) for i in range(single_blocks)}
    skeleton = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    config = comfy.model_detection.model_config_from_unet(skeleton, "")
    config.set_inference_dtype(torch.bfloat16, None)
    _write(config.get_model({}, device="meta").diffusion_model, path)


def _write_gguf(source: Path, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "flux")
    for key, tensor in load_file(source).items():
        kind = gguf.GGMLQuantizationType["Q4_0" if tensor.ndim == 2 and "_blocks." in key else "F32"]
        writer.add_tensor(key, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_small_models(models: Path, blocks: int) -> None:
    import comfy.clip_model
    import comfy.ops
    import comfy.taesd.taesd

    write_flux(models / "diffusion_models" / MODEL, blocks, blocks)
    _write_gguf(models / "diffusion_models" / MODEL, models / "diffusion_models" / GGUF)
    settings = json.loads(Path(comfy.ops.__file__).with_name("sd1_clip_config.json").read_text(encoding="utf-8"))
    encoder = comfy.clip_model.CLIPTextModel(settings, torch.bfloat16, "meta", comfy.ops.manual_cast)
    _write(encoder, models / "text_encoders" / ENCODER)
    _write(comfy.taesd.taesd.TAESD(latent_channels=16), models / "vae" / VAE)


def save_small_models(server: Server, encoder_layers: str = "") -> None:
    """Leave the files that the templates which reload something expect from an earlier run."""
    prompt = workflows.quantize(MODEL, "comfy_kitchen_int8_w8a8") | workflows.save("diffusion_models/quantized")
    settings = {name: value for name, value in prompt["model"]["inputs"].items() if name != "model"}
    settings["target_modules"] = encoder_layers
    prompt |= graphs.prompt() | {
        "latent": graphs.node("EmptySD3LatentImage", width=64, height=64, batch_size=1),
        "clip": graphs.node("CLIPLoader", clip_name=ENCODER, type="stable_diffusion"),
        "encoder": graphs.ours("QuantizeTextEncoder", clip=["clip", 0], **settings),
        "save_encoder": graphs.ours("SaveQuantizedTextEncoder", clip=["encoder", 0], filename_prefix="clip/quantized"),
        "noted": graphs.ours("Calibrate", model=["source", 0], **graphs.SCENE, **graphs.SAMPLER, denoise=1.0),
        "save_noted": graphs.ours("SaveCalibration", calibration=["noted", 0], filename_prefix=_CALIBRATION),
    }
    server.run(prompt)


def point_at_small_models(interface: Interface, encoder_layers: str = "") -> None:
    """Choose the small files in the open template. The encoder is still large, so a test takes only some layers."""
    nodes = interface.call("nodes")
    for node in nodes:
        for slot, other in enumerate(_INSTEAD.get(node["type"], ())):
            fed = [(n["id"], name) for n in nodes for name, link in n["links"].items() if link == [node["id"], slot]]
            interface.call("feed", other, fed)
        if node["type"] in _INSTEAD:
            interface.call("remove", node["id"])
            continue
        values = {name: _REPLACED[value] for name, value in node["values"].items() if value in _REPLACED}
        values |= {name: value for name, value in _SET.items() if name in node["values"]}
        if node["type"] == "QuantCoreQuantizeTextEncoder":
            values["target_modules"] = encoder_layers
        if node["type"] in ("QuantCoreAutoQuantize", "QuantCorePublish"):
            interface.call("feed", _SMALL_LATENT, [(node["id"], "latent_image")])
        if node["type"] == "QuantCoreAutoQuantizeTextEncoder":
            values["prompts"] = "a boat\na fox in the snow"
            rest = graphs.ours("MixedQuantRules", method="keep", exclude_modules=encoder_layers)
            interface.call("feed", rest, [(node["id"], "rules")])
        if node["type"] == "QuantCoreFitToMemory":
            model = interface.server.base / "models" / "diffusion_models" / MODEL
            values["size_gb"] = round(_FITTED_SHARE * model.stat().st_size / 2**30, 6)
        interface.call("setValues", node["id"], values)
