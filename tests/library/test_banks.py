"""Banks of experts, made of matrices that comfy-kitchen packed and decodes."""

import json
import re

import producers
import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import error

from quant_core import QuantError, iter_dequantized
from quant_core.checkpoints.files import write_file
from quant_core.checkpoints.opening import open_checkpoint
from quant_core.checkpoints.state import header_entry
from quant_core.cli import main
from quant_core.dialects.base import json_tensor
from quant_core.layouts import decode
from quant_core.layouts.bank import expert
from quant_core.tensor import is_packed, unwrap

KINDS = {
    "float8_e4m3fn": ("TensorCoreFP8Layout", {"scale": "recalculate"}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}),
    "int8_tensorwise": ("TensorWiseINT8Layout", {"per_channel": True}),
    "convrot_w4a4": ("TensorCoreConvRotW4A4Layout", {}),
}


def bank(kind, count=3, **options):
    layout, usual = KINDS[kind]
    marker = {"format": kind, "num_experts": count}
    weights = [{"moe.weight": torch.randn(64, 256) * (index + 1)} for index in range(count)]
    experts = [producers.kitchen(weight, layout, marker, **usual | options) for weight in weights]
    tensors = {key: torch.stack([stored[key] for stored, _, _ in experts]) for key in experts[0][0]}
    tensors["moe.comfy_quant"] = tensors["moe.comfy_quant"][0]
    return tensors, torch.stack([decoded["moe.weight"] for _, _, decoded in experts])


@pytest.mark.parametrize("kind", KINDS)
def test_a_bank_stays_packed_and_is_saved_with_the_same_bytes(kind, tmp_path, capsys):
    tensors, expected = bank(kind)
    save_file(tensors, tmp_path / "in.safetensors")
    opened = open_checkpoint(tmp_path / "in.safetensors", fast=True).tensors
    assert is_packed(opened["moe.weight"]) and error(opened["moe.weight"].dequantize(), expected) < 4e-3
    assert error(decode(expert(unwrap(opened["moe.weight"]), 2)), expected[2]) < 1e-6
    again = load_file(write_file(tmp_path / "out.safetensors", opened, header_entry(opened)))
    assert json.loads(bytes(again.pop("moe.comfy_quant").tolist()))["num_experts"] == 3
    assert again.keys() == tensors.keys() - {"moe.comfy_quant"}
    assert all(torch.equal(part.view(torch.uint8), tensors[key].view(torch.uint8)) for key, part in again.items())
    assert error(dict(iter_dequantized(tmp_path / "out.safetensors"))["moe.weight"], expected) < 1e-6
    assert main(["inspect", str(tmp_path / "out.safetensors")]) == 0 and "3 x 64 x 256" in capsys.readouterr().out


def test_a_bank_has_no_layout_in_compressed_tensors(tmp_path, capsys):
    save_file(bank("nvfp4")[0], tmp_path / "in.safetensors")
    assert main(["convert", str(tmp_path / "in.safetensors"), str(tmp_path / "out"), "--dialect", "compressed-tensors"])
    assert re.search("moe.*nvfp4", capsys.readouterr().err) and not (tmp_path / "out").exists()


def test_experts_may_share_their_global_scale():
    tensors, expected = bank("nvfp4", scale=torch.tensor(0.01))
    tensors["moe.comfy_quant"] = json_tensor({"format": "nvfp4"})  # ComfyUI does without the count too.
    decoded = dict(iter_dequantized(tensors | {"moe.weight_scale_2": torch.tensor(0.01)}))
    assert error(decoded["moe.weight"], expected) < 1e-6


@pytest.mark.parametrize("key", ["moe.weight", "moe.weight_scale", "moe.weight_scale_2"])
def test_a_bank_that_lacks_an_expert_is_refused(key):
    tensors, _ = bank("nvfp4")
    with pytest.raises(QuantError, match="layer moe"):
        dict(iter_dequantized(tensors | {key: tensors[key][:2]}))
