"""Quantizes a checkpoint into a file, one layer at a time."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..backends import PackedBackend
from ..calibration import Calibration
from ..calibration.renaming import under_file_names
from ..checkpoints import files
from ..checkpoints.metadata import carried_over
from ..comfy_format.diffusers_names import naming_of
from ..comfy_format.prefixes import KEY_PREFIXES, behind
from ..errors import QuantError, some
from ..pipeline.loop import InputsOf, Outcome, run
from ..pipeline.measure import damage_warnings, is_damaged
from ..pipeline.report import Report, method_of
from ..planning import Plan, Reason
from ..sources.llama_cpp import ARCHITECTURE
from ..support.devices import CPU
from ..tensor import as_parameter, is_packed, to_float, true_bytes
from .file_plan import FileModel, PlannedFile
from .output_error import OutputMeter


def require_work(model: FileModel, plan: Plan) -> None:
    name = model.opened.name
    if plan.work:
        return
    if not model.requantize and any(d.reason in (Reason.ALREADY_QUANTIZED, Reason.SCALED_FP8) for d in plan.decisions):
        raise QuantError(
            f"{name} is already quantized. Pass --requantize to quantize it again, or use the original model."
        )
    if any(decision.reason is Reason.FITS for decision in plan.decisions):
        raise QuantError(f"{name} fits in that size as it is, so there is nothing to quantize. Give a smaller size.")
    raise QuantError(f"{name} is already quantized in that way. Choose another method.")


def calibration_for(model: FileModel, calibration: Calibration) -> Calibration:
    """Return the calibration under the file's layer names. ComfyUI renames and joins a Diffusers folder's layers."""
    tensors = model.opened.tensors
    prefix = next((prefix for prefix in KEY_PREFIXES if naming_of(behind(prefix, tensors))), model.identity.prefix)
    return under_file_names(calibration, behind(prefix, tensors), lambda key: model.opened.value(prefix + key))


def calibrated_inputs(model: FileModel, plan: Plan, calibration: Calibration | None) -> InputsOf | None:
    """Return the Hessians of the model's layers, without its encoders'. Raise for another model's calibration."""
    own = replace(plan, decisions=[d for d in plan.work if d.layer.name in model.own_names])
    return calibration.inputs_for(own, model.weight_of) if calibration else None


def is_calibrated(model: FileModel, plan: Plan, inputs_of: InputsOf | None) -> bool:
    """Whether a calibration chooses any of the output's codes, now or when its source was made."""
    for decision in plan.decisions:
        layer, backend = decision.layer, decision.backend
        if backend is None and is_packed(model.stored(layer)) and model.opened.origin.get("calibrated") is True:
            return True
        takes_one = isinstance(backend, PackedBackend) and backend.config.takes_calibration
        if takes_one and inputs_of and layer.name in model.own_names and not layer.is_table and inputs_of(layer):
            return True
    return False


def write(
    model: FileModel,
    plan: Plan,
    output: PlannedFile,
    path: Path,
    inputs_of: InputsOf | None,
    meter: OutputMeter | None,
    device: torch.device,
    overwrite: bool,
    advance: Callable[[float], object],
) -> tuple[dict[str, Outcome], list[str]]:
    """Write the file. Return each layer's outcome, and warnings. `advance` gets the share of the work done."""
    decisions = {model.keys[decision.layer.name]: decision for decision in plan.work}
    outcomes, decoded, damaged = dict[str, Outcome](), set(output.decoded), []
    total, done = sum(form.numel() for form in output.forms.values()), 0

    def final(key: str, form: Tensor) -> Tensor:
        nonlocal done
        if decision := decisions.get(key):
            inputs = inputs_of if decision.layer.name in model.own_names else None
            [result] = run(replace(plan, decisions=[decision]), model.weight_of, inputs, device)
            outcomes[decision.layer.name], value = result.outcome, as_parameter(result.weight, CPU)
            if meter:
                meter.measure(decision.layer, result.weight)
        else:
            value = to_float(model.opened.value(key), form.dtype) if key in decoded else model.opened.value(key)
            if is_damaged(key, value):
                damaged.append(key)
        done += form.numel()
        advance(done / total)
        return value

    files.write_file(path, output.contents, output.metadata, final, overwrite=overwrite)
    return outcomes, damage_warnings(damaged)


def _rounded_again(model: FileModel, plan: Plan, output: PlannedFile) -> list[str]:
    again = [d.layer for d in plan.work if is_packed(model.stored(d.layer)) and not d.layer.is_fp8]
    if not again:
        return []
    kinds = ", ".join(f"{n} from {kind}" for kind, n in Counter(method_of(model.stored(x)) for x in again).items())
    lines = [
        f"{len(again)} layers are quantized a second time ({kinds}). Their real error is larger than shown, which is "
        "measured against the input file. For the best quality, start from the original model."
    ]
    if larger := [
        x.name for x in again if true_bytes(output.forms[model.keys[x.name]]) > 1.2 * true_bytes(model.stored(x))
    ]:
        lines.append(
            f"{some(larger, 2)} become larger without regaining the quality that the input has lost. Choose a smaller "
            "method, or exclude them."
        )
    return lines


def _encoder_facts(model: FileModel, plan: Plan, output: PlannedFile) -> list[str]:
    names = [d.layer.name for d in plan.work]
    taken = [e.prefix for e in model.encoders if any(name.startswith(e.prefix) for name in names)]
    lines = [f"Text encoders that are quantized too: {some(p.split('.')[1] for p in taken)}."] if taken else []
    if left := [prefix.rsplit(".", 2)[0].removeprefix("text_encoders.") for prefix in model.float_encoders]:
        lines.append(
            "Text encoders that are copied unchanged, because Load Checkpoint cannot read them quantized: "
            f"{some(left)}."
        )
    if (model.encoders or left) and output.loader.opens:
        lines.append("Load Checkpoint opens it in every ComfyUI in which Load Diffusion Model does.")
    return lines


def report_on(model: FileModel, plan: Plan, output: PlannedFile, outcomes: Mapping[str, Outcome]) -> Report:
    weights = {layer.name: output.forms[model.keys[layer.name]] for layer in model.layers}
    report = Report.of(weights, output.forms.values())
    report.stock = output.loader.opens
    report.facts, report.opens_with = _encoder_facts(model, plan, output), [output.loader.sentence("The file")]
    if output.decoded:
        report.facts.append(
            f"{len(output.decoded)} quantized layers get no new method and are in a format that ComfyUI lacks, so "
            "they are written in float."
        )
    if dropped := sorted(model.opened.metadata.keys() - carried_over(model.opened.metadata).keys()):
        report.facts.append(f"Left out of the metadata, as private or no longer true: {some(dropped)}.")
    report.add_work(plan, outcomes, sum(map(true_bytes, model.opened.tensors.values())))
    report.warnings += _rounded_again(model, plan, output)
    if ARCHITECTURE in model.opened.metadata:
        report.warnings.append(
            "the input has no vision tower, so the new file reads only text. To read images, load it together with "
            "the model's mmproj file in Load Prequantized Text Encoder."
        )
    if left_as_is := sum(d.reason is Reason.ALREADY_QUANTIZED for d in plan.decisions):
        report.warnings.append(
            f"{left_as_is} layers are already quantized, and are copied unchanged. Pass --requantize to quantize them "
            "again."
        )
    return report
