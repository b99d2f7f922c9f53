"""LoRA files of each kind, applied through the stock loader."""

import uuid

import host
import torch
from safetensors.torch import save_file

KINDS = ["lora", "lokr", "lokr_low_rank", "loha", "dora", "diff", "bias", "qkv_slice"]


def block_weights(model):
    weights = model.model.state_dict().items()
    return {key.removesuffix(".weight"): w for key, w in weights if "_blocks." in key and w.ndim == 2}


def tensors_for(model, kind="lora", size=0.04, seed=0, rank=8):
    """A change of about `size` times each block weight's norm."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    tensors = {}
    for name, weight in block_weights(model).items():
        (rows, columns), scale = weight.shape, size / weight.shape[1] ** 0.5
        pair = {"lora_up.weight": draw(rows, rank) * scale * 2 / rank**0.5, "lora_down.weight": draw(rank, columns)}
        parts = pair | {"alpha": torch.tensor(rank / 2)}
        if kind == "dora":
            parts["dora_scale"] = 1 + size * draw(rows, 1)
        elif kind == "lokr":
            parts = {"lokr_w1": draw(4, 4), "lokr_w2": draw(rows // 4, columns // 4) * scale}
        elif kind == "lokr_low_rank":
            parts = {"lokr_w1": draw(8, 2), "lokr_w2_a": draw(rows // 8, 4) * scale, "lokr_w2_b": draw(4, columns // 2)}
            parts["alpha"] = torch.tensor(2.0)
        elif kind == "loha":
            parts = {f"hada_w{i}_a": draw(rows, 4) * scale**0.5 / 2 for i in (1, 2)}
            parts |= {f"hada_w{i}_b": draw(4, columns) for i in (1, 2)}
        elif kind == "diff":
            parts = {"diff": draw(rows, columns) * scale}
        elif kind == "bias":
            parts = {"diff_b": draw(rows) * size}
        elif kind == "qkv_slice":  # Diffusers' name for the middle third of a fused layer.
            if not name.endswith("img_attn.qkv"):
                continue
            name = f"transformer.transformer_blocks.{name.split('.')[2]}.attn.to_k"
            parts = {"lora_B.weight": draw(rows // 3, rank) * scale * 4, "lora_A.weight": draw(rank, columns)}
        tensors |= {f"{name}.{part}": value for part, value in parts.items()}
    return tensors


def write(tensors):
    name = f"{uuid.uuid4().hex}.safetensors"
    save_file(tensors, f"{host.folder_paths.get_folder_paths('loras')[0]}/{name}")
    return name


def apply(model, name, strength=1.0):
    with torch.inference_mode():
        return host.stock.LoraLoaderModelOnly().load_lora_model_only(model, name, strength)[0]


def make(model, kind="lora", **kwargs):
    return write(tensors_for(model, kind, **kwargs))
