"""What each GPU kernel allocates at real sizes, counted on the meta device.

Compiled kernels cannot be seen into. Where one is called, only its output counts.
"""

import weakref
from dataclasses import replace

import comfy_kitchen as ck
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toy import METHODS

from quant_core import QUANT_METHODS
from quant_core.dialects.gguf_blocks import from_blocks
from quant_core.kernels import choice
from quant_core.kernels.comfy_kitchen import expanded_product
from quant_core.layouts import LAYOUTS
from quant_core.layouts.gguf import TYPES

SHAPES = {
    "Flux linear1": (4352, 21504, 3072, torch.bfloat16),
    "Flux modulation": (1, 18432, 3072, torch.bfloat16),
    "Wan ffn.0 at 480p": (32760, 13824, 5120, torch.float16),
    "Wan ffn.2 at 480p": (32760, 5120, 13824, torch.float16),
}
each_shape = pytest.mark.parametrize("shape", SHAPES)


class Peak(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.most = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given, made = (
            [t.untyped_storage() for t in tree_leaves(tree) if type(t) is torch.Tensor]
            for tree in ((args, kwargs), result)
        )
        for storage in made:
            if storage._cdata not in self.live and all(storage._cdata != other._cdata for other in given):
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata)
        self.most = max(self.most, sum(self.live.values()))
        return result


def share_of_the_limit(product, weight, shape):
    tokens, rows, columns, dtype = SHAPES[shape]
    x, bias = torch.empty(tokens, columns, dtype=dtype, device="meta"), torch.empty(rows, dtype=dtype, device="meta")
    with torch.no_grad(), Peak() as peak:
        assert product(x, weight, bias).shape == (tokens, rows)
    return peak.most / (dtype.itemsize * rows * (1.3 * tokens + columns))


def on_meta(method, shape):
    """Packed for 128 rows, and then made as tall as the real layer."""
    _, rows, columns, dtype = SHAPES[shape]
    small = QUANT_METHODS[method].config_factory({}).empty((128, columns), dtype).to(torch.device("meta"))
    layout = LAYOUTS[small.layout]

    def grown(name, part):
        if part.numel() == 1 or layout.is_shared(name) or name.endswith("quant_map"):
            return part
        dim = layout.axis(small, name).dim if name and layout.axis else 0
        return torch.cat([part] * (rows // 128), dim)

    parts = {name: grown(name, part) for name, part in small.parts.items()}
    return replace(small, shape=(rows, columns), codes=grown("", small.codes), parts=parts)


@each_shape
@pytest.mark.parametrize("source", [*METHODS, *TYPES])
def test_decoding(source, shape):
    _, rows, columns, _ = SHAPES[shape]
    if source in TYPES:
        blocks = torch.empty(
            rows, columns // TYPES[source].values * TYPES[source].size, dtype=torch.uint8, device="meta"
        )
    weight = from_blocks(blocks, source, (rows, columns)) if source in TYPES else on_meta(source, shape)
    assert 0.1 < share_of_the_limit(choice.DECODE.multiply, weight, shape) <= 1


@each_shape
def test_torchaos_integer_product(shape, monkeypatch):
    # What torch's out_dtype calls on CUDA. On any other device it widens both sides to int32 first.
    monkeypatch.setattr("torchao.kernel.intmm.out_dtype", lambda op, dtype, a, b: torch._int_mm(a, b))
    [kernel] = [kernel for kernel in choice.KERNELS["torchao"] if kernel.name == "torchao integer product"]
    assert share_of_the_limit(kernel.multiply, on_meta("torchao_int8_w8a8", shape), shape) <= 1


@each_shape
@pytest.mark.parametrize("method", [f"comfy_kitchen_int{name}" for name in ("8_w8a8", "3_w3a8", "6_w6a8", "4_w4a4")])
def test_torchs_integer_product(method, shape):
    weight = on_meta(method, shape)
    [kernel] = [kernel for kernel in choice.KERNELS[weight.layout] if kernel.must_win_timing]
    assert share_of_the_limit(kernel.multiply, weight, shape) <= 1


@each_shape
@pytest.mark.parametrize("method", ["comfy_kitchen_int3_w3a8", "comfy_kitchen_int6_w6a8"])
def test_expanding_to_int8(method, shape, monkeypatch):
    monkeypatch.setattr(ck, "int8_linear", lambda x, codes, *rest: x.new_empty(len(x), len(codes)))
    assert share_of_the_limit(expanded_product, on_meta(method, shape), shape) <= 1
