"""Layers that change while a model is loaded, and encoders that generate text, under a card's loading."""

import encoders
import host
import loras
import torch
from toy import error


def test_a_lora_that_widens_a_packed_layer_comes_and_goes(flux):
    name, canny = "diffusion_model.img_in", host.conditioning(concat_latent_image=torch.ones(1, 16, 8, 8))
    parts = {"lora_up.weight": torch.randn(256, 4) / 8, "lora_down.weight": torch.randn(4, 128) / 8}
    parts |= {"reshape_weight": torch.tensor([256, 128]), "diff_b": torch.randn(256) / 8}
    lora = loras.write({f"{name}.{part}": value for part, value in parts.items()})
    model = host.quantize(flux, protect_sensitive=False, target_modules="img_in")
    base, expected = host.sample(model, steps=1), host.sample(loras.apply(flux, lora), positive=canny, steps=1)
    assert error(host.sample(loras.apply(model, lora), positive=canny, steps=1), expected) < 0.3 * error(base, expected)
    assert torch.equal(host.sample(model, steps=1), base)


def test_a_tied_head_is_multiplied_packed(folder, with_weights, monkeypatch):
    encoder = encoders.ENCODERS["gemma2"]
    with with_weights:
        name = encoder.write(encoder.tensors(monkeypatch), folder / "clip" / "m.safetensors")
    source = encoders.load([name], encoder.type)
    clip, logits = encoders.quantize(source)[0], []
    device = clip.patcher.load_device
    x = torch.randn(1, 1, encoders.WIDTH).to(
        device, torch.bfloat16 if host.management.should_use_bf16(device) else None
    )
    monkeypatch.setattr("quant_core.tensor.decode", None)
    for each in (source, clip):
        with torch.inference_mode():
            each.load_model()
            logits.append(encoders.inner(each).transformer.logits(x).float().cpu())
    assert error(*logits) < 0.03
