"""What calibrating takes at real shapes, counted without the memory. The weights are mapped and streamed."""

import comfy.ops
import counting
import families
import host
import pytest
import torch
from comfy.ldm.flux.model import Flux
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
from comfy.ldm.wan.model import WanModel
from comfy.model_patcher import ModelPatcher

from quant_core.calibration import Calibration, LayerRecord, Recorder
from quant_core.pipeline.survey import survey_layer
from quant_core.planning.model import Model

GIB = 2**30
BUILD = {"device": "meta", "dtype": torch.bfloat16, "operations": comfy.ops.disable_weight_init}
PYTHON, STREAMED = 1.5 * GIB, 2 * GIB
"""What ComfyUI itself takes of RAM; and of the card, for its driver and the weights on their way."""
UNUSED_IN_QWEN = {f"transformer_blocks.59.{end}" for end in ("txt_mlp.net.0.proj", "txt_mlp.net.2", "attn.to_add_out")}
"""The model drops the text that its last block puts out."""


def empty(*shape):
    return torch.empty(shape, device="meta", dtype=torch.bfloat16)


def flux():
    sizes = {"hidden_size": 3072, "mlp_ratio": 4.0, "num_heads": 24, "depth": 19, "depth_single_blocks": 38}
    inputs = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "patch_size": 2}
    rest = {"axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []}
    conditions = {"context": empty(1, 256, 4096), "y": empty(1, 768), "guidance": empty(1)}
    return Flux(**sizes, **inputs, **rest, **BUILD), empty(1, 16, 128, 128), conditions


def qwen_image():
    return QwenImageTransformer2DModel(**BUILD), empty(1, 16, 1, 166, 166), {"context": empty(1, 100, 3584)}


def wan_720p():
    model = WanModel(dim=5120, ffn_dim=13824, num_heads=40, num_layers=40, **BUILD)
    return model, empty(1, 16, 21, 90, 160), {"context": empty(1, 512, 4096)}


@pytest.mark.parametrize(
    ("make", "billions", "side"), [(flux, 11.9, 1536), (qwen_image, 20.4, 1024), (wan_720p, 14.3, 1280)]
)
@pytest.mark.quick("wan")
@pytest.mark.ci
def test_a_calibration_keeps_to_12_gib_of_ram_and_10_of_the_card(make, billions, side):
    with counting.without_values(), torch.no_grad():
        model, latent, conditions = make()
        assert sum(p.numel() for p in model.requires_grad_(False).parameters()) / 1e9 == pytest.approx(billions, 0.01)
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
        probing = host.pack_module("host.jobs.probing")
        options = {"optimized_attention_override": probing._torch_attention}  # ComfyUI's default on a card.
        arguments = (latent, empty(1)), {**conditions, "transformer_options": options}
        with counting.Count() as count:
            records = {
                name: LayerRecord(survey_layer(name, None, layer), 0, torch.empty(32, layer.in_features).bfloat16())
                for name, layer in layers.items()
            }
            recorder = Recorder(Calibration(records, 0), steps=20)
            prober = probing.Prober(recorder, model, True, {})
            with recorder.recording(layers):
                prober.prepare(*arguments)
                model(*arguments[0], **arguments[1])
                before = count.to_ram
                model(*arguments[0], **arguments[1])
                moved = count.to_ram - before
                prober.probe(*arguments, 0)
                calibration = recorder.result(1)
    # The tokens that wait have not all come yet, so their whole allowance is added.
    ram, card = count.peak["ram"] + 8 * GIB - calibration.nbytes + PYTHON, count.peak["card"] + STREAMED
    print(f"RAM {ram / GIB:.1f}, card {card / GIB:.1f}, moved in a step {moved / GIB:.1f}\n{calibration}")
    unprobed = {name for name, record in calibration.layers.items() if record.probes != 1}
    assert not calibration.warnings and unprobed == (UNUSED_IN_QWEN if make is qwen_image else set())
    assert ram < 12 * GIB and card < 10 * GIB and moved < 3.4 * GIB and calibration.nbytes <= 7 * GIB
    assert min(r.inputs.side for r in calibration.layers.values() if r.layer.shape[1] in (3072, 5120, 12288)) >= side


@pytest.mark.parametrize(
    ("shapes", "latent", "tokens", "takes_picture"),
    [
        ((5120, 13824, 36, 64), (1, 16, 21, 90, 160), 75600, True),
        ((3072, 14336, 48, 192), (1, 48, 31, 44, 80), 27280, False),
    ],
    ids=["Wan 14B from a picture, at 720p", "Wan 5B"],
)
def test_auto_quantize_does_not_refuse_a_real_video_on_12_gb(shapes, latent, tokens, takes_picture):
    width, inner, channels, outputs = shapes
    skeleton = {"head.modulation": (1, 2, width), "head.head.weight": (outputs, width)}
    skeleton |= {"blocks.0.ffn.0.weight": (inner, width), "patch_embedding.weight": (width, channels, 1, 2, 2)}
    model = families.model_on_meta(families.Family("Wan 2.x", skeleton))
    patcher = ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))
    estimate, runners = (host.pack_module(f"host.jobs.auto.{name}") for name in ("estimate", "runners"))
    layers = {n: layer for n, layer in model.diffusion_model.named_modules() if isinstance(layer, torch.nn.Linear)}
    described = Model([survey_layer(name, None, layer) for name, layer in layers.items()], {}, 0, None)
    runner = runners.DiffusionRunner(patcher, clip=object(), latent_image={"samples": empty(*latent)})
    assert runner.workload().tokens == tokens and bool(runner.warnings()) == takes_picture
    assert estimate._step_fits(described, runner, estimate.AvailableMemory(True, 12 * GIB, 0))
