"""Bring a text encoder and its vision tower together, where llama.cpp has put them in two files."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from quant_core.checkpoints.opening import OpenedFile, naming, open_checkpoint
from quant_core.errors import QuantError, some
from quant_core.sources.llama_cpp import ARCHITECTURE
from quant_core.sources.mmproj import is_mmproj, text_model_of, vision_tower

from ..text_encoders import file_keys, kind_of
from .model_files import model_path
from .module_shapes import placeholder

_KINDS = {"QWEN25": "qwen2vl", "QWEN35": "qwen35", "QWEN3VL": "qwen3vl", "GEMMA_3": "gemma3", "GEMMA_4": "gemma4"}
"""llama.cpp's architecture, by the beginning of ComfyUI's name for an encoder."""
_TOWER = re.compile(r"(model\.)?(visual|vision_model)\.")
_NO_NAME = re.compile(r"mmproj|model|gguf|b?fp?(16|32)|i?q\d\w*")
"""The words of a file's name that do not tell one model from another."""


def _beside(path: Path) -> list[Path]:
    files = sorted(file for file in path.parent.iterdir() if not file.name.startswith("."))
    return [file for file in files if "mmproj" in file.name.lower() and file.suffix.lower() == ".gguf"]


def mmproj_names(names: Iterable[str]) -> list[str]:
    """Of the files beside these encoders. Other names are passed over."""
    found = []
    for name in names:
        with contextlib.suppress(QuantError, OSError):
            found += [file.name for file in _beside(model_path("text_encoders", name))]
    return found


def _words(path: Path) -> list[str]:
    without_type = re.sub(r"i?q\d(_[0-9a-z]{1,3})*(?![0-9a-z])", "", path.name.lower())
    return [word for word in re.split(r"[^0-9a-z]+", without_type) if word and not _NO_NAME.fullmatch(word)]


@dataclass
class EncoderFile:
    """One encoder's tensors, and what is known of its part for pictures."""

    path: Path
    tensors: dict[str, Tensor]
    metadata: Mapping[str, str]
    mmproj: Path | None = None
    passed_over: list[str] = field(default_factory=list)
    """Files beside it that would fit, but are named after another model."""

    @property
    def architecture(self) -> str:
        """Empty for an encoder that is not known to read pictures."""
        kind = kind_of({name: self.tensors[key] for key, name in file_keys(self.tensors).items()})
        by_kind = next((name for start, name in _KINDS.items() if kind.startswith(start)), "")
        return self.metadata.get(ARCHITECTURE, by_kind)

    @property
    def width(self) -> int:
        return next((len(v) for key, v in self.tensors.items() if key.endswith("layers.0.input_layernorm.weight")), 0)

    @property
    def has_tower(self) -> bool:
        return any(map(_TOWER.match, self.tensors))

    def takes(self, mmproj: OpenedFile) -> bool:
        architecture, width = text_model_of(mmproj.tensors, mmproj.metadata)
        # Only its metadata tells Qwen3-VL's text model from Qwen3.
        may_be = (
            not self.architecture
            and architecture == "qwen3vl"
            and "model.layers.0.self_attn.q_norm.weight" in self.tensors
        )
        return width == self.width and (architecture == self.architecture or may_be)

    def attach(self, path: Path, mmproj: OpenedFile) -> None:
        with naming(mmproj.name):
            self.tensors = self.tensors | vision_tower(mmproj.tensors, mmproj.metadata)
        self.mmproj = path

    def find_mmproj(self) -> Path | None:
        """One beside it that fits, and whose name says no more than its own. The closest wins, then the largest."""
        if self.has_tower or not (ARCHITECTURE in self.metadata or self.path.suffix.lower() == ".gguf"):
            return None
        own, named = "".join(_words(self.path)), []
        for file in _beside(self.path) if self.architecture else ():
            with contextlib.suppress(QuantError):  # Another model's, or still being downloaded.
                opened = open_checkpoint(file, headers_only=True)
                if is_mmproj(opened.tensors) and self.takes(opened):
                    if all(word in own for word in _words(file)):
                        named.append(file)
                    else:
                        self.passed_over.append(file.name)
        return max(named, key=lambda file: (len("".join(_words(file))), file.stat().st_size), default=None)

    def for_comfyui(self) -> dict[str, Tensor]:
        """Under the names by which ComfyUI knows the encoder. It knows some only by tensors of their tower."""
        tensors = self.tensors
        if self.metadata.get(ARCHITECTURE) == "qwen3vl" and not self.has_tower:
            tensors = tensors | {
                "visual.deepstack_merger_list.0.norm.weight": placeholder(1),
                "visual.merger.linear_fc2.weight": placeholder(self.width, 1),
            }
        if self.metadata.get(ARCHITECTURE) == "gemma3" and not self.has_tower:
            return tensors | {"vision_model.embeddings.patch_embedding.weight": placeholder(1)}
        names = file_keys(tensors)
        if any("deepstack" in key for key in tensors):  # For some types ComfyUI does not rename the text model back.
            names = {key: name if key.startswith("visual.") else key for key, name in names.items()}
        return {names[key]: value for key, value in tensors.items()}

    def remedy(self) -> str:
        """For a picture that it cannot read."""
        if ARCHITECTURE not in self.metadata and self.path.suffix.lower() != ".gguf":
            return f"Use a file that has it in place of {self.path.name}, or choose the model's mmproj as clip_name2."
        others = f" Named after another model, and so not used: {some(self.passed_over)}." if self.passed_over else ""
        return (
            f"It is in the model's mmproj file, such as mmproj-{self.path.stem}.gguf. Put that beside "
            f"{self.path.name}, or choose it as clip_name2.{others}"
        )


def attach_chosen(encoders: list[EncoderFile], path: Path, mmproj: OpenedFile) -> None:
    with naming(mmproj.name):
        architecture, width = text_model_of(mmproj.tensors, mmproj.metadata)
        fitting = [encoder for encoder in encoders if encoder.takes(mmproj)]
        if not encoders:
            raise QuantError("It holds only a vision tower. Choose the text encoder too, as another clip_name.")
        if not fitting:
            raise QuantError(
                f"It is the vision tower of a {architecture} encoder of width {width}, which "
                f"{some(encoder.path.name for encoder in encoders)} is not. Choose the mmproj published with that."
            )
        if fitting[0].has_tower:
            raise QuantError(f"{fitting[0].path.name} has a vision tower already. Set this clip_name to none.")
    fitting[0].attach(path, mmproj)
