"""The sentences of a report."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..errors import format_size, printable_lines, some
from ..families import TEXT_ENCODER
from ..planning import Plan, Reason
from ..planning.automatic import DefaultSize, SizeLimit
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


def summarize(notes: Iterable[str]) -> str:
    """One line for a report, from the notes of `Method.pack_calibrated`."""
    counts = Counter(sorted(Rounding(note).heading for note in notes))
    return "Calibration: " + ", ".join(f"{count} {heading}" for heading, count in counts.items())


def preset_line(plan: Plan) -> str:
    if not plan.protect:
        return "Preset: none, as the protection of sensitive layers is off"
    if plan.family is None:
        return "Preset: none"
    if not plan.family.keep:
        return "Preset: the generic rule, as this architecture has no preset of its own"
    return f"Preset: {plan.family.name}"


def little_done(plan: Plan) -> list[str]:
    """What to say first about a plan that does much less than was asked."""
    left = sum(decision.reason in (Reason.ALREADY_QUANTIZED, Reason.SCALED_FP8) for decision in plan.decisions)
    way = "Auto Quantize takes a model of 8 bits; for others, put Dequantize Once first."
    if flag := input_name("requantize"):
        way = f"{flag} would take them."
    elif plan.family is TEXT_ENCODER:
        way = "Auto Quantize Text Encoder takes one of 8 bits, and `quant-core quantize --requantize` takes any."
    if plan.work:
        return [f"{left} layers were left alone, as they are quantized already. {way}"] if left > len(plan.work) else []
    if left:
        return [f"Nothing was changed, as the model is quantized already. Start from the float model. {way}"]
    if any(decision.reason is Reason.EXCLUDED for decision in plan.decisions):
        return ["Nothing was changed, as the exclusions and the plan keep every layer. Give a smaller size."]
    return ["Nothing was changed, as the model fits its size as it is. Give a smaller size."]


def storage_facts(storage: Storage) -> list[str]:
    lines = [f"Removed the stored result {name} ({format_size(size)})." for name, size in storage.evicted]
    if storage.place is StorageLocation.CACHE:
        state = "loaded from the disk cache" if storage.found else "kept for the next start"
        return [f"Cache: {state}, as {storage.name}.", *lines]
    if storage.place is StorageLocation.TEMP:
        return [f"Kept: {'found again' if storage.found else 'written'} in {storage.place}.", *lines]
    return lines


def storage_warnings(storage: Storage) -> list[str]:
    costs = {
        StorageLocation.CACHE: "was not cached, and will be made again after a restart",
        StorageLocation.TEMP: "is held in RAM",
    }
    return [f"the {subject} {costs[place]}. {cause}" for subject, place, cause in storage.refusals]


def duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less"
    return f"roughly {seconds / 60:.0f} minutes" if seconds < 5400 else f"roughly {seconds / 3600:.1f} hours"


def estimate_text(estimate: Estimate) -> str:
    card = f", {format_size(estimate.card)} of the card" if estimate.card else ""
    ram, disk = format_size(estimate.ram), format_size(estimate.disk)
    return f"{ram} of RAM{card}, {disk} of disk, and {duration(estimate.seconds)}"


def way_to_go_lower(has_coarse_layers: bool, stock_formats_only: bool, is_calibrated: bool) -> str:
    if has_coarse_layers:
        return "Layers of fewer than 8 bits are not rounded again, so load the float model or one of 8 bits."
    if stock_formats_only:
        return "With stock_formats_only off it may go lower."
    return "" if is_calibrated else "With clip connected it calibrates, and goes down to 3.5 bits."


def _why_unchanged(report: "Report", auto: AutoDetails) -> str:
    done = sum(row.error is not None for row in report.rows)
    if len(auto.coarse) > done:
        what = f"{len(auto.coarse)} layers were left alone" if done else "Nothing was changed"
        return f"{what}, as the model has fewer than 8 bits already. Load the float model or one of 8 bits. "
    if done:
        return ""
    if auto.stayed_fp8:
        return "Nothing was changed, as the model is fp8, and int8 would be neither smaller nor faster here. "
    if report.packed:
        return "Nothing was changed, as the model is int8 already and fits. Give a smaller size_gb. "
    return "Nothing was changed, as the rules or the preset keep every layer. Give rules that keep fewer. "


def _outcome(report: "Report", auto: AutoDetails) -> str:
    if auto.on_card:
        place = "left on the card" if auto.spare >= 0 else "will stream from RAM, with no room left on the card"
    else:
        place = "left in RAM" if auto.spare >= 0 else "will be read from the disk, with no room left in RAM"
    percent = math.floor(100 * auto.fast_share)
    kernel = {0: "no fast kernel here", 100: "fast kernel"}.get(percent, f"fast kernel for {percent}% of it")
    return (
        f"{format_size(report.size)} at {report.packed_bits() or report.bits():.1f} bits; "
        f"{format_size(abs(auto.spare))} {place}; {kernel}; "
        f"stock ComfyUI {'opens' if report.stock else 'does not open'} it once you save it."
    )


def _error_line(auto: AutoDetails) -> str:
    if error := auto.error:
        reference = "a temporary, smaller copy of the input" if error.against_copy else "the input"
        unseen = "that the calibration did not see" if auto.scope else "of the pack's choice"
        return f"Output error: {error.value:.1%} against {reference}, measured on {error.data} {unseen}."
    if auto.error_failure:
        return f"The model is finished, but its output error could not be measured: {auto.error_failure}"
    if auto.calibrated_on:
        return "The output's error was not measured. Connect clip for that."
    return (
        "Rounded without data. Connect clip, and it calibrates: on small trained models that took a third to two "
        "thirds off the output's error at the same size. It also measures that error, and allows 3.5 bits."
    )


def _scale_line(scale: ReferenceErrors, error: OutputError) -> str:
    figures = f"ComfyUI's own {scale.stock_format} gives {scale.stock:.1%}"
    if scale.another_seed:
        figures += f", and another seed {scale.another_seed:.0%}"
    if scale.own != error.value:
        figures = f"With the LoRAs and patches that it was made with, it had {scale.own:.1%}; {figures}"
    ratio = scale.stock / max(scale.own, 1e-9)
    if ratio > 1.15:
        return f"{figures}. So it is {ratio:.1f} times as close to the original as ComfyUI's rounding."
    if ratio > 1 / 1.15:
        return f"{figures}. So it is about as close to the original as ComfyUI's rounding."
    return (
        f"{figures}. So ComfyUI's rounding is {1 / max(ratio, 1e-3):.1f} times as close. A larger size_gb would help."
    )


def _comparison_line(own: MeasuredModel, other: MeasuredModel) -> str:
    def figures(model: MeasuredModel) -> str:
        return f"{model.error:.1%} at {format_size(model.size)} and {model.seconds_a_step:.3g} s a step"

    verdict = (
        "This result is closer to the source than"
        if own.error < other.error
        else "This result is further from the source than"
    )
    if abs(own.error - other.error) <= 0.05 * other.error:
        verdict = "This result is about as close to the source as"
    return f"{verdict} the model in compare_with: {figures(own)}, against {figures(other)}."


def _trade(auto: AutoDetails, default: DefaultSize) -> str:
    """Why the default has its size. The times are counted from the model's shapes."""
    if default.limit is SizeLimit.RAM:
        return "A larger model would be closer to the original, but would not fit in RAM beside the text encoder."
    if default.limit is SizeLimit.SPEED:
        return (
            f"int8 would be closer to the original, but streaming it would make a step about "
            f"{default.int8_step / default.step - 1:.0%} slower. Give a larger size_gb to take that trade."
        )
    if auto.on_card and auto.spare < 0:
        return (
            f"Streaming hides behind the computing, so a smaller model would save about {1 - 1 / default.step:.0%} "
            "of a step and lose quality."
        )
    return ""


def auto_headlines(report: "Report", auto: AutoDetails) -> list[str]:
    lines = [_why_unchanged(report, auto) + _outcome(report, auto)]
    if report.errors():
        scale = f" {_scale_line(auto.scale, auto.error)}" if auto.scale and auto.error else ""
        lines.append(_error_line(auto) + scale)
    if auto.comparison:
        lines.append(_comparison_line(*auto.comparison))
    if auto.default and report.errors() and (trade := _trade(auto, auto.default)):
        lines.append(trade)
    return lines


def auto_facts(auto: AutoDetails) -> list[str]:
    lines = [f"Calibrated on {auto.calibrated_on}."] if auto.calibrated_on else []
    if auto.swept:
        lines.append(f"{auto.swept} modulation layers were fitted to a sweep of all timesteps.")
    if auto.run.redone:
        lines.append(f"It calibrated again, because {auto.run.redone}.")
    if auto.adapters:
        lines.append(f"The LoRAs on {auto.adapters} layers are not rounded in, so their strength can change freely.")
    if auto.run.estimate:
        lines.append(f"Estimate before the work: {estimate_text(auto.run.estimate)}.")
    return lines


def _scope_warnings(scope: CalibrationScope) -> list[str]:
    lines = []
    if scope.is_narrowed:
        lines.append(
            f"there was free RAM for only {format_size(scope.memory)} of statistics, so the calibration is coarser "
            f"than usual. It will be redone when clearly more is free; {format_size(scope.wanted_ram)} is enough."
        )
    if scope.runs < scope.wanted_runs:
        lines.append(
            f"to save time, the calibration had {scope.runs} of its {scope.wanted_runs} runs. It will be redone "
            "with a higher effort, or when the device is clearly faster."
        )
    if scope.small_latent:
        lines.append("for lack of memory, the calibration had a smaller latent than usual.")
    if scope.copy_bits:
        lines.append(f"the model was too large to run, so a copy of {scope.copy_bits:.1f} bits was calibrated.")
    return lines


def auto_warnings(auto: AutoDetails) -> list[str]:
    coarse = [f"{some(auto.coarse, 2)} have fewer than 8 bits already, and were not rounded again."]
    failure = [f"a further measurement failed: {auto.error_failure}"] if auto.error and auto.error_failure else []
    return [*(_scope_warnings(auto.scope) if auto.scope else ()), *(coarse if auto.coarse else ()), *failure]


def _error_lines(report: "Report") -> list[str]:
    lines = []
    if outputs := report.output_errors:
        lines.append(
            f"Layer output error: {outputs.mean:.2%} on average, {outputs.worst:.2%} at worst ({outputs.worst_layer}), "
            "on the calibration's inputs"
        )
        if outputs.predicted:
            lines.append(f"Model output error: {outputs.predicted:.2%}, predicted from those and each layer's effect")
    if errors := report.errors():
        mean, worst, name = errors
        caveat = ". It does not rank files: a calibration moves weights further to keep the outputs." if outputs else ""
        lines.append(f"Weight error: {mean:.2%} on average, {worst:.2%} at worst ({name}){caveat}")
    return lines


def report_text(report: "Report") -> str:
    size = format_size(report.size)
    if report.size_before:
        size = f"{format_size(report.size_before)} before, {size} after ({report.size / report.size_before:.0%})"
    bits = f"{report.bits():.2f} in the whole model"
    if packed_bits := report.packed_bits():
        bits = f"{packed_bits:.2f} in the quantized layers, {bits}"
    counts = [f"{count} {method}" for method, count in Counter(row.method for row in report.packed).items()]
    lines = [
        *report.headlines(),
        f"Size: {size}",
        f"Bits per weight: {bits}",
        f"Layers: {', '.join([*counts, f'{len(report.rows) - len(report.packed)} in float'])}",
    ]
    lines += _error_lines(report)
    lines += [*report.notes(), *(f"Warning: {warning}" for warning in report.all_warnings()), ""]
    width = max((len(row.name) for row in report.rows), default=0)
    return printable_lines(lines + [f"{row.name:<{width}}  {row.outcome()}" for row in report.rows])
