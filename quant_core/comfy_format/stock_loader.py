"""Decide whether ComfyUI's own loader opens a file, and derive the file's guard and the report's sentence from that."""

from collections.abc import Mapping
from functools import cached_property

from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..layouts import OLDEST_HOST, ComfyFormat, comfy_format_of, label
from ..layouts.float8 import FP8
from ..layouts.integer import INT8
from ..packed import Packed
from ..tensor import is_packed, unwrap
from . import guard
from .components import DIFFUSION_MODEL, Component


class StockLoader:
    """A model of ComfyUI's own loader for one file. Subclasses ask a running ComfyUI, or judge from the file's keys."""

    def __init__(self, component: Component, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        """`prefix` is the one that the loader will strip from the file's keys."""
        self.component, self.tensors, self.prefix = component, tensors, prefix
        self.weights = [unwrap(tensor) for tensor in tensors.values() if is_packed(tensor)]

    def has(self, form: ComfyFormat) -> bool:
        """Return whether this ComfyUI knows the format."""
        raise NotImplementedError

    def recognises(self) -> bool | None:
        """Return whether it detects the same model from the packed shapes as from the real ones, or None if unknown."""
        raise NotImplementedError

    def reads_markers(self) -> bool:
        """Return whether it builds quantized layers for this model. Otherwise it mistakes the codes for weights."""
        return True

    def runs(self, weight: Packed) -> bool:
        form = comfy_format_of(weight)
        return form is not None and self.has(form) and not form.is_misread(weight)

    @cached_property
    def reads_tables(self) -> bool:
        """Whether it reads the quantized embeddings.

        It mistakes the codes of any format but int8 and fp8 for weights.
        """
        tables = (t for key, t in self.tensors.items() if self.component.is_token_table(key.removesuffix(".weight")))
        return all(unwrap(table).layout in (INT8, FP8) for table in tables if is_packed(table))

    @cached_property
    def opens(self) -> bool | None:
        """Whether it loads the file correctly, or None if that is not known."""
        quantized = sum(isinstance(tensor, QuantizedTensor) for tensor in self.tensors.values())
        if quantized != sum(map(self.runs, self.weights)) or (
            quantized and not (self.reads_markers() and self.reads_tables)
        ):
            return False
        return self.recognises()

    def oldest_host(self) -> str | None:
        """Return the oldest release of ComfyUI that opens the file, or None if none is known to."""
        needed = [form.since for form in map(comfy_format_of, self.weights) if form]
        if not self.opens or None in needed:
            return None
        return "{}.{}".format(*max(filter(None, needed), default=OLDEST_HOST))

    def guard(self, layer: str | None) -> guard.Guard:
        """Return the guard for a file that it would misread.

        `layer` is a Linear that the file stores under `weight`.
        """
        if layer is not None and self.reads_markers() and self.recognises() is not False:
            return guard.at_layers(self.component, layer)
        if self.component is DIFFUSION_MODEL:
            return guard.by_decoy(self.component, self.prefix, layer)
        return guard.as_another_encoder(self.component)

    def sentence(self, subject: str = "The saved file") -> str:
        """Tell the user which loaders open the file."""
        own, stock = self.component.own_loader, self.component.stock_loader
        formats = [(form, weight) for weight in self.weights if (form := comfy_format_of(weight))]
        unreleased = " and ".join(sorted({label(weight) for form, weight in formats if form.since is None}))
        since, newest = max(((form.since, label(w)) for form, w in formats if form.since), default=(OLDEST_HOST, ""))
        release = "" if since == OLDEST_HOST else "from ComfyUI {}.{} on".format(*since)
        need = f" ComfyUI's built-in loaders read {newest} {release}." if release else ""
        if self.opens is None:
            doubt = f"The model's family was not recognised, so whether {stock} opens it is not known."
            return f"{subject} opens with {own}, if ComfyUI supports this model. {doubt}{need}"
        if not self.opens:
            if unreleased:
                return f"{subject} opens only with {own}. No release of ComfyUI is known to read {unreleased}."
            readable = sum(not form.is_misread(weight) for form, weight in formats) == len(self.weights)
            line = f"{subject} opens only with {own}."
            if need and readable and self.reads_tables and self.reads_markers() and self.recognises():
                line += f"{need} To get a file that they open, update ComfyUI and then save the model again."
            return line
        if unreleased:
            where = f", if that ComfyUI supports {unreleased} as this one does"
        else:
            where = f", {release}" if release else ""
        line = f"{subject} opens with {own}, and without this pack in {stock}{where}."
        if count := sum(form.always_rounds and bool(w.settings.get("full_precision")) for form, w in formats):
            line += (
                f" {stock} may quantize the activations of {count} layers that are set to keep them in float, which "
                "adds some error."
            )
        return line
