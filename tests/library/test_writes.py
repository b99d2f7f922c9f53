"""No write to a quantized weight is ignored, and no read of one gives anything but its values."""

import copy
import ctypes
import io

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from toy import MAIN_METHODS, METHODS, error, quantized_layer

from quant_core import QuantError, load_prequantized, save_quantized
from quant_core.kernels import choice
from quant_core.layers import QuantEmbedding
from quant_core.tensor import as_parameter, unwrap

SHAPE = (384, 256)
OTHER = torch.randn(SHAPE, generator=torch.Generator().manual_seed(1))


def layer_of(method="bitsandbytes_nf4", dtype=torch.float32):
    return quantized_layer(method, nn.Linear(256, 384, bias=False, dtype=dtype))


def lora(weight, share=0.02, rank=8):
    change = torch.randn(len(weight), rank) @ torch.randn(rank, weight.shape[1])
    return (change * share * weight.dequantize().float().norm() / change.norm()).to(weight.dtype)


def assign(layer):
    layer.weight.data = OTHER.clone()


def add_through_data(layer):
    layer.weight.data += OTHER


def set_rows(layer):
    layer.weight.data[:5] = 1.0


def through_two_aliases(layer):
    first, second = layer.weight.data, layer.weight.detach()
    first.mul_(2)
    second.add_(1)


WRITES = {
    "assign": assign,
    "+=": add_through_data,
    "rows": set_rows,
    "aliases": through_two_aliases,
    "mul_": lambda layer: layer.weight.mul_(2),
    "add_": lambda layer: layer.weight.data.add_(OTHER, alpha=0.5),
    "chained": lambda layer: layer.weight.data.mul_(2).add_(1),
    "copy_": lambda layer: layer.weight.copy_(OTHER),
    "state_dict": lambda layer: layer.state_dict()["weight"].copy_(OTHER),
    "init": lambda layer: nn.init.zeros_(layer.weight),
    "addmm_": lambda layer: layer.weight.addmm_(OTHER[:, :4], OTHER[:4]),
    "out": lambda layer: torch.mul(OTHER, 3, out=layer.weight),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 3),
    "mask": lambda layer: layer.weight.masked_fill_(OTHER > 0, 0),
}
THROUGH_VIEWS = {
    "row": lambda weight: weight[0].zero_(),
    "flat": lambda weight: weight.view(-1).mul_(2),
    "reshape": lambda weight: weight.data.reshape(2, -1)[1].add_(1),
    "t": lambda weight: weight.t().mul_(2),
    "t twice": lambda weight: weight.t().t().data.mul_(2),
    "T": lambda weight: weight.T.mul_(2),
    "chunk": lambda weight: weight.chunk(3)[1].copy_(OTHER[:128]),
    "numpy": lambda weight: weight.numpy().fill(0),
    "t_": lambda weight: weight.t_(),
    "resize_": lambda weight: weight.resize_(5, 5),
}
MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


@MODES
@pytest.mark.parametrize("write", WRITES)
def test_a_write_does_what_it_does_to_a_float_layer(write, mode):
    layer, plain, x = layer_of(), nn.Linear(256, 384, bias=False), torch.randn(3, 256)
    plain.weight.data = layer.weight.dequantize()
    sharing, before = as_parameter(layer.weight), layer.weight.dequantize()
    with mode():
        WRITES[write](layer), WRITES[write](plain)
        assert torch.equal(layer.weight.dequantize(), plain.weight)
        assert torch.allclose(layer(x), plain(x), atol=1e-4)
    assert torch.equal(sharing.dequantize(), before)


@MODES
@pytest.mark.parametrize("write", THROUGH_VIEWS)
def test_a_write_through_a_view_raises(write, mode):
    weight = layer_of().weight
    before = weight.dequantize()
    with mode(), pytest.raises(ValueError, match=r"cannot|read-only"):
        THROUGH_VIEWS[write](weight)
    assert torch.equal(weight.dequantize(), before)


@MODES
def test_a_write_to_a_copy_leaves_the_weight(mode):
    weight = layer_of().weight
    before = weight.dequantize()
    with mode():
        for twin in (weight.clone(), weight.to("cpu", torch.float16), weight[:5].clone(), weight[:5].to(torch.float16)):
            assert not twin.zero_().any()
    assert torch.equal(weight.dequantize(), before)


def test_a_write_to_an_offloaded_weight_raises():
    with pytest.raises(QuantError, match="offloaded"):
        layer_of().to("meta").weight.mul_(2)


def test_a_copy_of_another_packed_weight_keeps_its_codes():
    layer, other = layer_of(), layer_of("w4a8")
    layer.weight.data.copy_(other.weight)
    assert torch.equal(unwrap(layer.weight).codes, unwrap(other.weight).codes)
    assert torch.equal(layer(OTHER), other(OTHER))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.quick(MAIN_METHODS)
def test_a_merged_lora_keeps_its_effect_and_the_codes(method, dtype, tmp_path):
    layer, x = layer_of(method, dtype), torch.randn(40, 256, dtype=dtype)
    original, first, second = copy.deepcopy(layer), lora(layer.weight), lora(layer.weight, rank=60)
    layer.weight.data += first
    assert layer.weight.nbytes == original.weight.nbytes + 8 * sum(SHAPE) * dtype.itemsize
    layer.weight.data.add_(second, alpha=2)
    effect = layer(x.float()) - original(x.float())
    assert error(effect, x.float() @ (first.float() + 2 * second.float()).T) < (
        1e-3 if dtype == torch.float32 else 0.02
    )
    assert not choice.SET_ASIDE
    path = save_quantized(nn.Sequential(layer), tmp_path / "m.safetensors")
    assert torch.equal(load_prequantized(nn.Sequential(nn.Linear(256, 384, False, dtype=dtype)), path)(x), layer(x))

    restored = copy.deepcopy(original)
    restored.weight.data += first
    restored.weight.data -= first
    assert restored.weight.nbytes == original.weight.nbytes and torch.equal(restored(x), original(x))


def test_a_weight_that_became_float_is_saved_so(tmp_path):
    layer = layer_of()
    layer.weight.data += OTHER
    path = save_quantized(nn.Sequential(layer), tmp_path / "m.safetensors")
    assert torch.equal(load_prequantized(nn.Sequential(nn.Linear(256, 384, False)), path)(OTHER), layer(OTHER))


@pytest.mark.parametrize("kind", ["the library's", "ComfyUI's"])
@pytest.mark.parametrize("method", ["int8", "bitsandbytes_nf4"])
def test_safetensors_gets_the_values_or_an_error(method, kind, tmp_path):
    weight, path = layer_of(method).weight, tmp_path / "w.safetensors"
    weight = weight if kind == "the library's" else as_parameter(weight)
    for form in (weight, weight.data, weight.detach().clone(), weight.half().contiguous(), weight.t()):
        with pytest.raises(QuantError, match="save_quantized"):
            save_file({"weight": form}, path)
    assert not path.exists()
    save_file({"flat": weight.flatten(), "rows": weight[:7]}, path)
    assert torch.equal(load_file(path)["flat"], weight.dequantize().flatten())
    assert torch.equal(load_file(path)["rows"], weight.dequantize()[:7])


def test_other_readers_get_the_values_or_an_error():
    weight, file = layer_of().weight, io.BytesIO()
    values = weight.dequantize()
    assert np.array_equal(np.asarray(weight), values.numpy()) and weight.tolist() == values.tolist()
    torch.save({"whole": weight, "row": weight[3]}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded["whole"].dequantize(), values) and torch.equal(loaded["row"], values[3])
    assert torch.equal(weight.share_memory_().dequantize(), values) and unwrap(weight).codes.is_shared()
    with pytest.raises(QuantError):
        torch.from_dlpack(weight)
    with pytest.raises((ctypes.ArgumentError, TypeError)):
        ctypes.string_at(weight.data_ptr(), weight.nbytes)


def test_a_layer_made_in_inference_mode_moves_outside_it():
    with torch.inference_mode():
        layer = quantized_layer("int8", nn.Linear(256, 384))
        expected = layer(OTHER)
    assert error(layer.to(torch.bfloat16)(OTHER.bfloat16().requires_grad_()), expected) < 0.02


def test_a_tied_packed_weight_stays_one_weight():
    head = layer_of("int8")
    model = nn.Sequential(QuantEmbedding(head.weight), head)
    model[0].weight = head.weight
    for twin in (copy.deepcopy(model), model.to(torch.bfloat16)):
        assert len(list(twin.parameters())) == 1 and isinstance(twin[0].weight, nn.Parameter)
    assert head.weight.dtype == torch.bfloat16
