"""A patcher's layers, as the planner takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import comfy.ops
import torch
from torch import nn

from quant_core.errors import QuantError
from quant_core.pipeline.survey import survey_layer
from quant_core.planning import TEXT_ENCODER, Layer, Preset, Reason, preset_for

from ..describe import listed_layers
from ..detection import widths_read
from ..runtime.adapters import Patch, merged_shape
from ..runtime.model import component_of, compute_dtype, root_of, source_metadata
from ..runtime.patcher import open_tree
from ..runtime.tree import Tree
from ..text_encoders import encoders_of


@dataclass(frozen=True)
class Survey:
    """A copy of a patcher's tree, and the layers in it that a plan decides on."""

    tree: Tree
    preset: Preset
    layers: list[Layer]
    modules: dict[str, Any]
    keys: dict[str, str]
    """Of each layer's weight, among the patcher's."""


def _layer(name: str, key: str, module: Any, patches: Sequence[Patch], dtype: torch.dtype, **facts: Any) -> Layer:
    weight = getattr(module, "weight", None)
    if weight is None or weight.is_meta:
        return Layer(name, (0, 0), skip_reason=Reason.NO_WEIGHT)
    if isinstance(module, nn.Embedding) and not isinstance(module, comfy.ops.CastWeightBiasOp):
        facts["skip_reason"] = Reason.OWN_FORWARD
    layer = survey_layer(name, weight, module, dtype, **facts)
    if layer.skip_reason is Reason.OTHER_LIBRARY:
        raise QuantError(
            f"{name} is a layer of a kind that Quant Core cannot read, from a newer ComfyUI or another pack's loader. "
            "Update Quant Core, or load the model with Load Prequantized."
        )
    rows, columns = merged_shape(key, weight, patches)
    return replace(layer, shape=(rows, columns))


def survey(patcher: Any) -> Survey:
    tree = open_tree(patcher)
    (root, prefix), metadata = root_of(tree.model), source_metadata(patcher)
    tree.model.quant_core_metadata, modules = metadata, listed_layers(root, component_of(patcher))
    if patcher.is_clip:  # Only what lies in an encoder has a place in a saved file.
        inside = tuple(f"{name}.transformer.".lstrip(".") for name in encoders_of(root))
        modules = {name: module for name, module in modules.items() if name.startswith(inside)}
        preset, read = TEXT_ENCODER, set()
    else:
        classes = type(getattr(patcher.model, "model_config", None)).__mro__
        preset, read = preset_for([cls.__name__ for cls in classes]), widths_read(root.state_dict(), metadata)
    if not modules:
        raise QuantError("The model has no Linear layers, so there is nothing that Quant Core can quantize.")
    keys, dtype = {name: f"{prefix}{name}.weight" for name in modules}, compute_dtype(patcher)
    layers = [
        _layer(name, key, modules[name], patcher.patches.get(key, ()), dtype, width_is_read=f"{name}.weight" in read)
        for name, key in keys.items()
    ]
    return Survey(tree, preset, layers, modules, keys)
