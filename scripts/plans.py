"""Print Auto Quantize's default plan for real models, cards and amounts of RAM. It is computed, not measured.

The models are ComfyUI's own, on the meta device, and the planner is the node's. The cards are taken to have kernels for
4, 6 and 8 bits, as an RTX 30 or later has with the comfy-kitchen that ComfyUI pins.
"""

import argparse
import importlib
import itertools
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

GIB = 1 << 30
CARDS, RAMS = (8, 12, 16, 24), (16, 32, 64)
SOLVER_SECONDS = (5 * 12e-6, 530 / 300e9)
"""GPTQ's seconds per column (five launches of 12 microseconds) and per weight (530 bytes of traffic on an RTX 3060)."""


@dataclass(frozen=True)
class Case:
    """A real model to plan for."""

    config: dict[str, Any]
    """What ComfyUI detects in the model's file."""
    encoder_gb: float
    """The size of its text encoder at 8 bits."""
    references: int = 0


_FLUX = {"image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "vec_in_dim": 768}
_FLUX |= {"context_in_dim": 4096, "hidden_size": 3072, "mlp_ratio": 4.0, "num_heads": 24, "depth": 19}
_FLUX |= {"depth_single_blocks": 38, "axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True}
_FLUX |= {"guidance_embed": True, "txt_ids_dims": []}
_WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40}
CASES = {
    "Flux.1": Case(_FLUX, 4.6),
    "Qwen-Image": Case({"image_model": "qwen_image"}, 8.7),
    "Qwen-Image-Edit": Case({"image_model": "qwen_image"}, 8.7, references=3),
    "Wan 14B": Case(_WAN, 6.3),
    "MiniMax H3": Case({"image_model": "minimax_h3"}, 25.0),
}


def rows(nodes: Any, names: Any = CASES, cards: Any = CARDS, rams: Any = RAMS) -> list[dict[str, Any]]:
    """Compute a row for each model, card and amount of RAM. `nodes` is ComfyUI's node table, with the pack loaded."""
    pack = nodes["QuantCoreAutoQuantize"].__module__.rpartition(".")[0]
    estimate, runners = (importlib.import_module(f"{pack}.host.jobs.auto.{name}") for name in ("estimate", "runners"))
    from quant_core.planning import automatic, formats, speed

    offer = formats.OfferedFormats((formats.W4A8, formats.W6A8, formats.INT8), (formats.W3A8, formats.W5A8), ())
    found = []
    for name in names:
        case = CASES[name]
        patcher, model = _described(pack, case)
        references = {"reference_latents": [torch.empty(1, 16, 1, 128, 128, device="meta")] * case.references}
        runner = runners.DiffusionRunner(
            patcher, clip=object(), positive=[[None, references]] if case.references else None
        )
        # Assume flash attention, as a GPU has it.
        with mock.patch("comfy.model_management.pytorch_attention_flash_attention", lambda: True):
            sampling_bytes, tokens = runner.working()
        menu = automatic.auto_menu(model, (), offer, (), True, False)
        weighed = automatic.without_data(menu)
        weights = sum(math.prod(layer.shape) for layer in model.layers if layer.name in menu.choices)
        for card, ram in itertools.product(cards, rams):
            room = estimate.room_on_card(card * GIB, ram * GIB, sampling_bytes, int(case.encoder_gb * GIB))
            timing = speed.StepTimeModel(model, room, tokens, [rule.method for rule in offer.formats])
            size = menu.size_of(chosen := automatic.choose(weighed, automatic.default_size(menu, timing).size, timing))
            speeds = (2 / room.flops_and_bandwidth[0], *SOLVER_SECONDS)
            work = estimate.work_for(model, runner, room, size, ram * GIB - estimate.SYSTEM_RAM, speeds)
            found.append(
                {
                    "model": name,
                    "card_gb": card,
                    "ram_gb": ram,
                    "bits": round(8 * sum(choice.size for choice in chosen.values()) / weights, 1),
                    "size_gb": round(size / GIB, 1),
                    "streamed_gb": round(timing.streamed(size) / GIB, 1),
                    "minutes": round((work.calibrating.seconds + work.quantizing.seconds) / 60),
                }
            )
    return found


def beside_modulation(nodes: Any) -> list[tuple[str, float, float]]:
    """For Qwen-Image at W4A8's size, list formats for the modulation layers, their bits and the other layers' bits."""
    from quant_core.planning import Names, Recipe, Rule, automatic, formats

    model = _described(nodes["QuantCoreAutoQuantize"].__module__.rpartition(".")[0], CASES["Qwen-Image"])[1]
    budget, names = model.size_under(model.plan(Recipe(formats.W4A8))), Names.parse("img_mod, txt_mod")
    rules = {"W4A8": Rule(formats.W4A8.method, {}, names), "W3A8": Rule(formats.W3A8.method, {}, names)}
    rules |= {f"Rank {rank}": Rule(formats.LOW_RANK, {"rank": rank}, names) for rank in (256, 128, 64)}

    def bits(decisions: Any) -> float:
        return 8 * sum(map(model.weight_bytes, decisions)) / sum(math.prod(d.layer.shape) for d in decisions)

    found = []
    for label, rule in rules.items():
        menu = automatic.auto_menu(model, [rule], formats.OfferedFormats(formats.LADDER, (), ()), (), True, False)
        chosen = automatic.without_data(menu).allocate(budget)
        work = menu.plan({name: choice.rule for name, choice in chosen.items()}).work
        found.append((label, bits([d for d in work if d.claimed]), bits([d for d in work if not d.claimed])))
    return found


def _described(pack: str, case: Case) -> tuple[Any, Any]:
    import comfy.model_detection
    from comfy.model_patcher import ModelPatcher

    from quant_core.pipeline.survey import survey_linears
    from quant_core.planning.model import Model

    config = comfy.model_detection.model_config_from_unet_config(dict(case.config))
    config.set_inference_dtype(torch.bfloat16, None)
    patcher = ModelPatcher(config.get_model({}, device="meta"), torch.device("cpu"), torch.device("cpu"))
    network = patcher.model.diffusion_model
    layers = survey_linears(network)
    sizes = {layer.name: network.get_submodule(layer.name).weight.nbytes for layer in layers}
    family = importlib.import_module(f"{pack}.host.runtime.model_facts").family_of(patcher)
    return patcher, Model(layers, sizes, sum(tensor.nbytes for tensor in network.state_dict().values()), family)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a list of objects in place of a table")
    as_json = parser.parse_args().json
    sys.path.append(str(Path(__file__).resolve().parent.parent / "benchmarks"))
    found = rows(importlib.import_module("comfy_host").start(torch.device("cpu")))
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print("| Model | Card, GB | RAM, GB | Bits | Size, GiB | Streamed, GiB | First run, minutes |\n" + "|---" * 7 + "|")
    for row in found:
        print(f"| {' | '.join(map(str, row.values()))} |")


if __name__ == "__main__":
    main()
