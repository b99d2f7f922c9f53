"""What a first run of Auto Quantize meets on a card."""

import contextlib
import os
from dataclasses import replace
from types import SimpleNamespace

import auto
import families
import host
import psutil
import pytest

CARD = os.environ["QUANT_CORE_CARD"]
pytestmark = pytest.mark.skipif("real" in CARD or "dynamic" not in CARD, reason="for a pretend card with DynamicVRAM")


def test_minimax_h3_calibrates_under_the_allocation_compiler(folder, with_weights, monkeypatch):
    from pretend_card import LEDGER, compiler

    family = families.FAMILIES["minimax_h3"]
    family = replace(family, shapes=family.shapes | {"blocks.1.attn.q_norm.weight": (128,)})
    with with_weights:
        name = families.write(family, folder / "diffusion_models" / "h3.safetensors")
    h3, latents = host.load_stock(name), host.pack_module("host.jobs.auto.latents")
    monkeypatch.setattr(LEDGER, "on_allocation", LEDGER.on_allocation)
    compiler.compile_allocations(h3.model.diffusion_model, h3.model.diffusion_model.blocks)
    inputs = {"positive": host.conditioning(family.context), "steps": 2, "measure_effect": False}
    inputs["latent_image"] = {"samples": latents.empty_latent(h3, latents.Resolution(64, 64, 5))}
    families.sample(h3, family)
    assert host.calibrate(h3, **inputs).layers["blocks.1.mlp.fc1"].inputs
    monkeypatch.setattr(host.pack_module("host.jobs.calibrate"), "_without_allocation_compiler", contextlib.nullcontext)
    with pytest.raises(RuntimeError, match="compile error"):
        host.calibrate(h3, **inputs, seed=1)


def test_pinned_weights_count_as_free_ram_and_are_given_up(flux, monkeypatch):
    from pretend_card import Residency

    monkeypatch.setattr(Residency, "share", 0.0)
    host.sample(flux)
    pinned, real = flux.loaded_ram_size(), psutil.virtual_memory()
    estimate = host.pack_module("host.jobs.auto.estimate")

    def memory():  # All RAM is taken, except for what ComfyUI has unpinned.
        return real._replace(available=1 + pinned - flux.loaded_ram_size())

    monkeypatch.setattr(estimate, "psutil", SimpleNamespace(virtual_memory=memory))
    assert pinned > 2 << 20 and auto.run(flux).bits >= 8 and flux.loaded_ram_size() < pinned
