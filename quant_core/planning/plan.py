"""Turns rules and a family's preset into a plan, which holds a decision for every layer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..backends import Method, PackedBackend, QuantBackend
from ..errors import QuantError, Wording, cut, some
from ..families import Family
from ..layouts import LAYOUTS
from ..registry import DEFAULT_METHOD as DEFAULT_METHOD
from ..registry import build_backend, full_name
from ..support.vocabulary import input_name
from .names import Names
from .remedies import remedy_for_shape

KEEP = "keep"
_WAYS_TO_SELECT_MORE = (("widen", "target_modules"), ("shorten", "exclude_modules"))


class Reason(Wording):
    """Why a layer is left as it is."""

    NO_WEIGHT = "the checkpoint has no weight for it"
    OWN_FORWARD = "it is a custom layer with its own forward code"
    OTHER_LIBRARY = "another library has already quantized it"
    MORE_TENSORS = "it holds more than a weight and a bias"
    TIED = "its weight is tied to another layer's, so a quantized copy would only add bytes"
    ADAPTER = "it is part of a LoRA or another adapter"
    WHOLE_NUMBERS = "it holds integers"
    NAMED_LIKE_TABLE = "its name suggests an embedding table"
    QUANTIZED = "it is already quantized"
    STOCK_LOADER = "Load CLIP would misread it if it were quantized, and stock_formats_only is on"
    HAS_LORA = "it has an unmerged LoRA, which quantizing again would weaken"
    ALREADY_QUANTIZED = "already quantized; use Dequantize Once to start again"
    SCALED_FP8 = "already quantized to fp8"
    KEPT = "kept"
    FITS = "there is room to leave it as it is"
    EXCLUDED = "excluded"
    NOT_TARGETED = "not selected"
    PROTECTED = "sensitive"
    UNBALANCED = "sensitive (its columns differ more than fivefold in size)"
    UNFIT = "shape does not fit"
    WIDTH_IS_READ = "ComfyUI recognises the model by this layer's width, which quantizing would change"


@dataclass(frozen=True)
class Layer:
    """A Linear layer or a token table as the planner sees it, without its weight."""

    name: str
    shape: tuple[int, int]
    is_table: bool = False
    is_fp8: bool = False
    is_quantized: bool = False
    skip_reason: Reason | None = None
    """Why no method can take the layer, if so."""
    width_is_read: bool = False
    """ComfyUI recognises the model by this weight's stored width."""
    dtype: torch.dtype = field(default=torch.bfloat16, compare=False)
    """The dtype that its packed weight will report."""

    @property
    def is_already_quantized(self) -> bool:
        """Whether it is quantized, other than to fp8. No method starts from such a layer unless asked to."""
        return self.is_quantized and not self.is_fp8

    def as_source(self) -> "Layer":
        """Return the layer marked as one that may be decoded and quantized again."""
        return replace(self, is_quantized=False)


@dataclass(frozen=True)
class Rule:
    """A method with its options, and the layers that it applies to."""

    method: str
    options: Mapping[str, Any] = field(default_factory=dict)
    targets: Names = field(default_factory=Names)
    excludes: Names = field(default_factory=Names)
    budget: int = 0
    """If Fit to Memory made the rule, the bytes that it promised not to exceed."""
    origin: str = field(default="", compare=False)
    """Its place in a rules file, for messages."""
    built: QuantBackend | None = field(default=None, compare=False, repr=False)
    """The backend, if it has been built already."""
    node: str = field(default="", compare=False, repr=False)
    """The ComfyUI node that made the rule, for messages."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", full_name(self.method))

    def backend(self) -> QuantBackend | None:
        """None for `keep`. Raises for an unknown method or option."""
        return self.built or (None if self.method == KEEP else build_backend(self.method, self.options))

    @property
    def is_rotated(self) -> bool:
        """False only where the rule turns int8's rotation off."""
        return bool(self.options.get("convrot", True))

    @property
    def is_balanced(self) -> bool:
        return bool(self.options.get("balance_columns"))

    def selects(self, name: str) -> bool:
        return (not self.targets or self.targets.matches(name)) and not self.excludes.matches(name)


@dataclass(frozen=True)
class Recipe:
    """All that the user says about how to quantize: a main method, and rules for particular layers."""

    main: Rule
    """The rule for the layers that no other rule claims."""
    rules: Sequence[Rule] = ()
    protect: bool = True
    """Whether the preset's layers stay in float."""


@dataclass(frozen=True)
class Decision:
    """What happens to one layer: a method with its backend, or the reason why it is left as it is."""

    layer: Layer
    method: str = ""
    backend: QuantBackend | None = None
    reason: Reason | None = None
    """Why the layer is left as it is, when there is no backend."""
    detail: str = ""
    """A fuller wording of the reason."""
    claimed: bool = False
    """Whether one of the rules selects the layer, so that the main method does not apply."""
    named: bool = False
    """The user's rule or selection names the layer."""
    remedy: str = ""
    """Advice on how to quantize a layer whose shape does not fit the method."""

    @property
    def note(self) -> str:
        return self.detail or str(self.reason or "")


@dataclass(frozen=True)
class Plan:
    """A decision for every layer of a model, and the warnings that came up in making them."""

    decisions: list[Decision]
    warnings: list[str]
    family: Family | None
    protect: bool
    may_be_empty: bool
    """Whether it was made for a size, which the model may fit as it is."""

    @property
    def work(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.backend]

    @property
    def all_warnings(self) -> list[str]:
        """The warnings about the rules, and those about what was decided."""
        warnings, harmed_by = [*self.warnings], self.family.harmed_by if self.family else ()
        if count := sum(decision.layer.is_fp8 for decision in self.work):
            warnings.append(
                f"{count} layers start from fp8, which has lost some precision already, and their error is measured "
                "against the fp8 weights. For the best quality, start from the 16-bit model."
            )
        for method in sorted({decision.method for decision in self.work}.intersection(harmed_by)):
            warnings.append(f"{method} is reported to ruin models of this family. Try comfy_kitchen_int4_w4a8.")
        return warnings + drawbacks(self.work)

    def require_work(self) -> None:
        """Refuse a selection that leaves nothing, unless that is because the model is quantized or fits already."""
        if self.may_be_empty or any(
            d.backend or d.reason in (Reason.ALREADY_QUANTIZED, Reason.SCALED_FP8) for d in self.decisions
        ):
            return
        groups: dict[str, list[str]] = {}
        for decision in self.decisions:
            groups.setdefault(decision.note, []).append(decision.layer.name)
        causes = "; ".join(f"{some(names, 2)}: {note}" for note, names in list(groups.items())[:6])
        remedy = next((f" {decision.remedy}" for decision in self.decisions if decision.remedy), "")
        ways = [f"{verb} {name}" for verb, field in _WAYS_TO_SELECT_MORE if (name := input_name(field))]
        ways += filter(None, [input_name("protect_sensitive"), "choose a method that fits these shapes"])
        raise QuantError(
            f"The selection leaves no layer to quantize ({causes}). To select more, {', or '.join(ways)}.{remedy}"
        )


def _label(rule: Rule, number: int) -> str:
    place = f"{rule.origin or rule.node}: " if rule.origin or rule.node else ""
    return f"rule {number} ({place}{rule.method} on {cut(str(rule.targets), 120) or 'all layers'})"


def _fields(rule: Rule) -> tuple[str, str]:
    """What a rule's two lists of names are called where it was written: in a rules file, or in a node or a config."""
    return ("names", "except list") if rule.origin else ("target_modules", "exclude_modules")


def _place(field: str, rule: Rule, index: int, rules: Sequence[Rule]) -> str:
    if index == len(rules):
        return rule.origin or input_name(field) or field
    targets, excludes = _fields(rule)
    place = rule.origin or rule.node or rule.method
    return f"{targets if field == 'target_modules' else excludes} of rule {index + 1} ({place})"


def _claims(layers: Sequence[Layer], rules: Sequence[Rule], protected: Mapping[str, str]) -> dict[str, int]:
    """The index of the rule that takes each layer. Only a rule that names its targets can take a protected one."""
    claims: dict[str, int] = {}
    for index, rule in enumerate(rules):
        names = [x.name for x in layers if rule.selects(x.name) and (rule.targets or x.name not in protected)]
        targets, excludes = _fields(rule)
        if not names:
            raise QuantError(
                f"No layer is left for {_label(rule, index + 1)}. Widen its {targets}, shorten its {excludes}, or "
                "remove the rule."
            )
        if clash := next((name for name in names if name in claims), None):
            other = claims[clash]
            raise QuantError(
                f"Rules overlap: {_label(rules[other], other + 1)} and {_label(rule, index + 1)} both select "
                f"{some(name for name in names if claims.get(name) == other)}. "
                f"Narrow one rule's {targets}, or add those layers to its {excludes}."
            )
        claims.update(dict.fromkeys(names, index))
    return claims


def decide(layer: Layer, rule: Rule, named: bool = False) -> Decision:
    """What becomes of a layer that the rule takes. `named` says that the user named the layer."""
    backend = rule.backend()
    assert backend is not None
    config = backend.config if isinstance(backend, PackedBackend) else Method
    if fault := backend.unfit(layer.shape):
        remedy = remedy_for_shape(backend, layer.shape)
        return Decision(layer, reason=Reason.UNFIT, detail=f"{Reason.UNFIT}: {fault}", remedy=remedy)
    if layer.is_fp8 and layer.is_quantized and config.is_fp8:
        return Decision(layer, reason=Reason.SCALED_FP8)
    if layer.width_is_read and not named and config.layout and LAYOUTS[config.layout].changes_stock_width:
        return Decision(layer, reason=Reason.WIDTH_IS_READ)
    return Decision(layer, rule.method, backend)


def make_plan(
    layers: Sequence[Layer],
    main: Rule,
    rules: Sequence[Rule],
    family: Family | None,
    device: torch.device | None,
    protect: bool = True,
) -> Plan:
    """Decide on every layer, and raise any error before work starts. `main` takes the layers that no rule claims.

    Without a device, the plan is only for its sizes.
    """
    names = [layer.name for layer in layers]
    warnings = []
    backends = [rule.backend() for rule in (*rules, main)]
    for position, (rule, backend) in enumerate(zip((*rules, main), backends, strict=True)):
        if backend is not None and device is not None:
            backend.validate_environment()
            backend.validate_device(device)
        for widget, typed in (("target_modules", rule.targets), ("exclude_modules", rule.excludes)):
            try:
                typed.refuse_loose_numbers(names)
                if typed is rule.targets and (unmatched := typed.unmatched(names)):
                    raise QuantError(" ".join(unmatched))
            except QuantError as error:
                raise QuantError(f"In {_place(widget, rule, position, rules)}, {error}") from error
        place = _place("exclude_modules", rule, position, rules)
        warnings += [f"In {place}, {text}" for text in rule.excludes.unmatched(names)]

    reasons = {x.name: family.protects(x.name, x.shape) for x in layers if family and protect and not x.is_table}
    protected = {name: reason for name, reason in reasons.items() if reason}
    claims = _claims(layers, rules, protected)
    decisions = []
    for layer in layers:
        index = claims.get(layer.name)
        rule, backend = (main, backends[-1]) if index is None else (rules[index], backends[index])
        if layer.skip_reason or layer.is_already_quantized:
            decision = Decision(layer, reason=layer.skip_reason or Reason.ALREADY_QUANTIZED)
        elif main.excludes.matches(layer.name):
            decision = Decision(layer, reason=Reason.EXCLUDED, detail=f"excluded by {input_name('exclude_modules')}")
        elif backend is None:
            decision = Decision(layer, reason=Reason.KEPT, detail="" if index is None else f"kept by rule {index + 1}")
        elif not rule.selects(layer.name):
            decision = Decision(layer, reason=Reason.NOT_TARGETED, detail=f"not in {input_name('target_modules')}")
        elif index is None and layer.name in protected:
            decision = Decision(layer, reason=Reason.PROTECTED, detail=protected[layer.name])
        else:
            # A token table needs a layout that is stored row by row, so it always gets int8.
            method = Rule(DEFAULT_METHOD) if layer.is_table else replace(rule, built=backend)
            decision = decide(layer, method, named=index is not None and bool(rule.targets))
        decisions.append(replace(decision, claimed=index is not None, named=bool(rule.targets)))
    return Plan(decisions, warnings, family, protect, any(rule.budget for rule in rules))


def drawbacks(work: Iterable[Decision]) -> list[str]:
    """Warnings about layers whose width makes their method slower or worse."""
    layers_by_drawback: dict[str, list[str]] = {}
    for decision in work:
        backend, layer = decision.backend, decision.layer
        if isinstance(backend, PackedBackend) and (drawback := backend.config.drawback(layer.shape[1])):
            layers_by_drawback.setdefault(drawback, []).append(layer.name)
    return [f"in {some(names, 2)}, {drawback}." for drawback, names in layers_by_drawback.items()]
