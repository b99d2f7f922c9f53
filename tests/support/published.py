"""Folders as Diffusers and transformers publish them, with the names of those libraries' own classes."""

import json

import families
import host

# isort: split
import diffusers
import producers
import torch
from safetensors.torch import save_file


def on_meta(name, **config):
    with torch.device("meta"):
        return getattr(diffusers, name)(**config)


def write_folder(folder, tensors, config=None, name="diffusion_pytorch_model.safetensors", quantized=lambda key: False):
    """Some of the matrices in NF4. Gives the name in a loader's list, and the tensors as bitsandbytes decodes them."""
    weights = {key: value for key, value in tensors.items() if value.ndim == 2 and quantized(key)}
    stored, _, decoded = producers.bitsandbytes(weights)
    folder.mkdir(parents=True)
    save_file({key: value.contiguous().clone() for key, value in (tensors | stored).items()}, folder / name)
    (folder / "config.json").write_text(json.dumps(dict(config or {})))
    root = next(parent for parent in folder.parents if parent.name in ("diffusion_models", "clip"))
    return (folder / name).relative_to(root).as_posix(), tensors | decoded


def write_model(folder, network, **options):
    return write_folder(folder, families.random_weights(network), network.config, **options)


def network_of(name):
    return host.load_prequantized(name).model.diffusion_model
