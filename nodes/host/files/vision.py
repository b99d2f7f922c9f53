"""Joins a text encoder with its vision tower, which llama.cpp stores in a separate mmproj file."""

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
_GENERIC_WORDS = re.compile(r"mmproj|model|gguf|b?fp?(16|32)|i?q\d\w*")
"""The words of a file's name that do not tell one model from another."""


def _mmproj_files_near(path: Path) -> list[Path]:
    files = sorted(file for file in path.parent.iterdir() if not file.name.startswith("."))
    return [file for file in files if "mmproj" in file.name.lower() and file.suffix.lower() == ".gguf"]


def mmproj_names(names: Iterable[str]) -> list[str]:
    """Return the names of the mmproj files next to these encoders. A name that is no listed file is skipped."""
    file_names = []
    for name in names:
        with contextlib.suppress(QuantError, OSError):
            file_names += [file.name for file in _mmproj_files_near(model_path("text_encoders", name))]
    return file_names


def _words(path: Path) -> list[str]:
    without_type = re.sub(r"i?q\d(_[0-9a-z]{1,3})*(?![0-9a-z])", "", path.name.lower())
    return [word for word in re.split(r"[^0-9a-z]+", without_type) if word and not _GENERIC_WORDS.fullmatch(word)]


@dataclass
class EncoderFile:
    """One text encoder's tensors, and the mmproj file that supplies its vision tower, if there is one."""

    path: Path
    tensors: dict[str, Tensor]
    metadata: Mapping[str, str]
    mmproj: Path | None = None
    passed_over: list[str] = field(default_factory=list)
    """The mmproj files next to it that would fit, but are named after another model."""

    @property
    def architecture(self) -> str:
        """llama.cpp's name for the architecture. It is empty for an encoder that is not known to read images."""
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
        """Return whether the mmproj file holds a vision tower for this encoder."""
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
        """Find a fitting mmproj file in the encoder's folder, every word of whose name is in the encoder's name.

        Of several, the one with the longest such name wins, and then the largest file.
        """
        if self.has_tower or not (ARCHITECTURE in self.metadata or self.path.suffix.lower() == ".gguf"):
            return None
        own, named = "".join(_words(self.path)), []
        for file in _mmproj_files_near(self.path) if self.architecture else ():
            with contextlib.suppress(QuantError):  # The file is another model's, or is still being downloaded.
                opened = open_checkpoint(file, headers_only=True)
                if is_mmproj(opened.tensors) and self.takes(opened):
                    if all(word in own for word in _words(file)):
                        named.append(file)
                    else:
                        self.passed_over.append(file.name)
        return max(named, key=lambda file: (len("".join(_words(file))), file.stat().st_size), default=None)

    def for_comfyui(self) -> dict[str, Tensor]:
        """Return the tensors under ComfyUI's names.

        ComfyUI recognises some encoders only by tensors of their vision tower, so a missing tower gets placeholders.
        """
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
        """Return advice on how to supply the missing vision tower."""
        if ARCHITECTURE not in self.metadata and self.path.suffix.lower() != ".gguf":
            return (
                f"Replace {self.path.name} with a file that includes the vision tower, or choose the model's mmproj "
                "file as clip_name2."
            )
        others = f" Named after another model, and so not used: {some(self.passed_over)}." if self.passed_over else ""
        return (
            f"The vision tower is in the model's mmproj file, such as mmproj-{self.path.stem}.gguf. Put that file "
            f"next to {self.path.name}, or choose it as clip_name2.{others}"
        )


def attach_chosen(encoders: list[EncoderFile], path: Path, mmproj: OpenedFile) -> None:
    """Attach an mmproj file that the user chose to the first encoder that it fits."""
    with naming(mmproj.name):
        architecture, width = text_model_of(mmproj.tensors, mmproj.metadata)
        fitting = [encoder for encoder in encoders if encoder.takes(mmproj)]
        if not encoders:
            raise QuantError("It holds only a vision tower. Choose the text encoder too, as another clip_name.")
        if not fitting:
            raise QuantError(
                f"It is the vision tower of a {architecture} encoder of width {width}, and does not fit "
                f"{some(encoder.path.name for encoder in encoders)}. Choose the mmproj file that was published with "
                "your text encoder."
            )
        if fitting[0].has_tower:
            raise QuantError(f"{fitting[0].path.name} has a vision tower already. Set this clip_name to none.")
    fitting[0].attach(path, mmproj)
