"""Turns a `Report` into sentences: the summary that opens it, its warnings, and its details."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import format_size, printable_lines, some
from ..families import TEXT_ENCODER
from ..planning import Plan, Reason
from ..planning.automatic import DefaultSize, SizeLimit
from ..planning.guidance import format_name
from ..solvers.hessians import Rounding
from ..support.vocabulary import input_name
from .run_details import (
    AutoDetails,
    CalibrationScope,
    Estimate,
    MeasuredModel,
    OutputError,
    ReferenceErrors,
    Storage,
    StorageLocation,
)

if TYPE_CHECKING:
    from .report import Report

_CLEAR_RATIO = 1.15
"""Two errors count as about equal unless one is this many times the other."""
_LOAD_FINER = "Load the float model or an 8-bit one."


@dataclass(frozen=True)
class SummaryLine:
    """One of the lines that open a report. The panel shows the verdict in bold."""

    topic: str
    verdict: str
    explanation: str = ""

    def __str__(self) -> str:
        return _joined(f"{self.topic}:", self.verdict, self.explanation)


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def summarize(notes: Iterable[str]) -> str:
    """How many layers were calibrated and how many were not, from the notes of `Method.pack_calibrated`."""
    counts = Counter(sorted(Rounding(note).heading for note in notes))
    return "Calibration: " + ", ".join(f"{count} {heading}" for heading, count in counts.items())


def preset_line(plan: Plan) -> str:
    """Names the preset, which is the list of sensitive layers that are left in float."""
    if not plan.protect:
        return "Preset: none, because the protection of sensitive layers is off"
    if plan.family is None:
        return "Preset: none"
    if not plan.family.keep:
        return "Preset: the generic rule chose the sensitive layers, because this architecture has no list of its own"
    return f"Preset: {plan.family.name}, which lists the sensitive layers to leave in float"


def kernel_lines(methods_by_kernel: Mapping[str, Sequence[str]], device: object) -> list[str]:
    """One line for each kernel, with all the formats that run on it."""
    return [
        f"Kernel for {', '.join(map(format_name, sorted(set(methods))))} on {device}: {kernel}"
        for kernel, methods in methods_by_kernel.items()
    ]


def little_done(plan: Plan) -> list[str]:
    """An explanation, if the plan leaves most or all of the layers as they are."""
    left = sum(decision.reason in (Reason.ALREADY_QUANTIZED, Reason.SCALED_FP8) for decision in plan.decisions)
    remedy = "To quantize it again, put Dequantize Once before this node, or use Auto Quantize if it has 8 bits."
    if flag := input_name("requantize"):
        remedy = f"To quantize it again, add {flag}."
    elif plan.family is TEXT_ENCODER:
        remedy = (
            "To quantize it again, use Auto Quantize Text Encoder if it has 8 bits, "
            "or else `quant-core quantize --requantize`."
        )
    if plan.work:
        mostly = f"{left} layers were not changed, because most of the model is quantized already. {remedy}"
        return [mostly] if left > len(plan.work) else []
    if left:
        return [f"Nothing was changed, because the model is quantized already. Start from the float model. {remedy}"]
    if any(decision.reason is Reason.EXCLUDED for decision in plan.decisions):
        return ["Nothing was changed, because each layer is either excluded or fits in float. Give a smaller size."]
    return ["Nothing was changed, because the model already fits the size that was asked for. Give a smaller size."]


def storage_facts(storage: Storage) -> list[str]:
    lines = [f"To make room, the cached result {name} ({format_size(n)}) was deleted." for name, n in storage.evicted]
    if storage.place is StorageLocation.CACHE:
        state = "loaded from the disk cache" if storage.found else "saved for the next start"
        return [f"Cache: {state}, as {storage.name}.", *lines]
    if storage.place is StorageLocation.TEMP:
        state = "reused from" if storage.found else "written to"
        return [f"The result was {state} {storage.place}, where it lasts until ComfyUI restarts.", *lines]
    return lines


def storage_warnings(storage: Storage) -> list[str]:
    costs = {
        StorageLocation.CACHE: "was not cached, so it will have to be made again after a restart",
        StorageLocation.TEMP: "is held in RAM instead of in a temporary file, which leaves less RAM free",
    }
    return [f"the {subject} {costs[place]}. {cause}" for subject, place, cause in storage.refusals]


def duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less"
    return f"roughly {seconds / 60:.0f} minutes" if seconds < 5400 else f"roughly {seconds / 3600:.1f} hours"


def estimate_text(estimate: Estimate) -> str:
    vram = f", {format_size(estimate.card)} of VRAM" if estimate.card else ""
    ram, disk = format_size(estimate.ram), format_size(estimate.disk)
    return f"{ram} of RAM{vram}, {disk} of disk, and {duration(estimate.seconds)}"


def way_to_go_lower(has_coarse_layers: bool, stock_formats_only: bool, is_calibrated: bool) -> str:
    """What would let Auto Quantize reach a smaller size. Empty if nothing would."""
    if has_coarse_layers:
        return f"Layers that have fewer than 8 bits are not quantized again. {_LOAD_FINER}"
    if stock_formats_only:
        return "Turning stock_formats_only off may allow a smaller size."
    return "" if is_calibrated else "Connect clip to calibrate the model, which allows sizes down to 3.5 bits."


def _why_unchanged(report: "Report", auto: AutoDetails) -> str:
    """Empty unless Auto Quantize left most or all of the layers as they were."""
    done = sum(row.error is not None for row in report.rows)
    if len(auto.coarse) > done:
        what = f"{len(auto.coarse)} layers were not changed" if done else "Nothing was changed"
        return f"{what}, because the model has fewer than 8 bits already. {_LOAD_FINER}"
    if done:
        return ""
    if auto.stayed_fp8:
        return "Nothing was changed, because the model is fp8, and int8 would be neither smaller nor faster here."
    if report.packed:
        return "Nothing was changed, because the model is int8 already and fits. Give a smaller size_gb to shrink it."
    return "Nothing was changed, because the rules or the preset leave every layer in float. Widen the rules."


def _fit_in_memory(auto: AutoDetails) -> str:
    memory, amount = "VRAM" if auto.on_card else "RAM", format_size(abs(auto.spare))
    if auto.spare >= 0:
        return f"It fits in {memory} with {amount} to spare."
    rest = "offloaded to RAM" if auto.on_card else "read from the disk"
    return f"{amount} of it does not fit in {memory}, and will be {rest}."


def _result_line(report: "Report") -> SummaryLine:
    size = f"{format_size(report.size)} at {report.packed_bits() or report.bits():.1f} bits per weight."
    fit = _fit_in_memory(report.auto) if report.auto else ""
    if surprise := _why_unchanged(report, report.auto) if report.auto else _joined(*report.surprises):
        return SummaryLine("Result", surprise, _joined(f"The model takes {size}", fit))
    before = report.size_before
    share = f"That is {report.size / before:.0%} of the {format_size(before)} before." if before else ""
    return SummaryLine("Result", size, _joined(share, fit))


def _against_references(scale: ReferenceErrors, error: OutputError) -> str:
    """Sets the output error beside that of ComfyUI's own rounding and that of another seed."""
    stock, ratio = f"ComfyUI's own {scale.stock_format}", scale.stock / max(scale.own, 1e-9)
    if ratio > _CLEAR_RATIO:
        verdict = f"That is better than {stock}, which has {scale.stock:.1%}."
    elif ratio > 1 / _CLEAR_RATIO:
        verdict = f"That is about as good as {stock}, which has {scale.stock:.1%}."
    else:
        verdict = f"That is worse than {stock}, which has {scale.stock:.1%}; a larger size_gb would help."
    return _joined(
        f"With the LoRAs and patches of the first run, it was {scale.own:.1%}." if scale.own != error.value else "",
        verdict,
        f"For scale, another seed changes the output by {scale.another_seed:.0%}." if scale.another_seed else "",
    )


def _auto_quality_line(auto: AutoDetails) -> SummaryLine:
    if error := auto.error:
        reference = "a temporary quantized copy of the original" if error.against_copy else "the original"
        references = _against_references(auto.scale, error) if auto.scale else ""
        return SummaryLine("Quality", f"Output error {error.value:.1%} against {reference}.", references)
    if auto.error_failure:
        return SummaryLine("Quality", "Unknown.", f"The model is ready, but measuring it failed: {auto.error_failure}")
    if auto.calibrated_on:
        return SummaryLine("Quality", "Calibrated, but not measured.", "Connect clip to measure the output error.")
    return SummaryLine(
        "Quality",
        "Not calibrated, and not measured.",
        "Connect clip to do both. On small trained models, calibrating cut the output error by a third to two thirds.",
    )


def _quality_line(report: "Report") -> SummaryLine | None:
    errors = report.errors()
    if report.auto:
        return _auto_quality_line(report.auto) if errors else None
    if outputs := report.output_errors:
        verdict = f"Layer output error {outputs.mean:.2%} on average."
        return SummaryLine("Quality", verdict, "It is measured on the calibration's inputs, and lower is better.")
    if errors:
        scale = "About 1% is usual at 8 bits, and 7 to 9% at 4 bits."
        if report.is_calibrated:
            scale = "Calibration raises this figure in order to lower the output error, which Compare Models measures."
        return SummaryLine("Quality", f"Weight error {errors[0]:.2%} on average.", scale)
    if report.packed and report.size_before is None:
        return SummaryLine("Quality", "Not measured.", "Compare Models can measure it against the original model.")
    return None


def _speed_line(report: "Report") -> SummaryLine | None:
    share = report.fast_share
    if share is None or not report.packed:
        return None
    percent = math.floor(100 * share)
    if percent == 100:
        return SummaryLine("Speed", "Fast here.", "This device multiplies the quantized layers in low precision.")
    if percent:
        return SummaryLine("Speed", f"Fast here for {percent}% of the quantized weights.", "The rest only save memory.")
    return SummaryLine("Speed", "Saves memory only.", "No fast kernel is used here, so it may be slower than float.")


def _file_line(report: "Report") -> SummaryLine | None:
    verdicts = {True: "Needs no custom nodes.", False: "Needs Quant Core.", None: "May need Quant Core."}
    return SummaryLine("File", verdicts[report.stock], _joined(*report.opens_with)) if report.opens_with else None


def summary_lines(report: "Report") -> list[SummaryLine]:
    """What the user got, how close it is, how fast it is here, and who can open it, as far as each is known."""
    lines = (_result_line(report), _quality_line(report), _speed_line(report), _file_line(report))
    return [line for line in lines if line]


def comparison_line(own: MeasuredModel, other: MeasuredModel) -> str:
    def figures(model: MeasuredModel) -> str:
        return f"{model.error:.1%} output error, {format_size(model.size)} and {model.seconds_a_step:.3g} s per step"

    if abs(own.error - other.error) <= 0.05 * other.error:
        verdict = "about as close to the original as"
    elif own.error < other.error:
        verdict = "closer to the original than"
    else:
        verdict = "further from the original than"
    return (
        f"This result is {verdict} the model in compare_with. "
        f"This result has {figures(own)}. The other model has {figures(other)}."
    )


def _why_this_size(auto: AutoDetails, default: DefaultSize) -> str:
    """Why Auto Quantize chose this size. The times are estimated from the model's shapes."""
    if default.limit is SizeLimit.RAM:
        return "A larger model would be closer to the original, but would not fit in RAM beside the text encoder."
    if default.limit is SizeLimit.SPEED:
        return (
            "int8 would be closer to the original, but each step would be an estimated "
            f"{default.int8_step / default.step - 1:.0%} slower. If you prefer quality, give a larger size_gb."
        )
    if auto.on_card and auto.spare < 0:
        return (
            "The GPU computes while the offloaded weights are being loaded. A smaller model would therefore save only "
            f"an estimated {1 - 1 / default.step:.0%} of each step, and would lose quality."
        )
    return ""


def auto_facts(report: "Report", auto: AutoDetails) -> list[str]:
    lines = []
    if auto.default and report.errors() and (reason := _why_this_size(auto, auto.default)):
        lines.append(reason)
    if auto.calibrated_on:
        lines.append(f"Calibrated on {auto.calibrated_on}.")
    if auto.error:
        unseen = " that the calibration did not see" if auto.scope else ""
        lines.append(f"The output error was measured on {auto.error.data}{unseen}.")
    if auto.swept:
        lines.append(f"{auto.swept} modulation layers were calibrated over the whole range of timesteps.")
    if auto.run.redone:
        lines.append(f"The node calibrated again, because {auto.run.redone}.")
    if auto.adapters:
        lines.append(f"The LoRAs on {auto.adapters} layers are not merged in, so you can change their strength freely.")
    if auto.run.estimate:
        lines.append(f"The work was estimated to need {estimate_text(auto.run.estimate)}.")
    return lines


def _scope_warnings(scope: CalibrationScope) -> list[str]:
    lines = []
    if scope.is_narrowed:
        lines.append(
            f"there was only enough free RAM for {format_size(scope.memory)} of statistics, so the calibration is "
            f"coarser than usual and the model slightly less accurate. Free {format_size(scope.wanted_ram)} of RAM, "
            "and the calibration will be redone the next time this node runs."
        )
    if scope.runs < scope.wanted_runs:
        lines.append(
            f"to save time, the calibration sampled only {scope.runs} times instead of {scope.wanted_runs}, so the "
            "model may be slightly less accurate. If you raise effort, the calibration will be redone with more time."
        )
    if scope.small_latent:
        lines.append(
            "memory was short, so the calibration sampled smaller pictures than usual, and may suit large ones less "
            "well. To choose the size yourself, connect latent_image and turn recalibrate on for one run."
        )
    if scope.copy_bits:
        lines.append(
            f"the original model was too large to run, so the calibration ran on a temporary {scope.copy_bits:.1f}-bit "
            "copy, which makes it slightly less exact. The result is still made from the original weights. To avoid "
            "the copy, free more RAM and turn recalibrate on for one run."
        )
    return lines


def auto_warnings(auto: AutoDetails) -> list[str]:
    lines = _scope_warnings(auto.scope) if auto.scope else []
    if auto.coarse:
        lines.append(
            f"{some(auto.coarse, 2)} have fewer than 8 bits already, so they were not quantized again and keep the "
            f"error that they came with. {_LOAD_FINER}"
        )
    if auto.error and auto.error_failure:
        lines.append(
            "the model is ready, but the figures to compare it with are missing, because measuring them failed. "
            f"ComfyUI's log has the whole error: {auto.error_failure}"
        )
    return lines


def _error_lines(report: "Report") -> list[str]:
    lines = []
    if outputs := report.output_errors:
        lines.append(
            f"Layer output error: {outputs.mean:.2%} on average, {outputs.worst:.2%} at worst ({outputs.worst_layer}), "
            "on the calibration's inputs"
        )
        if outputs.predicted:
            lines.append(f"Model output error: {outputs.predicted:.2%}, predicted from each layer's error and effect")
    if errors := report.errors():
        mean, worst, name = errors
        caveat = ". Do not rank files by it: calibration raises it in order to lower the output error"
        lines.append(f"Weight error: {mean:.2%} on average, {worst:.2%} at worst ({name}){caveat if outputs else ''}")
    return lines


def figure_lines(report: "Report") -> list[str]:
    """The bits, the layer counts and the errors, in more detail than the summary gives them."""
    bits = f"{report.bits():.2f} in the whole model"
    if packed_bits := report.packed_bits():
        bits = f"{packed_bits:.2f} in the quantized layers, {bits}"
    counts = [f"{count} {method}" for method, count in Counter(row.method for row in report.packed).items()]
    counts.append(f"{len(report.rows) - len(report.packed)} in float")
    return [f"Bits per weight: {bits}", f"Layers: {', '.join(counts)}", *_error_lines(report)]


def report_text(report: "Report") -> str:
    """The whole report. Its only empty line comes before the list of layers."""
    width = max((len(row.name) for row in report.rows), default=0)
    return printable_lines(
        [
            *map(str, summary_lines(report)),
            *(f"Note: {remark}" for remark in report.remarks()),
            *(f"Warning: {warning}" for warning in report.all_warnings()),
            "Details:",
            *(f"  {line}" for line in (*figure_lines(report), *report.notes())),
            "",
            *(f"{row.name:<{width}}  {row.outcome()}" for row in report.rows),
        ]
    )
