"""Fit to Memory: give each layer the precision that does least harm to the model's output within a size."""

import heapq
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..backends import PackedBackend
from ..calibration import Calibration
from ..calibration.effect import rounding_noise
from ..calibration.record import SAMPLE_ROWS
from ..config import MixedQuantizeConfig, QuantizeConfig
from ..devices import CPU, Device, usable
from ..errors import QuantError, some
from ..report import format_size
from .names import Names
from .plan import DEFAULT_METHOD, KEEP, Decision, Rule, make_plan
from .presets import GENERIC, PRESETS, TEXT_ENCODER

STOCK_FORMATS = (Rule("fouroversix_nvfp4", {"scale_search": True}), Rule(DEFAULT_METHOD))
"""Not W4A4, whose error lies mostly in the rounding of activations, which is not measured."""
ALL_FORMATS = (Rule("bitsandbytes_nf4", {"scale_search": True}), *STOCK_FORMATS)


@dataclass(frozen=True)
class Choice:
    rule: Rule
    size: int
    effect: float = 0.0


@dataclass(frozen=True)
class Fit:
    rules: tuple[Rule, ...]
    """Those that were given, and then the new ones."""
    size: int
    """Bytes of the whole model under them."""
    choices: Mapping[str, Choice]
    """For each layer that was free."""
    report: str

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


def _upgrade(choices: Sequence[Choice], now: Choice, room: int) -> tuple[float, Choice] | None:
    """The larger choice that fits and takes away most noise for each byte, with that gain."""
    larger = [choice for choice in choices if 0 < choice.size - now.size <= room and choice.effect <= now.effect]
    gains = [((now.effect - choice.effect) / (choice.size - now.size), choice) for choice in larger]
    return max(gains, key=lambda gain: gain[0], default=None)


def allocate(menu: Mapping[str, Sequence[Choice]], budget: int) -> dict[str, Choice]:
    """Start from the smallest choices, which must fit, and buy the best bargain until none is left that fits."""
    chosen = {name: min(choices, key=lambda choice: (choice.size, choice.effect)) for name, choices in menu.items()}
    room = budget - sum(choice.size for choice in chosen.values())
    offers: list[tuple[float, str, Choice]] = []

    def offer(name: str) -> None:
        if found := _upgrade(menu[name], chosen[name], room):
            heapq.heappush(offers, (-found[0], name, found[1]))

    for name in menu:
        offer(name)
    while offers:
        _, name, choice = heapq.heappop(offers)
        if choice.size - chosen[name].size <= room:
            room, chosen[name] = room - (choice.size - chosen[name].size), choice
        offer(name)
    return chosen


def exact_patterns(names: Sequence[str]) -> list[str]:
    """`re:` lines for just these layers, one for each place in a block. A plain name would also match longer ones."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        head, *rest = re.split(r"(?<![^.])(\d+)(?![^.])", name, maxsplit=1)
        groups.setdefault((head, "".join(rest[1:])), []).extend(rest[:1])
    numbers = {key: "".join(found) if len(found) < 2 else f"({'|'.join(found)})" for key, found in groups.items()}
    return [f"re:{re.escape(head)}{number}{re.escape(tail)}" for (head, tail), number in numbers.items()]


def planned_bytes(decision: Decision, size: int) -> int:
    """Of a weight that takes `size` now.

    Some scales take the weight's dtype. That of an fp8 source is not known, so the widest is counted.
    """
    if decision.backend is None:
        return size
    is_half = size == 2 * math.prod(decision.layer.shape)
    return decision.backend.weight_bytes(decision.layer.shape, torch.bfloat16 if is_half else torch.float32)


def _menu(
    calibration: Calibration, rules: Sequence[Rule], formats: Sequence[Rule]
) -> tuple[dict[str, list[Choice]], int]:
    """The choices for each free layer, without their effects yet; and the bytes of everything else."""
    preset = {preset.name: preset for preset in (*PRESETS, GENERIC, TEXT_ENCODER)}.get(calibration.preset)
    # A quantized model stands in for its float source.
    layers = [
        replace(r.layer, is_quantized=r.layer.is_quantized and r.layer.is_fp8) for r in calibration.layers.values()
    ]
    plans = [make_plan(layers, replace(rule, fitted=True), rules, preset, None).decisions for rule in formats]
    menu, fixed = {}, calibration.size
    for record, decisions in zip(calibration.layers.values(), zip(*plans, strict=True), strict=True):
        if decisions[0].claimed:
            fixed += planned_bytes(decisions[0], record.size) - record.size
        elif any(decision.backend for decision in decisions):
            fixed -= record.size
            menu[record.layer.name] = [Choice(Rule(KEEP), record.size)] + [
                Choice(rule if rule.method == d.method else Rule(d.method), planned_bytes(d, record.size))
                for rule, d in zip(formats, decisions, strict=True)
                if d.backend
            ]
    return menu, fixed


def _sensitivities(calibration: Calibration, names: Sequence[str]) -> tuple[dict[str, float], list[str]]:
    """For each Linear among the names; and those that were not measured, which get the median."""
    records = {name: calibration.layers[name] for name in names if calibration.layers[name].rows is not None}
    measured = {name: record.sensitivity / record.probes for name, record in records.items() if record.probes}
    if records and not measured:
        cause = " ".join(calibration.warnings) or "It was made without probes."
        raise QuantError(
            f"The calibration holds no measure of the layers' effect on the output. {cause} "
            "Calibrate again, or choose the layers yourself with Mixed Quant Rules."
        )
    typical = statistics.median(measured.values()) if measured else 0.0
    return {name: measured.get(name, typical) for name in records}, [name for name in records if name not in measured]


def _with_effect(
    calibration: Calibration, name: str, choice: Choice, sensitivity: float, device: torch.device
) -> Choice:
    backend = choice.rule.backend()
    if backend is None or not sensitivity:
        return choice
    if not isinstance(backend, PackedBackend) or backend.unfit((SAMPLE_ROWS, calibration.layers[name].layer.shape[1])):
        raise QuantError(f"Fit to Memory cannot try {choice.rule.method}. Give it built-in methods only.")
    return replace(choice, effect=sensitivity * rounding_noise(calibration, name, backend.config, device))


def _rules(chosen: Mapping[str, Choice], budget: int) -> list[Rule]:
    distinct = {_heading(choice.rule): choice.rule for choice in chosen.values()}
    rules = []
    for heading, rule in sorted(distinct.items()):
        patterns = exact_patterns([name for name, choice in chosen.items() if _heading(choice.rule) == heading])
        rules.append(replace(rule, targets=Names.parse("\n".join(patterns)), fitted=True, budget=budget))
    return rules


def _heading(rule: Rule) -> str:
    return " ".join([rule.method, *(f"{name}={value}" for name, value in rule.options.items())])


def _report(size: int, budget: int, chosen: Mapping[str, Choice], new: Sequence[Rule], warnings: Sequence[str]) -> str:
    counts = Counter(sorted(choice.rule.method for choice in chosen.values()))
    lines = [
        f"Size: {format_size(size)} of the {format_size(budget)} allowed",
        f"Layers: {', '.join(f'{count} {method}' for method, count in counts.items()) or 'none is free'}",
    ]
    if noise := sum(choice.effect for choice in chosen.values()):
        lines.append(f"Predicted signal to noise in the output, from their weights: {-10 * math.log10(noise):.1f} dB")
    lines += [*(f"Warning: {warning}" for warning in warnings), ""]
    if new:
        lines.append("# The rules. The command line reads these lines as a rules file.")
    return "\n".join(lines + [f"{_heading(rule)}: {pattern.text}" for rule in new for pattern in rule.targets.patterns])


def fit_to_memory(
    calibration: Calibration,
    budget: int,
    rules: Sequence[Rule] = (),
    formats: Sequence[Rule] = STOCK_FORMATS,
    compute_device: Device = None,
    advance: Callable[[float], None] = lambda share: None,
) -> Fit:
    """Rules under which the whole model takes at most `budget` bytes. Plans the layers that `rules` leave free.

    Each gets one of `formats` or stays as it is. `advance` is told what share of the work is done.
    """
    device = usable(compute_device) or CPU
    for rule in formats:
        if backend := rule.backend():
            backend.validate_environment()
    menu, fixed = _menu(calibration, rules, formats)
    smallest = fixed + sum(min(choice.size for choice in choices) for choices in menu.values())
    if smallest > budget:
        step = 10 ** (math.floor(math.log10(smallest / 2**30)) - 3)
        raise QuantError(
            f"The model does not fit in {format_size(budget)}. The smallest possible size is {format_size(smallest)}: "
            f"give a size_gb of {math.ceil(smallest / 2**30 / step) * step:.4g} or more."
        )
    sensitivities, unmeasured = _sensitivities(calibration, list(menu))
    for index, (name, choices) in enumerate(menu.items()):
        menu[name] = [_with_effect(calibration, name, c, sensitivities.get(name, 0), device) for c in choices]
        advance((index + 1) / len(menu))
    chosen = allocate(menu, budget - fixed)

    warnings = []
    if unmeasured:
        warnings.append(f"the effect of {some(unmeasured)} was not measured, and is taken to be the median.")
    if any(record.layer.is_quantized and not record.layer.is_fp8 for record in calibration.layers.values()):
        warnings.append("the calibrated model was already quantized. Use these rules on its float source.")
    size, new = fixed + sum(choice.size for choice in chosen.values()), _rules(chosen, budget)
    return Fit((*rules, *new), size, chosen, _report(size, budget, chosen, new, warnings))
