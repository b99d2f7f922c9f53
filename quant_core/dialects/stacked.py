"""The dialect for a stacked weight: each piece in its own dialect under `piece_<n>`, and JSON in `weight_pieces`."""

from ..layers import fitted
from ..layouts.stacked import FLOAT, STACKED, as_packed, pieces_of, stack
from ..packed import Packed
from ..tensor import is_packed, unwrap
from .base import Checkpoint, Dialect, Stored, dialect_for, json_tensor, register_dialect


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    """This dialect is tried last, so the other dialects have already read the pieces."""
    marker, pieces = checkpoint.take_json(prefix + "weight_pieces"), []
    for number, shape in enumerate(marker["shapes"]):
        key = f"{prefix}piece_{number}.weight"
        weight = fitted(checkpoint.take(key), tuple(shape), key)
        pieces.append(unwrap(weight) if is_packed(weight) else as_packed(weight))
    runs = [(int(start), int(length)) for start, length in marker["runs"]]
    if sum(length for _, length in runs) > sum(piece.shape[0] for piece in pieces):
        raise ValueError("it declares more rows than its pieces have")
    return stack(pieces, runs)


def _write(weight: Packed) -> Stored:
    pieces = pieces_of(weight)
    stored = Stored(
        {"weight_pieces": json_tensor({"shapes": [p.shape for p in pieces], "runs": weight.settings["runs"]})}
    )
    for number, piece in enumerate(pieces):
        part = Stored({"weight": piece.codes}) if piece.layout == FLOAT else dialect_for(piece.layout).write(piece)
        # The pieces are views of one buffer, which safetensors cannot store, so they are cloned.
        stored.tensors.update({f"piece_{number}.{name}": tensor.clone() for name, tensor in part.tensors.items()})
        stored.metadata.update({f"piece_{number}.{name}": text for name, text in part.metadata.items()})
    return stored


register_dialect(
    Dialect(
        "stacked", (STACKED,), lambda checkpoint: checkpoint.layers_with("weight_pieces"), _read, _write, priority=100
    )
)
