"""What Auto Quantize asks of the allocator: int8 where that fits, and otherwise the best mix of the ladder."""

import math
from collections.abc import Collection, Mapping, Sequence

from .allocation import Choice, Menu
from .formats import INT8, NF4, RUNGS, UNROTATED_INT8, W3A8, W5A8, W6A8, Offer
from .model import Model
from .plan import KEEP, Recipe, Rule


def auto_menu(
    model: Model, rules: Sequence[Rule], offer: Offer, in_int8: Collection[str], calibrated: bool, stock_only: bool
) -> Menu:
    """`in_int8` names the layers that are int8 already. 3 bits and unrotated int8 are safe only with a calibration."""
    left_out = [INT8, NF4] if calibrated else [INT8, NF4, W3A8, UNROTATED_INT8]
    formats = [INT8, *(rule for rule in (*offer.formats, *offer.reserve) if rule not in left_out)]
    # No stock loader reads a token table of fewer than 8 bits.
    menu = Menu.of(model, Recipe(INT8, rules), formats, [INT8] if stock_only else [INT8, W5A8, W6A8])
    weights = {layer.name: math.prod(layer.shape) for layer in model.layers}

    def is_sensible(name: str, choice: Choice) -> bool:
        if name in in_int8:
            return choice.rule.method != INT8.method
        # Only a measured effect can justify float. Another format of 8 bits is as large as int8, and slower.
        return choice.rule.method != KEEP or (calibrated and choice.size >= 2 * weights[name])

    return menu.only(is_sensible)


def all_int8(menu: Menu) -> Mapping[str, Choice]:
    """Rotated int8 for each layer that can take it and does not have it already."""
    return {
        name: next((c for c in choices if c.rule.method == INT8.method and c.rule != UNROTATED_INT8), choices[0])
        for name, choices in menu.choices.items()
    }


def lowest_rung_size(menu: Menu) -> int:
    """NVFP4 is slightly smaller than W4A8, but loses much more, so a default never goes down to its size."""
    return menu.only(lambda name, choice: choice.rule in RUNGS).smallest


def without_guesses(menu: Menu, in_int8: Collection[str]) -> Menu:
    """The menu without float and unrotated int8, which only a measured effect can justify."""
    return menu.only(lambda name, c: name in in_int8 or (c.rule.method != KEEP and c.rule != UNROTATED_INT8))
