"""Writes the model card: a README.md with the front matter that Hugging Face reads."""

import html
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

import yaml

from quant_core.errors import QuantError, cut, format_size
from quant_core.pipeline.run_details import ReferenceErrors
from quant_core.registry import SHORT_NAMES

from ..auto.estimate import room_on_card
from .set_folder import ModelFile

_CARDS_GB = (4, 6, 8, 12, 16, 24, 32, 48, 80, 96)
_REPOSITORY = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_LICENCE_KEYS = ("modelspec.license", "general.license", "license")
_HUB_LICENCES = re.compile(
    r"apache-2\.0|mit|bsd-[23]-clause|a?gpl-3\.0|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|openrail(\+\+)?"
    r"|creativeml-openrail-m"
)
"""Hugging Face refuses a card whose `license` is not on its list. Any other licence goes under `license_name`."""


def repository_in(base_model: str) -> str:
    """Return the `owner/name` in what the user typed, or an empty string if nothing was typed."""
    match = _REPOSITORY.fullmatch(base_model.strip())
    if base_model.strip() and not match:
        raise QuantError("base_model has to be a Hugging Face repository, such as Tongyi-MAI/Z-Image-Turbo, or empty.")
    return match[1] if match else ""


def _escaped(text: str) -> str:
    """Escape the text, so that it shows literally as one line of Markdown."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return re.sub(r"[\\`*_{}\[\]()#!|~$:@]|(?<=www)\.", r"\\\g<0>", html.escape(line, quote=False))


def _formats(file: ModelFile) -> str:
    counts = Counter(layer["method"] for layer in file.header["layers"].values())
    short = {method: name for name, method in reversed(SHORT_NAMES.items())}
    return ", ".join(f"{count} in {short.get(method, method)}" for method, count in counts.most_common())


def loader_of(file: ModelFile) -> str:
    oldest = file.header["oldest_comfyui"]
    return f"Load Diffusion Model, from ComfyUI {oldest}" if oldest else "Only Quant Core's Load Prequantized"


def error_of(file: ModelFile) -> str:
    return "not measured" if file.record.error is None else f"{file.record.error:.1%}"


@dataclass(frozen=True)
class ModelCard:
    """The model card of a published set. `str()` gives its Markdown."""

    title: str
    files: Sequence[ModelFile]
    base_model: str
    given_licence: str
    is_patched: bool
    """Whether LoRAs or another model are merged into the source."""
    sampling_bytes: int
    """The VRAM that ComfyUI keeps free to sample the model."""
    sheet: str
    """The name of the sheet of pictures, if there is one."""

    @property
    def licence(self) -> str:
        """The licence's name. Some files hold the whole text of their licence, which begins with its name."""
        stated = (self.given_licence, *(self.files[0].metadata.get(key, "") for key in _LICENCE_KEYS))
        return next((cut(text.strip().splitlines()[0], 200) for text in stated if text.strip()), "")

    def _front_matter(self) -> str:
        fields: dict[str, object] = {"base_model": self.base_model} if self.base_model else {}
        fields["base_model_relation"] = "quantized"
        identifier = re.sub(r"[^a-z0-9.+]+", "-", self.licence.lower()).strip("-")
        if _HUB_LICENCES.fullmatch(identifier):
            fields["license"] = identifier
        elif self.licence:
            fields |= {"license": "other", "license_name": identifier.replace("+", "") or "other"}
        fields["tags"] = ["comfyui", "diffusion-single-file", "quantized", "quant-core"]
        return f"---\n{yaml.safe_dump(fields, sort_keys=False)}---"

    def _smallest_card(self, size: int) -> str:
        fitting = (gb for gb in _CARDS_GB if size <= room_on_card(gb << 30, 0, self.sampling_bytes, 0).weights)
        return next((f"{gb} GB or more" for gb in fitting), "none")

    def _table(self) -> str:
        rows = [["File", "Size", "Bits", "Layers", "Output error", "Opens with", "VRAM to hold it all"]]
        rows.append(["---"] * len(rows[0]))
        for file in self.files:
            size, link = file.path.stat().st_size, f"[{_escaped(file.path.name)}]({quote(file.path.name)})"
            figures = [format_size(size), f"{file.record.bits:.1f}", _escaped(_formats(file)), error_of(file)]
            rows.append([link, *figures, loader_of(file), self._smallest_card(size)])
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def _scale(self) -> str:
        scales = [ReferenceErrors(**file.record.scale) for file in self.files if file.record.scale]
        others = {f"ComfyUI's own quantization to {scale.stock_format}": scale.stock for scale in scales}
        if scales and scales[0].another_seed:
            others["another seed"] = scales[0].another_seed
        figures = "; ".join(f"{name} gives {error:.1%}" for name, error in others.items())
        return f" For comparison, {figures}." if figures else ""

    def _explanations(self) -> str:
        records = [file.record for file in self.files]
        device = "a CPU" if any(record.device == "cpu" for record in records) else "a GPU"
        against = "a quantized copy of the original" if any(r.against_copy for r in records) else "the original model"
        return (
            "- **Bits** is the average number of bits per weight in the quantized layers, scales included. Small or "
            "sensitive layers are not quantized.\n- **Output error** is how much the prediction at one sampling step "
            f"differs from that of {against}, on prompts or seeds that the calibration did not see. Lower is closer. "
            f"It was measured with Quant Core on {device}.{self._scale()}\n- **VRAM** is calculated from the file's "
            "size and the memory that sampling needs, and was not tested. With less VRAM, ComfyUI offloads the rest "
            "to RAM. On NVIDIA cards, int8 has a fast kernel from the RTX 20 series on, and w4a8 and w6a8 from the "
            "RTX 30 series on."
        )

    def _source(self) -> str:
        source = self.files[0].header.get("source", {})
        lines = []
        if self.base_model:
            lines.append(f"- Model: [{_escaped(self.base_model)}](https://huggingface.co/{self.base_model})")
        lines.append(f"- File: {_escaped(source.get('name', 'not known'))}")
        hashes = source.get("files") or ({source["name"]: source["sha256"]} if "sha256" in source else {})
        lines += [f"- SHA-256 of {_escaped(name)}: `{digest}`" for name, digest in hashes.items()]
        if self.is_patched:
            lines.append("- LoRAs or other weights were merged into the model before it was quantized.")
        lines.append(f"- Licence: {_escaped(self.licence) or 'not known; see the original model'}")
        return "\n".join(lines)

    def __str__(self) -> str:
        pictures = [
            "## Pictures",
            "Each row has one prompt and one seed. A small error can move things in a picture without making it worse.",
            f"![Pictures from the original model next to those from each file]({quote(self.sheet)})",
        ]
        parts = [
            self._front_matter(),
            f"# {_escaped(self.title)}",
            f"Quantized for ComfyUI with Quant Core {_escaped(self.files[0].header['version'])}. Put one file into "
            "`models/diffusion_models`, and use the original model's text encoder and VAE. If your ComfyUI is older "
            "than the table says, open the file with Quant Core's Load Prequantized node.",
            self._table(),
            self._explanations(),
            *(pictures if self.sheet else ()),
            "## Source",
            self._source(),
        ]
        return "\n\n".join(parts) + "\n"
