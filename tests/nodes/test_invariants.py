"""What must hold for every family on any ComfyUI. Nothing here knows how the host builds or runs a model."""

import gc
import weakref

import comfy.weight_adapter
import encoders
import families
import host
import pytest
import torch
from encoders import ENCODERS
from toy import error

import quant_core
from quant_core.tensor import is_packed

QUICK = ("flux", "wan", "krea2", "minimax_h3", "clip_l", "t5_base", "qwen3_vl", "qwen35", "gemma3", "gpt_oss")
FROM_INT8 = ("flux", "minimax_h3", "qwen3_vl")
CASES = [(name, "float") for name in (*families.FAMILIES, *ENCODERS)] + [(name, "stock int8") for name in FROM_INT8]
INT8 = "comfy_kitchen_int8_w8a8"


class Model:
    def __init__(self, name, folder, patch):
        self.family = families.FAMILIES[name]
        self.file = families.write(self.family, folder / "diffusion_models" / "float.safetensors")

    def load(self, file):
        return host.load_stock(file)

    def quantize(self, model):
        return host.quantize(model, INT8, target_modules=self.family.targets)

    def save(self, model):
        return host.save(model)

    def run(self, model):
        return families.sample(model, self.family)


class Encoder:
    def __init__(self, name, folder, patch):
        self.encoder = ENCODERS[name]
        self.file = self.encoder.write(self.encoder.tensors(patch), folder / "clip" / "float.safetensors")

    def load(self, file):
        return encoders.load_stock([file], self.encoder.type)

    def quantize(self, clip):
        return encoders.quantize(clip, INT8, protect_sensitive=False, exclude_modules=self._unused(clip))[0]

    def _unused(self, clip):
        return ", ".join(
            name for name in encoders.inner(clip).transformer._modules if name.startswith(("vis", "audio"))
        )

    def save(self, clip):
        return encoders.save(clip)[0]

    def run(self, clip):
        return encoders.run(clip)


def root(model):
    return getattr(model, "patcher", model).model


def lora_for(weights):
    patches = {}
    for key, weight in weights.items():
        up, down = torch.randn(len(weight), 4), torch.randn(4, weight.shape[1]) * 0.1 / weight.shape[1] ** 0.5
        patches[key] = comfy.weight_adapter.LoRAAdapter(set(), (up, down, None, None, None, None))
    return patches


def patched(model, patches):
    model = model.clone()
    assert len(model.add_patches(patches)) == len(patches)
    return model


@pytest.mark.parametrize(
    ("name", "origin"), [pytest.param(*case, marks=[] if case[0] in QUICK else [pytest.mark.slow]) for case in CASES]
)
def test_the_result_stands_alone_and_every_lora_acts(name, origin, folder, monkeypatch):
    subject = (Model if name in families.FAMILIES else Encoder)(name, folder, monkeypatch)
    plain = subject.load(subject.file)
    source = subject.load(subject.file if origin == "float" else subject.save(subject.quantize(plain)))
    subject.run(source)
    model, sources = subject.quantize(source), [weakref.ref(module) for module in root(source).modules()]
    del source
    host.management.unload_all_models()
    gc.collect()
    assert not [module() for module in sources if module() is not None]

    packed = {key: weight for key, weight in root(model).named_parameters() if is_packed(weight) and weight.ndim == 2}
    lora, called = lora_for(packed), set()
    for key in packed:
        root(plain).get_submodule(key.removesuffix(".weight")).register_forward_hook(
            lambda *_, key=key: called.add(key)
        )
    with host.pack_module("host.runtime.fusion").every_layer_called():
        base, wanted = subject.run(plain), subject.run(patched(plain, lora))
    assert error(subject.run(patched(model, lora)), wanted) < 0.25 * error(base, wanted)

    # Each layer that the float model calls must pass on a LoRA of NaN.
    layers = {key: root(model).get_submodule(key.removesuffix(".weight")) for key in called}
    poisoned, adapted = lora_for(packed), set()
    for patch in poisoned.values():
        patch.weights[0].fill_(torch.nan)

    def watch(key, output):
        adapted.update([key] if output.isnan().all() else [])
        return torch.ones_like(output) / 8

    for key, layer in layers.items():
        layer.register_forward_hook(lambda layer, inputs, output, key=key: watch(key, output))
    decode = quant_core.layouts.base.decode
    tables = [weight.shape for key, weight in packed.items() if isinstance(layers.get(key), torch.nn.Embedding)]
    decoded = []
    monkeypatch.setattr(quant_core.layouts.base, "decode", lambda w, dtype: decoded.append(w.shape) or decode(w, dtype))
    monkeypatch.setattr(quant_core.tensor, "decode", lambda *args: pytest.fail("a whole weight was decoded"))
    subject.run(patched(model, poisoned))
    assert called and adapted == called
    assert len(decoded) >= len(tables) and not set(tables) & set(decoded)
