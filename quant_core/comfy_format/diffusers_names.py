"""Recognise a model that has Diffusers' key names, and work out how ComfyUI's tensors are made from its tensors."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import QuantError, some
from ..layouts.stacked import as_packed, select, stack
from ..tensor import is_packed, unwrap, wrap
from . import diffusers_tables as tables
from .diffusers_tables import Flattened, Swapped, Table

_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_LONGCAT_TEXT_WIDTH = 3584


@dataclass(frozen=True)
class Naming:
    """How to recognise one model family under Diffusers' names, and how to rename its keys."""

    family: str
    table: Table
    marks: tuple[str, ...]
    """Keys that the family has under Diffusers' names, and that no model has together under ComfyUI's."""
    is_lookalike: Callable[[Mapping[str, Tensor]], bool] = lambda tensors: False
    """Tells whether the tensors are those of another model that has the same marks."""
    entries_by_keys: Callable[[Collection[str]], Table] = lambda keys: {}
    """Gives the table entries that depend on how many blocks the model has."""


def _has(pattern: str) -> Callable[[Collection[str]], bool]:
    return lambda keys: any(map(re.compile(pattern).match, keys))


NAMINGS = (
    Naming("Flux.1", tables.FLUX, ("x_embedder.weight", "time_text_embed.timestep_embedder.linear_1.weight")),
    Naming("Flux.2", tables.FLUX, ("double_stream_modulation_img.linear.weight", "x_embedder.weight")),
    Naming("Chroma", tables.FLUX, ("distilled_guidance_layer.in_proj.weight", "x_embedder.weight")),
    Naming(
        "LongCat-Image",
        tables.FLUX,
        ("time_embed.timestep_embedder.linear_1.weight", "x_embedder.weight", "context_embedder.weight"),
        lambda tensors: tensors["context_embedder.weight"].shape[-1] != _LONGCAT_TEXT_WIDTH,  # Bria
    ),
    Naming(
        "HunyuanVideo and HunyuanImage",
        tables.HUNYUAN,
        ("context_embedder.token_refiner.refiner_blocks.0.norm1.weight",),
        _has(r"clean_x_embedder\."),  # FramePack
    ),
    Naming(
        "Wan",
        tables.WAN,
        ("condition_embedder.time_proj.weight", "blocks.0.scale_shift_table"),
        _has(r"fps_|patch_short|condition_embedder\.(?!time_|text_|image_)"),  # SkyReels V2, Helios and AnyFlow
    ),
    Naming("LTX", tables.LTX, ("time_embed.emb.timestep_embedder.linear_1.weight", "proj_in.weight")),
    Naming("Z-Image", tables.Z_IMAGE, ("noise_refiner.0.attention.norm_k.weight",)),
    Naming(
        "Lumina 2",
        tables.LUMINA_2,
        ("time_caption_embed.caption_embedder.1.weight", "noise_refiner.0.attn.norm_k.weight"),
        _has("image_index_embedding"),  # OmniGen2, for which ComfyUI keeps Diffusers' names
    ),
    Naming("Ideogram 4", tables.IDEOGRAM_4, ("embed_image_indicator.weight", "layers.0.attention.to_out.0.weight")),
    Naming("Krea 2", tables.KREA_2, ("text_fusion.projector.weight",)),
    Naming("MiniMax H3", tables.MINIMAX_H3, ("token_refiner.refiner_blocks.0.norm1.weight", "audio_proj_in.weight")),
    Naming(
        "Anima and Cosmos Predict2",
        tables.COSMOS,
        ("time_embed.t_embedder.linear_1.weight", "transformer_blocks.0.norm3.linear_1.weight"),
        _has(r"(learnable_pos_embed|crossattn_proj)\."),  # Cosmos 1 and Cosmos 2.5
    ),
    Naming(
        "SD3",
        tables.SD3,
        ("pos_embed.proj.weight", "time_text_embed.text_embedder.linear_1.weight"),
        entries_by_keys=tables.sd3_last_block,
    ),
    Naming("PixArt", tables.PIXART, ("pos_embed.proj.weight", "adaln_single.linear.weight")),
    Naming("AuraFlow", tables.AURA_FLOW, ("joint_transformer_blocks.0.attn.add_k_proj.weight",)),
    Naming(
        "Stable Diffusion and SDXL",
        tables.UNET,
        ("conv_in.weight", "down_blocks.0.resnets.0.time_emb_proj.weight"),
        _has(r"down_blocks\.0\.(temp_convs|motion_modules)\."),  # U-Nets for video
        entries_by_keys=tables.unet_levels,
    ),
)


@dataclass(frozen=True)
class Assembly:
    """How one of ComfyUI's tensors is made from a file's."""

    keys: tuple[str, ...]
    """The file's keys, whose rows are concatenated in this order."""
    is_swapped: bool = False
    is_flattened: bool = False

    @property
    def only_renames(self) -> bool:
        return len(self.keys) == 1 and not self.is_swapped and not self.is_flattened

    def make(self, pieces: list[Tensor]) -> Tensor:
        """Build the tensor from those under `keys`. Packed weights are not requantized."""
        if self.only_renames:
            return pieces[0]
        if self.is_flattened:
            return pieces[0].flatten()
        rows = sum(map(len, pieces))
        runs = [(rows // 2, rows - rows // 2), (0, rows // 2)] if self.is_swapped else [(0, rows)]
        if not any(map(is_packed, pieces)):
            return select(torch.cat(pieces), runs, 0)
        return wrap(stack([unwrap(piece) if is_packed(piece) else as_packed(piece) for piece in pieces], runs))


def naming_of(tensors: Mapping[str, Tensor]) -> Naming | None:
    """Return the model's `Naming`, or None if it has ComfyUI's names or unknown Diffusers names."""
    marked = (naming for naming in NAMINGS if all(key in tensors for key in naming.marks))
    return next((naming for naming in marked if not naming.is_lookalike(tensors)), None)


def _assembly_for(key: str, entries: Mapping[str, tuple[tuple[str, ...], str]]) -> tuple[str, Assembly]:
    """Return the ComfyUI key that `key` goes into and its `Assembly`, by the longest table entry that covers `key`."""
    number = match[0] if (match := _BLOCK_NUMBER.search(key)) else "#"
    parts = key.split(".")
    for length in range(len(parts), 0, -1):
        module = ".".join(parts[:length])
        entry = entries.get(module) or entries.get(_BLOCK_NUMBER.sub("#", f"{module}.", count=1)[:-1])
        if entry is None:
            continue
        (names, target), rest = entry, key.removeprefix(module)
        comfy_key = target.replace("#", number) + rest
        if rest not in ("", ".weight", ".bias"):  # Anything but a layer's weight or bias is only renamed.
            return comfy_key, Assembly((key,))
        keys = tuple(name.replace("#", number) + rest for name in names)
        return comfy_key, Assembly(keys, isinstance(target, Swapped), isinstance(target, Flattened))
    return key, Assembly((key,))


def assemblies(naming: Naming, tensors: Mapping[str, Tensor]) -> dict[str, Assembly]:
    """Return the `Assembly` for each ComfyUI key. Raises if layers that must be joined do not fit together."""
    entries: dict[str, tuple[tuple[str, ...], str]] = {}
    for names, target in (naming.table | naming.entries_by_keys(tensors)).items():
        group = (names,) if isinstance(names, str) else names
        entries |= dict.fromkeys(group, (group, target))
    found = dict(_assembly_for(key, entries) for key in tensors)
    for comfy_key, assembly in found.items():
        if missing := [key for key in assembly.keys if key not in tensors]:
            raise QuantError(
                f"It lacks {some(missing)}, which ComfyUI needs for {comfy_key}. Choose a file with the whole model."
            )
        shapes = [tensors[key].shape for key in assembly.keys]
        if not assembly.only_renames and (len({shape[1:] for shape in shapes}) > 1 or not all(map(len, shapes))):
            raise QuantError(
                f"The shapes of {some(assembly.keys)} cannot be joined into ComfyUI's {comfy_key}, so this is a "
                "variant that Quant Core does not know. Use the loader that the file's download page names."
            )
    return found
