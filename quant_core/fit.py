"""Implements Fit to Memory, which turns the allocator's choices into rules that any quantize node accepts."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from .calibration import Calibration
from .calibration.effect import Effects, safe_choices, with_balanced_choices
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
    """The result of `fit_to_memory`."""

    rules: tuple[Rule, ...]
    """The rules that were given, followed by the new ones."""
    size: int
    """The bytes of the whole model under those rules."""
    choices: Mapping[str, Choice]
    """The choice for each layer that the allocator decided."""
    budget: int
    warnings: Sequence[str]

    @property
    def report(self) -> str:
        counts = Counter(sorted(choice.rule.method for choice in self.choices.values()))
        lines = [
            f"Size: {format_size(self.size)} of the {format_size(self.budget)} allowed",
            f"Layers: {', '.join(f'{count} {method}' for method, count in counts.items()) or 'none left to decide'}",
        ]
        if all(rule.method == KEEP for rule in self.rules):
            lines.insert(0, "The model fits as it is, so these rules change nothing. Give a smaller size.")
        if noise := sum(choice.effect for choice in self.choices.values()):
            lines.append(
                f"Predicted signal-to-noise ratio of the output: {-10 * math.log10(noise):.1f} dB (higher is better)"
            )
        lines += [*(f"Warning: {warning}" for warning in self.warnings), ""]
        if new := _as_rules(self.choices, self.budget):
            lines.append("# The rules. The command line reads these lines as a rules file.")
        return "\n".join(lines + [f"{_heading(rule)}: {name.text}" for rule in new for name in rule.targets.patterns])

    def __str__(self) -> str:
        return self.report

    def config(self) -> MixedQuantizeConfig:
        """Return the rules as a config, for a model outside ComfyUI."""
        configs = []
        for rule in (rule for rule in self.rules if rule.method != KEEP):
            targets, excludes = ([f"re:{p.regex.pattern}" for p in n.patterns] for n in (rule.targets, rule.excludes))
            configs.append(QuantizeConfig(rule.method, "dynamic", targets or None, excludes, dict(rule.options)))
        if not configs:
            raise QuantError("The model fits as it is, so there is nothing to quantize.")
        return MixedQuantizeConfig(configs)


def exact_patterns(names: Sequence[str]) -> list[str]:
    """Return `re:` lines that match exactly these layers, one for each kind of layer in the numbered blocks.

    A plain name would not do, because it also matches longer names.
    """
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        head, *rest = re.split(r"(?<![^.])(\d+)(?![^.])", name, maxsplit=1)
        groups.setdefault((head, "".join(rest[1:])), []).extend(rest[:1])
    numbers = {
        key: "".join(block_numbers) if len(block_numbers) < 2 else f"({'|'.join(block_numbers)})"
        for key, block_numbers in groups.items()
    }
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
    """Describe the calibrated model. If a quantized copy was calibrated, describe its float source."""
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
    balance_columns: bool = False,
) -> Fit:
    """Return rules under which the whole model takes at most `budget` bytes.

    Each layer that `rules` do not decide gets one of `formats`, or stays as it is. If that cannot fit, the slower
    formats in `reserve` are allowed too, and `advice` is added to the warning or the error. Activations are quantized
    as they would be on `compute_device`. `advance` gets the share of the work that is done. The layers `in_float` stay
    as they are. `balance_columns` allows that option where it gains, although the file then needs this pack to open.
    """
    if isinstance(formats, str) or not formats:
        raise QuantError(f"formats must be a list of methods, such as ['w4a8', 'int8'], not {formats!r}.")
    offered = [form if isinstance(form, Rule) else Rule(form) for form in (*formats, *reserve)]
    device = usable(compute_device) or CPU
    layer_choices = LayerChoices.of(_float_source(calibration), Recipe(INT8, rules), offered)
    layer_choices = layer_choices.only(lambda name, choice: name not in in_float or choice.rule.method == KEEP)
    layer_choices = safe_choices(layer_choices, calibration, device).avoiding(reserve, budget)
    if coarse := [name for name in layer_choices.choices if 0 < calibration.layers[name].quantized_bits < 8]:
        raise QuantError(
            f"The calibrated model was already quantized to fewer than 8 bits ({some(coarse, 2)}), so the calibration "
            "cannot tell how much each format would harm the original model. Calibrate the float model or an int8 "
            "copy of it. You can still connect this calibration to the quantize nodes."
        )
    layer_choices.require_fit(budget, advice)
    if balance_columns:
        layer_choices = with_balanced_choices(layer_choices, calibration)
    effects = Effects(calibration, layer_choices.choices, device)
    chosen = layer_choices.weighed(effects, advance).allocate(budget)

    warnings = [
        *drawbacks(layer_choices.plan({name: choice.rule for name, choice in chosen.items()}).work),
        *effects.warnings,
    ]
    if slow := {choice.rule.method for choice in chosen.values()} & {rule.method for rule in reserve}:
        warnings.append(
            f"to fit this size, some layers get {some(sorted(slow))}, which saves memory on this device but is not "
            f"faster. {advice}".strip()
        )
    if any(record.layer.is_already_quantized for record in calibration.layers.values()):
        warnings.append(
            "the calibrated model was already quantized. Use these rules on the original model, not on the quantized "
            "one."
        )
    return Fit((*rules, *_as_rules(chosen, budget)), layer_choices.size_of(chosen), chosen, budget, warnings)
