"""A small Flux with a CLIP that fits it, and Auto Quantize with quick settings."""

import functools
import json
from pathlib import Path
from types import SimpleNamespace

import families
import host

# isort: split
import comfy.clip_model
import comfy.ops
import comfy.sd
import comfy.sd1_clip
import psutil
import torch
from safetensors.torch import save_file
from toy import error

GIB = 2**30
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


class Result:
    """An Auto node's outputs, with the data of its report as attributes."""

    def __init__(self, output):
        self.model, self.text, self.calibration = output.result
        drawn = json.loads(output.ui["quant_core_report"][0])
        vars(self).update(drawn["auto"] | drawn["figures"], storage=drawn["storage"], warnings=drawn["warnings"])
        self.methods = {layer["name"]: layer["method"] for layer in drawn["layers"]}
        self.error = self.error and self.error["value"]
        self.calibrated_now, self.redone = self.run["calibrated"], self.run["redone"]
        self.is_hit = self.storage["found"] and not self.calibrated_now


def run(model, **inputs):
    quick = {"effort": "quick", "steps": 2, "latent_image": {"samples": torch.zeros(1, 16, 16, 16)}}
    return Result(host.run("AutoQuantize", model=model, **(quick | inputs)))


def size_at(model, bits):
    method = "comfy_kitchen_int8_w8a8" if bits == 8 else f"comfy_kitchen_int{bits}_w{bits}a8"
    return host.quantize(model, method).model_size()


def with_free_ram(monkeypatch, free):
    real = psutil.virtual_memory()
    pretended = SimpleNamespace(virtual_memory=lambda: real._replace(available=free))
    monkeypatch.setattr(host.pack_module("host.jobs.auto.estimate"), "psutil", pretended)


def encoded(clip, text="a lantern on a wet doorstep"):
    with torch.inference_mode():
        return host.stock.CLIPTextEncode().encode(clip, text)[0]


def distance(model, reference, clip):
    return error(*(host.sample(each, positive=encoded(clip)) for each in (model, reference)))
