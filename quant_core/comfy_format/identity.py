"""Identify a checkpoint's model from its keys alone, for use where there is no ComfyUI to build it."""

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
"""One key each of the encoders that Load CLIP reads quantized: Llama, Qwen3.5, Qwen3-VL, gpt-oss and the old T5-XXL."""
_QWEN3_8B_WIDTH = 4096
_QWEN_35_RENAMED = "model.layers.0.linear_attn.A_log"
"""A key of Qwen3.5 after renaming. ComfyUI recognises Qwen3.5 only under its published names."""


@dataclass(frozen=True)
class ModelIdentity:
    """What a checkpoint's keys show of its model."""

    prefix: str
    """The prefix of the model's keys. Other keys, such as an all-in-one checkpoint's VAE, are not the model's."""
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
        """Say what the file is and how to load it if its loader reads no quantized layers, and otherwise return ""."""
        own = [key.removeprefix(self.prefix) for key in keys if key.startswith(self.prefix)]
        return other_kind(own, self.family is not None)

    def widths_read(self) -> set[str]:
        """Return the layers from whose number of inputs ComfyUI infers the model's config."""
        patterns = map(re.compile, self.family.widths_read if self.family else ())
        return {name for pattern in patterns if (name := next(filter(pattern.fullmatch, self.matrices), None))}


def _has(keys: Collection[str], prefix: str, mark: str) -> bool:
    return any(map(re.compile(f"{re.escape(prefix)}(?:{mark})").match, keys))


def identify(tensors: Mapping[str, Tensor]) -> ModelIdentity:
    present = [prefix for prefix in KEY_PREFIXES if any(key.startswith(prefix) for key in tensors)]
    # Only these prefixes are certain. Any other may be part of the model's own names, unless a family confirms it.
    certain_prefix = next((prefix for prefix in present if prefix in (CHECKPOINT, PATCHER)), "")
    if not certain_prefix and all(key.startswith("net.") for key in tensors):
        certain_prefix = "net."
    marked = [family for family in families.FAMILIES if family.mark]
    tried = [(prefix, family) for prefix in ([certain_prefix] if certain_prefix else present) for family in marked]
    tried.append((certain_prefix, families.TEXT_ENCODER))
    prefix, family = next(((p, family) for p, family in tried if _has(tensors, p, family.mark)), (certain_prefix, None))
    keys = [
        key for key, value in tensors.items() if key.startswith(prefix) and key.endswith(".weight") and value.ndim == 2
    ]
    names = [key.removeprefix(prefix).removesuffix(".weight") for key in keys]
    if family is families.TEXT_ENCODER:  # gpt-oss's router is not a Linear.
        names = [name for name in names if not name.endswith(".mlp.router")]
    names.sort(key=lambda name: [part.zfill(12) if part.isdigit() else part for part in name.split(".")])
    return ModelIdentity(prefix, family, any(naming_of(behind(p, tensors)) for p in present), names)


class ReleasedLoader(StockLoader):
    """The loader of ComfyUI's newest release, judged from the keys. An older one fails and names the missing format."""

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
        lacks_vision_tower = self._architecture == "qwen3vl" and not any("deepstack" in key for key in self.tensors)
        if lacks_vision_tower or _QWEN_35_RENAMED in self.tensors:  # Load CLIP takes these for Qwen3 or Llama.
            return False
        read = [self.tensors[model.key_of(name)] for name in model.widths_read()]
        narrowed = any(is_packed(weight) and LAYOUTS[unwrap(weight).layout].changes_stock_width for weight in read)
        return not narrowed and all(map(comfy_format_of, self.weights))

    def _loses_head_scale(self) -> bool:
        """Detect a quantized head in Qwen3 8B. Load CLIP renames that weight, but not its scale and marker."""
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
