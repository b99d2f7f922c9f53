"""Plans the quantization of a checkpoint from its keys and shapes, and lays out the file that would result."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..backends import Method, PackedBackend
from ..checkpoints import files, state
from ..checkpoints.metadata import carried_over
from ..checkpoints.opening import OpenedFile
from ..comfy_format.all_in_one import encoders_in
from ..comfy_format.identity import ReleasedLoader, identify
from ..comfy_format.prefixes import PATCHER
from ..errors import QuantError
from ..families import GENERIC, TEXT_ENCODER, Family
from ..layouts import comfy_format_of
from ..layouts.float8 import is_plain_fp8
from ..pipeline.survey import survey_file
from ..planning import Decision, Layer, Plan, Reason, Recipe
from ..planning.plan import make_plan
from ..sources.llama_cpp import ARCHITECTURE
from ..tensor import is_packed, unwrap, wrap


@dataclass(frozen=True)
class _WithEncoders(Family):
    """The family of an all-in-one checkpoint. The layers under `prefixes` follow the text encoders' preset."""

    prefixes: tuple[str, ...] = ()

    def protects(self, name: str, shape: tuple[int, int]) -> str | None:
        prefix = next(filter(name.startswith, self.prefixes), None)
        return TEXT_ENCODER.protects(name.removeprefix(prefix), shape) if prefix else super().protects(name, shape)


@functools.lru_cache(maxsize=1024)
def _form(config: Method, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    return wrap(config.empty(shape, dtype))


def _is_foreign(weight: Tensor) -> bool:
    """Return whether the weight is in a format that no released ComfyUI runs."""
    if not is_packed(weight):
        return False
    form = comfy_format_of(unwrap(weight))
    return form is None or form.since is None or form.is_misread(unwrap(weight))


@dataclass(frozen=True)
class PlannedFile:
    """The layout of a file before it is written. The header is written first, so the tensors must match this."""

    forms: dict[str, Tensor]
    """The tensors. Those that are still to be computed are meta tensors."""
    decoded: list[str]
    """The keys of quantized weights that are written in float."""
    loader: ReleasedLoader
    contents: dict[str, Tensor]
    """The same tensors, with any guard that stops ComfyUI from misreading the file."""
    metadata: dict[str, str]

    @functools.cached_property
    def size(self) -> int:
        return files.lay_out(self.contents, self.metadata).size


class FileModel:
    """A checkpoint's layers. The model's are named without their key prefix, and its text encoders' with it."""

    def __init__(self, opened: OpenedFile, requantize: bool = False) -> None:
        self.opened, self.requantize = opened, requantize
        self.identity = model = identify(opened.tensors)
        if kind := model.other_kind(opened.tensors):
            raise QuantError(
                f"{opened.name} cannot be quantized, because its loader cannot read quantized layers. It looks like "
                f"{kind}, without quantizing it."
            )
        if not model.matrices:
            raise QuantError(f"{opened.name} holds no Linear layers of a model to quantize. Choose another file.")
        self.encoders, self.float_encoders = encoders_in(opened.tensors, model)
        self.keys = {name: model.key_of(name) for name in model.matrices}
        self.own_names = set(self.keys)
        layers = survey_file(opened.tensors, model)
        for encoder in self.encoders:
            self.keys |= {encoder.prefix + name: encoder.key_of(name) for name in encoder.matrices}
            layers += [replace(x, name=encoder.prefix + x.name) for x in survey_file(opened.tensors, encoder)]
        self.layers = [self._as_source(layer) for layer in layers]
        family = model.family or GENERIC
        prefixes = tuple(encoder.prefix for encoder in self.encoders)
        self.family = _WithEncoders(**vars(family), prefixes=prefixes) if prefixes else family

    def stored(self, layer: Layer) -> Tensor:
        """Return the layer's weight as the file holds it, which may be a meta tensor. `weight_of` gives its values."""
        return self.opened.tensors[self.keys[layer.name]]

    def weight_of(self, layer: Layer, device: torch.device | None = None) -> Tensor:
        return self.opened.value(self.keys[layer.name])

    def _as_source(self, layer: Layer) -> Layer:
        is_free = self.requantize and (layer.is_already_quantized or _is_foreign(self.stored(layer)))
        return replace(layer.as_source(), is_fp8=False) if is_free else layer

    def with_file_prefix(self, recipe: Recipe) -> Recipe:
        """Let the recipe's names also match with the file's key prefix. `Names.parse` drops ComfyUI's prefixes."""
        prefix = "" if self.identity.prefix.endswith(PATCHER) else self.identity.prefix
        main, *rules = (
            replace(rule, targets=rule.targets.also_behind(prefix), excludes=rule.excludes.also_behind(prefix))
            for rule in (recipe.main, *recipe.rules)
        )
        return replace(recipe, main=main, rules=rules)

    def _unless_done(self, decision: Decision) -> Decision:
        """Skip a weight that already has this method and these options, since requantizing could only add error."""
        weight, backend = self.stored(decision.layer), decision.backend
        if not is_packed(weight) or not isinstance(backend, PackedBackend) or is_plain_fp8(unwrap(weight)):
            return decision
        old, new = unwrap(weight), unwrap(_form(backend.config, decision.layer.shape, decision.layer.dtype))
        if (old.method, old.options) != (new.method, new.options):
            return decision
        return replace(decision, method="", backend=None, reason=Reason.QUANTIZED)

    def plan(self, recipe: Recipe, device: torch.device | None) -> Plan:
        plan = make_plan(self.layers, recipe.main, recipe.rules, self.family, device, recipe.protect)
        plan.require_work()
        return self.finished(plan)

    def finished(self, plan: Plan) -> Plan:
        """Return the plan without needless work, and with advice that names the command line's flags."""
        decisions = [
            replace(d, detail="already quantized; --requantize would quantize it again")
            if d.reason is Reason.ALREADY_QUANTIZED
            else d
            for d in map(self._unless_done, plan.decisions)
        ]
        return replace(plan, decisions=decisions)

    def decoded_form(self, key: str) -> Tensor | None:
        """Return a float meta tensor if `requantize` is on and no released ComfyUI runs this weight's format."""
        weight = self.opened.tensors[key]
        if not (self.requantize and _is_foreign(weight)):
            return None
        return torch.empty(weight.shape, dtype=weight.dtype, device="meta")

    def output(self, plan: Plan, facts: Mapping[str, Any]) -> PlannedFile:
        """Lay out the file that the plan gives. `facts` go into its header."""
        packed = {}
        for decision in plan.work:
            if not isinstance(decision.backend, PackedBackend):
                raise QuantError(f"{decision.method} cannot be written to a file from here. Use a built-in method.")
            layer = decision.layer
            packed[self.keys[layer.name]] = _form(decision.backend.config, layer.shape, layer.dtype)
        done = {self.keys[d.layer.name] for d in plan.decisions if d.reason in (Reason.QUANTIZED, Reason.HAS_LORA)}
        left = (key for key in self.opened.tensors if key not in packed and key not in done)
        decoded = {key: form for key in left if (form := self.decoded_form(key)) is not None}
        forms = self.opened.tensors | packed | decoded
        loader = ReleasedLoader(self.identity, forms, self.opened.metadata.get(ARCHITECTURE, ""))
        linears = [
            self.identity.prefix + layer.name
            for layer in self.layers
            if layer.name in self.own_names and not (layer.skip_reason or layer.is_table)
        ]
        contents, entries = state.guarded(forms, loader, linears, **facts)
        return PlannedFile(forms, list(decoded), loader, contents, carried_over(self.opened.metadata) | entries)
