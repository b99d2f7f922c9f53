"""Build each method's layer and its peer: the same format as ComfyUI itself or the format's own library runs it."""

import copy
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import gguf
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core import QUANT_METHODS, QuantError, QuantizeConfig
from quant_core.checkpoints import state
from quant_core.dialects.comfyui import COMFYUI
from quant_core.layers import QuantLinear
from quant_core.layouts.gguf import GGUF
from quant_core.layouts.narrow_int8 import NARROW_INT8
from quant_core.layouts.rotation import fitting_rotation
from quant_core.packed import Packed, shape_of
from quant_core.tensor import unwrap, wrap

INT8 = "comfy_kitchen_int8_w8a8"
RUNGS = {f"comfy_kitchen_int{bits}_w{bits}a8": bits for bits in (3, 4, 5, 6)}
GGUF_TYPES = {"GGUF Q8_0": "Q8_0", "GGUF Q4_0": "Q4_0"}
"""The pack only reads these types, so the gguf package quantizes them."""
Peer = tuple[str, Callable[[Any, Any], nn.Module]]
"""A peer's name, and a function that builds its layer from the float layer and this pack's quantized layer."""


def ours(method: str, layer: nn.Linear) -> Any:
    if method not in GGUF_TYPES:
        return QuantizeConfig(method).quantize_model(nn.Sequential(layer))[0]
    kind, weight = GGUF_TYPES[method], layer.weight
    codes = torch.from_numpy(gguf.quantize(weight.float().cpu().numpy(), gguf.GGMLQuantizationType[kind]))
    packed = Packed(GGUF, shape_of(weight), weight.dtype, codes, {"scale": torch.ones(())}, {"type": kind})
    return QuantLinear(wrap(packed.to(weight.device)), layer.bias)


def runnable(device: torch.device) -> list[str]:
    found = []
    for method in QUANT_METHODS:
        try:
            ours(method, nn.Linear(256, 256, device=device))
        except QuantError:
            continue
        found.append(method)
    return [*found, *GGUF_TYPES]


def _stock(layer: nn.Linear, packed: Any) -> nn.Module:
    """ComfyUI's own layer, loaded from what the pack would save."""
    device, dtype = layer.weight.device, layer.weight.dtype
    config = SimpleNamespace(quant_config={"mixed_ops": True})
    operations = importlib.import_module("comfy.ops").pick_operations(dtype, dtype, device, model_config=config)
    theirs = operations.Linear(layer.in_features, layer.out_features, device=device, dtype=dtype)
    theirs.load_state_dict({"bias": layer.bias, **state.store("weight", packed.weight)[0]}, strict=False)
    return theirs.to(device)


def kitchen_rounded(weight: Tensor, bits: int) -> Tensor:
    """Quantize with comfy-kitchen's own quantizer, which is the one that ComfyUI uses."""
    rotation = fitting_rotation(weight.shape[1], 256)
    return QuantizedTensor.from_float(weight, "AsymW4A8Int8Layout", bits=bits, convrot_groupsize=rotation)


def _kitchen(layer: nn.Linear, packed: Any) -> nn.Module:
    """Build a layer on comfy-kitchen's tensor directly, since the pinned ComfyUI is too old to load this format."""
    theirs = copy.deepcopy(layer)
    weight = kitchen_rounded(layer.weight, unwrap(packed.weight).settings["bits"])
    theirs.weight = nn.Parameter(weight, requires_grad=False)
    return theirs


def _bitsandbytes(layer: nn.Linear, packed: Any) -> nn.Module:
    bnb, kind = importlib.import_module("bitsandbytes"), unwrap(packed.weight).settings.get("quant_type")
    sides = (layer.in_features, layer.out_features)
    if kind:
        theirs = bnb.nn.Linear4bit(*sides, compute_dtype=layer.weight.dtype, quant_type=kind)
    else:
        theirs = bnb.nn.Linear8bitLt(*sides, has_fp16_weights=False, threshold=6.0)
    theirs.load_state_dict(layer.state_dict())
    return theirs.to(layer.weight.device)


def _torchao(layer: nn.Linear, packed: Any) -> nn.Module:
    """torchao's own tensor, read from what the pack would save."""
    support = importlib.import_module("torchao.prototype.safetensors.safetensors_support")
    tensors, metadata = state.flatten({"layer.weight": packed.weight})
    weight = support.unflatten_tensor_state_dict(tensors, metadata)[0]["layer.weight"]
    theirs = copy.deepcopy(layer)
    theirs.weight = nn.Parameter(weight, requires_grad=False)
    return theirs


class _Gguf(nn.Module):
    """A Linear that dequantizes with the gguf package at every call."""

    def __init__(self, layer: nn.Linear, packed: Any) -> None:
        super().__init__()
        weight = unwrap(packed.weight)
        self.blocks, self.kind = weight.codes.cpu().numpy(), gguf.GGMLQuantizationType[weight.settings["type"]]
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, torch.from_numpy(gguf.dequantize(self.blocks, self.kind)).to(x), self.bias)


def peer_of(packed: Any) -> Peer | None:
    layout = unwrap(packed.weight).layout
    if layout == NARROW_INT8:
        return "comfy-kitchen", _kitchen
    if layout in COMFYUI.layouts:
        return "stock ComfyUI", _stock
    peers: dict[str, Peer] = {
        "bitsandbytes": ("bitsandbytes", _bitsandbytes),
        "torchao": ("torchao", _torchao),
        "gguf": ("gguf", _Gguf),
    }
    return peers.get(layout.partition("_")[0])
