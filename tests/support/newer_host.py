"""An IMITATION of what ComfyUI 0.45 adds, laid over the real, older host. It was written from reading.

A host that has one of these things keeps its own.
"""

import contextlib
import dataclasses
import json

import host  # noqa: F401  (puts ComfyUI on the path)

# isort: split
import comfy.ops
import comfy.sd
import torch
from comfy.text_encoders import llama
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class


class CombinedLinear:
    """Layers that DynamicVRAM loads together. It is no Module, and each member points back at it."""

    def __init__(self, linears):
        self.linears, self._v, self._v_weight = linears, None, None
        for linear in linears:
            linear._combined_linear = self


class MixedPrecisionOp(comfy.ops.CastWeightBiasOp):
    """Marks the layers that `use_quantized_matmul` asks."""


class ComfyAttention(torch.nn.Module):
    """Holds a block's choice of attention, which is saved as a tensor of JSON."""

    def __init__(self, config=None):
        super().__init__()
        self.config = config

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        if self.config:
            destination[f"{prefix}config"] = torch.tensor(list(json.dumps(self.config).encode()), dtype=torch.uint8)


@contextlib.contextmanager
def use_quantized_matmul(model, device):
    marked = [module for module in model.modules() if isinstance(module, MixedPrecisionOp)]
    before = {module: module._full_precision_mm for module in marked if module.can_use_quantized_matmul({"nvfp4"})}
    try:
        for module in before:
            module._full_precision_mm = False
        yield
    finally:
        for module, value in before.items():
            module._full_precision_mm = value


def host_rows(table, input, out_dtype=None):
    """Rows of a table that is not on the device, read as its format's name says."""
    rows, weight = input.reshape(-1), table.weight
    if getattr(table, "quant_format", None) == "int8_tensorwise":
        params = dataclasses.replace(weight._params, scale=weight._params.scale[rows])
        values = get_layout_class(table.layout_type).dequantize_embedding(
            weight._qdata[rows], params, torch.arange(len(rows))
        )
    else:
        values = weight[rows]
    return values.view(*input.shape, -1).to(out_dtype)


def linear_input_act(linear, x, input_act):
    """Multiplies by any quantized weight itself, unless the layer asks to be called."""
    x = comfy.ops.INPUT_ACT_EAGER[input_act](x)
    if getattr(linear, "comfy_force_forward", False) or not isinstance(linear.weight, QuantizedTensor):
        return linear(x)
    return torch.nn.functional.linear(x, linear.weight, None if linear.bias is None else linear.bias.to(x.dtype))


def load_in_groups(patcher):
    """Takes each layer off the list of those to load, with the rest of its group. Gives the number of groups."""
    waiting, groups = {entry[-2]: entry for entry in patcher._load_list(for_dynamic=True)}, 0
    for module in patcher.model.modules():
        if module in waiting and (group := getattr(module, "_combined_linear", None)):
            groups += 1
            for member in group.linears:
                del waiting[member]
    return groups


def _grouping(patch, cls, attribute, members):
    original = cls.__init__

    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)
        setattr(self, attribute, CombinedLinear(tuple(getattr(self, name) for name in members)))

    patch.setattr(cls, "__init__", init)


def imitate(patch):
    """`patch` is pytest's monkeypatch."""
    if not hasattr(comfy.ops, "CombinedLinear"):
        patch.setattr(comfy.ops, "CombinedLinear", CombinedLinear, raising=False)
        patch.setattr(comfy.ops, "linear_input_act", linear_input_act)
        _grouping(patch, llama.MLP, "combined_gate_up", ("gate_proj", "up_proj"))
        _grouping(patch, llama.Attention, "combined_qkv", ("q_proj", "k_proj", "v_proj"))
    if not hasattr(comfy.ops.disable_weight_init.Embedding, "host_rows"):
        patch.setattr(comfy.ops.disable_weight_init.Embedding, "host_rows", host_rows, raising=False)
    if not hasattr(comfy.ops, "use_quantized_matmul"):
        generate = comfy.sd.CLIP.generate

        def generating(clip, *args, **kwargs):
            with use_quantized_matmul(clip.cond_stage_model, clip.patcher.load_device):
                return generate(clip, *args, **kwargs)

        patch.setattr(comfy.ops, "MixedPrecisionOp", MixedPrecisionOp, raising=False)
        patch.setattr(comfy.ops, "use_quantized_matmul", use_quantized_matmul, raising=False)
        patch.setattr(comfy.sd.CLIP, "generate", generating)
