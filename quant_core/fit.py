"""Fit to Memory: the allocator's choices for a calibrated model, as rules that any quantize node takes."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from .calibration import Calibration
from .calibration.effect import Effects, safe_choices
from .config import MixedQuantizeConfig, QuantizeConfig
from .errors import QuantError, format_size, some
from .families import family_named
from .planning import Names, Recipe, Rule
from .planning.allocation import Choice, LayerChoices
from .planning.formats import INT8, STOCK_FORMATS
from .planning.model import Model
from .planning.plan import KEEP, drawbacks
from .support.devices import CPU, Device, usable


@dataclass(frozen=True)
class Fit:
    rules: tuple[Rule, ...]
    """Those that were given, and then the new ones."""
    size: int
    """The bytes of the whole model under them."""
    choices: Mapping[str, Choice]
    """For each layer that was free."""
    budget: int
    warnings: Sequence[str]

    @property
    def report(self) -> str:
        counts = Counter(sorted(choice.rule.method for choice in self.choices.values()))
        lines = [
            f"Size: {format_size(self.size)} of the {format_size(self.budget)} allowed",
            f"Layers: {', '.join(f'{count} {method}' for method, count in counts.items()) or 'none is free'}",
        ]
        if all(rule.method == KEEP for rule in self.rules):
            lines.insert(0, "The model fits as it is, so these rules change nothing. Give a smaller size.")
        if noise := sum(choice.effect for choice in self.choices.values()):
            lines.append(f"Predicted signal to noise in the output: {-10 * math.log10(noise):.1f} dB")
        lines += [*(f"Warning: {warning}" for warning in self.warnings), ""]
        if new := _as_rules(self.choices, self.budget):
            lines.append("# The rules. The command line reads these lines as a rules file.")
        return "\n".join(lines + [f"{_heading(rule)}: {name.text}" for rule in new for name in rule.targets.patterns])

    def __str__(self) -> str:
        return self.report

    def config(self) -> MixedQuantizeConfig:
        """The rules, for a model outside ComfyUI."""
        configs = []
        for rule in (rule for rule in self.rules if rule.method != KEEP):
            targets, excludes = ([f"re:{p.regex.pattern}" for p in n.patterns] for n in (rule.targets, rule.excludes))
            configs.append(QuantizeConfig(rule.method, "dynamic", targets or None, excludes, dict(rule.options)))
        if not configs:
            raise QuantError("The model fits as it is, so there is nothing to quantize.")
        return MixedQuantizeConfig(configs)


def exact_patterns(names: Sequence[str]) -> list[str]:
    """`re:` lines for just these layers, one for each place in a block. A plain name would also match longer ones."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        head, *rest = re.split(r"(?<![^.])(\d+)(?![^.])", name, maxsplit=1)
        groups.setdefault((head, "".join(rest[1:])), []).extend(rest[:1])
    numbers = {key: "".join(found) if len(found) < 2 else f"({'|'.join(found)})" for key, found in groups.items()}
    return [f"re:{re.escape(head)}{number}{re.escape(tail)}" for (head, tail), number in numbers.items()]


def _heading(rule: Rule) -> str:
    return " ".join([rule.method, *(f"{name}={value}" for name, value in rule.options.items())])


def _as_rules(chosen: Mapping[str, Choice], budget: int) -> list[Rule]:
    rules = []
    for heading, rule in sorted({_heading(choice.rule): choice.rule for choice in chosen.values()}.items()):
        patterns = exact_patterns([name for name, choice in chosen.items() if _heading(choice.rule) == heading])
        rules.append(replace(rule, targets=Names.parse("\n".join(patterns)), budget=budget, built=None))
    return rules


def _float_source(calibration: Calibration) -> Model:
    """The calibrated model. Where a quantized layer stood in for a float one, the plan is for the float one."""
    records = calibration.layers.values()
    layers = [record.layer.as_source() if record.layer.is_already_quantized else record.layer for record in records]
    return Model(layers, {r.layer.name: r.size for r in records}, calibration.size, family_named(calibration.preset))


def fit_to_memory(
    calibration: Calibration,
    budget: int,
    rules: Sequence[Rule] = (),
    formats: Sequence[Rule | str] = STOCK_FORMATS,
    compute_device: Device = None,
    advance: Callable[[float], None] = lambda share: None,
    reserve: Sequence[Rule] = (),
    advice: str = "",
    in_float: Collection[str] = (),
) -> Fit:
    """Rules under which the whole model takes at most `budget` bytes. Plans the layers that `rules` leave free.

    Each gets one of `formats` or stays as it is. If that cannot fit, the slower formats in `reserve` are allowed too,
    and `advice` is added to the warning or the error. The activations are rounded as on `compute_device`. `advance`
    is told what share of the work is done. The layers `in_float` stay as they are.
    """
    if isinstance(formats, str) or not formats:
        raise QuantError(f"formats must be a list of methods, such as ['w4a8', 'int8'], not {formats!r}.")
    offered = [form if isinstance(form, Rule) else Rule(form) for form in (*formats, *reserve)]
    menu, device = (
        LayerChoices.of(_float_source(calibration), Recipe(INT8, rules), offered),
        usable(compute_device) or CPU,
    )
    menu = menu.only(lambda name, choice: name not in in_float or choice.rule.method == KEEP)
    menu = safe_choices(menu, calibration, device).avoiding(reserve, budget)
    if coarse := [name for name in menu.choices if 0 < calibration.layers[name].quantized_bits < 8]:
        raise QuantError(
            f"The calibrated model was already quantized to fewer than 8 bits ({some(coarse, 2)}), so it cannot tell "
            "what rounding costs its float source. Calibrate the float model or an int8 copy of it. This calibration "
            "still serves the nodes that quantize."
        )
    menu.require_fit(budget, advice)
    effects = Effects(calibration, menu.choices, device)
    chosen = menu.weighed(effects, advance).allocate(budget)

    warnings = [*drawbacks(menu.plan({name: choice.rule for name, choice in chosen.items()}).work), *effects.warnings]
    if slow := {choice.rule.method for choice in chosen.values()} & {rule.method for rule in reserve}:
        warnings.append(
            f"to fit, layers get {some(sorted(slow))}, which saves memory here but not time. {advice}".strip()
        )
    if any(record.layer.is_already_quantized for record in calibration.layers.values()):
        warnings.append("the calibrated model was already quantized. Use these rules on its float source.")
    return Fit((*rules, *_as_rules(chosen, budget)), menu.size_of(chosen), chosen, budget, warnings)
