"""Auto Quantize's default at real shapes, and what it calibrates on."""

import functools
import importlib.util
import re
import sys

import auto
import families
import host
import loras
import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_core.cli import main
from quant_core.planning import Layer, automatic, formats
from quant_core.planning.model import Model
from quant_core.planning.speed import AvailableMemory, StepTimeModel

GIB = 2**30
CARDS = (8, 12, 16, 24)
spec = importlib.util.spec_from_file_location("plans", host.ROOT / "scripts" / "plans.py")
plans = sys.modules["plans"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(plans)


@functools.cache
def rows(name):
    return {(r["card_gb"], r["ram_gb"]): r for r in plans.rows(host.stock.NODE_CLASS_MAPPINGS, [name], CARDS, (16, 32))}


@pytest.mark.parametrize(("name", "billions"), [("Flux.1", 11.9), ("Qwen-Image-Edit", 20.4), ("Wan 14B", 14.3)])
@pytest.mark.ci
def test_32_gb_of_ram_give_int8_on_any_card_and_only_ram_forces_less(name, billions):
    for (card, ram), row in rows(name).items():
        assert row["size_gb"] * GIB == pytest.approx(billions * 1e9 * row["bits"] / 8, rel=0.08)
        assert row["size_gb"] - card < row["streamed_gb"] < ram - 4
        assert row["bits"] == 8 if ram == 32 or card == 24 else row["bits"] >= (4.5 if card >= 12 else 3.5)


@pytest.mark.ci
@pytest.mark.parametrize("name", ["Flux.1", "Qwen-Image-Edit", "Wan 14B"])
def test_the_tables_in_the_docs_are_what_the_planner_gives(name):
    def cells(path):
        line = re.search(rf"(?m)^\| {name} \|(.*)\|$", (host.ROOT / path).read_text("utf-8"))[1]
        return [cell.strip() for cell in line.split("|")]

    assert cells("docs/guides/fit-my-card.md") == [f"{rows(name)[card, 16]['bits']:g}" for card in CARDS]
    for cell, card in zip(cells("README.md"), CARDS, strict=True):
        offloaded = float(found[1]) if (found := re.search(r"\((.*)\)", cell)) else 0
        assert cell.startswith("int8") and offloaded == rows(name)[card, 32]["streamed_gb"]


def planner(tokens, card_room, fast=(formats.W4A8, formats.W6A8, formats.INT8)):
    layers = [Layer(f"blocks.{i}.linear", (8192, 8192)) for i in range(160)]  # 10 GiB in int8.
    model = Model(layers, {layer.name: 2 * 8192**2 for layer in layers}, 20 * GIB, None)
    menu = automatic.auto_menu(model, (), formats.OfferedFormats(formats.LADDER, (), ()), (), True, False)
    return menu, StepTimeModel(
        model, AvailableMemory(True, 12 * GIB, card_room * GIB, 64 * GIB), tokens, [rule.method for rule in fast]
    )


def test_streaming_that_does_not_hide_costs_bits_but_never_below_4_5():
    long_step, short_step, no_room = (automatic.default_size(*planner(*case)) for case in ((4096, 7), (64, 7), (64, 1)))
    assert long_step.limit == "nothing" and long_step.size > 10 * GIB
    assert short_step.limit == "speed" and 6.9 * GIB < short_step.size < 7.5 * GIB and short_step.int8_step > 2
    assert 4.5 <= 8 * no_room.size / (10 * GIB) < 5.1


@pytest.mark.parametrize(
    ("tokens", "bits", "widths"),
    [(1024, 5.5, "46"), (60_000, 5.52, "56"), (1024, 4.0, "34")],
    ids=["slow", "hidden", "needed"],
)
def test_a_rung_without_a_kernel_is_used_only_where_it_costs_little_or_is_needed(tokens, bits, widths):
    menu, timing = planner(tokens, 12)
    chosen = automatic.choose(automatic.without_data(menu), int(bits / 8 * 10 * GIB), timing)
    assert {re.search(r"int(\d)", choice.rule.method)[1] for choice in chosen.values()} == set(widths)


def test_fp8_that_would_gain_nothing_is_returned_as_it_is(flux, monkeypatch):
    monkeypatch.setattr("quant_core.planning.formats.is_plain_forced", lambda: True)  # Nothing has a kernel.
    source = host.load_stock("flux.safetensors", "fp8_e4m3fn")
    result = auto.run(source)
    assert result.stayed_fp8 and "fp8" in result.text.splitlines()[0]
    assert torch.equal(host.sample(result.model), host.sample(source))
    assert auto.run(source, size_gb=0.85 * source.model_size() / GIB).size <= 0.85 * source.model_size()


UNBALANCED = "double_blocks.0.img_attn.proj"


@pytest.fixture
def unbalanced(folder):
    """Half of one layer's inputs are 60 times as large, and its weights for them as much smaller."""
    path = folder / "diffusion_models" / families.write(auto.family(), folder / "diffusion_models" / "a.safetensors")
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    for stream in ("img", "txt"):
        for part in ("weight", "bias"):
            tensors[f"double_blocks.0.{stream}_attn.qkv.{part}"][640:] *= 60
    tensors[f"{UNBALANCED}.weight"][:, 128:] /= 60
    tensors["double_blocks.0.txt_attn.proj.weight"][:, 128:] = 0
    save_file(tensors, path.with_name("unbalanced.safetensors"))
    return host.load_stock("unbalanced.safetensors")


def test_every_entrance_keeps_an_unbalanced_layer_in_float_unless_it_is_named(unbalanced, folder):
    def is_float(model):
        return not hasattr(model.model.diffusion_model.get_submodule(UNBALANCED).weight, "layout_cls")

    files = [str(folder / "diffusion_models" / f"{name}.safetensors") for name in ("unbalanced", "int8")]
    assert main(["quantize", *files]) == 0 and is_float(host.load_prequantized("int8.safetensors"))
    from_file = host.run("LoadAndQuantize", model_name="unbalanced.safetensors", method={"method": formats.INT8.method})
    assert all(map(is_float, (host.quantize(unbalanced), from_file[0], auto.run(unbalanced).model)))
    assert not is_float(host.quantize(unbalanced, target_modules="proj"))
    assert not is_float(host.quantize(unbalanced, protect_sensitive=False))


def test_a_calibrated_default_measures_effects_although_int8_fits(unbalanced, folder):
    clip = auto.load_clip(auto.write_clip(folder))
    result, plain = (
        auto.run(unbalanced, clip=clip),
        host.quantize(unbalanced, target_modules="double_blocks, single_blocks"),
    )
    assert not result.methods[UNBALANCED] and result.size <= 1.05 * plain.model_size()
    assert auto.distance(result.model, unbalanced, clip) < 0.7 * auto.distance(plain, unbalanced, clip)


@pytest.mark.parametrize("runs", [1, 3, 12, 32])
def test_every_effort_asks_for_lettering_faces_and_hands(flux, runs, monkeypatch):
    runners, texts = host.pack_module("host.jobs.auto.runners"), []
    monkeypatch.setattr(runners, "_encoded", lambda clip, text: texts.append(text) or host.conditioning())
    monkeypatch.setattr(runners, "record_sampling", lambda *_: None)
    runners.DiffusionRunner(flux, clip=object()).record(flux, None, runs, print)
    covering = [text for text in texts if '"' in text and "face" in text and re.search("hand|finger", text)]
    assert len(covering) >= runs / 3


def test_wan_gets_its_experts_sigmas_and_a_cfg_of_1_with_a_lora(folder):
    runner = host.pack_module("host.jobs.auto.runners").DiffusionRunner
    path = (
        folder
        / "diffusion_models"
        / families.write(families.FAMILIES["wan"], folder / "diffusion_models" / "w.safetensors")
    )
    for name, ends in (
        ("wan2.2_t2v_high_noise_14B_fp8_scaled", [1, 0.875]),
        ("Wan2.2-I2V-A14B-LowNoise", [0.875, 0]),
        ("Wan2_2-T2V-A14B-LOW_bf16", [0.875, 0]),
        ("wan2.1_flow_low_vram", None),
    ):
        path.with_name(f"{name}.safetensors").hardlink_to(path)
        wan = host.load_stock(f"{name}.safetensors")
        sigmas = runner(wan, clip=object())._sampling([None], None, 0).sigmas
        assert (None if sigmas is None else sigmas[[0, -1]].tolist()) == ends
    lora = loras.write({"diffusion_model.blocks.0.ffn.0.diff_b": torch.ones(512)})
    assert [runner(model, clip=object()).workload().calls for model in (wan, loras.apply(wan, lora))] == [12, 6]


def test_reference_pictures_count_and_chroma_is_not_said_to_take_a_picture(flux):
    runner = host.pack_module("host.jobs.auto.runners").DiffusionRunner
    edit = host.conditioning(reference_latents=[torch.zeros(1, 16, 128, 128)])
    assert runner(flux, positive=edit).workload().tokens == 48 * 48 + 64 * 64
    shapes = families.flux_shapes() | {"distilled_guidance_layer.norms.0.weight": (5120,)}
    chroma = type(flux)(
        families.model_on_meta(families.Family("Chroma", shapes)), flux.load_device, flux.offload_device
    )
    assert runner(chroma, clip=object()).warnings() == []
