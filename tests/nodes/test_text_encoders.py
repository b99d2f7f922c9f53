import functools
import json
from pathlib import Path

import comfy.clip_model
import comfy.hooks
import comfy.sd
import comfy.text_encoders.llama
import families
import host
import loras
import pytest
import torch
from comfy_extras import nodes_model_merging
from encoders import load, load_stock, quantize, save
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from toy import error

import quant_core
from quant_core import QuantError

PROMPT = "A red fox sleeps in the snow under a birch, while the lighthouse turns in the distance."


def encode(clip):
    with torch.inference_mode():
        return host.stock.CLIPTextEncode().encode(clip, PROMPT)[0][0][0]


@pytest.fixture(scope="module")
def t5():
    path = Path(hf_hub_download("google-t5/t5-base", "model.safetensors"))
    return load_stock([str(path)], "stable_audio")


@pytest.mark.parametrize(
    ("method", "largest_error", "share"),
    [
        ("comfy_kitchen_int8_w8a8", 0.03, 0.52),
        ("comfy_kitchen_int4_w4a8", 0.25, 0.35),
        ("fouroversix_nvfp4", 0.3, 0.35),
        ("bitsandbytes_nf4", 0.3, 0.35),
    ],
)
@pytest.mark.quick("w4a8")
@pytest.mark.ci
def test_the_trained_t5(t5, method, largest_error, share):
    expected = encode(t5)
    clip, report = quantize(t5, method)
    assert clip.cond_stage_model is clip.patcher.model is not t5.cond_stage_model
    assert clip.patcher.model_size() < share * t5.patcher.model_size()
    assert "transformer.shared " in report and "Preset: text encoder" in report
    assert 0 < error(encode(clip), expected) < largest_error
    assert torch.equal(encode(t5), expected)
    names = save(clip)
    assert torch.equal(encode(load(names, "stable_audio")), encode(clip))
    with pytest.raises(
        KeyError, match="Load Prequantized Text Encoder"
    ):  # For this encoder Load CLIP would take the codes for weights.
        load_stock(names, "stable_audio")


@pytest.mark.ci
def test_a_look_up_decodes_only_its_rows(t5, monkeypatch):
    clip, shapes = quantize(t5, target_modules="shared")[0], []
    decode = quant_core.layouts.base.decode
    monkeypatch.setattr(
        quant_core.layouts.base, "decode", lambda w, dtype: shapes.append(w.codes.shape) or decode(w, dtype)
    )
    monkeypatch.setattr(quant_core.tensor, "decode", lambda *args: pytest.fail("the whole table was decoded"))
    assert error(encode(clip), encode(t5)) < 0.02
    assert shapes and all(rows < 200 for rows, _ in shapes)


def write_clip(folder, name, config):
    settings = json.loads((Path(comfy.sd.__file__).parent / config).read_text())
    model = comfy.clip_model.CLIPTextModel(settings, torch.float16, "meta", comfy.ops.manual_cast)
    save_file(families.random_weights(model, torch.float16), folder / "clip" / name)
    return name


@pytest.fixture
def clip_l(folder):
    return load_stock([write_clip(folder, "l.safetensors", "sd1_clip_config.json")], "stable_diffusion")


@pytest.mark.parametrize("kind", ["lora", "diff"])
@pytest.mark.quick("lora")
def test_loras_on_layers_and_on_the_token_table(clip_l, kind):
    tensors = {}
    for name, (rows, columns) in {
        "encoder.layers.0.mlp.fc1": (3072, 768),
        "embeddings.token_embedding": (49408, 768),
    }.items():
        name, up, down = (
            f"text_encoders.clip_l.transformer.text_model.{name}",
            torch.randn(rows, 4),
            torch.randn(4, columns) / 200,
        )
        tensors |= (
            {f"{name}.diff": up @ down}
            if kind == "diff"
            else {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down}
        )
    lora = loras.write(tensors)

    def patched(clip):
        with torch.inference_mode():
            return host.stock.LoraLoader().load_lora(None, clip, lora, 0, 1.0)[1]

    clip = quantize(clip_l, target_modules="layers.0, token_embedding")[0]
    base, wanted = encode(clip), encode(patched(clip_l)) - encode(clip_l)
    assert len(patched(clip).patcher.patches) == 2
    assert error(encode(patched(clip)) - base, wanted) < 0.05
    assert error(encode(load(save(patched(clip)), "stable_diffusion")) - base, wanted) < 0.1
    assert torch.equal(encode(clip), base)


@pytest.mark.slow
def test_a_pair_is_saved_as_two_files(folder):
    names = [
        write_clip(folder, "l.safetensors", "sd1_clip_config.json"),
        write_clip(folder, "g.safetensors", "clip_config_bigg.json"),
    ]
    source = load_stock(names, "stable_diffusion")
    clip = quantize(source, "torchao_int8_w8a16", target_modules="layers.0, clip_l")[0]
    expected = encode(clip)
    assert 0 < error(expected, encode(source)) < 0.05
    saved = save(clip)
    assert saved == ["quantized_clip_l_00001_.safetensors", "quantized_clip_g_00001_.safetensors"]
    assert torch.equal(encode(load(saved, "sdxl")), expected)
    assert encode(load([saved[0], names[1]], "sdxl")).shape == expected.shape
    with pytest.raises(QuantError, match="Save Quantized Text Encoder"), torch.inference_mode():
        nodes_model_merging.CLIPSave().save(clip, "clip/stock")
    for path in (folder / "clip").iterdir():
        path.unlink()


@pytest.mark.slow
def test_a_llama_style_encoder(folder, monkeypatch):
    config = functools.partial(comfy.text_encoders.llama.Qwen3_06BConfig, num_hidden_layers=2)
    monkeypatch.setattr(comfy.text_encoders.llama, "Qwen3_06BConfig", config)
    model = comfy.text_encoders.llama.Qwen3_06B({}, torch.bfloat16, "meta", comfy.ops.manual_cast)
    save_file(families.random_weights(model), folder / "clip" / "qwen.safetensors")
    source = load_stock(["qwen.safetensors"], "stable_diffusion")
    expected = encode(source)
    for method in ("comfy_kitchen_int8_w8a8", "bitsandbytes_nf4"):
        clip = quantize(source, method, target_modules="layers.0, layers.1, embed_tokens")[0]
        result, saved = encode(clip), save(clip)
        assert 0 < error(result, expected) < (0.05 if "int8" in method else 0.4)
        assert torch.equal(encode(load(saved, "stable_diffusion")), result)
        if "int8" in method:  # ComfyUI rounds the rows of the table to bfloat16.
            assert error(encode(load_stock(saved, "stable_diffusion")), result) < 0.01
        else:
            with pytest.raises(KeyError, match="Load Prequantized Text Encoder"):
                load_stock(saved, "stable_diffusion")
    for path in (folder / "clip").iterdir():
        path.unlink()


def test_a_diffusion_model_is_not_taken_for_an_encoder(folder):
    families.write(families.flux(), folder / "clip" / "flux.safetensors")
    with pytest.raises(QuantError, match="Load Prequantized"):
        load(["flux.safetensors"], "flux")
