"""What a checkpoint's keys alone tell of its model, where there is no ComfyUI to build it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import Tensor

from .. import families
from ..layouts import LAYOUTS, ComfyFormat, comfy_format_of
from ..tensor import is_packed, unwrap
from .components import DIFFUSION_MODEL, TEXT_ENCODER, Component
from .diffusers_names import naming_of
from .other_models import other_kind
from .prefixes import CHECKPOINT, KEY_PREFIXES, PATCHER, behind, stock_prefix
from .stock_loader import StockLoader

_READ_WITH_MARKERS = (
    "model.layers.0.post_attention_layernorm.weight",
    "model.language_model.layers.0.linear_attn.A_log",
    "model.visual.deepstack_merger_list.0.norm.weight",
    "layers.0.self_attn.sinks",
    "encoder.block.23.layer.1.DenseReluDense.wi.weight",
)
"""A key each of encoders like Llama, Qwen3.5, Qwen3-VL, gpt-oss and the first T5-XXL."""
_QWEN3_8B_WIDTH = 4096
_QWEN_35_RENAMED = "model.layers.0.linear_attn.A_log"
"""ComfyUI knows Qwen3.5 only under its published names."""


@dataclass(frozen=True)
class ModelIdentity:
    prefix: str
    """In front of the model's keys. Other keys, such as an all-in-one checkpoint's VAE, are not the model's."""
    family: families.Family | None
    in_diffusers_names: bool
    matrices: list[str]
    """The layers with a 2-D weight, without the prefix, in the order of their numbers."""

    @property
    def component(self) -> Component:
        return TEXT_ENCODER if self.family is families.TEXT_ENCODER else DIFFUSION_MODEL

    def key_of(self, layer: str) -> str:
        return f"{self.prefix}{layer}.weight"

    def other_kind(self, keys: Collection[str]) -> str:
        """What the file is and how to load it, if its loader reads no quantized layers."""
        own = [key.removeprefix(self.prefix) for key in keys if key.startswith(self.prefix)]
        return other_kind(own, self.family is not None)

    def widths_read(self) -> set[str]:
        patterns = map(re.compile, self.family.widths_read if self.family else ())
        return {name for pattern in patterns if (name := next(filter(pattern.fullmatch, self.matrices), None))}


def _has(keys: Collection[str], prefix: str, mark: str) -> bool:
    return any(map(re.compile(f"{re.escape(prefix)}(?:{mark})").match, keys))


def identify(tensors: Mapping[str, Tensor]) -> ModelIdentity:
    present = [prefix for prefix in KEY_PREFIXES if any(key.startswith(prefix) for key in tensors)]
    # Where no family confirms it, any other beginning may be part of the model's own names.
    sure = next((prefix for prefix in present if prefix in (CHECKPOINT, PATCHER)), "")
    sure = sure or "net." * all(key.startswith("net.") for key in tensors)
    marked = [family for family in families.FAMILIES if family.mark]
    tried = [(prefix, family) for prefix in ([sure] if sure else present) for family in marked]
    tried.append((sure, families.TEXT_ENCODER))
    prefix, family = next(((p, family) for p, family in tried if _has(tensors, p, family.mark)), (sure, None))
    keys = [
        key for key, value in tensors.items() if key.startswith(prefix) and key.endswith(".weight") and value.ndim == 2
    ]
    names = [key.removeprefix(prefix).removesuffix(".weight") for key in keys]
    if family is families.TEXT_ENCODER:  # gpt-oss's router is no Linear.
        names = [name for name in names if not name.endswith(".mlp.router")]
    names.sort(key=lambda name: [part.zfill(12) if part.isdigit() else part for part in name.split(".")])
    return ModelIdentity(prefix, family, any(naming_of(behind(p, tensors)) for p in present), names)


class ReleasedLoader(StockLoader):
    """The newest release's loader, judged by the keys. An older one fails with the name of a format it lacks."""

    def __init__(self, identity: ModelIdentity, tensors: Mapping[str, Tensor], architecture: str = "") -> None:
        """`architecture` is llama.cpp's name for an encoder that came without its vision tower."""
        is_model = identity.component is DIFFUSION_MODEL
        super().__init__(identity.component, tensors, stock_prefix(tensors) if is_model else "")
        self._identity, self._architecture = identity, architecture

    def has(self, form: ComfyFormat) -> bool:
        return form.since is not None

    def recognises(self) -> bool | None:
        model = self._identity
        if model.in_diffusers_names or ((model.family or model.prefix) and self.prefix != model.prefix):
            return False
        if model.family is None:
            return None
        is_blind = self._architecture == "qwen3vl" and not any("deepstack" in key for key in self.tensors)
        if is_blind or _QWEN_35_RENAMED in self.tensors:  # Load CLIP takes these for Qwen3 or Llama.
            return False
        read = [self.tensors[model.key_of(name)] for name in model.widths_read()]
        narrowed = any(is_packed(weight) and LAYOUTS[unwrap(weight).layout].changes_stock_width for weight in read)
        return not narrowed and all(map(comfy_format_of, self.weights))

    def _loses_head_scale(self) -> bool:
        """Qwen3 8B has a head of its own. Load CLIP renames that weight, and leaves its scale and marker behind."""
        head = self.tensors.get("lm_head.weight")
        is_qwen3 = "model.layers.0.self_attn.q_norm.weight" in self.tensors
        return is_qwen3 and head is not None and is_packed(head) and head.shape[1] == _QWEN3_8B_WIDTH

    def reads_markers(self) -> bool:
        """Load CLIP builds quantized layers only for T5-XXL and for language models."""
        if self.component is TEXT_ENCODER and self._loses_head_scale():
            return False
        last = self.tensors.get("encoder.block.23.layer.1.DenseReluDense.wi_1.weight")
        is_t5_xxl = last is not None and len(last) == 10240
        return self.component is DIFFUSION_MODEL or is_t5_xxl or any(key in self.tensors for key in _READ_WITH_MARKERS)
