"""What the sweep and `low_rank` gain on a narrow Qwen-Image with random weights, in ComfyUI's sampler.

A random embedder keeps every frequency of the timestep, which is the worst case. The smooth one ignores the sinusoids
that have more than three periods over all timesteps. Where a trained Qwen-Image lies between them is not known.
"""

import contextlib
import importlib
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import comfy.model_detection
import comfy.model_patcher
import comfy.sample
import folder_paths
import torch
from torch import Tensor

HEADS, BLOCKS, TEXT_WIDTH = 4, 2, 256
LATENT = (1, 16, 1, 16, 16)
W3A8, W4A8 = "comfy_kitchen_int3_w3a8", "comfy_kitchen_int4_w4a8"
_FAST_SINUSOIDS = 56
_TEST_STEPS, _TEST_PROMPTS = 13, 3
"""The calibration has 8 steps, so only the first timestep is one that it saw."""


def narrow_qwen_image(is_smooth: bool) -> Any:
    settings = {"num_layers": BLOCKS, "num_attention_heads": HEADS, "joint_attention_dim": TEXT_WIDTH}
    config = comfy.model_detection.model_config_from_unet_config({"image_model": "qwen_image", **settings})
    config.set_inference_dtype(torch.float32, None)
    model, cpu, generator = config.get_model({}), torch.device("cpu"), torch.Generator().manual_seed(0)
    for key, tensor in model.diffusion_model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[1] ** -0.5, generator=generator)
        else:
            tensor.normal_(0 if key.endswith("bias") else 1, 0.05, generator=generator)
    if is_smooth:
        first = model.diffusion_model.time_text_embed.timestep_embedder.linear_1
        first.weight.data.view(-1, 2, 128)[..., :_FAST_SINUSOIDS] = 0
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu)


def _prompt(seed: int, tokens: int) -> Any:
    return [[torch.randn(1, tokens, TEXT_WIDTH, generator=torch.Generator().manual_seed(seed)), {}]]


def _outputs(model: Any) -> tuple[Tensor, Tensor]:
    """The modulation layers' outputs and the finished latents, for prompts and seeds that no calibration saw."""
    modulations, latents, empty = [], [], torch.zeros(LATENT)
    with contextlib.ExitStack() as hooks:
        for name, layer in model.model.named_modules():
            if name.endswith("_mod.1"):
                hooks.enter_context(layer.register_forward_hook(lambda _, x, y: modulations.append(y.clone())))
        for seed in range(100, 100 + _TEST_PROMPTS):
            noise, prompt = comfy.sample.prepare_noise(empty, seed), _prompt(seed, 16)
            settings = (_TEST_STEPS, 1.0, "euler", "simple", prompt, prompt, empty)
            latents.append(comfy.sample.sample(model, noise, *settings, disable_pbar=True))
    return torch.cat(modulations), torch.cat(latents)


@contextlib.contextmanager
def _own_cache(pack: str, sweeps: bool) -> Iterator[None]:
    source = importlib.import_module(f"{pack}.host.jobs.auto.source")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(folder_paths.folder_names_and_paths, quant_core_cache=([folder], set())),
        mock.patch.object(source, "embedder_of", source.embedder_of if sweeps else lambda *_: None),
    ):
        yield


def _error(got: Tensor, wanted: Tensor) -> float:
    return ((got - wanted).norm() / wanted.norm()).item()


def rows(nodes: Any, is_smooth: bool) -> Iterator[list[str]]:
    """Each has the settings, the error of W3A8 modulation layers, and the plan at W4A8's size with its result."""
    auto, rule = nodes["QuantCoreAutoQuantize"], nodes["QuantCoreMixedQuantRules"].execute
    model = narrow_qwen_image(is_smooth)
    wanted = _outputs(model)
    size = nodes["QuantCoreQuantizeModel"].execute(model=model, method={"method": W4A8})[0].model_size()
    others_in_float = rule(target_modules="attn, img_mlp, txt_mlp", method={"method": "keep"})[0]
    three_bits = rule(target_modules="img_mod, txt_mod", method={"method": W3A8}, rules=others_in_float)[0]
    for positive, sweeps in ((None, False), (None, True), (_prompt(0, 256), False), (_prompt(0, 256), True)):
        inputs = {"model": model, "positive": positive, "latent_image": {"samples": torch.zeros(LATENT)}, "cfg": 1.0}
        with _own_cache(auto.__module__.rpartition(".")[0], sweeps):
            modulation_error = _error(_outputs(auto.execute(**inputs, rules=three_bits)[0])[0], wanted[0])
            planned = auto.execute(**inputs, size_gb=size / 2**30)[0]
            decibels = -20 * math.log10(_error(_outputs(planned)[1], wanted[1]))
        sizes, counts = Counter[bool](), Counter[bool]()
        for key, weight in planned.model.state_dict().items():
            if "blocks" in key and weight.ndim == 2:
                sizes["_mod." in key] += weight.nbytes
                counts["_mod." in key] += weight.numel()
        bits = [f"{8 * sizes[is_modulation] / counts[is_modulation]:.1f}" for is_modulation in (True, False)]
        settings = ["smooth" if is_smooth else "random", "yes" if positive else "no", "yes" if sweeps else "no"]
        yield [*settings, f"{modulation_error:.2%}", *bits, f"{decibels:.1f}"]
