"""A small model and the lists of methods that the tests run over."""

from pathlib import Path

import torch
from torch import nn

import quant_core

DATA = Path(__file__).resolve().parent.parent / "data"
FORMATS = sorted(path for path in (DATA / "formats").iterdir() if path.is_dir())
NEED_A_GPU = ["torchao_fp8_w8a8", "torchao_int4_w4a8", "torchao_nvfp4_w4a4"]
METHODS = [name for name in quant_core.QUANT_METHODS if name not in NEED_A_GPU]
RUNGS = {bits: f"comfy_kitchen_int{bits}_w{bits}a8" for bits in (3, 4, 5, 6)}
STOCK_METHODS = [
    name for name in METHODS if name.startswith(("comfy_kitchen", "fouroversix_nvfp4")) and name not in RUNGS.values()
]
"""Those whose files every supported ComfyUI opens."""
WEIGHT_ONLY = [
    name for name in METHODS if name.endswith(("a16", "nf4", "_fp4")) or name.startswith(("four", "compressed"))
]
ONE_OF_EACH = ["comfy_kitchen_int8_w8a8", "fouroversix_nvfp4", "bitsandbytes_nf4", "torchao_int8_w8a16"]
MAIN_METHODS = "|".join([*ONE_OF_EACH, "comfy_kitchen_int4_w4a8", "compressed_tensors_int4"])
"""A pattern for `pytest.mark.quick`."""


def is_four_bit(method):
    return "4" in method


def bits_of(method):
    """Of a code, without the scales."""
    return next((bits for bits, name in RUNGS.items() if name == method), 4 if is_four_bit(method) else 8)


def error(got, wanted):
    got, wanted = got.detach().float().cpu(), wanted.detach().float().cpu()
    return ((got - wanted).norm() / wanted.norm()).item()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(256)
        self.up = nn.Linear(256, 384)
        self.down = nn.Linear(384, 256, bias=False)

    def forward(self, x):
        return self.down(torch.tanh(self.up(self.norm(x))))


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x)


class Reference(nn.Module):
    """The model of the checkpoints in `data/formats`."""

    def __init__(self, with_tables=False):
        super().__init__()
        attn, mlp = nn.ModuleDict({"qkv": nn.Linear(256, 96)}), nn.ModuleDict({"fc": nn.Linear(128, 64, bias=False)})
        self.blocks = nn.ModuleList([nn.ModuleDict({"attn": attn, "mlp": mlp})])
        self.norm = nn.RMSNorm(256)
        if with_tables:
            self.tok_embeddings, self.output = nn.Embedding(48, 128), nn.Linear(128, 48, bias=False)


def quantized_layer(method, layer, **options):
    config = quant_core.QuantizeConfig(method, backend_config_kwargs=options)
    return config.quantize_model(nn.Sequential(layer))[0]
