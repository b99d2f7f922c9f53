"""For every kind of text encoder, what is said of Load CLIP against what Load CLIP does."""

import comfy.sd
import encoders
import producers
import pytest
import torch
from comfy.text_encoders import llama
from comfy_kitchen.tensor import QuantizedTensor
from encoders import ENCODERS, load, load_stock, quantize, run, save
from safetensors.torch import load_file, save_file
from toy import error

from quant_core import iter_dequantized
from quant_core.cli import main
from quant_core.tensor import is_packed

QUICK = ("clip_l", "t5_base", "t5_xxl_old", "qwen25_vl", "qwen3_vl", "qwen35", "gemma3", "gpt_oss")
NAMES = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in ENCODERS]
OPENS = "without this pack"


@pytest.fixture
def files(folder):
    return folder / "clip"


def opens_without_its_header(path, kind, expected):
    """Whether Load CLIP gives the right result for the same tensors with no guard."""
    tensors = {key.removeprefix("quant_core_hidden."): value for key, value in load_file(path).items() if value.numel()}
    save_file(tensors, path.with_name("bare.safetensors"))
    try:
        return error(run(load_stock(["bare.safetensors"], kind)), expected) < 0.05
    except RuntimeError:
        return False


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_in_load_clip_just_when_that_is_said(name, files, monkeypatch, capsys):
    encoder = ENCODERS[name]
    file = encoder.write(encoder.tensors(monkeypatch), files / "float.safetensors")
    assert comfy.sd.detect_te_model(load_file(files / file)).name == encoder.kind
    source = load_stock([file], encoder.type)
    clip, report = quantize(source, protect_sensitive=name.startswith(("qwen3_", "qwen25", "clip")))
    expected, (saved,) = run(clip), save(clip)
    assert 0 < error(expected, run(source)) < 0.2
    assert error(run(load([saved], encoder.type)), expected) < 1e-5
    assert (OPENS in report) == opens_without_its_header(files / saved, encoder.type, expected)
    capsys.readouterr()
    arguments = [str(files / file), str(files / "command.safetensors"), "--method", "comfy_kitchen_int8_w8a8"]
    assert main(["quantize", *arguments, "--no-protect-sensitive"]) == 0
    assert (OPENS in capsys.readouterr().out) == (OPENS in report)
    for written in (saved, "command.safetensors"):
        if OPENS in report:
            assert error(run(load_stock([written], encoder.type)), expected) < 0.2
        else:
            with pytest.raises(KeyError, match="Load Prequantized Text Encoder"):
                load_stock([written], encoder.type)


@pytest.mark.parametrize(
    ("kind", "other"),
    [("flux", "t5_xxl_old"), ("sd3", "t5_xxl_old"), ("stable_diffusion", "clip_l"), ("hunyuan_video", "llama3")],
)
def test_a_guarded_file_stops_a_loader_of_two_files_in_either_order(kind, other, files, monkeypatch):
    names = [ENCODERS[n].write(ENCODERS[n].tensors(monkeypatch), files / f"{n}.safetensors") for n in ("clip_l", other)]
    names[0] = save(quantize(load_stock(names[:1], "stable_diffusion"))[0])[0]
    for pair in (names, names[::-1]):
        with pytest.raises((KeyError, RuntimeError), match=r"Load Prequantized Text Encoder|size mismatch"):
            load_stock(pair, kind)


def test_a_quantized_head_whose_scale_load_clip_would_drop_is_guarded(files, monkeypatch, capsys):
    build = encoders._configured(llama.Qwen3_8B, llama.Qwen3_8BConfig, hidden_size=4096, num_hidden_layers=1)
    encoder = encoders.Encoder("QWEN3_8B", build, "flux2", rename=lambda key: key.replace("model.lm_head", "lm_head"))
    source, written = encoder.write(encoder.tensors(monkeypatch), files / "float.safetensors"), ["int8.safetensors"]
    command, x = ["quantize", str(files / source), str(files / written[0]), "--force"], torch.randn(1, 1, 4096)

    @torch.inference_mode()
    def logits(clip):
        clip.load_model()
        return encoders.inner(clip).transformer.logits(x)

    expected = logits(load_stock([source], "flux2"))
    assert main(command) == 0 and OPENS in capsys.readouterr().out
    assert main([*command, "--no-protect-sensitive"]) == 0 and OPENS not in capsys.readouterr().out
    assert 0 < error(logits(load(written, "flux2")), expected) < 0.02
    with pytest.raises(KeyError, match="Load Prequantized Text Encoder"):
        load_stock(written, "flux2")


BANKS = {
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "float8_e4m3fn": ("TensorCoreFP8E4M3Layout", {"scale": "recalculate"}),
    "int8_tensorwise": ("TensorWiseINT8Layout", {"per_channel": True}),
    "float": None,
}


def with_banks(tensors, form):
    """The file's tensors with each expert packed by comfy-kitchen, and the weights that they stand for."""
    stored, decoded = dict(tensors), dict(tensors)
    for key, bank in tensors.items() if BANKS[form] else ():
        if bank.ndim == 3:
            layout, options = BANKS[form]
            marker = {"format": form, "num_experts": len(bank)}
            experts = [producers.kitchen({key: matrix}, layout, marker, **options) for matrix in bank]
            stored |= {name: torch.stack([parts[name] for parts, _, _ in experts]) for name in experts[0][0]}
            stored[key.replace("weight", "comfy_quant")] = stored[key.replace("weight", "comfy_quant")][0].clone()
            decoded[key] = torch.stack([values[key] for _, _, values in experts])
    return stored, decoded


@pytest.mark.parametrize("form", BANKS)
def test_banks_of_experts_load_and_are_saved_again(form, files, monkeypatch):
    encoder = ENCODERS["gpt_oss"]
    monkeypatch.setattr("comfy.model_management.text_encoder_dtype", lambda device=None: torch.float32)
    stored, decoded = with_banks({key: value.float() for key, value in encoder.tensors(monkeypatch).items()}, form)
    name = encoder.write(stored, files / "m.safetensors")
    expected = run(load_stock([encoder.write(decoded, files / "twin.safetensors")], "lens"))
    own = load([name], "lens")
    assert error(run(own), expected) < 1e-3
    for source in (own, load_stock([name], "lens")):
        clip = quantize(source)[0]
        banks = [weight for weight in clip.patcher.model.parameters() if weight.ndim == 3]
        assert len(banks) == 4 and all(is_packed(bank) == (form != "float") for bank in banks)
        (saved,) = save(clip)
        again = dict(iter_dequantized(files / saved))
        assert all(error(again[key], value) < 1e-6 for key, value in decoded.items() if value.ndim == 3)
        assert error(run(load([saved], "lens")), run(clip)) < 1e-5 < error(run(clip), expected) < 0.2
        if form != "int8_tensorwise":  # ComfyUI 0.30 cannot multiply those.
            reopened = load_stock([saved], "lens")
            assert error(run(reopened), run(clip)) < 0.1
            assert isinstance(encoders.inner(reopened).transformer.layers[0].self_attn.q_proj.weight, QuantizedTensor)
