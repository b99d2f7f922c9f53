"""The demo's trained Flux: pictures at 4 bits with and without calibration, on subjects and seeds that it left out."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from demo_pack import codec, sheet
from demo_pack.drawings import SIDE, SUBJECTS
from demo_pack.train import PROMPT_WIDTH

CALIBRATED_ON, TESTED_ON = ("house", "boat"), ("flower", "fish")
CALIBRATION_SEED, TEST_SEED = 100, 1
NOISES = 16
"""For each subject."""
_SAMPLER = {"steps": 4, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
_VARIANTS = (
    ("ComfyUI's NVFP4", "comfy_kitchen_nvfp4", False),
    ("NVFP4, calibrated", "fouroversix_nvfp4", True),
    ("W4A8", "comfy_kitchen_int4_w4a8", False),
    ("W4A8, calibrated", "comfy_kitchen_int4_w4a8", True),
)


@dataclass(frozen=True)
class Pictures:
    label: str
    size: int
    pixels: np.ndarray
    psnr: float


def _sampling(subjects: tuple[str, ...], seed: int) -> dict[str, Any]:
    indices = [list(SUBJECTS).index(name) for name in subjects] * NOISES
    text, pooled = codec.embed(indices, PROMPT_WIDTH, PROMPT_WIDTH)
    prompt = [[text, {"pooled_output": pooled}]]
    latent = {"samples": torch.zeros(len(indices), 16, SIDE // codec.BLOCK, SIDE // codec.BLOCK)}
    return {"positive": prompt, "negative": prompt, "latent_image": latent, "seed": seed, **_SAMPLER}


def _draw(nodes: Any, model: Any) -> np.ndarray:
    samples = nodes["KSampler"]().sample(model, **_sampling(TESTED_ON, TEST_SEED))[0]["samples"]
    pixels = codec.decode(model.get_model_object("latent_format").process_in(samples.float()))
    return (pixels * 255).round().to(torch.uint8).numpy()


def measure(nodes: Any, file: Path) -> list[Pictures]:
    """The float model's first."""
    source = importlib.import_module("comfy.sd").load_diffusion_model(str(file))
    calibration = nodes["QuantCoreCalibrate"].execute(source, **_sampling(CALIBRATED_ON, CALIBRATION_SEED))[0]
    results = [Pictures("Float", source.model_size(), _draw(nodes, source), float("inf"))]
    for label, method, calibrated in _VARIANTS:
        inputs = {"method": {"method": method}, "calibration": calibration if calibrated else None}
        model = nodes["QuantCoreQuantizeModel"].execute(source, **inputs)[0]
        pixels = _draw(nodes, model)
        results.append(Pictures(label, model.model_size(), pixels, sheet.psnr(results[0].pixels, pixels)))
    return results
