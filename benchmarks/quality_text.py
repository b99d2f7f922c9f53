"""The trained T5-base encoder: how much of its output survives each method, through the pack's nodes."""

import importlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from comfy_host import ROOT
from huggingface_hub import hf_hub_download
from torch import Tensor

from quant_core.tensor import true_bytes

MODEL = "google-t5/t5-base"
FOUR_BITS, INT8 = "fouroversix_nvfp4", "comfy_kitchen_int8_w8a8"
TABLE = "shared"
"""The token table. It stays in float, so that the figures are those of the Linear layers."""
_PROMPTS = Path(__file__).with_name("quality_prompts")
_PROSE_SENTENCES = 32


@dataclass
class Point:
    label: str
    bits: float
    """For each weight of the Linear layers, scales included."""
    prompts: float
    prose: float
    """The output's signal-to-noise ratio in dB, on the test prompts and on text of another kind."""


def _prompts(name: str) -> list[str]:
    return (_PROMPTS / f"{name}.txt").read_text("utf-8").splitlines()


def _prose() -> list[str]:
    sentences = re.split(r"(?<=\.) ", " ".join((ROOT / "LICENSE").read_text("utf-8").split()))
    return [sentence for sentence in sentences if 15 <= len(sentence.split()) <= 35][:_PROSE_SENTENCES]


def _encode(clip: Any, texts: Sequence[str]) -> Tensor:
    """As one batch. The encoder masks its padding and gives zeros for it."""
    rows = [clip.tokenize(text)["t5base"][0] for text in texts]
    longest = max(map(len, rows))
    return clip.encode_from_tokens({"t5base": [row + [(0, 1.0)] * (longest - len(row)) for row in rows]}).double()


def _linears(clip: Any) -> dict[str, Tensor]:
    modules = clip.cond_stage_model.named_modules()
    return {name: module.weight for name, module in modules if hasattr(module, "in_features")}


class Encoder:
    def __init__(self, nodes: Any) -> None:
        self._nodes, self._sd = nodes, importlib.import_module("comfy.sd")
        self._file = hf_hub_download(MODEL, "model.safetensors")
        self._clip = self._sd.load_clip([self._file], clip_type=self._sd.CLIPType.STABLE_AUDIO)
        self._clip.set_tokenizer_option("t5base_min_length", 1)  # Padding is masked, and would only cost time.
        self._weights = _linears(self._clip)
        self._count = sum(weight.numel() for weight in self._weights.values())
        self._texts = (_prompts("test"), _prose())
        self._expected = [_encode(self._clip, texts) for texts in self._texts]

    def _run(self, node: str, **inputs: Any) -> Any:
        return self._nodes[f"QuantCore{node}"].execute(**inputs)[0]

    def _rule(self, method: str, targets: str, rules: Any = None) -> Any:
        return self._run("MixedQuantRules", target_modules=targets, method={"method": method}, rules=rules)

    def _point(self, label: str, clip: Any, size: int | None = None) -> Point:
        ratios = [
            10 * math.log10(expected.square().sum() / (_encode(clip, texts) - expected).square().sum())
            for texts, expected in zip(self._texts, self._expected, strict=True)
        ]
        return Point(label, 8 * (size or sum(map(true_bytes, _linears(clip).values()))) / self._count, *ratios)

    def calibrate(self, count: int | None = None) -> Any:
        return self._run("CalibrateTextEncoder", clip=self._clip, prompts="\n".join(_prompts("calibration")[:count]))

    def method(self, label: str, method: str, calibration: Any = None, rules: Any = None, **options: Any) -> Point:
        inputs = {"rules": rules or self._rule("keep", TABLE), "calibration": calibration}
        clip = self._run("QuantizeTextEncoder", clip=self._clip, method={"method": method, **options}, **inputs)
        return self._point(label, clip)

    def q4_0(self) -> Point:
        """The pack only reads GGUF, so the gguf package rounds the weights."""
        state, size = importlib.import_module("comfy.utils").load_torch_file(self._file), 0
        for name, weight in self._weights.items():
            blocks = gguf.quantize(weight.float().cpu().numpy(), gguf.GGMLQuantizationType.Q4_0)
            values = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0))
            state[f"{name.partition('transformer.')[2]}.weight"], size = values, size + blocks.nbytes
        clip = self._sd.load_text_encoder_state_dicts([state], clip_type=self._sd.CLIPType.STABLE_AUDIO)
        clip.tokenizer_options = self._clip.tokenizer_options
        return self._point("GGUF Q4_0", clip, size)

    def _from_both_ends(self) -> Iterator[str]:
        """The layers of the first block, of the last, of the second, and so on."""
        blocks: dict[str, list[str]] = {}
        for name in self._weights:
            blocks.setdefault(name.partition(".layer.")[0], []).append(name)
        left = list(blocks.values())
        while left:
            yield from left.pop(0)
            left.reverse()

    def by_position(self, bits: float, calibration: Any) -> Point:
        """It gets the layer that crosses the budget too, so it is never smaller than what it is compared with."""
        names, room = [], (bits - 4.5) * self._count
        for name in self._from_both_ends():
            if room > 0:
                names.append(name)
                room -= (8 - 4.5) * self._weights[name].numel()
        rules = self._rule(INT8, "\n".join(names), self._rule("keep", TABLE))
        return self.method("By position", FOUR_BITS, calibration, rules, scale_search=True)

    def fitted(self, bits: float, measured: Any, calibration: Any) -> Point:
        others = measured.size - sum(map(true_bytes, self._weights.values()))
        size_gb = (others + bits * self._count / 8) / 2**30
        rules = self._run("FitToMemory", calibration=measured, size_gb=size_gb, rules=self._rule("keep", TABLE))
        point = self.method("Fit to Memory", FOUR_BITS, calibration, rules)
        if point.bits > bits:
            raise SystemExit(f"Fit to Memory took {point.bits} bits a weight, and was allowed {bits}.")
        return point
