import comfy.model_detection
import comfy.supported_models
import families
import host
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from toy import error

from quant_core.planning import PRESETS, Names, preset_for

SMALL = ["flux", "flux2", "wan", "sd3", "ltx"]
FLUX = families.flux().shapes
BY_SHAPES = {family.preset: [family] for name, family in families.FAMILIES.items()}


def detected(path):
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in list(file.keys())}
        return comfy.model_detection.detect_unet_config(tensors, "", metadata=file.metadata())


@pytest.mark.parametrize("name", families.FAMILIES)
def test_quantize_sample_save_and_reload(folder, name):
    family, path = families.FAMILIES[name], folder / "diffusion_models" / "float.safetensors"
    source = host.load_stock(families.write(family, path))

    def sample(model):
        return host.sample(
            model, latent=family.latent, positive=host.conditioning(family.context, family.pooled), steps=1
        )

    expected = sample(source)
    # Without protection, the layers by which ComfyUI recognises the model are on offer too.
    cases = [("fouroversix_nvfp4", False)]
    if name in SMALL:
        cases += [("comfy_kitchen_int8_w8a8", True), ("bitsandbytes_nf4", False), ("torchao_int8_w8a16", False)]
    for method, protect in cases:
        model, report = host.quantize_with_report(
            source, method, target_modules=family.targets, protect_sensitive=protect
        )
        assert f"Preset: {family.preset}" in report or not protect
        result = sample(model)
        assert 0 < error(result, expected) < (0.05 if "int8" in method else 0.4)
        saved = host.save(model)
        assert torch.equal(sample(host.load_prequantized(saved)), result)
        if method.startswith(("comfy", "four")):
            assert detected(path.with_name(saved)) == detected(path)
            assert torch.equal(sample(host.load_stock(saved)), result)
        else:
            with pytest.raises(KeyError, match="Load Prequantized"):
                host.load_stock(saved)
        path.with_name(saved).unlink()
    del source, model
    path.unlink()


def test_w4a4_warns_where_it_is_known_to_fail(folder):
    wan = host.load_stock(families.write(families.FAMILIES["wan"], folder / "diffusion_models" / "wan.safetensors"))
    assert "reported to ruin" in host.quantize_with_report(wan, "comfy_kitchen_int4_w4a4")[1]
