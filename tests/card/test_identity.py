"""DynamicVRAM maps every file. A mapped tensor is read for its digest only once."""

from unittest import mock

import host
import pytest
import torch
from safetensors.torch import load_file, save_file

LAYER, ROWS = "single_blocks.0.linear1", slice(5, 100)


def mean_of_the_rows(model):
    packed = host.quantize(model, target_modules=LAYER).model.diffusion_model.get_submodule(LAYER).weight
    return packed.dequantize().float()[ROWS].mean().item()


def test_loras_that_differ_in_few_rows(flux, folder):
    for value in (0.5, 1.0):
        difference = torch.zeros(flux.model.diffusion_model.get_submodule(LAYER).weight.shape)
        difference[ROWS] = value
        save_file({f"diffusion_model.{LAYER}.diff": difference}, folder / "loras" / f"{value}.safetensors")
        with torch.inference_mode():
            [patched] = host.stock.LoraLoaderModelOnly().load_lora_model_only(flux, f"{value}.safetensors", 1.0)
        assert mean_of_the_rows(patched) == pytest.approx(value, abs=0.05)


@pytest.mark.skipif("sys.platform == 'win32'", reason="a mapped file cannot be replaced there")
def test_a_file_that_was_replaced_after_loading(flux, folder):
    path = folder / "diffusion_models" / "flux.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[f"{LAYER}.weight"][ROWS] = 1
    save_file(tensors, folder / "new")
    (folder / "new").replace(path)
    means = [mean_of_the_rows(model) for model in (flux, host.load_stock(path.name))]
    assert means == pytest.approx([0, 1], abs=0.05)


def test_the_models_own_mapped_weights_are_not_read_for_a_repeat(flux, monkeypatch):
    keys = host.pack_module("host.jobs.keys")
    mean_of_the_rows(flux)
    monkeypatch.setattr(keys, "tensor_digest", mock.Mock(wraps=keys.tensor_digest))
    mean_of_the_rows(flux)
    assert keys.tensor_digest.called != flux.is_dynamic()
