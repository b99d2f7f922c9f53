"""Estimates the output error of each format in each undecided layer, and lets the allocator choose among them."""

from collections.abc import Sequence
from dataclasses import replace

from quant_core.backends import PackedBackend
from quant_core.calibration import Calibration
from quant_core.calibration.effect import Effects, safe_choices, with_balanced_choices
from quant_core.calibration.trials import rounding_noise
from quant_core.planning import Layer, Rule
from quant_core.planning.allocation import Choice, LayerChoices, by_size_alone
from quant_core.planning.automatic import choose, with_more_choices, without_data
from quant_core.planning.formats import LOW_RANK, W4A8, typical_noise
from quant_core.solvers.principal import components_of

from ...progress import progress
from .copies import rules_of
from .job import Job

_MODULATION_WEIGHT = 4
"""Without measured effects, a modulation layer's error counts this many times, as it is the same in all tokens."""


def _for_timestep_layers(job: Job, calibration: Calibration | None) -> list[Rule]:
    """Return the extra formats for the layers that see only the timestep.

    A rank is left out if its error on those layers' inputs would exceed the typical error of W4A8.
    """
    rules = job.offered_formats.for_timestep_layers
    if calibration is None or not job.timestep_layers or not job.offered_formats.fitted:
        return rules
    inputs = calibration.layers[job.timestep_layers[0]].inputs  # All these layers have the same input.
    components = components_of(inputs) if inputs else None

    def is_close(rank: int) -> bool:
        return components is not None and components.missed(rank) ** 2 <= typical_noise(W4A8)

    return [rule for rule in rules if rule.method != LOW_RANK or is_close(rule.options["rank"])]


def _without_effects(job: Job, layer_choices: LayerChoices, calibration: Calibration | None) -> LayerChoices:
    """Estimate each choice's error from the layer's size, for want of measured sensitivities.

    For the layers that see only the timestep, each format's rounding error is measured.
    """
    device, measured = job.source.patcher.load_device, set(job.timestep_layers)

    def with_measured_noise(layer: Layer, choice: Choice) -> Choice:
        backend = choice.rule.backend()
        if calibration is None or layer.name not in measured or not isinstance(backend, PackedBackend):
            return choice
        noise = rounding_noise(calibration, layer.name, backend.config, device)
        return replace(choice, effect=choice.effect * _MODULATION_WEIGHT * noise / typical_noise(choice.rule))

    def weigh(layer: Layer, choices: Sequence[Choice]) -> list[Choice]:
        return [with_measured_noise(layer, choice) for choice in by_size_alone(layer, choices)]

    return without_data(layer_choices, weigh)


def choose_rules(job: Job, calibration: Calibration | None) -> tuple[dict[str, Rule], list[str]]:
    """Return the rule for each layer that the allocator decides, and warnings."""
    warnings = list(calibration.warnings if calibration else ())
    applied = calibration.applied_to(job.source.blank) if calibration else None
    layer_choices = with_more_choices(
        job.layer_choices, job.source.model, job.timestep_layers, _for_timestep_layers(job, applied)
    )
    if applied:
        layer_choices = safe_choices(layer_choices, applied, job.source.patcher.load_device)
    if job.request.size:
        layer_choices.require_fit(
            job.request.size, "Layers that the calibration has no statistics for need 4 bits or more."
        )
    with progress(len(layer_choices.choices)) as advance:
        if applied and any(record.probes for record in applied.layers.values()):
            if not job.request.stock_formats_only and not job.request.bits_to_publish:
                layer_choices = with_balanced_choices(layer_choices, applied)
            effects = Effects(applied, layer_choices.choices, job.source.patcher.load_device)
            layer_choices = layer_choices.weighed(effects, lambda share: advance())
            warnings += effects.warnings
        else:
            layer_choices = _without_effects(job, layer_choices, applied)
            if calibration and not calibration.is_partial:
                warnings.append(
                    "the calibration does not say how sensitive each layer is, so all layers count alike when the "
                    "formats are chosen. The quality may be lower than this size allows."
                )
    return rules_of(choose(layer_choices, job.budget, job.timing)), warnings
