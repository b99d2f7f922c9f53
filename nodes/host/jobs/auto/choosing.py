"""Weigh each free layer's formats with the statistics that there are, and choose among them."""

from collections.abc import Sequence
from dataclasses import replace

from quant_core.backends import PackedBackend
from quant_core.calibration import Calibration
from quant_core.calibration.effect import Effects, rounding_noise, safe_choices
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
    """Their further formats, without any rank that would lose more of their input than 4 bits lose of a weight."""
    rules = job.offer.for_timestep_layers
    if calibration is None or not job.timestep_layers or not job.offer.fitted:
        return rules
    inputs = calibration.layers[job.timestep_layers[0]].inputs  # They all share it.
    components = components_of(inputs) if inputs else None

    def is_close(rank: int) -> bool:
        return components is not None and components.missed(rank) ** 2 <= typical_noise(W4A8)

    return [rule for rule in rules if rule.method != LOW_RANK or is_close(rule.options["rank"])]


def _without_effects(job: Job, menu: LayerChoices, calibration: Calibration | None) -> LayerChoices:
    """The layers count by their sizes. For those that see only the timestep, each format's own error is measured."""
    device, measured = job.source.patcher.load_device, set(job.timestep_layers)

    def with_measured_noise(layer: Layer, choice: Choice) -> Choice:
        backend = choice.rule.backend()
        if calibration is None or layer.name not in measured or not isinstance(backend, PackedBackend):
            return choice
        noise = rounding_noise(calibration, layer.name, backend.config, device)
        return replace(choice, effect=choice.effect * _MODULATION_WEIGHT * noise / typical_noise(choice.rule))

    def weigh(layer: Layer, choices: Sequence[Choice]) -> list[Choice]:
        return [with_measured_noise(layer, choice) for choice in by_size_alone(layer, choices)]

    return without_data(menu, weigh)


def choose_rules(job: Job, calibration: Calibration | None) -> tuple[dict[str, Rule], list[str]]:
    """The rule for each free layer, and warnings."""
    warnings = list(calibration.warnings if calibration else ())
    applied = calibration and calibration.applied_to(job.source.blank)
    menu = with_more_choices(job.menu, job.source.model, job.timestep_layers, _for_timestep_layers(job, applied))
    if applied:
        menu = safe_choices(menu, applied, job.source.patcher.load_device)
    if job.request.size:
        menu.require_fit(job.request.size, "Layers that the calibration has no statistics for need 4 bits or more.")
    with progress(len(menu.choices)) as advance:
        if applied and any(record.probes for record in applied.layers.values()):
            effects = Effects(applied, menu.choices, job.source.patcher.load_device)
            menu = menu.weighed(effects, lambda share: advance())
            warnings += effects.warnings
        else:
            menu = _without_effects(job, menu, applied)
            if calibration and not calibration.is_partial:
                warnings.append("the calibration holds no measure of the layers' effect, so they all count alike.")
    return rules_of(choose(menu, job.budget, job.timing)), warnings
