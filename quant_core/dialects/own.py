"""The pack's own dialect, for any layout that no other dialect stores.

A layer has `weight_codes`, a `weight_part_<name>` for each part, and a JSON description under `weight_layout`.
"""

from ..errors import Unreadable
from ..layouts import LAYOUTS
from ..packed import Packed
from ..support.limits import check_shape
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, dialect_for, json_tensor, register_dialect


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    marker = checkpoint.take_json(prefix + "weight_layout")
    layout, (rows, columns) = marker["layout"], map(int, marker["shape"])
    if layout not in LAYOUTS or dialect_for(layout) is not OWN:
        raise Unreadable(
            f"its format {layout!r} belongs to another pack, which is not installed",
            "Install the node pack that saved it, or update Quant Core if a newer release saved it",
        )
    check_shape("it", (rows, columns))
    parts = {name: checkpoint.take(f"{prefix}weight_part_{name}") for name in marker["parts"]}
    codes = checkpoint.take(prefix + "weight_codes")
    return Packed(layout, (rows, columns), UNSTATED_DTYPE, codes, parts, dict(marker["settings"]))


def _write(weight: Packed) -> Stored:
    marker = {"layout": weight.layout, "shape": weight.shape, "parts": [*weight.parts], "settings": weight.settings}
    parts = {f"weight_part_{name}": part for name, part in weight.parts.items()}
    return Stored({"weight_codes": weight.codes, **parts, "weight_layout": json_tensor(marker)})


OWN = register_dialect(
    Dialect("quant-core", (), lambda checkpoint: checkpoint.layers_with("weight_layout"), _read, _write)
)
