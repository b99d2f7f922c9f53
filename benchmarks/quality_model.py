"""What every model under test offers, and the roundings that other programs would give it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import torch
from comfy_host import ROOT
from comfy_kitchen.tensor import QuantizedTensor
from peers import kitchen_rounded
from torch import Tensor, nn

import quant_core
from quant_core.dialects.adoption import adopt
from quant_core.fit import exact_patterns
from quant_core.packed import shape_of
from quant_core.planning import Names, Rule
from quant_core.tensor import true_bytes

INT8 = "comfy_kitchen_int8_w8a8"
RUNGS = {bits: f"comfy_kitchen_int{bits}_w{bits}a8" for bits in (3, 4, 5, 6)}
Rounding = Callable[[Tensor], tuple[Tensor, int]]
"""From a float weight to a rounded one, packed or not, and the bytes that it takes."""
_PROSE_SENTENCES = 32


@dataclass
class Point:
    label: str
    bits: float
    """For each weight of the layers under test, scales included."""
    scores: Sequence[float]
    """In dB, one for each of the subject's `columns`."""


def prompts(name: str) -> list[str]:
    """For calibrating, the picture prompts with which the pack's own list begins."""
    if name == "calibration":
        return (ROOT / "nodes" / "prompts" / "calibration.txt").read_text("utf-8").splitlines()[:192]
    return Path(__file__).with_name("quality_prompts.txt").read_text("utf-8").splitlines()


def prose() -> list[str]:
    """Text unlike the prompts."""
    sentences = " ".join((ROOT / "LICENSE").read_text("utf-8").split()).replace(". ", ".\n").splitlines()
    return [sentence for sentence in sentences if 15 <= len(sentence.split()) <= 35][:_PROSE_SENTENCES]


def signal_to_noise(expected: Tensor, got: Tensor) -> float:
    return 10 * (expected.square().sum() / (got - expected).square().sum()).log10().item()


def as_gguf(kind: str, weight: Tensor) -> tuple[Tensor, int]:
    """The pack only reads GGUF, so the gguf package rounds the weights."""
    blocks = gguf.quantize(weight.float().cpu().numpy(), gguf.GGMLQuantizationType[kind])
    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])), blocks.nbytes


def as_kitchen(bits: int, weight: Tensor) -> tuple[Tensor, int]:
    packed = adopt(kitchen_rounded(weight.float(), bits))
    return packed, true_bytes(packed)


class ModelUnderTest:
    title: str
    columns: tuple[str, ...]
    weights: Mapping[str, Tensor]
    """Of the layers under test. All others stay in float, and count for nothing."""
    calibration: Any

    def method(self, label: str, method: str, calibration: Any = None, **options: Any) -> Point:
        raise NotImplementedError

    def rounded(self, label: str, rounding: Rounding) -> Point:
        raise NotImplementedError

    def fitted(self, label: str, bits: float) -> Point:
        """By Fit to Memory over the ladder, with the calibration."""
        raise NotImplementedError

    def bits(self, size: int) -> float:
        return 8 * size / sum(weight.numel() for weight in self.weights.values())

    def size(self, bits: float) -> int:
        """Bits are counted as a rung's are, without the scales of the rows, so that 4.5 is exactly W4A8's size."""
        rung = Rule(RUNGS[4]).backend()
        assert rung is not None
        at_four_bits = sum(rung.weight_bytes(shape_of(weight), weight.dtype) for weight in self.weights.values())
        return at_four_bits + round((bits - 4.5) / self.bits(1))

    def budget(self, bits: float) -> int:
        """The bytes of the whole model, if the layers under test have these bits."""
        return self.calibration.size - sum(map(true_bytes, self.weights.values())) + self.size(bits)


class LibraryModelUnderTest(ModelUnderTest):
    """An `nn.Module`, quantized through the library. A subclass gives its batches and scores its outputs."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        self.model = model.eval().requires_grad_(False)
        self.choose(names)

    def choose(self, names: Sequence[str]) -> None:
        self.weights = {name: self.model.get_parameter(f"{name}.weight") for name in names}

    def batches(self) -> list[Any]:
        raise NotImplementedError

    def noise_levels(self, batches: Sequence[Any]) -> list[float] | None:
        return None

    def scores(self, label: str, model: nn.Module) -> Sequence[float]:
        raise NotImplementedError

    @cached_property
    def calibration(self) -> Any:
        batches = self.batches()
        return quant_core.calibrate(self.model, batches, noise_levels=self.noise_levels(batches))

    def _copy(self) -> nn.Module:
        return copy.deepcopy(self.model, {id(parameter): parameter for parameter in self.model.parameters()})

    def _point(self, label: str, model: nn.Module, size: int | None = None) -> Point:
        size = size or sum(true_bytes(model.get_parameter(f"{name}.weight")) for name in self.weights)
        return Point(label, self.bits(size), self.scores(label, model))

    def method(self, label: str, method: str, calibration: Any = None, **options: Any) -> Point:
        config = quant_core.QuantizeConfig(method, target_modules=list(self.weights), backend_config_kwargs=options)
        return self._point(label, config.quantize_model(self._copy(), calibration=calibration))

    def by_default(self, label: str, method: str) -> Point:
        """With no layer named, so that the library leaves the unbalanced ones in float."""
        linears = (name for name, module in self.model.named_modules() if isinstance(module, nn.Linear))
        others = exact_patterns([name for name in linears if name not in self.weights])
        return self._point(
            label, quant_core.QuantizeConfig(method, exclude_modules=others).quantize_model(self._copy())
        )

    def rounded(self, label: str, rounding: Rounding) -> Point:
        model, total = self._copy(), 0
        for name, weight in self.weights.items():
            (values, size), layer = rounding(weight), model.get_submodule(name)
            total += size
            if isinstance(values, QuantizedTensor):
                model.set_submodule(name, quant_core.QuantLinear(values, getattr(layer, "bias", None)))
            else:
                layer.weight = nn.Parameter(values, requires_grad=False)
        return self._point(label, model, total)

    def fitted(self, label: str, bits: float) -> Point:
        others = "\n".join(exact_patterns([name for name in self.calibration.layers if name not in self.weights]))
        rules = [Rule("keep", targets=Names.parse(others))] if others else []
        self.fit = quant_core.fit_to_memory(
            self.calibration, self.budget(bits), rules, quant_core.LADDER, balance_columns=True
        )
        return self._point(label, self.fit.config().quantize_model(self._copy(), calibration=self.calibration))
