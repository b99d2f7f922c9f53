import gc
import re
import shutil
import weakref

import comfy.memory_management
import comfy.model_patcher
import families
import host
import loras
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import load_file, save_file
from toy import MAIN_METHODS, METHODS, NEED_A_GPU, ONE_OF_EACH, bits_of, error

import quant_core
from quant_core import QuantError


def packed_names(model):
    root = model.model.diffusion_model
    return {name for name, m in root.named_modules() if isinstance(getattr(m, "weight", None), QuantizedTensor)}


def line_for(report, name):
    return next(line for line in report.splitlines() if line.startswith(name + " "))


@pytest.mark.parametrize("method", METHODS)
def test_the_quantized_model_samples_and_the_float_one_is_untouched(flux, method):
    before = host.sample(flux)
    model, report = host.quantize_with_report(flux, method)
    assert 0 < error(host.sample(model), before) < (0.2 if bits_of(method) <= 4 else 0.04)
    assert torch.equal(host.sample(flux), before)
    assert not packed_names(flux) and len(packed_names(model)) == 13
    assert not {id(p) for p in flux.model.parameters()} & {id(p) for p in model.model.parameters()}
    shared = [m.model.diffusion_model.img_in.weight.data_ptr() for m in (flux, model)]
    assert shared[0] == shared[1]

    name = "double_blocks.0.img_mlp.0"
    weights = [m.model.diffusion_model.get_submodule(name).weight for m in (model, flux)]
    assert f"{method}, weight error {error(weights[0].dequantize(), weights[1]):.2%}" in line_for(report, name)


@pytest.mark.parametrize("method", METHODS)
def test_the_host_is_told_the_true_size_and_keeps_its_patcher_class(flux, method):
    class Special(comfy.model_patcher.ModelPatcher):
        pass

    flux.__class__ = Special
    model = host.quantize(flux, method)
    assert isinstance(model, Special) and isinstance(model.clone(), Special)
    held = 0
    for tensor in model.model.state_dict(keep_vars=True).values():
        inner = tensor.__tensor_flatten__()[0] if isinstance(tensor, QuantizedTensor) else []
        held += sum(getattr(tensor, name).nbytes for name in inner) if inner else tensor.nbytes
    assert model.model_size() == held < flux.model_size() / 2


def test_the_report(flux):
    model, report = host.quantize_with_report(flux, exclude_modules="img_mod, nothing_here")
    sizes = [f"{m.model_size() / 2**20:.2f} MiB" for m in (flux, model)]
    assert all(size in report.splitlines()[0] for size in sizes)
    assert re.search(r"Bits per weight: 8\.\d\d", report)
    assert "Preset: Flux.1" in report and "Kernel for int8" in report
    assert "float: sensitive" in line_for(report, "final_layer.linear")
    assert "float: excluded" in line_for(report, "double_blocks.0.img_mod.lin")
    assert re.search("Warning: .*exclude_modules.*'nothing_here'", report)


def test_the_float_weights_are_not_kept_alive(folder):
    flux = host.load_stock(families.write(families.flux(), folder / "diffusion_models" / "flux.safetensors"))
    weight = weakref.ref(flux.model.diffusion_model.double_blocks[0].img_mlp[0].weight)
    model = host.quantize(flux)
    del flux
    gc.collect()
    assert weight() is None and host.sample(model).isfinite().all()


def test_mixed_rules(flux):
    chain = host.rules(("*_mlp", "bitsandbytes_nf4"), ("final_layer", "torchao_int8_w8a16"), ("linear2", "keep"))
    model, report = host.quantize_with_report(flux, rules=chain)
    assert "bitsandbytes_nf4" in line_for(report, "double_blocks.0.txt_mlp.2")
    assert "torchao_int8_w8a16" in line_for(report, "final_layer.linear")
    assert "rule 3" in line_for(report, "single_blocks.0.linear2")
    assert "comfy_kitchen_int8_w8a8" in line_for(report, "single_blocks.0.linear1")
    assert error(host.sample(model), host.sample(flux)) < 0.1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"target_modules": "img_mpl.0"}, r"nearest.* img_mlp\.0"),
        ({"target_modules": "re:("}, "regular expression"),
        ({"exclude_modules": "*"}, "no layer"),
        ({"target_modules": "img_in"}, "no layer.*protect_sensitive"),
        ({"method": "int9"}, "comfy_kitchen_int8_w8a8"),
        ({"method": "keep"}, "comfy_kitchen_int8_w8a8"),
        ({"options": {"groups": 3}}, "per_channel"),
        ({"options": {"convrot_groupsize": 100}}, "16, 64"),
        ({"compute_device": "tpu"}, "auto, cpu"),
        ({"method": NEED_A_GPU[0]}, "nearest"),
        (
            {"rules": [("img_attn", "keep"), ("qkv", "bitsandbytes_nf4")]},
            "rule 1 .*img_attn.*rule 2 .*qkv.*double_blocks.0.img_attn",
        ),
    ],
)
def test_bad_input_fails_before_any_work(flux, inputs, message, monkeypatch):
    monkeypatch.setattr(quant_core.backends.Method, "pack", lambda *args: pytest.fail("work began"))
    if "rules" in inputs:
        inputs = {"rules": host.rules(*inputs["rules"])}
    with pytest.raises(QuantError, match=message):
        host.quantize(flux, **inputs)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_damaged_weight_is_refused_by_name(flux, value):
    with torch.inference_mode():
        flux.model.diffusion_model.single_blocks[0].linear2.weight[3, 5] = value
    with pytest.raises(QuantError, match=r"single_blocks\.0\.linear2 .*NaN"):
        host.quantize(flux)
    assert not packed_names(flux)
    host.quantize(flux, exclude_modules="linear2")


def test_a_shape_that_does_not_fit_stays_in_float(flux):
    _, report = host.quantize_with_report(flux, "torchao_8da4w", protect_sensitive=False)
    assert "float: shape" in line_for(report, "img_in")
    assert "torchao_8da4w" in line_for(report, "txt_in")


def test_progress_is_shown_and_cancel_acts_inside_a_layer(flux, monkeypatch):
    steps = []
    monkeypatch.setattr("comfy.utils.PROGRESS_BAR_HOOK", lambda value, total, *a, **k: steps.append((value, total)))
    host.quantize(flux)
    assert steps[-1] == (13, 13)

    solver, rounded = quant_core.solvers.four_over_six, []
    nearest = solver.nearest_e2m1

    def press_cancel(values):
        rounded.append(values.numel())
        host.management.interrupt_current_processing()
        return nearest(values)

    monkeypatch.setattr(solver, "nearest_e2m1", press_cancel)
    with pytest.raises(host.management.InterruptProcessingException):
        host.quantize(flux, "fouroversix_nvfp4", options={"scale_rule": "static_6"}, target_modules="linear1")
    assert sum(rounded) < flux.model.diffusion_model.single_blocks[0].linear1.weight.numel()


def test_a_layer_that_runs_out_of_memory_is_done_on_the_cpu(flux, monkeypatch):
    expected, pack, calls = host.sample(host.quantize(flux)), quant_core.backends.Method.pack, []
    shutil.rmtree(host.folder_paths.get_temp_directory())

    def fail_once(self, *args):
        calls.append(1)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return pack(self, *args)

    monkeypatch.setattr(quant_core.backends.Method, "pack", fail_once)
    model, report = host.quantize_with_report(flux)
    assert report.count("out of memory") == 1
    assert torch.equal(host.sample(model), expected)


def test_a_quantized_layer_is_not_packed_again(flux):
    first = host.quantize(flux, target_modules="double_blocks")
    second, report = host.quantize_with_report(first, "bitsandbytes_nf4")
    assert "comfy_kitchen_int8_w8a8, already quantized" in line_for(report, "double_blocks.0.img_mlp.0")
    assert "bitsandbytes_nf4" in line_for(report, "single_blocks.0.linear1")
    assert torch.equal(host.sample(host.quantize(second)), host.sample(second))


@pytest.mark.parametrize("scaled", [False, True])
def test_fp8_from_the_stock_loader_is_a_valid_source(flux, scaled):
    name = host.save(host.quantize(flux, "comfy_kitchen_fp8_w8a8")) if scaled else "flux.safetensors"
    source = host.load_stock(name, "default" if scaled else "fp8_e4m3fn")
    before = host.sample(source)
    model, report = host.quantize_with_report(loras.apply(source, loras.make(flux, size=1e-4)), "fouroversix_nvfp4")
    assert "13 fouroversix_nvfp4" in report and "start from fp8" in report
    assert error(host.sample(model), before) < 0.15 and torch.equal(host.sample(source), before)
    assert torch.equal(host.sample(host.load_prequantized(host.save(model))), host.sample(model))


@pytest.mark.parametrize("method", ONE_OF_EACH)
def test_lazily_built_layers(folder, flux, method, monkeypatch):
    expected = host.sample(host.quantize(flux, method))
    families.write(families.flux(), folder / "diffusion_models" / "float32.safetensors", torch.float32)
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    assert comfy.ops.manual_cast.Linear(4, 4).weight is None
    monkeypatch.setattr(comfy.utils, "load_safetensors", lambda path: (load_file(path), {}))  # It needs a GPU driver.
    model = host.quantize(host.load_stock("float32.safetensors"), method)
    results = [model, host.load_prequantized(host.save(model)), host.dequantize(model)]
    monkeypatch.undo()
    assert all(error(host.sample(result), expected) < 0.05 for result in results)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.quick(MAIN_METHODS)
def test_dequantize_once(flux, method):
    model = host.quantize(flux, method)
    plain = host.dequantize(model)
    assert not packed_names(plain) and type(plain) is type(flux) and plain.model_size() == flux.model_size()
    assert len(packed_names(model)) == 13
    name = "single_blocks.0.linear1"
    weights = [m.model.diffusion_model.get_submodule(name).weight for m in (plain, model)]
    assert torch.equal(weights[0], weights[1].dequantize())
    assert error(host.sample(plain), host.sample(model)) < (0.15 if "a4" in method else 0.03)


def test_dequantize_once_in_another_dtype_and_on_a_float_model(flux):
    plain = host.dequantize(host.quantize(flux), dtype="bfloat16")
    assert plain.model.diffusion_model.single_blocks[0].linear1.weight.dtype == torch.bfloat16
    assert error(host.sample(plain), host.sample(flux)) < 0.02
    assert torch.equal(host.sample(host.dequantize(flux)), host.sample(flux))


def patcher_of(module):
    return comfy.model_patcher.ModelPatcher(module, torch.device("cpu"), torch.device("cpu"))


def test_an_unknown_architecture_gets_the_generic_rule():
    model = torch.nn.Module()
    model.diffusion_model = root = torch.nn.Module()
    root.x_embedder = torch.nn.Linear(256, 256)
    layers = {name: torch.nn.Linear(256, 256) for name in ("attn", "gate_proj", "router", "time_mlp", "ip_adapter")}
    root.stages = torch.nn.ModuleList([torch.nn.ModuleDict(layers | {"thin": torch.nn.Linear(256, 128)})])
    quantized, report = host.quantize_with_report(patcher_of(model))
    assert re.search("Preset: .*generic", report)
    assert packed_names(quantized) == {"stages.0.attn", "stages.0.gate_proj"}


def test_a_model_without_linear_layers_is_refused():
    with pytest.raises(QuantError, match="no Linear"):
        host.quantize(patcher_of(torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1))))


def test_another_packs_weights_are_refused_and_left_alone(flux):
    import bitsandbytes as bnb

    block = flux.model.diffusion_model.single_blocks[0]
    block.linear2 = layer = bnb.nn.Linear4bit(1280, 256).to("cpu")
    with pytest.raises(QuantError, match=r"linear2.*another pack"):
        host.quantize(flux)
    assert block.linear2 is layer and not packed_names(flux)


def test_a_model_from_the_checkpoint_loader(folder, flux):
    tensors = load_file(folder / "diffusion_models" / "flux.safetensors")
    tensors = {f"model.diffusion_model.{key}": value for key, value in tensors.items()}
    save_file(tensors, folder / "checkpoints" / "all.safetensors")
    with torch.inference_mode():
        source = host.stock.CheckpointLoaderSimple().load_checkpoint("all.safetensors")[0]
    model = host.quantize(source)
    assert torch.equal(host.sample(model), host.sample(host.quantize(flux)))
    assert torch.equal(host.sample(host.load_stock(host.save(model))), host.sample(model))
