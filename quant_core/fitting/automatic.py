"""Auto Quantize's plan: int8 if that fits, and else the best of the ladder, with a calibration or without."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..calibration import Calibration, LayerRecord
from ..calibration.effect import estimated_noise
from ..planning.plan import DEFAULT_METHOD, KEEP, Rule
from ..planning.presets import TEXT_ENCODER
from .fit import Choice, allocate, menu_of, sensitivities_of, smallest_size, with_effect
from .formats import LADDER, Offer

Menu = dict[str, list[Choice]]
_RUNGS = [rule.method for rule in LADDER[:4]]
_THREE_BITS, _TABLE_RUNGS = _RUNGS[0], _RUNGS[2:]
_UNUSED = 1e-3
_INT8 = Rule(DEFAULT_METHOD)
_ERRORS = dict(zip((rule.method for rule in LADDER), (0.145, 0.071, 0.039, 0.02, 0.0085), strict=False))
_NVFP4_ERROR = 0.085
"""Of a typical weight, without a calibration."""


def _plain_noise(choice: Choice) -> float:
    return 0.0 if choice.rule.method == KEEP else _ERRORS.get(choice.rule.method, _NVFP4_ERROR) ** 2


def _is_rotated_int8(choice: Choice) -> bool:
    return choice.rule.method == DEFAULT_METHOD and choice.rule.options.get("convrot", True)


@dataclass(frozen=True)
class Planner:
    model: Calibration
    """The source as it is, with the layers that may be rounded again marked as not quantized."""
    settled: Collection[str]
    """Those of them that are int8 already, and so are kept in place of that."""
    rules: Sequence[Rule]
    offer: Offer
    calibrated: bool
    narrow_tables: bool = True
    """Whether a token table may get 5 or 6 bits, which no stock loader reads."""

    def _formats(self, with_reserve: bool) -> list[Rule]:
        offered = [*self.offer.formats, *self.offer.reserve * with_reserve]
        formats = [rule for rule in offered if rule != _INT8 and not rule.method.startswith("bitsandbytes")]
        return [_INT8, *(rule for rule in formats if self.calibrated or rule.method != _THREE_BITS)]

    def _menu(self, model: Calibration, with_reserve: bool) -> tuple[Menu, int]:
        formats = self._formats(with_reserve)
        menu, fixed = menu_of(model, self.rules, formats)
        for name, (keep, *choices) in menu.items():
            layer = model.layers[name].layer
            if layer.is_table:
                rungs = [rule for rule in formats if rule.method in _TABLE_RUNGS and self.narrow_tables]
                backends = [(rule, backend) for rule in rungs if (backend := rule.backend())]
                sized = [(r, b.weight_bytes(layer.shape, layer.dtype)) for r, b in backends if not b.unfit(layer.shape)]
                choices = [choices[0], *(Choice(rule, size) for rule, size in sized)]
            if name in self.settled:
                menu[name] = [keep, *(choice for choice in choices if choice.rule.method != DEFAULT_METHOD)]
            else:  # To keep another format of 8 bits would save no time.
                menu[name] = [keep, *choices] if keep.size >= 2 * math.prod(layer.shape) else choices
        return menu, fixed

    def _in_int8(self, menu: Menu) -> dict[str, Choice]:
        return {name: next(filter(_is_rotated_int8, choices), choices[0]) for name, choices in menu.items()}

    @property
    def int8_size(self) -> int:
        menu, fixed = self._menu(self.model, False)
        return fixed + sum(choice.size for choice in self._in_int8(menu).values())

    @property
    def smallest(self) -> int:
        """The size at 4.5 bits, or at 3.5 with a calibration."""
        return smallest_size(*self._menu(self.model, True))

    @property
    def floor(self) -> int:
        """The same on the ladder. NVFP4 is a hair smaller than 4 bits there, which is not worth what it loses."""
        menu, fixed = self._menu(self.model, True)
        rungs = {name: [c for c in choices if c.rule.method in _RUNGS] or choices for name, choices in menu.items()}
        return smallest_size(rungs, fixed)

    def with_statistics(self, calibration: Calibration) -> Calibration:
        """The source's own layers and sizes, and what the calibration saw in them. Raises if it is another model's."""
        own = self.model.layers
        shapes = {name: record.layer.shape for name, record in own.items() if record.rows is not None}
        records: dict[str, LayerRecord] = dict(own)
        for name, seen in calibration.match_shapes(shapes, lambda name: own[name].rows).items():
            records[name] = replace(
                seen, layer=own[name].layer, size=own[name].size, rows=own[name].rows, stand_in_bits=0.0
            )
        return replace(self.model, layers=records, warnings=calibration.warnings)

    def choose(
        self,
        budget: int,
        calibration: Calibration | None = None,
        device: torch.device | None = None,
        advance: Callable[[], None] = lambda: None,
    ) -> tuple[Mapping[str, Choice], int]:
        """A choice for each free layer, and the model's size under them. That is the floor if the budget is less."""
        model = self.with_statistics(calibration) if calibration else self.model
        menu, fixed = self._menu(model, False)
        if budget >= self.int8_size:
            chosen = self._in_int8(menu)
        else:
            if smallest_size(menu, fixed) > budget:
                menu, fixed = self._menu(model, True)
            is_measured = device is not None and any(record.probes for record in model.layers.values())
            sensitivities, missed = sensitivities_of(model, list(menu)) if is_measured else ({}, [])
            if model.preset == TEXT_ENCODER.name and sensitivities:  # Many run on past the block whose output is used.
                least = min(sensitivities.values()) * _UNUSED
                sensitivities |= {name: least for name in missed if model.layers[name].inputs}
            for name, choices in menu.items():
                if name in sensitivities and device is not None:
                    menu[name] = [
                        with_effect(model, name, c, sensitivities[name], device, estimated_noise) for c in choices
                    ]
                else:
                    menu[name] = _by_size_alone(model.layers[name], choices, name in self.settled, is_measured)
                advance()
            chosen = allocate(menu, budget - fixed)
        return chosen, fixed + sum(choice.size for choice in chosen.values())


def _by_size_alone(record: LayerRecord, choices: list[Choice], is_settled: bool, is_measured: bool) -> list[Choice]:
    """Each weight counts alike, so the layers end on two neighbouring rungs, with the small ones on the higher.

    Among measured layers this is a token table, whose noise is taken to reach the output as it is.
    """
    sensitivity = 1.0 if is_measured else math.prod(record.layer.shape) ** 0.9
    sensible = [c for c in choices if c.rule.options.get("convrot", True) and (is_settled or c.rule.method != KEEP)]
    return [replace(choice, effect=sensitivity * _plain_noise(choice)) for choice in sensible]
