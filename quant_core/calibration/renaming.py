"""Let a calibration from ComfyUI serve a file that has Diffusers' or transformers' names for the same layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from ..comfy_format.diffusers_names import Assembly, assemblies, naming_of
from ..comfy_format.encoder_names import encoder_keys
from ..comfy_format.prefixes import without_wrapper
from ..tensor import is_packed
from .record import Calibration, sample_rows


def _assemblies(tensors: Mapping[str, Tensor]) -> dict[str, Assembly]:
    """Return how each weight matrix is assembled from the file's tensors, by ComfyUI's name for its layer."""
    if naming := naming_of(tensors):
        found = assemblies(naming, tensors)
    else:
        found = {own: Assembly((key,)) for key, own in encoder_keys(tensors).items()}
    return {
        own.removesuffix(".weight"): assembly
        for own, assembly in found.items()
        if own.endswith(".weight") and tensors[assembly.keys[0]].ndim == 2
    }


def under_file_names(
    calibration: Calibration, tensors: Mapping[str, Tensor], value_of: Callable[[str], Tensor]
) -> Calibration:
    """Return the calibration under the file's layer names. Raises if it is another model's.

    `tensors` gives the shapes of the file's tensors, and `value_of` reads one. Layers that ComfyUI fuses have the same
    inputs, so each gets the fused layer's Hessian, and a share of its sensitivity in proportion to its rows.
    """
    recorded = {without_wrapper(name) for name, record in calibration.layers.items() if record.rows is not None}
    layers = {name: assembly for name, assembly in _assemblies(tensors).items() if name in recorded}
    if all(assembly.keys == (f"{name}.weight",) for name, assembly in layers.items()):
        return calibration  # It was made under the file's own names.

    def joined_rows(name: str) -> Tensor:
        pieces = [value_of(key) for key in layers[name].keys]
        return sample_rows(layers[name].make([piece if is_packed(piece) else piece.bfloat16() for piece in pieces]))

    shapes = {
        name: (sum(len(tensors[key]) for key in assembly.keys), tensors[assembly.keys[0]].shape[1])
        for name, assembly in layers.items()
    }
    records = {}
    for name, record in calibration.match_shapes(shapes, joined_rows).items():
        for key in layers[name].keys:
            own, rows = key.removesuffix(".weight"), len(tensors[key])
            share = rows / shapes[name][0]
            records[own] = replace(
                record,
                layer=replace(record.layer, name=own, shape=(rows, shapes[name][1])),
                size=round(record.size * share),
                rows=record.rows if layers[name].only_renames else sample_rows(value_of(key)),
                sensitivity=record.sensitivity * share,
                outputs=record.outputs if layers[name].only_renames else None,
            )
    return replace(calibration, layers=records)
