"""Fit to Memory: give each layer the precision that does least harm to the model's output within a size."""

import heapq
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..backends import PackedBackend
from ..calibration import Calibration
from ..calibration.effect import rounding_noise
from ..calibration.record import SAMPLE_ROWS
from ..config import MixedQuantizeConfig, QuantizeConfig
from ..errors import QuantError, format_size, some, typable_gib
from ..planning.names import Names
from ..planning.plan import KEEP, Decision, Rule, drawbacks, make_plan
from ..planning.presets import TEXT_ENCODER, preset_named
from ..registry import method_options
from ..support.devices import CPU, Device, usable
from .formats import ALL_FORMATS as ALL_FORMATS
from .formats import STOCK_FORMATS

_LARGEST_BATCH = 64
_STAND_IN_BITS = 8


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
    """The bytes that a weight of `size` bytes will take under the decision.

    Some scales take the weight's dtype. That of an fp8 source is not known, so the widest is counted.
    """
    if decision.backend is None:
        return size
    is_half = size == 2 * math.prod(decision.layer.shape)
    return decision.backend.weight_bytes(decision.layer.shape, torch.bfloat16 if is_half else torch.float32)


def _one_token_layers(calibration: Calibration) -> set[str]:
    """The layers that see one token for each picture, such as modulation. The least count is the batch size."""
    counts = {name: record.most_tokens for name, record in calibration.layers.items() if record.most_tokens}
    batch, most = min(counts.values(), default=0), max(counts.values(), default=0)
    if batch > 1 and (batch == most or batch > _LARGEST_BATCH):
        return set()
    return {name for name, count in counts.items() if count == batch}


def _unrounded(rule: Rule) -> Rule:
    """The rule with float activations, if its method has that option and the rule leaves it open."""
    if all(option.name != "float_activations" for option in method_options(rule.method)):
        return rule
    return replace(rule, options={"float_activations": True, **rule.options})


def _is_encoder(calibration: Calibration) -> bool:
    """A text encoder's activations are never rounded."""
    return calibration.preset == TEXT_ENCODER.name


def menu_of(
    calibration: Calibration, rules: Sequence[Rule], formats: Sequence[Rule]
) -> tuple[dict[str, list[Choice]], int]:
    """The choices for each free layer, without their effects yet; and the bytes of everything else."""
    preset = preset_named(calibration.preset)
    layers = [
        replace(r.layer, is_quantized=False) if r.layer.is_stand_in else r.layer for r in calibration.layers.values()
    ]
    # One token takes the time of reading the weight, so rounding it would only add error.
    unrounded = set() if _is_encoder(calibration) else _one_token_layers(calibration)
    for backend in filter(None, (rule.backend() for rule in formats)):
        backend.validate_environment()
    plans = [make_plan(layers, rule, rules, preset, None).decisions for rule in formats]
    menu, fixed = {}, calibration.size
    for record, decisions in zip(calibration.layers.values(), zip(*plans, strict=True), strict=True):
        if decisions[0].claimed:
            fixed += planned_bytes(decisions[0], record.size) - record.size
        elif any(decision.backend for decision in decisions):
            fixed -= record.size
            choices = [
                Choice(rule if rule.method == d.method else Rule(d.method), planned_bytes(d, record.size))
                for rule, d in zip(formats, decisions, strict=True)
                if d.backend
            ]
            if record.layer.name in unrounded:
                # A stock loader rounds their input after all, and would lose far more without the rotation.
                choices = [c for c in choices if c.rule.options.get("convrot", True)] or choices
                choices = [replace(choice, rule=_unrounded(choice.rule)) for choice in choices]
            menu[record.layer.name] = [Choice(Rule(KEEP), record.size), *choices]
    return menu, fixed


def smallest_size(menu: Mapping[str, Sequence[Choice]], fixed: int) -> int:
    return fixed + sum(min(choice.size for choice in choices) for choices in menu.values())


def too_small(budget: int, smallest: int) -> str:
    return (
        f"The model does not fit in {format_size(budget)}. The smallest possible size is {format_size(smallest)}: "
        f"give a size_gb of {typable_gib(smallest)} or more."
    )


def _refuse_coarse_stand_in(calibration: Calibration, names: Iterable[str]) -> None:
    records = (calibration.layers[name] for name in names)
    if coarse := [record.layer.name for record in records if 0 < record.stand_in_bits < _STAND_IN_BITS]:
        raise QuantError(
            f"The calibrated model was already quantized to fewer than {_STAND_IN_BITS} bits ({some(coarse, 2)}), so "
            "it cannot tell what rounding costs its float source. Calibrate the float model or an int8 copy of it. "
            "This calibration still serves the nodes that quantize."
        )


def sensitivities_of(calibration: Calibration, names: Sequence[str]) -> tuple[dict[str, float], list[str]]:
    """The sensitivity of each Linear; and the names of those that were not measured, which get the median."""
    records = {name: calibration.layers[name] for name in names if calibration.layers[name].rows is not None}
    measured = {name: record.sensitivity / record.probes for name, record in records.items() if record.probes}
    if records and not measured:
        cause = " ".join(calibration.warnings)
        raise QuantError(
            "The calibration holds no measure of the layers' effect on the output. Calibrate again, with "
            f"measure_effect on or with probes, or choose the layers yourself with Mixed Quant Rules. {cause}".rstrip()
        )
    typical = statistics.median(measured.values()) if measured else 0.0
    return {name: measured.get(name, typical) for name in records}, [name for name in records if name not in measured]


def with_effect(
    calibration: Calibration,
    name: str,
    choice: Choice,
    sensitivity: float,
    device: torch.device,
    noise_of: Callable[..., float] = rounding_noise,
) -> Choice:
    backend = choice.rule.backend()
    if backend is None or not sensitivity:
        return choice
    if not isinstance(backend, PackedBackend) or backend.unfit((SAMPLE_ROWS, calibration.layers[name].layer.shape[1])):
        raise QuantError(f"Fit to Memory cannot try {choice.rule.method}. Give it built-in methods only.")
    noise = noise_of(calibration, name, backend.config, device, _is_encoder(calibration))
    return replace(choice, effect=sensitivity * noise)


def rules_for(chosen: Mapping[str, Rule], budget: int) -> list[Rule]:
    distinct = {_heading(rule): rule for rule in chosen.values()}
    rules = []
    for heading, rule in sorted(distinct.items()):
        patterns = exact_patterns([name for name, own in chosen.items() if _heading(own) == heading])
        rules.append(replace(rule, targets=Names.parse("\n".join(patterns)), fitted=True, budget=budget))
    return rules


def _heading(rule: Rule) -> str:
    return " ".join([rule.method, *(f"{name}={value}" for name, value in rule.options.items())])


def _report(
    size: int,
    budget: int,
    chosen: Mapping[str, Choice],
    given: Sequence[Rule],
    new: Sequence[Rule],
    warnings: Sequence[str],
) -> str:
    counts = Counter(sorted(choice.rule.method for choice in chosen.values()))
    lines = [
        f"Size: {format_size(size)} of the {format_size(budget)} allowed",
        f"Layers: {', '.join(f'{count} {method}' for method, count in counts.items()) or 'none is free'}",
    ]
    if not any(rule.method != KEEP for rule in (*given, *new)):
        lines.insert(0, "The model fits as it is, so these rules change nothing. Give a smaller size_gb.")
    if noise := sum(choice.effect for choice in chosen.values()):
        lines.append(f"Predicted signal to noise in the output: {-10 * math.log10(noise):.1f} dB")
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
    reserve: Sequence[Rule] = (),
    advice: str = "",
) -> Fit:
    """Rules under which the whole model takes at most `budget` bytes. Plans the layers that `rules` leave free.

    Each gets one of `formats` or stays as it is. If that cannot fit, the slower formats in `reserve` are allowed too,
    and `advice` is added to the warning or the error. The activations are rounded as on `compute_device`. `advance`
    is told what share of the work is done.
    """
    device, warnings = usable(compute_device) or CPU, []
    menu, fixed = menu_of(calibration, rules, formats)
    if reserve and smallest_size(menu, fixed) > budget:
        menu, fixed = menu_of(calibration, rules, (*formats, *reserve))
        names = " or ".join(rule.method for rule in reserve)
        warnings.append(f"to fit, layers may get {names}, which saves memory here but not time. {advice}".rstrip())
    _refuse_coarse_stand_in(calibration, menu)
    if (smallest := smallest_size(menu, fixed)) > budget:
        raise QuantError(f"{too_small(budget, smallest)} {advice}".rstrip())
    sensitivities, unmeasured = sensitivities_of(calibration, list(menu))
    for index, (name, choices) in enumerate(menu.items()):
        menu[name] = [with_effect(calibration, name, c, sensitivities.get(name, 0), device) for c in choices]
        advance((index + 1) / len(menu))
    chosen = allocate(menu, budget - fixed)

    warnings += drawbacks(
        (name, calibration.layers[name].layer.shape[1], c.rule.backend()) for name, c in chosen.items()
    )
    if unmeasured:
        warnings.append(f"the effect of {some(unmeasured)} was not measured, and is taken to be the median.")
    if any(record.layer.is_stand_in for record in calibration.layers.values()):
        warnings.append("the calibrated model was already quantized. Use these rules on its float source.")
    size = fixed + sum(choice.size for choice in chosen.values())
    new = rules_for({name: choice.rule for name, choice in chosen.items()}, budget)
    return Fit((*rules, *new), size, chosen, _report(size, budget, chosen, rules, new, warnings))
