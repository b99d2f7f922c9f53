"""What Auto Quantize asks of the allocator: the best quality that is about as fast as any plan, and that fits."""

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
_SLOWER = 1.1
"""A plan counts as fast if its step takes no longer than this, as a multiple of the fastest plan's."""
_UNFELT_SECONDS = 1.0
"""A text encoder runs once for each prompt, so it may take this much longer."""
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
    """`may_stay` names the layers of 8 bits that int8 would not improve. Some formats need a calibration to be safe."""
    left_out = [INT8, NF4] if calibrated else [INT8, NF4, W3A8, UNROTATED_INT8]
    formats = [INT8, *(rule for rule in (*offer.formats, *offer.reserve) if rule not in left_out)]
    # No stock loader reads a token table of fewer than 8 bits.
    menu = LayerChoices.of(model, Recipe(INT8, rules), formats, [INT8] if stock_only else [INT8, W5A8, W6A8])
    weights = {layer.name: math.prod(layer.shape) for layer in model.layers}

    def is_sensible(name: str, choice: Choice) -> bool:
        if name in may_stay:
            return choice.rule.method != INT8.method
        # Only a measured effect can justify float. Another format of 8 bits is as large as int8, and slower.
        return choice.rule.method != KEEP or (calibrated and choice.size >= 2 * weights[name])

    return menu.only(is_sensible)


def with_more_choices(menu: LayerChoices, model: Model, names: Collection[str], rules: Sequence[Rule]) -> LayerChoices:
    """The menu in which the named layers may also get these formats."""
    choices = dict(menu.choices)
    for layer in (decision.layer for decision in menu.base.decisions if decision.layer.name in names):
        known = [choice.rule for choice in choices[layer.name]]
        tried = [(rule, decide(layer, rule)) for rule in rules if rule not in known]
        added = [Choice(rule, model.weight_bytes(decision)) for rule, decision in tried if decision.backend]
        choices[layer.name] = [*choices[layer.name], *added]
    return replace(menu, choices=choices)


def all_int8(menu: LayerChoices) -> Chosen:
    """Rotated int8 for each layer that it improves."""
    return {
        name: next((c for c in choices if c.rule.method == INT8.method and c.rule.is_rotated), choices[0])
        for name, choices in menu.choices.items()
    }


def size_for_bits(menu: LayerChoices, bits: float) -> int:
    """The size at which the layers that can go below int8 have this many bits for each weight, on average."""
    narrowable = {name for name, choices in menu.choices.items() if any(c.rule.method == W4A8.method for c in choices)}
    weights = sum(math.prod(d.layer.shape) for d in menu.base.decisions if d.layer.name in narrowable)
    return max(menu.smallest, menu.size_of(all_int8(menu)) - int((8 - bits) * weights / 8))


def without_data(menu: LayerChoices, weigh: Weigh = by_size_alone) -> LayerChoices:
    """The menu weighed by the layers' sizes, without float and unrotated int8, which only a measurement can justify."""
    int8 = all_int8(menu)
    return menu.only(lambda name, c: c == int8[name] or (c.rule.method != KEEP and c.rule.is_rotated)).weighed(weigh)


def _noise(chosen: Chosen) -> float:
    return sum(choice.effect for choice in chosen.values())


def _candidates(menu: LayerChoices, budget: int, timing: StepTimeModel) -> list[Chosen]:
    """The best plan of the formats that have a kernel; the same with each rung that has none; and with all rungs."""
    fast = {KEEP, INT8.method, LOW_RANK, *timing.fast_methods}
    slow = [rule.method for rule in RUNGS if rule.method not in fast]
    allowed = [fast, *({*fast, method} for method in slow), *([{*fast, *slow}] if len(slow) > 1 else [])]
    menus = [menu.with_methods(methods) for methods in allowed]
    return [each.allocate(budget) for each in menus if each.smallest <= budget] or [menu.allocate(budget)]


def _best_of_the_fast(menu: LayerChoices, plans: Sequence[Chosen], timing: StepTimeModel) -> Chosen:
    seconds = [timing.seconds(plan, menu.size_of(plan)) for plan in plans]
    limit = _SLOWER * min(seconds) + (_UNFELT_SECONDS if timing.model.is_encoder else 0)
    return min((plan for plan, own in zip(plans, seconds, strict=True) if own <= limit), key=_noise)


def choose(menu: LayerChoices, budget: int, timing: StepTimeModel) -> Chosen:
    """The plan for a size, from a weighed menu."""
    int8 = all_int8(menu)
    noise, size = _noise(int8), menu.size_of(int8) - menu.fixed
    harmed = {name for name, c in int8.items() if c.effect > noise * max(0.02, 4 * c.size / size)}
    if budget >= menu.size_of(int8):
        menu = menu.only(lambda name, c: c.rule.method != LOW_RANK)
    elif any(c.rule.method == LOW_RANK for choices in menu.choices.values() for c in choices):
        # It can free more bytes than int8 takes for all other layers. To spend those on float would slow every step.
        menu = menu.only(lambda name, c: c.rule.method != KEEP or name in harmed or c == int8[name])
    mixed = _best_of_the_fast(menu, _candidates(menu, min(budget, menu.size_of(int8)), timing), timing)
    if budget < menu.size_of(int8):
        return mixed
    # Where int8 fits it is preferred, as every loader opens it. A layer gets float only if it stands out by its noise.
    plain = menu.only(
        lambda name, c: c == int8[name] or (name in harmed and c.rule.method in (KEEP, INT8.method))
    ).allocate(budget)
    return mixed if 2 * _noise(mixed) < _noise(plain) else plain


class SizeLimit(Wording):
    """What keeps the default from being larger, and so better."""

    NOTHING = "nothing"
    SPEED = "speed"
    RAM = "RAM"


@dataclass(frozen=True)
class DefaultSize:
    size: int
    limit: SizeLimit
    step: float
    """The time of its step, as a multiple of the fastest plan's."""
    int8_step: float


def default_size(menu: LayerChoices, timing: StepTimeModel) -> DefaultSize:
    """The size of the best plan that fits in memory, and whose step takes about as long as the fastest plan's."""
    menu, room = without_data(menu), timing.room
    int8, top = all_int8(menu), menu.size_of(all_int8(menu))
    # NVFP4 is slightly smaller than W4A8 but loses much more, so the default never goes down to its size.
    lowest = menu.only(lambda name, choice: choice.rule in RUNGS).smallest
    usual_floor = menu.only(lambda name, choice: choice.rule in RUNGS and choice.rule != W3A8).smallest
    largest = max(lowest, min(top, room.weights + room.ram))
    smallest = min(usual_floor, largest)
    sizes = {smallest + (largest - smallest) * step // _SIZES_TRIED for step in range(_SIZES_TRIED + 1)}
    sizes.add(min(largest, max(smallest, room.weights)))
    plans = [(size, plan) for size in sorted(sizes) for plan in _candidates(menu, size, timing)]
    best = _best_of_the_fast(menu, [plan for _, plan in plans], timing)
    size = next(size for size, plan in plans if plan is best)
    fastest = min(timing.seconds(plan, menu.size_of(plan)) for _, plan in plans) or 1.0
    limit = SizeLimit.NOTHING if size == top else SizeLimit.RAM if size == largest else SizeLimit.SPEED
    return DefaultSize(
        size, limit, timing.seconds(best, menu.size_of(best)) / fastest, timing.seconds(int8, top) / fastest
    )
