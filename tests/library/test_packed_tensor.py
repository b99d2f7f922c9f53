"""A packed weight in the hands of code that knows nothing of it."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from toy import error
from transformers import LlamaConfig, LlamaForCausalLM

import quant_core
from quant_core import QuantError, QuantizeConfig
from quant_core.layers import fitted

F = torch.nn.functional


def packed(method, rows=384):
    model = nn.Sequential(nn.Linear(256, rows))
    QuantizeConfig(method=method).quantize_model(model)
    return model[0].weight


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", "fouroversix_nvfp4", "bitsandbytes_nf4"])
def test_torchs_products_and_look_ups_do_not_decode_the_weight(method, mode, monkeypatch):
    weight, x, bias, rows = packed(method), torch.randn(2, 3, 256), torch.randn(384), torch.tensor([[5, 383], [0, 130]])
    uses = [
        lambda w: F.linear(x, w),
        lambda w: F.linear(x[0, :1], w, bias),
        lambda w: torch.mm(x[0], w.t()),
        lambda w: x @ w.t(),
        lambda w: torch.addmm(bias, x[0], w.t()),
        lambda w: F.embedding(rows, w),
        lambda w: w[rows - 384],
        lambda w: w.index_select(0, rows[0]),
    ]
    others = [lambda w: w.t() + 1, lambda w: bias[None] @ w, lambda w: w[:, rows[1]], lambda w: w.t().t() * 2]
    with mode():
        values = weight.dequantize()
        assert all(error(use(weight), use(values)) < 1e-6 for use in others)
        monkeypatch.setattr(quant_core.tensor, "decode", lambda *args: pytest.fail("the whole weight was decoded"))
        assert all(error(use(weight), use(values)) < 5e-4 for use in uses)


def test_a_gradient_passes_a_tied_head():
    weight, x = packed("comfy_kitchen_int8_w8a8"), torch.randn(3, 256, requires_grad=True)
    F.linear(x, weight).sum().backward()
    assert error(x.grad, weight.dequantize().sum(0).expand(3, -1)) < 1e-5


@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", "bitsandbytes_nf4"])
def test_other_writers_are_refused_and_leave_no_weights(method, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))
    QuantizeConfig(method=method).quantize_model(model)
    state = model.state_dict()
    copies = {key: value.detach().to("cpu", copy=True).contiguous().clone() for key, value in state.items()}
    for tensors in (state, copies):
        with pytest.raises(QuantError, match="save_quantized"):
            save_file(tensors, tmp_path / "m.safetensors")
    with pytest.raises(QuantError, match="save_quantized"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("stored", "shape", "fits"),
    [
        ((12, 2, 5, 5), (4, 3, 2, 5, 5), True),
        ((4, 150), (4, 3, 2, 5, 5), True),
        ((6, 8), (1, 6, 8), True),
        ((6, 4), (6, 1, 4), True),
        ((1,), (), True),
        ((8, 6), (1, 6, 8), False),
        ((8, 6), (6, 8), False),
        ((6, 4, 5, 5), (4, 3, 2, 5, 5), False),
        ((6, 4), (6, 2, 4), False),
    ],
)
def test_only_a_folded_or_trimmed_shape_is_restored(stored, shape, fits):
    value = torch.randn(stored)
    if fits:
        assert torch.equal(fitted(value, shape, "w"), value.view(shape))
    else:
        with pytest.raises(QuantError, match=r"w .*shape"):
            fitted(value, shape, "w")
