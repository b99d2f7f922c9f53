"""Surveys a patcher: its layers as the planner sees them, their weights and patches, and their cache keys."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.calibration import Calibration
from quant_core.calibration.record import blank_record
from quant_core.errors import QuantError
from quant_core.pipeline.survey import survey_layer
from quant_core.planning import Layer, Plan, Reason
from quant_core.planning.model import Model
from quant_core.store.digests import changed_while_read, file_digest
from quant_core.tensor import true_bytes

from ..describe import listed_layers, misread_by_load_clip
from ..detection import widths_read
from ..files.lazy_weights import weight_of
from ..runtime.adapters import Patch, merged, merged_dtype, merged_shape, trailing_adapters
from ..runtime.model_facts import component_of, compute_dtype, family_of, root_of
from ..runtime.origin import Origin, origin_of
from ..runtime.patcher import open_tree
from ..runtime.tree import ModuleTree
from ..text_encoders import encoders_of
from .keys import key_of


@dataclass(frozen=True)
class PatcherSurvey:
    """A copy of a patcher's module tree, and the layers in it that a plan decides on."""

    patcher: Any
    origin: Origin
    tree: ModuleTree
    model: Model
    modules: Mapping[str, Any]
    keys: Mapping[str, str]
    """The key of each layer's weight among the patcher's."""
    adapters: Mapping[str, list[Patch]]
    """By key, the patches that stay separate from the quantized weight. They are the last in that weight's list."""

    @property
    def name(self) -> str:
        """The model's name, for an entry of the store."""
        return self.origin.paths[0].name.rsplit(".", 1)[0] if self.origin.paths else family_of(self.patcher).name

    def rounded_in(self, name: str) -> list[Patch]:
        """The patches that are merged into the layer's weight before it is quantized."""
        patches = self.patcher.patches.get(self.keys[name], [])
        return patches[: len(patches) - len(self.adapters.get(self.keys[name], ()))]

    def unpatched(self, layer: Layer, device: torch.device | None = None) -> Tensor:
        return weight_of(self.modules[layer.name])

    def patched(self, layer: Layer, device: torch.device | None) -> Tensor:
        weight, patches = self.unpatched(layer), self.rounded_in(layer.name)
        return merged(self.keys[layer.name], weight, patches, device) if patches else weight

    def key_for(self, plan: Plan) -> str | None:
        """Return a digest of the weights that the plan quantizes, and of the patches that are merged into them."""
        names = [decision.layer.name for decision in plan.work]
        if files := self.origin.lazy_files:
            digests = list(map(file_digest, files.paths))
            files.check()
            return key_of(digests, [module.weight.dtype for module in self.modules.values()])
        return key_of([[self.modules[name].weight, self.rounded_in(name)] for name in names])

    def weights_key(self) -> str | None:
        """A digest of all weights, without any patch."""
        tensors = root_of(self.tree.model)[0].state_dict()
        # Many files lack CLIP's text_projection, and ComfyUI then leaves that tensor uninitialized.
        return key_of({key: tensor for key, tensor in tensors.items() if "text_projection" not in key})

    def blank_calibration(self) -> Calibration:
        """The layers with their sample rows, for a recorder to add statistics to."""
        model = self.model
        records = {x.name: blank_record(x, self.modules[x.name].weight, model.sizes[x.name]) for x in model.layers}
        if self.patcher.is_clip:
            for name in misread_by_load_clip(self.tree.model, model.layers, self.origin.metadata):
                records[name] = replace(records[name], needs_own_loader=True)
        size = model.size + sum(record.size - model.sizes[name] for name, record in records.items())
        return Calibration(records, size, family_of(self.patcher).name)


def _tensor_sizes(patcher: Any, tree: ModuleTree) -> dict[str, int]:
    """The bytes of each tensor if it is not quantized."""
    sizes, dtype = {}, compute_dtype(patcher)
    for key, tensor in tree.model.state_dict().items():
        sizes[key] = true_bytes(tensor)
        if key in patcher.patches and not isinstance(tensor, QuantizedTensor):  # Merging may widen it.
            shape = merged_shape(key, tensor, patcher.patches[key])
            sizes[key] = math.prod(shape) * merged_dtype(tensor, dtype).itemsize
    return sizes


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


def survey(patcher: Any, keep_adapters: bool = False) -> PatcherSurvey:
    """Survey the patcher. With `keep_adapters`, LoRAs that can run beside a quantized layer are not merged."""
    tree, origin = open_tree(patcher), origin_of(patcher)
    root, prefix = root_of(tree.model)
    modules = listed_layers(root, component_of(patcher))
    if patcher.is_clip:  # Only the layers inside an encoder can be saved.
        inside = tuple(f"{name}.transformer.".lstrip(".") for name in encoders_of(root))
        modules, width_keys = {name: module for name, module in modules.items() if name.startswith(inside)}, set()
    else:
        width_keys = widths_read(root.state_dict(), origin.metadata)
    if not modules:
        raise QuantError("The model has no Linear layers, so there is nothing that Quant Core can quantize.")
    keys, dtype = {name: f"{prefix}{name}.weight" for name in modules}, compute_dtype(patcher)
    layers = [
        _layer(
            name, key, modules[name], patcher.patches.get(key, ()), dtype, width_is_read=f"{name}.weight" in width_keys
        )
        for name, key in keys.items()
    ]
    sizes, adapters = _tensor_sizes(patcher, tree), {}
    for layer in layers:
        key, weight = keys[layer.name], getattr(modules[layer.name], "weight", None)
        if keep_adapters and key in patcher.patches and weight is not None and weight.shape == layer.shape:
            adapters[key] = trailing_adapters(weight, patcher.patches[key], layer.is_table)
    model = Model(
        layers, {name: sizes.get(key, 0) for name, key in keys.items()}, sum(sizes.values()), family_of(patcher)
    )
    return PatcherSurvey(patcher, origin, tree, model, modules, keys, adapters)


def require_unchanged(patcher: Any, weights_key: str | None) -> None:
    if survey(patcher).weights_key() != weights_key:
        raise changed_while_read("The model's file")
