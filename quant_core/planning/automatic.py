"""Auto Quantize's use of the allocator: the most accurate plan that fits and is about as fast as the fastest."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import Wording
from .allocation import Choice, LayerChoices, Weigh, by_size_alone
from .formats import INT8, LOW_RANK, NF4, RUNGS, UNROTATED_INT8, W3A8, W4A8, W5A8, W6A8, OfferedFormats
from .model import Model
from .plan import KEEP, Recipe, Rule, decide
from .speed import StepTimeModel

Chosen = Mapping[str, Choice]
_ALLOWED_SLOWDOWN = 1.1
"""A plan counts as fast if its step takes no longer than this, as a multiple of the fastest plan's."""
_ENCODER_SLACK_SECONDS = 1.0
"""A text encoder runs once per prompt, so its plan may take this many seconds longer than the fastest."""
ABOVE_INT8 = 1.05
"""How much larger than int8 a plan may be, to leave in float the few layers that int8 harms."""
_SIZES_TRIED = 8


def auto_menu(
    model: Model,
    rules: Sequence[Rule],
    offer: OfferedFormats,
    may_stay: Collection[str],
    calibrated: bool,
    stock_only: bool,
) -> LayerChoices:
    """Return the formats that Auto Quantize may give each layer.

    `may_stay` names the 8-bit layers that int8 would not improve. Some formats are safe only if `calibrated`.
    """
    left_out = [INT8, NF4] if calibrated else [INT8, NF4, W3A8, UNROTATED_INT8]
    formats = [INT8, *(rule for rule in (*offer.formats, *offer.reserve) if rule not in left_out)]
    # No built-in loader reads a token table of fewer than 8 bits.
    layer_choices = LayerChoices.of(model, Recipe(INT8, rules), formats, [INT8] if stock_only else [INT8, W5A8, W6A8])
    weights = {layer.name: math.prod(layer.shape) for layer in model.layers}

    def is_sensible(name: str, choice: Choice) -> bool:
        if name in may_stay:
            return choice.rule.method != INT8.method
        # Only a measured effect can justify leaving a layer in float. To leave it in another 8-bit format would take as
        # many bytes as int8, and be slower.
        return choice.rule.method != KEEP or (calibrated and choice.size >= 2 * weights[name])

    return layer_choices.only(is_sensible)


def with_more_choices(
    layer_choices: LayerChoices, model: Model, names: Collection[str], rules: Sequence[Rule]
) -> LayerChoices:
    """Return the choices with these formats added for the named layers."""
    choices = dict(layer_choices.choices)
    for layer in (decision.layer for decision in layer_choices.base.decisions if decision.layer.name in names):
        known = [choice.rule for choice in choices[layer.name]]
        tried = [(rule, decide(layer, rule)) for rule in rules if rule not in known]
        added = [Choice(rule, model.weight_bytes(decision)) for rule, decision in tried if decision.backend]
        choices[layer.name] = [*choices[layer.name], *added]
    return replace(layer_choices, choices=choices)


def all_int8(layer_choices: LayerChoices) -> Chosen:
    """Return the plan with rotated int8 for every layer that has that choice."""
    return {
        name: next((c for c in choices if c.rule.method == INT8.method and c.rule.is_rotated), choices[0])
        for name, choices in layer_choices.choices.items()
    }


def size_for_bits(layer_choices: LayerChoices, bits: float) -> int:
    """The size at which the layers that can go below int8 have this many bits for each weight, on average."""
    narrowable = {
        name for name, choices in layer_choices.choices.items() if any(c.rule.method == W4A8.method for c in choices)
    }
    weights = sum(math.prod(d.layer.shape) for d in layer_choices.base.decisions if d.layer.name in narrowable)
    return max(layer_choices.smallest, layer_choices.size_of(all_int8(layer_choices)) - int((8 - bits) * weights / 8))


def without_data(layer_choices: LayerChoices, weigh: Weigh = by_size_alone) -> LayerChoices:
    """Estimate the effects from the layers' sizes. Drop float and unrotated int8, which need a measurement."""
    int8 = all_int8(layer_choices)
    return layer_choices.only(lambda name, c: c == int8[name] or (c.rule.method != KEEP and c.rule.is_rotated)).weighed(
        weigh
    )


def _noise(chosen: Chosen) -> float:
    return sum(choice.effect for choice in chosen.values())


def _candidates(layer_choices: LayerChoices, budget: int, timing: StepTimeModel) -> list[Chosen]:
    """Return the best plan from the fast formats, then with each slow rung added, and then with all of them."""
    fast = {KEEP, INT8.method, LOW_RANK, *timing.fast_methods}
    slow = [rule.method for rule in RUNGS if rule.method not in fast]
    allowed = [fast, *({*fast, method} for method in slow), *([{*fast, *slow}] if len(slow) > 1 else [])]
    menus = [layer_choices.with_methods(methods) for methods in allowed]
    return [each.allocate(budget) for each in menus if each.smallest <= budget] or [layer_choices.allocate(budget)]


def _best_of_the_fast(layer_choices: LayerChoices, plans: Sequence[Chosen], timing: StepTimeModel) -> Chosen:
    """Return the plan with the least noise among those that are about as fast as the fastest."""
    seconds = [timing.seconds(plan, layer_choices.size_of(plan)) for plan in plans]
    limit = _ALLOWED_SLOWDOWN * min(seconds) + (_ENCODER_SLACK_SECONDS if timing.model.is_encoder else 0)
    return min((plan for plan, own in zip(plans, seconds, strict=True) if own <= limit), key=_noise)


def choose(layer_choices: LayerChoices, budget: int, timing: StepTimeModel) -> Chosen:
    """Return the plan for a size, from choices whose effects are filled in."""
    int8 = all_int8(layer_choices)
    noise, size = _noise(int8), layer_choices.size_of(int8) - layer_choices.fixed
    # A layer is harmed by int8 if it causes over 2% of all noise, and over four times its share by size.
    harmed = {name for name, c in int8.items() if c.effect > noise * max(0.02, 4 * c.size / size)}
    int8_size = layer_choices.size_of(int8)
    if budget < int8_size:
        if any(c.rule.method == LOW_RANK for choices in layer_choices.choices.values() for c in choices):
            # Low-rank layers can free more bytes than int8 needs for the rest. Spending those on float would slow
            # every step, so only harmed layers may stay in float.
            layer_choices = layer_choices.only(lambda n, c: c.rule.method != KEEP or n in harmed or c == int8[n])
        return _best_of_the_fast(layer_choices, _candidates(layer_choices, budget, timing), timing)
    usual = layer_choices.only(lambda name, c: c.rule.method != LOW_RANK and not c.rule.is_balanced)
    mixed = _best_of_the_fast(usual, _candidates(usual, int8_size, timing), timing)
    # Where int8 fits it is preferred, because every loader opens it, unless another plan halves the noise.
    near_int8 = layer_choices.only(
        lambda name, c: c == int8[name] or (name in harmed and c.rule.method in (KEEP, INT8.method))
    )
    plain = near_int8.only(lambda name, c: not c.rule.is_balanced).allocate(budget)
    other = min(near_int8.allocate(budget), mixed, key=_noise)
    return other if 2 * _noise(other) < _noise(plain) else plain


class SizeLimit(Wording):
    """What stops the default size from being larger, and so more accurate."""

    NOTHING = "nothing"
    SPEED = "speed"
    RAM = "RAM"


@dataclass(frozen=True)
class DefaultSize:
    """The size that Auto Quantize chooses if the user gives none."""

    size: int
    limit: SizeLimit
    step: float
    """The time of one step at this size, as a multiple of the fastest plan's."""
    int8_step: float
    """The same for the plan with int8 in every layer."""


def default_size(layer_choices: LayerChoices, timing: StepTimeModel) -> DefaultSize:
    """The size of the best plan that fits in memory, and whose step takes about as long as the fastest plan's."""
    layer_choices, memory = without_data(layer_choices), timing.memory
    int8, int8_size = all_int8(layer_choices), layer_choices.size_of(all_int8(layer_choices))
    # NVFP4 is slightly smaller than W4A8 but loses much more, so the default never goes down to its size.
    lowest = layer_choices.only(lambda name, choice: choice.rule in RUNGS).smallest
    usual_floor = layer_choices.only(lambda name, choice: choice.rule in RUNGS and choice.rule != W3A8).smallest
    largest = max(lowest, min(int8_size, memory.weights + memory.ram))
    smallest = min(usual_floor, largest)
    # Plan for evenly spaced sizes, and for the size that just fills the device.
    sizes = {smallest + (largest - smallest) * step // _SIZES_TRIED for step in range(_SIZES_TRIED + 1)}
    sizes.add(min(largest, max(smallest, memory.weights)))
    plans = [(size, plan) for size in sorted(sizes) for plan in _candidates(layer_choices, size, timing)]
    best = _best_of_the_fast(layer_choices, [plan for _, plan in plans], timing)
    size = next(size for size, plan in plans if plan is best)
    fastest = min(timing.seconds(plan, layer_choices.size_of(plan)) for _, plan in plans) or 1.0
    limit = SizeLimit.NOTHING if size == int8_size else SizeLimit.RAM if size == largest else SizeLimit.SPEED
    step, int8_step = timing.seconds(best, layer_choices.size_of(best)), timing.seconds(int8, int8_size)
    return DefaultSize(size, limit, step / fastest, int8_step / fastest)
