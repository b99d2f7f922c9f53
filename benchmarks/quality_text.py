"""The trained T5-base encoder, through the pack's nodes."""

import importlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from quality_model import INT8, RUNGS, ModelUnderTest, Point, Rounding, prompts, prose, signal_to_noise
from torch import Tensor

import quant_core
from quant_core.planning import Rule
from quant_core.tensor import to_float, true_bytes

MODEL = "google-t5/t5-base"
TABLE = "shared"
"""The token table. It stays in float, so that the figures are those of the Linear layers."""


def _encode(clip: Any, texts: Sequence[str]) -> Tensor:
    """As one batch. The encoder masks its padding and gives zeros for it."""
    clip.set_tokenizer_option("t5base_min_length", 1)  # Padding would only cost time.
    rows = [clip.tokenize(text)["t5base"][0] for text in texts]
    longest = max(map(len, rows))
    return clip.encode_from_tokens({"t5base": [row + [(0, 1.0)] * (longest - len(row)) for row in rows]}).double()


def _linears(clip: Any) -> dict[str, Tensor]:
    modules = clip.cond_stage_model.named_modules()
    return {name: module.weight for name, module in modules if hasattr(module, "in_features")}


class Encoder(ModelUnderTest):
    title = "T5-base: signal to noise of its output"
    columns = ("Prompts", "Prose")

    def __init__(self, nodes: Any) -> None:
        self._nodes, self._sd = nodes, importlib.import_module("comfy.sd")
        self._file = hf_hub_download(MODEL, "model.safetensors")
        self._clip = self._sd.load_clip([self._file], clip_type=self._sd.CLIPType.STABLE_AUDIO)
        self.weights = _linears(self._clip)
        self._texts = (prompts("test"), prose())
        self._expected = [_encode(self._clip, texts) for texts in self._texts]
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.calibration = self.calibrate()

    def _run(self, node: str, **inputs: Any) -> Any:
        return self._nodes[f"QuantCore{node}"].execute(**inputs)

    def _rule(self, method: str, targets: str, rules: Any = None) -> Any:
        return self._run("MixedQuantRules", target_modules=targets, method={"method": method}, rules=rules)[0]

    def _point(self, label: str, clip: Any, size: int | None = None) -> Point:
        scores = [
            signal_to_noise(e, _encode(clip, texts)) for e, texts in zip(self._expected, self._texts, strict=True)
        ]
        return Point(label, self.bits(size or sum(map(true_bytes, _linears(clip).values()))), scores)

    def _quantized(self, method: str, calibration: Any, rules: Any = None, **options: Any) -> Any:
        inputs = {"rules": rules or self._rule("keep", TABLE), "calibration": calibration}
        return self._run("QuantizeTextEncoder", clip=self._clip, method={"method": method, **options}, **inputs)[0]

    def calibrate(self, count: int | None = None) -> Any:
        return self._run("CalibrateTextEncoder", clip=self._clip, prompts="\n".join(prompts("calibration")[:count]))[0]

    def method(self, label: str, method: str, calibration: Any = None, **options: Any) -> Point:
        return self._point(label, self._quantized(method, calibration, **options))

    def rounded(self, label: str, rounding: Rounding) -> Point:
        state, total = importlib.import_module("comfy.utils").load_torch_file(self._file), 0
        for name, weight in self.weights.items():
            values, size = rounding(weight)
            state[f"{name.partition('transformer.')[2]}.weight"], total = to_float(values, torch.float32), total + size
        clip = self._sd.load_text_encoder_state_dicts([state], clip_type=self._sd.CLIPType.STABLE_AUDIO)
        return self._point(label, clip, total)

    def _from_both_ends(self) -> Iterator[str]:
        """The layers of the first block, of the last, of the second, and so on."""
        blocks: dict[str, list[str]] = {}
        for name in self.weights:
            blocks.setdefault(name.partition(".layer.")[0], []).append(name)
        left = list(blocks.values())
        while left:
            yield from left.pop(0)
            left.reverse()

    def by_position(self, label: str, bits: float) -> Point:
        """4 bits, and int8 from both ends. It gets the layer that crosses the size too, so it is never smaller."""
        names, room = [], (bits - 4.5) * sum(weight.numel() for weight in self.weights.values())
        for name in self._from_both_ends():
            if room > 0:
                names.append(name)
                room -= (8 - 4.5) * self.weights[name].numel()
        rules = self._rule(INT8, "\n".join(names), self._rule("keep", TABLE))
        return self._point(label, self._quantized(RUNGS[4], self.calibration, rules))

    def fitted_as_by_position(self, label: str, bits: float) -> Point:
        """With only the two formats that `by_position` has."""
        formats = (Rule(RUNGS[4]), Rule(INT8))
        fit = quant_core.fit_to_memory(self.calibration, self.budget(bits), self._rule("keep", TABLE), formats)
        return self._point(label, self._quantized(RUNGS[4], self.calibration, fit.rules))

    def _reloaded(self, clip: Any) -> Any:
        paths = importlib.import_module("folder_paths")
        paths.set_output_directory(self._folder.name)
        paths.add_model_folder_path("text_encoders", self._folder.name)
        name = self._run("SaveQuantizedTextEncoder", clip=clip, filename_prefix="t5").ui["files"][0]["filename"]
        return self._run("LoadPrequantizedTextEncoder", clip_name=name, type="stable_audio")[0]

    def fitted(self, label: str, bits: float) -> Point:
        """The encoder is saved and loaded again, and must then give the same output."""
        inputs = {"size_gb": self.budget(bits) / 2**30, "rules": self._rule("keep", TABLE), "stock_formats_only": False}
        rules = self._run("FitToMemory", calibration=self.calibration, **inputs)[0]
        clip = self._quantized(RUNGS[4], self.calibration, rules)
        point = self._point(label, clip)
        if point.bits > self.bits(self.size(bits)):
            raise SystemExit(f"Fit to Memory took {point.bits} bits a weight, and was allowed {bits}.")
        if self._point(label, self._reloaded(clip)) != point:
            raise SystemExit("The encoder gave another output after it was saved and loaded again.")
        return point
