"""The offloading of diffusers and accelerate. The codes must really leave the card and come back."""

import copy
import functools

import accelerate
import host
import pretrained
import pytest
import torch
from pretrained import output, packed, saved
from toy import error

from quant_core import QuantizeConfig, QuantLinear
from quant_core.integrations.diffusers import QuantCoreConfig
from quant_core.tensor import is_packed, unwrap

CARD = torch.device("cuda", 0)


def places(layer):
    weight = layer.weight
    return {tensor.device.type for tensor in (weight, *weight.state_dict().values())}


class Watch:
    """Notes where the codes and scales of a model's quantized layers are while they multiply."""

    def __init__(self, monkeypatch):
        self.in_use, loaded_weight = set(), QuantLinear.loaded_weight

        def noting(layer):
            self.in_use |= places(layer)
            return loaded_weight(layer)

        monkeypatch.setattr(QuantLinear, "loaded_weight", noting)

    def at_rest(self, model):
        return {place for layer in model.modules() if isinstance(layer, QuantLinear) for place in places(layer)}


@pytest.fixture
def watch(monkeypatch):
    return Watch(monkeypatch)


def quantized(model):
    return QuantizeConfig("w4a8", target_modules=["to_q", "proj_mlp", "to_out.0"]).quantize_model(model)


@pytest.mark.parametrize(
    ("call", "at_rest"), [("enable_model_cpu_offload", "cpu"), ("enable_sequential_cpu_offload", "meta")]
)
def test_a_pipeline_offloads_the_codes(call, at_rest, watch):
    pipeline = pretrained.flux_pipeline()
    quantized(pipeline.transformer)
    QuantizeConfig("int8").quantize_model(pipeline.text_encoder_2)
    expected = pretrained.picture(copy.deepcopy(pipeline).to(CARD), CARD)
    getattr(pipeline, call)(device=CARD)
    for _ in range(2):
        assert torch.equal(pretrained.picture(pipeline, CARD), expected)
        assert watch.at_rest(pipeline.transformer) == watch.at_rest(pipeline.text_encoder_2) == {at_rest}
    assert watch.in_use == {"cuda"}


@pytest.mark.parametrize("use_stream", [False, True])
@pytest.mark.parametrize(
    "settings", [{"num_blocks_per_group": 1}, {"offload_type": "leaf_level"}], ids=["block", "leaf"]
)
@pytest.mark.quick("block-False|leaf-True")
def test_group_offload_moves_the_codes(settings, use_stream, watch, monkeypatch):
    model = quantized(pretrained.flux())
    expected = output(copy.deepcopy(model).to(CARD), CARD)
    if not isinstance(torch.cuda.current_stream(), torch.Stream):  # `record_stream` does not take the pretend one.
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: torch.Stream("cpu"))
    model.enable_group_offload(CARD, use_stream=use_stream, record_stream=use_stream, **settings)
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        with mode():
            assert torch.equal(output(model, CARD), expected)
        assert watch.at_rest(model) == {"cpu"}
    assert watch.in_use == {"cuda"} and {weight.layout for weight in packed(model).values()} == {"narrow_int8"}


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("name", ["llama", "flux"])
@pytest.mark.quick("llama-False|flux-True")
def test_a_device_map_over_the_card_the_cpu_and_the_disk(name, is_saved, watch, tmp_path):
    source = getattr(pretrained, name)(layers=3)
    load, folder, config = type(source).from_pretrained, saved(source, tmp_path / "float"), QuantCoreConfig("int8")
    if name == "llama":  # On a card, transformers would fetch kernels from the hub.
        load = functools.partial(load, use_kernels=False)
    whole = load(folder, quantization_config=config, device_map={"": 0})
    assert watch.at_rest(whole) == {"cuda"}
    blocks = "model.layers" if name == "llama" else "transformer_blocks"
    device_map = pretrained.device_map(source, {f"{blocks}.1": "cpu", f"{blocks}.2": "disk"}, rest=0)
    options = {"device_map": device_map, "offload_folder": tmp_path / "offload"}
    if is_saved:
        model = load(saved(whole, tmp_path / "saved"), **options)
    else:
        model = load(folder, quantization_config=config, **options)
    assert torch.equal(output(model, CARD), output(whole, CARD)) and watch.in_use == {"cuda"}
    assert [watch.at_rest(block) for block in model.get_submodule(blocks)] == [{"cuda"}, {"meta"}, {"meta"}]


def test_a_merged_lora_is_offloaded_with_its_weight(watch):
    model = quantized(pretrained.flux())
    without = output(model)
    model.add_adapter(pretrained.lora_config("to_q", "proj_mlp"))
    model.fuse_lora()
    model.unload_lora()
    expected = output(copy.deepcopy(model).to(CARD), CARD)
    accelerate.cpu_offload(model, CARD)
    assert torch.equal(output(model, CARD), expected) and error(expected, without) > 1e-4
    assert watch.at_rest(model) == {"meta"}


def test_comfyui_still_pins_the_codes_of_its_own_layers(flux, monkeypatch):
    monkeypatch.setattr(host.management, "MAX_PINNED_MEMORY", 1 << 30)
    weight = next(filter(is_packed, host.quantize(flux).model.parameters()))
    assert host.management.pin_memory(weight)
    codes = unwrap(weight).codes
    assert host.management.PINNED_MEMORY[codes.data_ptr()] == codes.nbytes
    assert host.management.unpin_memory(weight)
