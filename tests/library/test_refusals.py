"""A refusal names what the file is, and gives only advice that can help."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from quant_core import iter_dequantized, load_prequantized
from quant_core.errors import QuantError
from quant_core.sources import open_source

FORMATS = Path(__file__).parents[1] / "data" / "formats"
FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
BYTES = torch.ones(8, 8, dtype=torch.uint8)


def refusal(action, *arguments):
    with pytest.raises(QuantError) as caught:
        dict(action(*arguments))
    return str(caught.value)


def is_useless(message):
    return "download it" in message.lower() or "update" in message.lower()


def with_block_scales(name, change, folder):
    source = open_source(FORMATS / name)
    key = next(key for key in source.tensors if "qkv" in key and key.endswith(("weight_scale", "scale_factors")))
    scales = source.tensors[key]
    scales = scales.view(E8M0) if "mx" in name else scales
    tensors = {name: value.clone() for name, value in (source.tensors | {key: change(scales)}).items()}
    save_file(tensors, folder / "model.safetensors", source.metadata)
    if (config := FORMATS / name / "config.json").exists():
        (folder / "config.json").write_bytes(config.read_bytes())
    return folder


MICROSCALED = ["comfy_nvfp4", "comfy_mxfp8", "ct_nvfp4", "ct_mxfp4", "ct_mxfp8", "fouroversix_nvfp4_mse"]


@pytest.mark.parametrize("name", MICROSCALED)
@pytest.mark.parametrize("factor", [1, 1 / 4, 1 / 256, 1 / 4096, 256])
def test_block_scales_that_were_cast_to_uint8_are_refused(name, factor, tmp_path):
    """The factor stands for writers that choose another global scale, or for weights of another size."""

    def cast(scales):
        return (scales.float() * factor).clamp(max=448).to(scales.dtype).float().int().to(torch.uint8)

    message = refusal(iter_dequantized, with_block_scales(name, cast, tmp_path))
    assert "blocks.0.attn.qkv" in message and "scale" in message and not is_useless(message)


@pytest.mark.parametrize("name", MICROSCALED)
def test_block_scales_that_are_stored_as_their_bytes_are_read(name, tmp_path):
    found = dict(iter_dequantized(with_block_scales(name, lambda scales: scales.view(torch.uint8), tmp_path)))
    assert all(torch.equal(found[key], value) for key, value in iter_dequantized(FORMATS / name))


@pytest.mark.parametrize(
    "change",
    [lambda scales: scales / 2**14, lambda scales: scales.log2().floor().exp2(), lambda scales: scales.sign()],
    ids=["small", "powers of two", "ones"],
)
def test_unusual_but_real_block_scales_are_read(change, tmp_path):
    folder = with_block_scales("comfy_nvfp4", lambda s: change(s.float()).to(FP8).view(torch.uint8), tmp_path)
    assert dict(iter_dequantized(folder))["blocks.0.attn.qkv.weight"].any()


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        ({"a.sign_mantissa": BYTES, "a.encoded_exponent": BYTES}, "ComfyUI-DFloat11"),
        ({"a.weight": BYTES, "a.scale": torch.ones(8, 1), "a.zero_point": torch.ones(8, 1)}, "ComfyUI-SDNQ"),
        ({"a.weight": BYTES.to(FP8), "a.scale": torch.ones(8, 1)}, "ComfyUI-SDNQ"),
        ({"a.qweight": BYTES, "a.wscales": BYTES, "a.proj_down": BYTES}, "ComfyUI-nunchaku"),
        ({"a.weight": BYTES, "a.weight_scale": torch.ones(8), "a.proj_down": torch.ones(8, 2)}, "low-rank"),
        ({"a.weight": BYTES}, "loader"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named_with_what_opens_it(tensors, name):
    message = refusal(iter_dequantized, tensors)
    assert name in message and not is_useless(message)


@pytest.mark.parametrize("names", [("0.lora_A.weight", "0.lora_B.weight"), ("0.lowrank_a", "0.lowrank_b")])
def test_a_low_rank_branch_is_not_dropped(names, tmp_path):
    factors = dict(zip(names, (torch.ones(2, 8), torch.ones(8, 2)), strict=True))
    save_file({"0.weight": torch.ones(8, 8), **factors}, tmp_path / "m.safetensors")
    message = refusal(load_prequantized, nn.Sequential(nn.Linear(8, 8, bias=False)), tmp_path / "m.safetensors")
    assert "low-rank branch" in message and not is_useless(message)


def test_downloading_again_is_advised_only_for_a_damaged_download(tmp_path):
    whole, file = (FORMATS / "bnb_nf4" / "model.safetensors").read_bytes(), tmp_path / "m.safetensors"
    assert not is_useless(refusal(iter_dequantized, file))
    file.write_bytes(b"just some text, long enough")
    assert not is_useless(refusal(iter_dequantized, file))
    for content in (whole[:-10], b"", b"<html>Sign in</html>"):
        file.write_bytes(content)
        assert "Download" in refusal(iter_dequantized, file)
