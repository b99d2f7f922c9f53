"""A real ComfyUI in this process, with the pack loaded the way ComfyUI loads it."""

import asyncio
import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).resolve().parents[2]
if "COMFYUI_ROOT" not in os.environ:
    raise RuntimeError("These tests need ComfyUI. Run `python scripts/dev.py test`, or set COMFYUI_ROOT.")
sys.path.insert(0, os.environ["COMFYUI_ROOT"])
# Bit-for-bit comparisons need the CPU. The GPU tests start ComfyUI in processes of their own.
importlib.import_module("comfy.cli_args").args.cpu = "QUANT_CORE_CARD" not in os.environ
stock = importlib.import_module("nodes")
folder_paths = importlib.import_module("folder_paths")
management = importlib.import_module("comfy.model_management")


def load_pack():
    if "QuantCoreQuantizeModel" not in stock.NODE_CLASS_MAPPINGS:
        assert asyncio.run(stock.load_custom_node(str(ROOT)))


def pack_module(name):
    package = stock.NODE_CLASS_MAPPINGS["QuantCoreQuantizeModel"].__module__.rpartition(".")[0]
    return importlib.import_module(f"{package}.{name}")


def use_folder(folder):
    """Make `folder` ComfyUI's output folder, and where it looks for models."""
    folder_paths.set_output_directory(str(folder))
    folder_paths.set_temp_directory(str(folder.with_name(f"{folder.name} temp")))
    if "QuantCoreQuantizeModel" in stock.NODE_CLASS_MAPPINGS:
        sys.modules["quant_core.store.folder"].DISK_RESERVE = 0  # The tests must not depend on how full the disk is.
    folder_paths.folder_names_and_paths["quant_core_cache"] = ([str(folder / "kept")], set())
    if measurements := sys.modules.get("quant_core.kernels.measurements"):
        measurements.keep_in(None)  # Not in the host's own user folder.
    for kind, name in (("diffusion_models",) * 2, ("text_encoders", "clip"), ("loras",) * 2, ("checkpoints",) * 2):
        (folder / name).mkdir(parents=True, exist_ok=True)
        folder_paths.folder_names_and_paths[kind] = ([str(folder / name)], folder_paths.supported_pt_extensions)
    folder_paths.filename_list_cache.clear()


def run(node, **inputs):
    """Execute one of the pack's nodes, in inference mode as ComfyUI does."""
    with torch.inference_mode():
        return stock.NODE_CLASS_MAPPINGS[f"QuantCore{node}"].execute(**inputs)


def quantize_with_report(model, method="comfy_kitchen_int8_w8a8", options=None, **inputs):
    return run("QuantizeModel", model=model, method={"method": method, **(options or {})}, **inputs).result


def quantize(model, method="comfy_kitchen_int8_w8a8", **inputs):
    return quantize_with_report(model, method, **inputs)[0]


def dequantize(model, **inputs):
    return run("DequantizeOnce", model=model, **inputs)[0]


def rules(*pairs):
    chain = None
    for targets, method in pairs:
        chain = run("MixedQuantRules", target_modules=targets, method={"method": method}, rules=chain)[0]
    return chain


def save(model, prefix="diffusion_models/saved"):
    return run("SaveQuantized", model=model, filename_prefix=prefix).ui["files"][0]["filename"]


def load_prequantized(name):
    return run("LoadPrequantized", model_name=name)[0]


def load_stock(name, weight_dtype="default"):
    with torch.inference_mode():
        return stock.UNETLoader().load_unet(name, weight_dtype)[0]


def conditioning(width=256, pooled=768, **extra):
    generator = torch.Generator().manual_seed(1)
    context, vector = torch.randn(1, 8, width, generator=generator), torch.randn(1, pooled, generator=generator)
    return [[context, {"pooled_output": vector, **extra}]]


def sample(model, seed=3, latent=(1, 16, 8, 8), positive=None, steps=2):
    """A latent from the stock KSampler."""
    positive = positive or conditioning()
    with torch.inference_mode():
        empty = {"samples": torch.zeros(latent) if isinstance(latent, tuple | list) else latent}
        return stock.KSampler().sample(model, seed, steps, 1.0, "euler", "simple", positive, positive, empty)[0][
            "samples"
        ]


def resident(share):
    """Context in which sampling keeps about this share of the weights loaded, as on a small card.

    With None, it takes the models as they are loaded now.
    """

    def load(models, *args, **kwargs):
        if share is None:
            return
        management.unload_all_models()
        for patcher in models:
            patcher.detach()
            patcher.partially_load(patcher.load_device, max(0.1, share * patcher.model_size() * 1.01))
            assert patcher.model.model_lowvram == (share < 1)

    return mock.patch.object(management, "load_models_gpu", load)


def sampler_inputs(latent=(1, 16, 8, 8), **inputs):
    """What the pack's nodes that sample take."""
    defaults = {"positive": conditioning(), "latent_image": {"samples": torch.zeros(latent)}, "steps": 2}
    return {"negative": inputs.get("positive") or conditioning(), **defaults, **inputs}


def calibrate(model, **inputs):
    return run("Calibrate", model=model, **sampler_inputs(**inputs))[0]
