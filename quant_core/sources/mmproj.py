"""Convert an mmproj file, in which llama.cpp stores an encoder's vision tower, to ComfyUI's names and shapes."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import QuantError
from ..layouts.stacked import as_packed, stack
from ..tensor import is_packed, to_float, unwrap, wrap

Tensors = dict[str, Tensor]
_BLOCK = re.compile(r"v\.blk\.(\d+)\.(\w+)\.(\w+)")
_PATCH, _POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"


@dataclass(frozen=True)
class _Tower:
    """How to convert one kind of vision tower."""

    architecture: str
    """llama.cpp's name for the architecture of the text model that the tower belongs to."""
    names: Mapping[str, str]
    """Maps llama.cpp's names outside the blocks to ComfyUI's. A name is that of a tensor or of a whole layer."""
    blocks: str
    block_names: Mapping[str, str]
    restore: Callable[[Tensors], None]
    """Undoes the converter's changes to the values, under llama.cpp's names."""
    output: tuple[str, int]
    """The tensor and the axis whose size is the text model's hidden size."""


def _floats(value: Tensor) -> Tensor:
    return to_float(value, torch.float32) if is_packed(value) else value


def _joined(pieces: list[Tensor]) -> Tensor:
    if not any(map(is_packed, pieces)):
        return torch.cat(pieces)
    packed = [unwrap(piece) if is_packed(piece) else as_packed(piece) for piece in pieces]
    return wrap(stack(packed, [(0, sum(map(len, pieces)))]))


def _unswap(tensors: Tensors) -> None:
    """Swap `ffn_up` and `ffn_down` back. Converters before mid-2025 gave them each other's names."""
    down, attention = (tensors.get(f"v.blk.0.{name}.weight") for name in ("ffn_down", "attn_out"))
    if down is not None and attention is not None and len(down) != len(attention):
        swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        moved = {key: tensors.pop(key) for key in list(tensors) if re.search(r"\.ffn_(up|down)\.", key)}
        tensors |= {re.sub("ffn_(up|down)", lambda m: swapped[m[0]], key): value for key, value in moved.items()}


def _restore_qwen(tensors: Tensors) -> None:
    _unswap(tensors)
    tensors[_PATCH] = torch.stack([_floats(tensors.pop(key)) for key in (_PATCH, f"{_PATCH}.1")], dim=2)
    for key in [key for key in tensors if ".attn_q." in key]:
        pieces = [tensors.pop(key.replace(".attn_q.", f".attn_{letter}.")) for letter in "qkv"]
        tensors[key.replace(".attn_q.", ".attn_qkv.")] = _joined(pieces)
    # llama.cpp numbers the DeepStack mergers by the block that they follow, and ComfyUI numbers them from 0.
    stacked = {key: tensors.pop(key) for key in list(tensors) if key.startswith("v.deepstack.")}
    blocks = sorted({int(key.split(".")[2]) for key in stacked})
    for key, value in stacked.items():
        block, name = key.split(".", 3)[2:]
        tensors[f"visual.deepstack_merger_list.{blocks.index(int(block))}.{name.replace('fc', 'linear_fc')}"] = value


def _restore_gemma_3(tensors: Tensors) -> None:
    _unswap(tensors)
    tensors["mm.soft_emb_norm.weight"] = tensors["mm.soft_emb_norm.weight"].float() - 1


def _channels_last(value: Tensor, leading: int) -> Tensor:
    """Reorder a patch from llama.cpp's channels-first order to Gemma 4's channels-last."""
    flat = _floats(value).flatten(leading)
    return flat.unflatten(-1, (3, -1)).transpose(-1, -2).flatten(-2)


def _restore_gemma_4(tensors: Tensors) -> None:
    tensors[_PATCH] = _channels_last(tensors[_PATCH], 1)


def _restore_unified(tensors: Tensors) -> None:
    _restore_gemma_4(tensors)
    for key in ("v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        tensors[key] = _channels_last(tensors[key], 0)
    tensors[_POSITIONS] = _floats(tensors[_POSITIONS]).transpose(0, 1).contiguous()


_QWEN_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_QKV = {f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"}
_GATED = {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_GEMMA_4_LINEARS = _QKV | _GATED | {"attn_out": "self_attn.o_proj"}
_GEMMA_4_PROJECTION = {"mm.input_projection": "multi_modal_projector.embedding_projection"}
_TOWERS = {
    "qwen2.5vl_merger": _Tower(
        "qwen2vl",
        {
            "v.patch_embd": "visual.patch_embed.proj",
            "v.post_ln": "visual.merger.ln_q",
            "mm.0": "visual.merger.mlp.0",
            "mm.2": "visual.merger.mlp.2",
        },
        "visual.blocks",
        _QWEN_BLOCK | _GATED,
        _restore_qwen,
        ("mm.2.weight", 0),
    ),
    "qwen3vl_merger": _Tower(
        "qwen3vl",
        {
            "v.patch_embd": "visual.patch_embed.proj",
            "v.position_embd": "visual.pos_embed",
            "v.post_ln": "visual.merger.norm",
            "mm.0": "visual.merger.linear_fc1",
            "mm.2": "visual.merger.linear_fc2",
        },
        "visual.blocks",
        _QWEN_BLOCK | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
        _restore_qwen,
        ("mm.2.weight", 0),
    ),
    "gemma3": _Tower(
        "gemma3",
        {
            "v.patch_embd": "vision_model.embeddings.patch_embedding",
            "v.position_embd": "vision_model.embeddings.position_embedding",
            "v.post_ln": "vision_model.post_layernorm",
            "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
            "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
        },
        "vision_model.encoder.layers",
        _QKV
        | {"attn_out": "self_attn.out_proj", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
        | {"ln1": "layer_norm1", "ln2": "layer_norm2"},
        _restore_gemma_3,
        ("mm.input_projection.weight", 1),
    ),
    "gemma4v": _Tower(
        "gemma4",
        _GEMMA_4_PROJECTION
        | {
            "v.patch_embd": "vision_model.patch_embedder.input_proj",
            _POSITIONS: "vision_model.patch_embedder.position_embedding_table",
            "v.std_bias": "vision_model.std_bias",
            "v.std_scale": "vision_model.std_scale",
        },
        "vision_model.encoder.layers",
        # Each Linear is wrapped in a module that holds the limits to which its input and output are clipped.
        {f"{name}.weight": f"{own}.linear.weight" for name, own in _GEMMA_4_LINEARS.items()}
        | _GEMMA_4_LINEARS
        | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
        | {"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"}
        | {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"},
        _restore_gemma_4,
        ("mm.input_projection.weight", 0),
    ),
    "gemma4uv": _Tower(
        "gemma4",
        _GEMMA_4_PROJECTION
        | {
            "v.patch_embd": "vision_model.patch_dense",
            _POSITIONS: "vision_model.pos_embedding",
            "v.patch_norm.1": "vision_model.patch_ln1",
            "v.patch_norm.2": "vision_model.patch_ln2",
            "v.patch_norm.3": "vision_model.pos_norm",
        },
        "",
        {},
        _restore_unified,
        ("mm.input_projection.weight", 0),
    ),
}


def is_mmproj(tensors: Mapping[str, Tensor]) -> bool:
    return _PATCH in tensors


def _tower(metadata: Mapping[str, str]) -> _Tower:
    kind = metadata.get("clip.vision.projector_type") or metadata.get("clip.projector_type")
    if kind not in _TOWERS:
        raise QuantError(
            f"It is an mmproj file of the type {kind}, and Quant Core reads those of Qwen2.5-VL, Qwen3-VL, Qwen3.5, "
            "Gemma 3 and Gemma 4. Choose the one that was published with the text encoder."
        )
    return _TOWERS[kind]


def text_model_of(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[str, int]:
    """Return the llama.cpp architecture and the hidden size of the text model that an mmproj file belongs to."""
    tower = _tower(metadata)
    key, axis = tower.output
    width = math.prod(tensors[key].shape[axis : axis + 1]) if key in tensors else 0
    is_qwen_35 = tower.architecture == "qwen3vl" and not any(key.startswith("v.deepstack.") for key in tensors)
    return "qwen35" if is_qwen_35 else tower.architecture, width


def _name(key: str, names: Mapping[str, str]) -> str | None:
    layer, _, part = key.rpartition(".")
    return names.get(key) or (f"{names[layer]}.{part}" if layer in names else None)


def vision_tower(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Tensors:
    """Return the tower's tensors under ComfyUI's names. A tensor that ComfyUI has no name for keeps its own."""
    tower, restored, named = _tower(metadata), dict(tensors), {}
    try:
        tower.restore(restored)
    except KeyError as error:
        raise QuantError(f"It lacks {error.args[0]}. Choose another mmproj file of this model.") from error
    except (RuntimeError, IndexError, ValueError) as error:
        raise QuantError(
            f"Its tensors have the wrong shapes for its type of vision model ({error}). Choose another mmproj file."
        ) from error
    for key, value in restored.items():
        block = _BLOCK.fullmatch(key)
        inside = block and _name(f"{block[2]}.{block[3]}", tower.block_names)
        named[f"{tower.blocks}.{block[1]}.{inside}" if block and inside else _name(key, tower.names) or key] = value
    return named
