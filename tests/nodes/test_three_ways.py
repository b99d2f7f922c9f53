"""The library, the command and the nodes give the same bytes, and what they say of the stock loader is true."""

import re

import comfy.cli_args
import comfy.model_detection
import families
import host
import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import MAIN_METHODS, METHODS

from quant_core import QuantizeConfig
from quant_core.checkpoints.opening import open_checkpoint
from quant_core.checkpoints.state import flatten
from quant_core.cli import main
from quant_core.comfy_format.prefixes import KEY_PREFIXES, stock_prefix
from quant_core.tensor import is_packed, unwrap

INT8, NVFP4, FP8 = "comfy_kitchen_int8_w8a8", "fouroversix_nvfp4", "comfy_kitchen_fp8_w8a8"
SMALL = ["flux", "flux2", "wan", "sd3", "ltx"]
LARGE = {
    "qwen_image": "img_in, attn.to_q",
    "z_image": "cap_embedder, layers.0.attention.out",
    "sdxl": "label_emb, input_blocks.4.*.attn2",
    "sd15": "time_embed, input_blocks.4.*.attn2",
}
SD15 = {k: v for k, v in families.SDXL.items() if k != "num_classes"} | {"adm_in_channels": None, "context_dim": 768}
SD15 |= {"use_linear_in_transformer": False, "channel_mult": [1, 2], "num_res_blocks": [2, 2]}
SD15 |= {"transformer_depth": [0, 0, 1, 1], "transformer_depth_output": [0, 0, 0, 1, 1, 1]}
FAMILIES = families.FAMILIES | {"sd15": families.Family("generic", {}, (1, 4, 8, 8), 768, config=SD15)}


@pytest.fixture
def models(folder):
    return folder / "diffusion_models"


def write(name, path, prefix="", dtype=torch.bfloat16):
    family = FAMILIES[name]
    tensors = families.random_weights(families.model_on_meta(family).diffusion_model)
    typed = {
        prefix + key: value.to(dtype) if value.ndim == 2 or dtype.itemsize > 1 else value
        for key, value in tensors.items()
    }
    save_file(typed, path, family.metadata or None)


def stored(tensors, prefix=""):
    """The bytes of the packed layers, as a file would hold them."""
    packed = {
        key.removeprefix(prefix): value for key, value in tensors.items() if is_packed(value) and unwrap(value).method
    }
    return {key: part.flatten().view(torch.uint8) for key, part in flatten(packed)[0].items()}


def in_model(patcher):
    return stored(patcher.model.diffusion_model.state_dict())


def assert_same(*ways):
    assert ways[0] and all(way.keys() == ways[0].keys() for way in ways)
    assert all(torch.equal(way[key], part) for way in ways for key, part in ways[0].items())


def by_command(models, source, method, *flags, prefix=""):
    assert (
        main(["quantize", str(models / source), str(models / "out.safetensors"), "--force", "--method", method, *flags])
        == 0
    )
    return stored(open_checkpoint(models / "out.safetensors").tensors, prefix)


def by_library(name, path, method, like):
    """It has no presets, so it is given the layers of `like`."""
    model = families.model_on_meta(FAMILIES[name]).diffusion_model
    model.load_state_dict(load_file(path), assign=True)
    targets = [
        f"re:{re.escape(key.removesuffix('.weight'))}"
        for key, value in like.model.diffusion_model.state_dict().items()
        if is_packed(value)
    ]
    return stored(QuantizeConfig(method, target_modules=targets).quantize_model(model).state_dict())


def from_file(name, method, **inputs):
    return host.run("LoadAndQuantize", model_name=name, method={"method": method}, **inputs)[0]


def sample(name, model):
    family, extra = FAMILIES[name], {"attention_mask": torch.ones(1, 8, dtype=torch.long)} if name == "ltx" else {}
    return host.sample(
        model, latent=family.latent, positive=host.conditioning(family.context, family.pooled, **extra), steps=1
    )


def assert_the_summary_is_true(name, summary, expected):
    assert torch.equal(sample(name, host.load_prequantized("out.safetensors")), expected)
    if "without this pack" in summary:
        assert torch.equal(sample(name, host.load_stock("out.safetensors")), expected)
    else:
        with pytest.raises(KeyError, match="Load Prequantized"):
            host.load_stock("out.safetensors")


@pytest.mark.parametrize(
    "name", [*SMALL, "sd15", *(pytest.param(n, marks=pytest.mark.slow) for n in ("qwen_image", "z_image", "sdxl"))]
)
def test_every_family_with_the_layers_that_comfyui_measures_on_offer(models, name, capsys):
    write(name, models / "in.safetensors")
    inputs = {"protect_sensitive": False, "target_modules": LARGE.get(name, "")}
    model = host.quantize(host.load_stock("in.safetensors"), NVFP4, **inputs)
    command = by_command(
        models, "in.safetensors", NVFP4, "--no-protect-sensitive", "--target-modules", inputs["target_modules"]
    )
    library = by_library(name, models / "in.safetensors", NVFP4, model)
    assert_same(in_model(model), in_model(from_file("in.safetensors", NVFP4, **inputs)), command, library)
    summary = capsys.readouterr().out
    assert "without this pack" in summary
    assert_the_summary_is_true(name, summary, sample(name, model))


@pytest.mark.parametrize("prefix", KEY_PREFIXES)
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.quick("^flux-|-model.diffusion_model.$")
@pytest.mark.ci
def test_every_prefix(models, name, prefix, capsys):
    write(name, models / "plain.safetensors", dtype=torch.float32)
    write(name, models / "in.safetensors", prefix, torch.float32)
    keys = load_file(models / "in.safetensors")
    theirs = comfy.model_detection.unet_prefix_from_state_dict(keys)
    assert stock_prefix(keys) == (theirs if any(key.startswith(theirs) for key in keys) else "")
    for method in (NVFP4, "torchao_int8_w8a16" if len(prefix) % 2 else "bitsandbytes_nf4"):
        model = host.quantize(host.load_stock("plain.safetensors"), method)
        command = by_command(models, "in.safetensors", method, prefix=prefix)
        assert_same(in_model(model), in_model(from_file("in.safetensors", method)), command)
        summary = capsys.readouterr().out
        assert f"Preset: {FAMILIES[name].preset}" in summary
        assert ("without this pack" in summary) == (method == NVFP4 and prefix == stock_prefix(keys))
        assert_the_summary_is_true(name, summary, sample(name, model))


@pytest.mark.parametrize("method", [INT8, FP8, NVFP4, "comfy_kitchen_int4_w4a8", "bitsandbytes_nf4"])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
@pytest.mark.quick("int8|w4a8")
def test_every_source_type(models, dtype, method):
    write("flux", models / "in.safetensors", dtype=dtype)
    model = host.quantize(host.load_stock("in.safetensors"), method)
    ways = [
        in_model(model),
        in_model(from_file("in.safetensors", method)),
        by_command(models, "in.safetensors", method),
    ]
    ways += [
        in_model(host.quantize(host.load_prequantized("in.safetensors"), method)),
        by_library("flux", models / "in.safetensors", method, model),
    ]
    # bitsandbytes notes the dtype that the model computes in, which on a CPU is not the file's.
    assert_same(*({key: part for key, part in way.items() if "quant_state" not in key} for way in ways))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.quick(MAIN_METHODS)
def test_every_method_in_the_files_own_dtype(models, method, monkeypatch):
    monkeypatch.setattr(comfy.cli_args.args, "bf16_unet", True)
    write("flux", models / "in.safetensors")
    model = host.quantize(host.load_stock("in.safetensors"), method)
    command, library = (
        by_command(models, "in.safetensors", method),
        by_library("flux", models / "in.safetensors", method, model),
    )
    assert_same(in_model(model), in_model(from_file("in.safetensors", method)), command, library)


def test_scaled_fp8_as_a_source(flux, models):
    name = host.save(host.quantize(flux, FP8))
    ways = [host.quantize(load(name), NVFP4) for load in (host.load_stock, host.load_prequantized)] + [
        from_file(name, NVFP4)
    ]
    assert_same(*map(in_model, ways), by_command(models, name, NVFP4))
    assert re.search("already .*fp8", host.quantize_with_report(host.load_stock(name), FP8)[1])


def test_a_name_may_be_typed_with_the_files_prefix(models):
    write("ltx", models / "in.safetensors", "model.")
    ways = ("attn1", "model.transformer_blocks.0.attn1", r"re:model\..*\.attn1\..*")
    assert_same(*(by_command(models, "in.safetensors", INT8, "--target-modules", names) for names in ways))
