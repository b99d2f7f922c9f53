"""A quantized MODEL with the rest of ComfyUI."""

import re
import types

import comfy.controlnet
import comfy.ldm.flux.controlnet
import comfy.ldm.modules.attention
import comfy.memory_management
import comfy.model_patcher
import families
import host
import loras
import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras import nodes_lora_extract, nodes_model_advanced, nodes_model_merging, nodes_torch_compile
from comfy_kitchen.tensor import QuantizedTensor, TensorWiseINT8Layout
from toy import MAIN_METHODS, METHODS, ONE_OF_EACH, error

import quant_core
from quant_core import QuantError

CPU = torch.device("cpu")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.quick(MAIN_METHODS)
def test_a_partial_unload_and_a_reload(flux, method):
    model = loras.apply(host.quantize(flux, method), loras.make(flux))
    expected = host.sample(model)
    size = model.loaded_size()
    freed = model.partially_unload(CPU, size // 2)
    assert size // 2 <= freed < size and model.loaded_size() == size - freed
    with host.resident(None):
        assert torch.equal(host.sample(model), expected)
    assert torch.equal(host.sample(model), expected) and model.loaded_size() == size == model.model_size()
    host.management.unload_all_models()  # Outside inference mode, as the Unload Models button does it.
    assert model.loaded_size() == 0 and not model.backup
    assert torch.equal(host.sample(model), expected)


@pytest.mark.parametrize("method", METHODS)
def test_weights_made_in_inference_mode_move_outside_it(flux, method):
    layer = host.quantize(flux, method).model.diffusion_model.single_blocks[0].linear1.to("meta")
    assert all(getattr(layer.weight, name).is_meta for name in layer.weight.__tensor_flatten__()[0])


@pytest.mark.parametrize("method", METHODS)
def test_dynamic_vram_gathers_and_rebuilds_every_layout(flux, method):
    layer, x = host.quantize(flux, method).model.diffusion_model.single_blocks[0].linear1, torch.randn(5, 256)
    memory = comfy.memory_management
    with torch.inference_mode():
        expected, tensors = layer(x), [layer.weight, layer.bias]
        buffer = torch.zeros(memory.vram_aligned_size(tensors), dtype=torch.uint8)
        host.management.cast_to_gathered(tensors, buffer)
        weight, bias = memory.interpret_gathered_like(memory.tensors_to_geometries(tensors), buffer)
        storages = {getattr(weight, name).untyped_storage().data_ptr() for name in weight.__tensor_flatten__()[0]}
        assert storages == {buffer.data_ptr()}
        assert torch.equal(type(layer)(weight, bias)(x), expected)


def test_the_dynamic_patcher_class_is_kept_and_no_load_state_is_shared(flux, monkeypatch):
    monkeypatch.setattr("comfy_aimdo.host_buffer.HostBuffer", lambda *sizes: None)  # It needs a GPU driver.
    # ComfyUI makes a dynamic patcher only for a device other than the CPU. Nothing here is loaded onto it.
    source = comfy.model_patcher.ModelPatcherDynamic(flux.model, torch.device("meta"), CPU)
    flux.model.diffusion_model.img_in._v = flux.model.diffusion_model.img_in._pin_state = object()
    model = loras.apply(host.quantize(source, compute_device="cpu"), loras.make(flux))
    assert isinstance(model, type(source)) and model.is_dynamic() and model.clone().is_dynamic()
    assert model.model.dynamic_pins is not flux.model.dynamic_pins
    assert not {"_v", "_pin_state"} & vars(model.model.diffusion_model.img_in).keys()

    delegate = model.get_non_dynamic_delegate()
    delegate.load_device = CPU
    assert not delegate.is_dynamic() and delegate.model is not model.model
    del flux.model.diffusion_model.img_in._v
    assert torch.equal(host.sample(delegate), host.sample(loras.apply(host.quantize(flux), loras.make(flux))))


@pytest.mark.parametrize("method", ONE_OF_EACH)
def test_a_multi_gpu_clone_is_quantized_and_patched(flux, method):
    model = loras.apply(host.quantize(flux, method), loras.make(flux))
    expected = host.sample(model)
    clone = model.deepclone_multigpu(CPU)
    assert clone.model is not model.model and torch.equal(host.sample(clone), expected)
    plain = host.dequantize(model)
    assert torch.equal(host.sample(plain.deepclone_multigpu(CPU)), host.sample(plain))


def plain_attention(usual, *args, **kwargs):
    return comfy.ldm.modules.attention.attention_pytorch.__wrapped__(*args, **kwargs)


def compiled(model):
    graphs = []
    torch.compiler.reset()
    model = model.clone(disable_dynamic=True)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    set_torch_compile_wrapper(model, backend)
    return model, graphs


@pytest.mark.parametrize(("method", "kind"), [("comfy_kitchen_int8_w8a8", "lora"), ("bitsandbytes_nf4", "lokr")])
@pytest.mark.quick("int8")
@pytest.mark.ci
def test_compiling_with_a_lora_takes_no_more_graphs_for_more_blocks(folder, method, kind):
    counts = []
    for depth in (5, 2):
        source = host.load_stock(families.write(families.flux(depth=depth), folder / f"diffusion_models/{depth}.sft"))
        eager = loras.apply(host.quantize(source, method), loras.make(source, kind, size=0.3))
        # The CPU's usual attention asks how much memory is free, so the number of its graphs would vary.
        eager.model_options["transformer_options"]["optimized_attention_override"] = plain_attention
        model, graphs = compiled(eager)
        assert error(host.sample(model), host.sample(eager)) < 2e-3
        counts.append(len(graphs))
    assert 0 < counts[0] <= counts[1]
    assert error(host.sample(model, latent=(2, 16, 8, 8)), host.sample(eager, latent=(2, 16, 8, 8))) < 2e-3
    other = loras.make(source, kind, size=0.3, seed=9)
    assert error(host.sample(loras.apply(model, other)), host.sample(loras.apply(eager, other))) < 2e-3


def test_the_compile_node_keeps_the_packed_model_and_must_come_last(flux):
    def compile_node(model):
        return nodes_torch_compile.TorchCompileModel.execute(model, "inductor")[0]

    model = host.quantize(flux)
    assert compile_node(model).model is model.model and type(compile_node(model)) is type(model)
    for node, source in ((host.quantize, flux), (host.dequantize, model)):
        with pytest.raises(QuantError, match=r"compiled.*after"):
            node(compile_node(source))


def test_sampling_and_attention_patches_before_or_after(flux):
    def patched(model):
        model = nodes_model_advanced.ModelSamplingFlux().patch(model, 3.0, 1.0, 1024, 1024)[0]
        model.set_model_attn1_patch(lambda q, k, v, **kwargs: {"q": q * 2, "k": k, "v": v})
        block = model.get_model_object("diffusion_model.single_blocks.0")
        halved = types.MethodType(lambda self, *args, **kwargs: type(self).forward(self, *args, **kwargs) / 2, block)
        model.add_object_patch("diffusion_model.single_blocks.0.forward", halved)
        return model

    plain = host.sample(host.quantize(flux))
    expected, first = host.sample(patched(host.quantize(flux))), patched(flux)
    assert error(expected, plain) > 0.01 and error(expected, host.sample(first)) < 0.03
    assert torch.equal(host.sample(host.quantize(first)), expected)
    host.sample(first)  # Its patches are now applied to the modules that the next line copies.
    assert torch.equal(host.sample(host.quantize(flux)), plain)


def test_a_patch_that_would_call_the_float_layers_is_refused(flux):
    model, block = flux.clone(), flux.get_model_object("diffusion_model.single_blocks.0")
    original = block.forward
    model.add_object_patch("diffusion_model.single_blocks.0.forward", lambda *args, **kwargs: original(*args, **kwargs))
    with pytest.raises(QuantError, match=r"single_blocks\.0\.forward.*tied"):
        host.quantize(model)


def test_controlnet(flux):
    config = flux.model.model_config.unet_config
    net = comfy.ldm.flux.controlnet.ControlNetFlux(latent_input=False, operations=comfy.ops.manual_cast, **config)
    net.load_state_dict(families.random_weights(net, torch.float32))
    control = comfy.controlnet.ControlNet(net, load_device=CPU, extra_conds=["y", "guidance"])
    positive = host.stock.ControlNetApply().apply_controlnet(
        host.conditioning(), control, torch.rand(1, 64, 64, 3), 1.0
    )[0]
    model = host.quantize(flux)
    effects = [host.sample(m, positive=positive) - host.sample(m) for m in (model, flux)]
    assert effects[1].norm() > 1 and error(*effects) < 0.15


@pytest.mark.parametrize("method", ONE_OF_EACH)
def test_the_merge_nodes(flux, method):
    model, other = host.quantize(flux, method), loras.apply(flux, loras.make(flux, size=0.5))
    plain, merge = host.dequantize(model), nodes_model_merging.ModelMergeSimple().merge
    assert error(host.sample(merge(model, other, 0.3)[0]), host.sample(merge(plain, other, 0.3)[0])) < 1e-4
    host.management.unload_all_models()
    assert error(host.sample(merge(other, model, 0.3)[0]), host.sample(merge(other, plain, 0.3)[0])) < 1e-4


def test_extracting_a_lora_sees_the_patches(flux):
    model = host.quantize(flux, "bitsandbytes_nf4")
    tensors = loras.tensors_for(flux, "diff") | loras.tensors_for(flux, "bias")
    difference = nodes_model_merging.ModelSubtract().merge(loras.apply(model, loras.write(tensors)), model, 1.0)[0]
    kind, name = nodes_lora_extract.LORAType.FULL_DIFF, "diffusion_model.single_blocks.0.linear1.diff"
    found = nodes_lora_extract.calc_lora_model(difference, 8, "diffusion_model.", "diffusion_model.", {}, kind, True)
    assert all(error(found[key], tensors[key]) < 1e-2 for key in (name, name + "_b"))


def test_the_stock_save_node_keeps_the_lora_or_refuses(flux, folder):
    def stock_save(model):
        with torch.inference_mode():
            nodes_model_merging.ModelSave().save(model, "diffusion_models/stock")

    lora = loras.make(flux, size=0.3)
    with pytest.raises(QuantError, match="Save Quantized Model"):
        stock_save(host.quantize(flux, "bitsandbytes_nf4"))
    assert not list(folder.glob("*/stock*"))
    model = loras.apply(host.quantize(flux, exclude_modules="linear2"), lora)
    stock_save(model)
    for load in (host.load_stock, host.load_prequantized):
        assert error(host.sample(load("stock_00001_.safetensors")), host.sample(model)) < 0.02


@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", "fouroversix_nvfp4", "comfy_kitchen_int4_w4a4"])
def test_layers_that_the_stock_loader_quantized_are_taken_over(flux, method):
    partial = host.quantize(flux, method, target_modules="double_blocks")
    model = host.quantize(host.load_stock(host.save(partial)), method)
    assert torch.equal(host.sample(model), host.sample(host.quantize(flux, method)))
    assert error(host.sample(host.load_stock(host.save(model))), host.sample(model)) < 0.02
    # Those layers have no float original to merge a LoRA into, so the file holds it unrounded and is guarded.
    patched = loras.apply(model, loras.make(flux, size=0.8))
    expected, name = host.sample(patched), host.save(patched)
    assert error(host.sample(host.load_prequantized(name)), expected) < error(host.sample(model), expected)
    with pytest.raises(KeyError, match="Load Prequantized"):
        host.load_stock(name)


def test_the_fused_activation_path_does_not_skip_a_lora(flux):
    model = loras.apply(host.quantize(flux), loras.make(flux, size=0.5))
    host.sample(model)
    layer, x = model.model.diffusion_model.double_blocks[0].img_mlp[2], torch.randn(3, 1024)
    assert layer.adapter is not None
    expected = layer(torch.nn.functional.gelu(x, approximate="tanh"))
    assert torch.equal(comfy.ops.linear_input_act(layer, x, "gelu_tanh"), expected)


def test_a_method_from_another_pack_is_offered_if_its_weights_have_a_layout(flux, registry):
    @quant_core.register_quant_backend("outside")
    class Outside(quant_core.QuantBackend):
        def create_quantized_linear(self, linear, compute_device=None, model_device=None):
            if not self.config["packs"]:
                return linear
            return quant_core.QuantLinear(
                QuantizedTensor.from_float(linear.weight, TensorWiseINT8Layout.__name__), None
            )

    quant_core.register_quant_method("with_layout", "outside", lambda options: {"packs": True, **options})
    quant_core.register_quant_method("without_layout", "outside", lambda options: {"packs": False})
    choices = host.stock.NODE_CLASS_MAPPINGS["QuantCoreQuantizeModel"].INPUT_TYPES()["required"]["method"][1]["options"]
    assert choices[-1]["key"] == "with_layout" and "packs" in choices[-1]["inputs"]["optional"]
    model = host.quantize(flux, "with_layout")
    assert 0 < error(host.sample(model), host.sample(flux)) < 0.05
    assert torch.equal(host.sample(host.load_stock(host.save(model))), host.sample(model))


@pytest.mark.parametrize(
    ("version", "refused"), [("0.29.9", True), ("0.3.64", True), ("0.100.0", False), ("1.0", False)]
)
def test_an_old_host_is_refused(version, refused, monkeypatch, caplog):
    import asyncio

    monkeypatch.setattr("comfyui_version.__version__", version)
    assert asyncio.run(host.stock.load_custom_node(str(host.ROOT))) != refused
    assert bool(re.search(f"0.30.0.*{re.escape(version)}", caplog.text)) == refused
