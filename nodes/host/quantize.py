"""Quantize and dequantize a patcher, one layer at a time, into a new one."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.adoption import adopt
from quant_core.backends import PackedBackend, QuantBackend
from quant_core.backends.packed import COMPUTE_DTYPES, NOT_CALIBRATED
from quant_core.calibration import Calibration, LayerRecord
from quant_core.calibration.record import is_fp8, sample_rows, summarize
from quant_core.devices import CPU, on_device_or_cpu
from quant_core.errors import QuantError
from quant_core.layers import has_stock_forward
from quant_core.measure import check_finite, packing_error, relative_error
from quant_core.planning import TEXT_ENCODER, Layer, Preset, Rule, make_plan, preset_for
from quant_core.planning.presets import harm_warnings, preset_line
from quant_core.report import Report
from quant_core.tensor import as_parameter, is_packed, to_float, unwrap, wrap

from .adapters import Patch, merged, merged_dtype, merged_shape
from .budget import check_budget
from .describe import candidates, describe
from .detection import root_of, source_metadata, widths_read
from .layers import PackedLinear, float_layer, packed_layer
from .patcher import compute_dtype, derive, open_tree
from .progress import progress
from .text_encoders import encoders_of
from .tree import Tree
from .waiting import leave_the_file, weight_of

_WORKING_BYTES_PER_WEIGHT = 24
"""The float32 weight, its decoded twin, and the solvers' temporaries."""


def preset_of(patcher: Any) -> Preset:
    if patcher.is_clip:
        return TEXT_ENCODER
    return preset_for([cls.__name__ for cls in type(getattr(patcher.model, "model_config", None)).__mro__])


def _inspect(name: str, key: str, module: Any, patches: Sequence[Patch], width_is_read: bool) -> Layer:
    weight, is_table = getattr(module, "weight", None), isinstance(module, nn.Embedding)
    if weight is None or weight.is_meta:
        return Layer(name, (0, 0), obstacle="the checkpoint has no weight for it")
    quantized = isinstance(weight, QuantizedTensor)
    if weight.ndim != 2 or not weight.is_floating_point() or not (is_table or _is_stock(module, quantized)):
        raise QuantError(
            f"{name} is a layer of another pack's loader, which Quant Core cannot read. "
            "Load the model with a stock loader, or with Load Prequantized."
        )
    obstacle = ""
    if not (isinstance(module, comfy.ops.CastWeightBiasOp) if is_table else has_stock_forward(module)):
        obstacle = "the model gives it a forward of its own"
    rows, columns = merged_shape(key, weight, patches)
    return Layer(name, (rows, columns), is_table, is_fp8(weight), quantized, obstacle, width_is_read)


def _is_stock(module: Any, quantized: bool) -> bool:
    """Other packs keep their scales in further tensors of the layer."""
    others = module.state_dict().keys() - {"weight", "bias"}
    return quantized or not others or module.weight.dtype.itemsize > 1


def _make_room(patcher: Any, device: torch.device) -> None:
    """Call this before the tree is copied: the copy would hold on to whatever ComfyUI then moves off the device."""
    if device.type != "cpu":
        largest = max((weight.numel() for weight in patcher.model.parameters()), default=0)
        comfy.model_management.free_memory(largest * _WORKING_BYTES_PER_WEIGHT, device)


def _pack(backend: QuantBackend, values: Tensor, dtype: torch.dtype, record: LayerRecord | None) -> tuple[Tensor, str]:
    """The weight and, given a record of the layer, a note on how that was used."""
    if isinstance(backend, PackedBackend):
        if record is None:
            return wrap(backend.config.pack(values, dtype)), ""
        packed, note = backend.config.pack_calibrated(values, dtype, record.inputs)
        return wrap(packed), note
    layer = nn.Linear(values.shape[1], values.shape[0], bias=False, device="meta")
    layer.weight = as_parameter(values.to(dtype, copy=True))
    return adopt(backend.create_quantized_linear(layer, None, None).weight), NOT_CALIBRATED if record else ""


def _quantize_weight(
    key: str,
    weight: Tensor,
    patches: Sequence[Patch],
    backend: QuantBackend,
    dtype: torch.dtype,
    record: LayerRecord | None,
    target: torch.device,
    device: torch.device,
) -> tuple[Tensor, float, str]:
    if patches or isinstance(weight, QuantizedTensor) or weight.dtype not in COMPUTE_DTYPES:
        values = merged(key, weight, patches, device)
    else:
        values = weight.detach().to(device)
    check_finite(key.removeprefix("diffusion_model.").removesuffix(".weight"), values)
    packed, note = _pack(backend, values, weight.dtype if weight.dtype in COMPUTE_DTYPES else dtype, record)
    if is_packed(packed):
        return as_parameter(packed, target), packing_error(values, unwrap(packed)), note
    return as_parameter(packed, target), relative_error(values, to_float(packed, torch.float32)), note


def _merge_into_float(tree: Tree, key: str, patches: Sequence[Patch], dtype: torch.dtype, device: torch.device) -> bool:
    """False if the tensor is quantized, and so has to keep its patches."""
    path, _, name = key.rpartition(".")
    module: Any = tree.model.get_submodule(path)
    tensor = getattr(module, name)
    if isinstance(tensor, QuantizedTensor):
        return False
    dtype = merged_dtype(tensor, dtype)
    values, _ = on_device_or_cpu(lambda on: merged(key, tensor, patches, on).to(tensor.device, dtype), device)
    setattr(module, name, as_parameter(values) if name in module._parameters else values)
    if values.dtype != tensor.dtype or getattr(module, f"{name}_comfy_model_dtype", dtype).itemsize == 1:
        setattr(module, f"{name}_comfy_model_dtype", dtype)
    if name == "weight" and hasattr(module, "in_features"):
        module.out_features, module.in_features = values.shape
    return True


@dataclass(frozen=True)
class Survey:
    """A copy of a patcher's tree, and the layers in it that a plan decides on."""

    tree: Tree
    layers: list[Layer]
    modules: dict[str, Any]
    keys: dict[str, str]
    """Of each layer's weight, among the patcher's."""


def survey(patcher: Any) -> Survey:
    tree = open_tree(patcher)
    root, prefix = root_of(tree.model)
    modules = candidates(root, with_tables=patcher.is_clip)
    if patcher.is_clip:  # Only what lies in an encoder has a place in a saved file.
        inside = tuple(f"{name}.transformer.".lstrip(".") for name in encoders_of(root))
        modules = {name: module for name, module in modules.items() if name.startswith(inside)}
    if not modules:
        raise QuantError("The model has no Linear layers, so there is nothing that Quant Core can quantize.")
    metadata = tree.model.quant_core_metadata = source_metadata(patcher)
    read = set() if patcher.is_clip else widths_read(root.state_dict(), metadata)
    patches = patcher.patches
    keys = {name: f"{prefix}{name}.weight" for name in modules}
    layers = [
        _inspect(name, key, modules[name], patches.get(key, ()), f"{name}.weight" in read) for name, key in keys.items()
    ]
    return Survey(tree, layers, modules, keys)


def _records(calibration: Calibration, layers: Sequence[Layer], modules: dict[str, Any]) -> dict[str, LayerRecord]:
    shapes = {layer.name: layer.shape for layer in layers if not layer.is_table}
    return calibration.match_shapes(shapes, lambda name: sample_rows(weight_of(modules[name]), shapes[name]))


def quantize(
    patcher: Any,
    main: Rule,
    rules: Sequence[Rule],
    protect: bool,
    on_cpu: bool,
    calibration: Calibration | None = None,
) -> tuple[Any, Report]:
    device, dtype = CPU if on_cpu else patcher.load_device, compute_dtype(patcher)
    _make_room(patcher, device)
    found, patches = survey(patcher), dict(patcher.patches)
    tree, layers, modules, keys = found.tree, found.layers, found.modules, found.keys
    preset = preset_of(patcher)
    plan = make_plan(layers, main, rules, preset if protect else None, patcher.load_device)

    work = [decision for decision in plan.decisions if decision.backend]
    records = {} if calibration is None else _records(calibration, [decision.layer for decision in work], modules)
    check_budget(patcher, tree, {keys[decision.layer.name]: decision for decision in work}, rules)
    leave_the_file(tree.model, [modules[decision.layer.name] for decision in work])
    uses = []
    outcomes: dict[str, dict[str, Any]] = {d.layer.name: {"note": d.reason} for d in plan.decisions}
    float_keys = sorted(patches.keys() - {keys[decision.layer.name] for decision in work})
    with progress(len(work) + len(float_keys)) as advance:
        for key in float_keys:
            if _merge_into_float(tree, key, patches[key], dtype, device):
                del patches[key]
            advance()
        for decision in work:
            name, module = decision.layer.name, modules[decision.layer.name]
            assert decision.backend is not None
            arguments = (keys[name], weight_of(module), patches.pop(keys[name], ()), decision.backend, dtype)
            job = functools.partial(_quantize_weight, *arguments, records.get(name), patcher.offload_device)
            (weight, error, use), note = on_device_or_cpu(job, device)
            tree.replace(module, packed_layer(module, weight))
            outcomes[name] = {"method": decision.method, "error": error, "note": "; ".join(filter(None, (use, note)))}
            uses.append(use)
            advance()

    result = derive(patcher, tree, patches)
    report = describe(result, outcomes)
    report.size_before = patcher.size or comfy.model_management.module_size(patcher.model)
    report.facts.insert(0, preset_line(preset, protect))
    if any(uses):
        report.facts.insert(1, summarize(filter(None, uses)))
    if merged_count := len(patcher.patches) - len(patches):
        report.facts.append(f"Patches on {merged_count} tensors were merged in float before rounding.")
    report.warnings += plan.warnings + harm_warnings(preset, (decision.method for decision in work))
    return result, report


def _decode(weight: Tensor, dtype: torch.dtype, target: torch.device, device: torch.device) -> Tensor:
    return to_float(weight, dtype, device).to(target)


def dequantize(patcher: Any, dtype: torch.dtype | None) -> Any:
    """Patches pass on unchanged. A dtype of None means the one that the model computes in."""
    if not any(isinstance(weight, QuantizedTensor) for weight in patcher.model.parameters()):
        return patcher.clone()
    _make_room(patcher, patcher.load_device)
    tree = open_tree(patcher)
    tree.model.quant_core_metadata = source_metadata(patcher)
    layers = [module for module in tree.model.modules() if isinstance(module, PackedLinear)]
    with progress(len(layers)) as advance:
        for layer in layers:
            job = functools.partial(_decode, layer.weight, dtype or compute_dtype(patcher), patcher.offload_device)
            weight, note = on_device_or_cpu(job, patcher.load_device)
            if note:
                logging.warning("Quant Core: a layer was %s.", note)
            tree.replace(layer, float_layer(layer, weight))
            advance()
    return derive(patcher, tree, patcher.patches)
