"""Converts a checkpoint's keys to ComfyUI's names, without quantizing any weight again."""

from collections.abc import Mapping

from torch import Tensor

from quant_core.checkpoints.opening import packed_if_fp8
from quant_core.comfy_format.diffusers_names import Assembly, assemblies, naming_of
from quant_core.comfy_format.prefixes import KEY_PREFIXES, behind
from quant_core.tensor import is_packed

from ..detection import detect
from .lazy_weights import placeholder


def _assembled(assembly: Assembly, tensors: Mapping[str, Tensor], lazy: bool) -> Tensor:
    """Build one of ComfyUI's tensors from the file's tensors, such as a fused QKV weight from its three parts."""
    pieces = [tensors[key] for key in assembly.keys]
    if assembly.only_renames or assembly.is_flattened or pieces[0].ndim != 2:
        return assembly.make(pieces)
    pieces = [packed_if_fp8(piece) for piece in pieces]
    if lazy and not any(map(is_packed, pieces)):
        shape = (sum(map(len, pieces)), pieces[0].shape[1])
        return placeholder(shape, pieces[0].dtype, lambda: assembly.make(pieces))
    return assembly.make(pieces)


def in_comfyui_names(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], lazy: bool = False
) -> tuple[dict[str, Tensor], list[str]]:
    """The diffusion model's tensors, and the keys of a file's other parts, such as an all-in-one checkpoint's VAE.

    With `lazy`, float weights that have to be joined come as placeholders.
    """
    for prefix in KEY_PREFIXES:
        inside = behind(prefix, tensors)
        # Rename first, because ComfyUI mistakes some models with Diffusers' names for other models.
        if naming := naming_of(inside):
            inside = {own: _assembled(assembly, inside, lazy) for own, assembly in assemblies(naming, inside).items()}
        if inside and detect(inside, metadata) is not None:
            return inside, [key for key in tensors if not key.startswith(prefix)]
    return {}, list(tensors)
