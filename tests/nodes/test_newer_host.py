"""The nodes under an imitation of ComfyUI 0.45. See `support/newer_host.py` for what it is, and is not."""

import gc
import json
import weakref

import comfy.ops
import encoders
import host
import loras
import newer_host
import pytest
import torch
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, TensorWiseINT8Layout, register_layout_class
from encoders import ENCODERS, inner, load, load_stock, quantize, run, save
from safetensors.torch import load_file
from toy import error

import quant_core
from quant_core import QuantError
from quant_core.kernels import choice
from quant_core.tensor import is_packed


@pytest.fixture(autouse=True)
def imitated(monkeypatch):
    newer_host.imitate(monkeypatch)


@pytest.fixture
def stock(folder, monkeypatch):
    def make(name="gemma2"):
        encoder = ENCODERS[name]
        return load_stock(
            [encoder.write(encoder.tensors(monkeypatch), folder / "clip" / "m.safetensors")], encoder.type
        )

    return make


def test_grouped_layers_follow_into_the_copy(stock):
    source = stock()
    layers = [weakref.ref(module) for module in source.patcher.model.modules()]
    inner(source).transformer.model.layers[0].mlp.combined_gate_up._v_weight = torch.ones(1)
    clips = [quantize(source, exclude_modules=excluded)[0] for excluded in ("", "layers.0.mlp.up_proj")]
    saved = save(clips[0])
    clips += [load(saved, "stable_diffusion"), quantize(load_stock(saved, "stable_diffusion"))[0]]
    del source
    host.management.unload_all_models()
    gc.collect()
    assert not any(layer() for layer in layers)
    for clip in clips:
        assert newer_host.load_in_groups(clip.patcher) == 2 * 4
        mlp = inner(clip).transformer.model.layers[0].mlp
        assert mlp.combined_gate_up.linears == (mlp.gate_proj, mlp.up_proj) and is_packed(mlp.gate_proj.weight)
        assert mlp.up_proj._combined_linear is mlp.combined_gate_up and mlp.combined_gate_up._v_weight is None


def test_rows_of_a_table_that_is_not_on_the_device(stock, monkeypatch):
    """Gemma's table scales its rows."""
    source, kind, ids = stock(), "lumina2", torch.tensor([[5, 300]])
    expected, clip = inner(source).transformer.model.embed_tokens(ids), quantize(source)[0]
    saved = save(clip)
    clips = [clip, load(saved, kind), quantize(load_stock(saved, kind))[0]]
    clips.append(load(save(clips[-1]), kind))
    monkeypatch.setattr(quant_core.tensor, "decode", lambda *args: pytest.fail("the whole table was decoded"))
    for clip in clips:
        rows = inner(clip).transformer.model.embed_tokens.host_rows(ids, out_dtype=torch.float32)
        assert rows.dtype == torch.float32 and error(rows, expected) < 0.02


def generate(clip):
    with torch.inference_mode():
        return clip.generate({clip.cond_stage_model.clip_name: [[(5, 1.0), (17, 1.0)]]}, False, 3)


@pytest.mark.parametrize("name", ["gemma2", "qwen3_vl"])
def test_generating_decodes_no_weight_and_rounds_inputs_only_meanwhile(stock, name, monkeypatch):
    """Gemma's head is its table. Qwen3-VL has one of its own."""
    source = stock(name)
    clip, kernels, multiply = quantize(source, protect_sensitive=False)[0], [], choice.Kernel.multiply
    encoded, x = run(clip), torch.randn(1, 1, encoders.WIDTH)
    assert error(inner(clip).transformer.logits(x), inner(source).transformer.logits(x)) < 0.02
    generate(clip)  # A kernel is checked against the decoder at its first use.
    with monkeypatch.context() as patch:
        patch.setattr(quant_core.tensor, "decode", lambda *args: pytest.fail("a whole weight was decoded"))
        patch.setattr(choice.Kernel, "multiply", lambda own, *args: kernels.append(own) or multiply(own, *args))
        assert len(generate(clip)) == 3
    assert choice.DECODE not in kernels and sum(kernel.rounds_input for kernel in kernels) >= 3 * 7 * 3
    assert torch.equal(run(clip), encoded)


def test_the_fused_product_calls_a_packed_layer(flux):
    model = loras.apply(host.quantize(flux), loras.make(flux, size=0.5))
    host.sample(model)
    layer, x = model.model.diffusion_model.double_blocks[0].img_mlp[2], torch.randn(3, 1024)
    expected = layer(torch.nn.functional.gelu(x, approximate="tanh"))
    assert torch.equal(comfy.ops.linear_input_act(layer, x, "gelu_tanh"), expected)


def test_new_load_state_is_not_copied_and_a_buffer_may_be_kept_with_its_module(flux):
    layer, sampling = flux.model.diffusion_model.img_in, flux.model.model_sampling
    state = dict.fromkeys(
        ("_v_block", "_v_block_faulted", "_v_relayout", "_v_later", "_comfy_graph", "comfy_writable"), 1
    )
    expected, sigmas = host.sample(host.quantize(flux)), sampling.sigmas
    vars(layer).update(state)
    flux.backup_buffers["model_sampling.sigmas"], sampling.sigmas = (sampling, sigmas), sigmas * 0
    model = host.quantize(flux)
    assert not state.keys() & vars(model.model.diffusion_model.img_in).keys()
    assert torch.equal(model.model.model_sampling.sigmas, sigmas) and host.save(model)
    flux.backup_buffers.clear()
    assert torch.equal(host.sample(model), expected)


def test_an_attention_setting_from_the_file_or_from_a_lora_is_saved(flux, folder):
    block = flux.model.diffusion_model.double_blocks[0]
    block.img_attn.comfy_attention, block.txt_attn.comfy_attention = (
        newer_host.ComfyAttention({"attention": "file"}) for _ in "ab"
    )
    path, patched = "double_blocks.0.img_attn.comfy_attention", flux.clone()
    patched.add_object_patch(f"diffusion_model.{path}", newer_host.ComfyAttention({"attention": "from a LoRA"}))
    saved = load_file(folder / "diffusion_models" / host.save(host.quantize(patched)))
    settings = [json.loads(bytes(saved[f"{name}.config"].tolist())) for name in (path, path.replace("img", "txt"))]
    assert settings == [{"attention": "from a LoRA"}, {"attention": "file"}]


class LaterLayout(QuantizedLayout):
    """A layout that a later comfy-kitchen might add."""

    @classmethod
    def dequantize(cls, qdata, params):
        if params.scale.isnan():
            raise NotImplementedError("it needs a GPU")
        return qdata.to(params.orig_dtype) * params.scale

    @classmethod
    def state_dict_tensors(cls, qdata, params):
        return {"": qdata, "_scale": params.scale}


def test_dequantize_once_decodes_a_layout_that_only_the_host_knows_or_says_so(flux):
    register_layout_class("LaterLayout", LaterLayout)
    source = host.load_stock(host.save(host.quantize(flux)))
    layer = source.model.diffusion_model.single_blocks[0].linear1
    codes = torch.randint(-100, 100, layer.weight.shape, dtype=torch.int8)
    params = TensorWiseINT8Layout.Params(scale=torch.tensor(0.5), orig_dtype=torch.float32, orig_shape=codes.shape)
    layer._parameters["weight"] = QuantizedTensor(codes, "LaterLayout", params)
    plain = host.dequantize(source).model
    assert not any(isinstance(weight, QuantizedTensor) for weight in plain.parameters())
    assert torch.equal(plain.diffusion_model.single_blocks[0].linear1.weight, codes / 2)
    params.scale.fill_(torch.nan)
    with pytest.raises(QuantError, match=r"linear1.*LaterLayout.*needs a GPU"):
        host.dequantize(source)


def test_a_tie_to_the_source_that_cannot_be_copied_is_refused(flux):
    block = flux.model.diffusion_model.single_blocks[0]
    first = block.linear1
    block.later_shortcut = lambda x: first(x)
    with pytest.raises(QuantError, match=r"later_shortcut .*single_blocks\.0\.linear1"):
        host.quantize(flux)


@pytest.mark.parametrize("use", [lambda weight: weight, lambda weight: weight.dequantize()], ids=["packed", "decoded"])
def test_a_lora_that_the_host_passes_by_is_an_error(flux, stock, use, monkeypatch):
    def passing_by(mlp, x):
        return torch.nn.functional.linear(mlp.up_proj(x), use(mlp.down_proj.weight.to(x.dtype)))

    clip = quantize(stock())[0]
    monkeypatch.setattr(encoders.llama.MLP, "forward", passing_by)
    run(clip)
    # A layer that is not used at all, as gate_proj now, is no fault.
    for name, fails in (("gate_proj", False), ("up_proj", False), ("down_proj", True)):
        patched = clip.clone()
        key, weight = next((k, w) for k, w in clip.patcher.model.named_parameters() if k.endswith(f"{name}.weight"))
        assert patched.add_patches({key: ("diff", (torch.ones(weight.shape) / 100,))})
        if fails:
            with pytest.raises(QuantError, match=r"layers\.0\.mlp\.down_proj .*calling"):
                run(patched)
        else:
            assert run(patched).isfinite().all()
