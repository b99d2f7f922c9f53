"""The dialect of NVIDIA Model Optimizer's NVFP4: ComfyUI's keys, but low nibble first and with unswizzled scales."""

import torch

from ..layouts import moves
from ..layouts.scales import ScaleSpec
from ..packed import Packed
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, register_dialect


def _find(checkpoint: Checkpoint) -> list[str]:
    """Only the config distinguishes this dialect from a ComfyUI file that has lost its markers."""
    is_named = str(checkpoint.config.get("quant_method")).startswith("modelopt")
    return checkpoint.layers_with("weight_scale_2") if is_named else []


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    codes = checkpoint.take(prefix + "weight")
    if codes.dtype != torch.uint8 or codes.ndim != 2 or codes.shape[1] % 8:
        raise ValueError(f"a weight of {codes.dtype} and shape {tuple(codes.shape)} is not NVFP4")
    rows, columns = len(codes), 2 * codes.shape[1]
    blocks = checkpoint.take_scale(prefix + "weight_scale", ScaleSpec((rows, columns // 16), "e4m3"))
    optional = {"input_scale": prefix + "input_scale", "pre_scale": prefix + "pre_quant_scale"}
    parts = {name: checkpoint.take(key) for name, key in optional.items() if key in checkpoint.tensors}
    like, scale = (
        Packed("", (rows, columns), UNSTATED_DTYPE, codes, {}),
        checkpoint.take_scale(prefix + "weight_scale_2"),
    )
    return moves.nvfp4(like, codes, blocks, scale, "input_scale" not in parts, **parts)


def _write(weight: Packed) -> Stored:
    raise NotImplementedError("This dialect is only read. Its weights are saved in ComfyUI's dialect.")


register_dialect(Dialect("modelopt", (), _find, _read, _write, priority=25))
