"""A small Flux with a CLIP that fits it, and Auto Quantize with quick settings."""

import functools
import json
import re
from pathlib import Path

import families
import host

# isort: split
import comfy.clip_model
import comfy.ops
import comfy.sd
import comfy.sd1_clip
import torch
from safetensors.torch import save_file

SMALL = json.loads((Path(comfy.sd.__file__).parent / "sd1_clip_config.json").read_text()) | {"projection_dim": 256}
SMALL |= {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}


def family(width=256, depth=1):
    flux = families.flux(width, depth)
    flux.shapes["vector_in.in_layer.weight"] = (width, 256)
    return flux


def write_clip(folder):
    model = comfy.clip_model.CLIPTextModel(SMALL, torch.float16, "meta", comfy.ops.manual_cast)
    save_file(families.random_weights(model, torch.float16), folder / "clip" / "small.safetensors")
    return folder / "clip" / "small.safetensors"


def load_clip(path):
    small = functools.partial(comfy.sd1_clip.SDClipModel, textmodel_json_config=dict(SMALL))
    with torch.inference_mode():
        return comfy.sd.load_clip([str(path)], model_options={"clip_l_class": small})


def use_cache(folder):
    host.folder_paths.folder_names_and_paths["quant_core_cache"] = ([str(folder / "kept")], set())
    return folder / "kept"


def quantize(model, **inputs):
    quick = {"effort": "quick", "steps": 2, "latent_image": {"samples": torch.zeros(1, 16, 16, 16)}}
    return host.run("AutoQuantize", model=model, **(quick | inputs)).result


def encoded(clip, text="a lantern on a wet doorstep"):
    with torch.inference_mode():
        return host.stock.CLIPTextEncode().encode(clip, text)[0]


def bits(report):
    return float(re.search(r" at ([\d.]+) bits", report.splitlines()[0])[1])


def stated_error(report):
    return float(re.match(r"Output error: ([\d.]+)%", report.splitlines()[1])[1]) / 100
