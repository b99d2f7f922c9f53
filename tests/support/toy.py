"""A small model and the lists of methods that the tests run over."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import quant_core
from quant_core.calibration import Calibration
from quant_core.calibration.record import blank_record
from quant_core.pipeline.survey import survey_linears
from quant_core.solvers.hessians import Hessian

DATA = Path(__file__).resolve().parent.parent / "data"
FORMATS = sorted(path for path in (DATA / "formats").iterdir() if path.is_dir())
NEED_A_GPU = ["torchao_fp8_w8a8", "torchao_int4_w4a8", "torchao_nvfp4_w4a4"]
LOW_RANK = "low_rank"
METHODS = [name for name in quant_core.QUANT_METHODS if name not in (*NEED_A_GPU, LOW_RANK)]
"""Those that take any layer on a CPU, without a calibration."""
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


def suited_to(method, x):
    """Inputs, or a weight's rows, that the method can keep. For `low_rank` they lie in 48 fixed directions."""
    if method != LOW_RANK:
        return x
    drawn = torch.randn(x.shape[-1], 48, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    basis = torch.linalg.qr(drawn).Q.to(x.device)
    return (x.float() @ basis @ basis.T).to(x.dtype)


def calibration_for(method, model):
    """None unless the method needs one. Each layer then seems to have seen only inputs that are `suited_to` it."""
    if method != LOW_RANK:
        return None
    records = {}
    for layer in survey_linears(model):
        weight, covariance = model.get_submodule(layer.name).weight, suited_to(method, torch.eye(layer.shape[1]))
        record = blank_record(layer, weight, weight.nbytes)
        records[layer.name] = replace(record, inputs=Hessian(covariance[None].cpu(), 4096))
    return Calibration(records, 0)


def quantized_model(config, method, model):
    return config.quantize_model(model, calibration=calibration_for(method, model))


def quantized_layer(method, layer, **options):
    config = quant_core.QuantizeConfig(method, backend_config_kwargs=options)
    return quantized_model(config, method, nn.Sequential(layer))[0]
