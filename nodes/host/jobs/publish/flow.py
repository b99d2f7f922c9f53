"""The main steps of publishing: check the folder, run Auto Quantize for each missing size, and write the card."""

import gc
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import comfy.model_management

from quant_core.calibration import Calibration
from quant_core.checkpoints.provenance import source_of
from quant_core.errors import QuantError, cut, format_size, some
from quant_core.layouts import PRE_SCALE
from quant_core.pipeline.report import Report
from quant_core.planning.automatic import size_for_bits
from quant_core.tensor import is_packed, unwrap

from ...files.patcher_saving import SaveResult, save_for_others
from ...files.store import cache_store
from ...progress import announce, progress
from ...runtime.model_facts import root_of
from ...runtime.origin import origin_of
from ..auto.flow import auto_quantize
from ..auto.job import AutoRequest, Job, describe_job
from ..auto.latents import parts_of
from ..auto.runners import DiffusionRunner
from ..calibrate import calibration_key
from ..keys import joined, key_of
from .card import ModelCard, error_of, loader_of, repository_in
from .picture_sheet import write_sheet
from .set_folder import CARD, ENTRY, ModelFile, PublishedFigures, SetFolder, label_of

DEFAULT_SIZES = "int8, 6.5, 4.5"


@dataclass(frozen=True)
class Publication:
    """The inputs of Publish Quantized Set."""

    runner: DiffusionRunner
    name: str
    sizes: Sequence[float]
    """The sizes in bits per weight, from the largest down."""
    base_model: str = ""
    licence: str = ""
    vae: Any = None
    calibration: Calibration | None = None

    def request(self, bits: float) -> AutoRequest:
        return AutoRequest(self.runner, 0, calibration=self.calibration, bits_to_publish=bits)


def parse_sizes(text: str) -> list[float]:
    words = ["8" if word == "int8" else word for word in re.findall(r"[^,;\s]+", text.lower())]
    if not words or not all(re.fullmatch(r"\d(\.\d\d?)?", word) and 4.5 <= float(word) <= 8 for word in words):
        raise QuantError(
            f"sizes is {cut(text, 80)!r}. Give bits per weight from 4.5 to 8, such as {DEFAULT_SIZES}. ComfyUI's own "
            "loader opens nothing smaller."
        )
    return sorted(set(map(float, words)), reverse=True)


def _key(publication: Publication, job: Job) -> str:
    """Return the key that identifies the set. It is random if a patch has no digest, so that set never resumes."""
    runner, patches = publication.runner, sorted(job.source.patcher.patches.items())
    settings = key_of(patches, runner.effort, runner.sigmas, calibration_key(publication.calibration))
    return joined(job.source.key, runner.key(), settings) or uuid.uuid4().hex


def _require_fine_source(job: Job) -> None:
    """Raise if the model is already quantized in a way that the files cannot be made from."""
    if job.source.coarse:
        raise QuantError(
            f"{some(job.source.coarse, 2)} have fewer than 8 bits already, so the files would be of lower quality "
            "than the file names promise. Load the float model, or an 8-bit version of it."
        )
    root = root_of(job.source.patcher.model)[0]
    weights: dict[str, Any] = {name: root.get_submodule(name).weight for name in job.layer_choices.choices}
    if balanced := [name for name, w in weights.items() if is_packed(w) and PRE_SCALE in unwrap(w).parts]:
        raise QuantError(
            f"{some(balanced, 2)} were quantized with balance_columns, which ComfyUI's own loader cannot read. Load "
            "the float model, or put Dequantize Once before this node."
        )


def _require_room(folder: SetFolder, job: Job, missing: Sequence[float]) -> None:
    """Raise unless the disk can hold the missing files, and in the cache the calibration and one size."""
    sizes = [size_for_bits(job.layer_choices, bits) for bits in missing]
    calibration = job.work_estimate.calibrating.disk if job.calibrates else 0
    folder.require_room(sum(sizes), max(sizes) + calibration, cache_store().folder)


def _source_entry(job: Job) -> dict[str, Any]:
    """The header's entry for the source's name and hash, if the model came from one file or folder."""
    paths = origin_of(job.source.patcher).paths
    if len(paths) != 1 or not paths[0].exists():
        return {}
    announce("Computing the SHA-256 of the original model")
    with progress(0):
        return {"source": source_of(paths[0], lambda share: None)}


def _make_file(request: AutoRequest, job: Job, path: Path, key: str, facts: Mapping[str, Any]) -> tuple[Report, Any]:
    """Quantize and save one size. Return Auto Quantize's report and calibration."""
    result, report, calibration = auto_quantize(request)
    assert report.auto is not None
    error, scale, bits = report.auto.error, report.auto.scale, report.packed_bits() or report.bits()
    if report.auto.error_failure:
        raise QuantError(f"{path.name} was not saved, as it could not be measured: {report.auto.error_failure}")
    value, against_copy = (error.value, error.against_copy) if error else (None, False)
    record = PublishedFigures(key, bits, value, against_copy, result.load_device.type, asdict(scale) if scale else None)
    announce(f"Saving {path.name}")
    unsaved = save_for_others(result, path, {**facts, ENTRY: asdict(record)})
    report.warnings += [line.removeprefix("Warning: ") for line in unsaved]

    # The file now holds the result, so its entry in the cache would only take the disk that the next size needs.
    entries = [entry.name for entry in origin_of(result).entries if entry not in origin_of(job.source.patcher).entries]
    comfy.model_management.unload_model_and_clones(result, all_devices=True)
    del result
    gc.collect()
    job.results.discard([entry for entry in job.results.entries() if entry.name in entries])
    return report, calibration


def _make_files(publication: Publication, job: Job, folder: SetFolder, missing: Sequence[float], key: str) -> list[str]:
    """Make the file of each missing size. Return warnings."""
    facts, lines = _source_entry(job), []
    for bits in missing:
        announce(f"File {missing.index(bits) + 1} of {len(missing)}: {label_of(bits)}")
        # The calibration is held until the next size has found it, so that the cache cannot evict it meanwhile.
        report, calibration = _make_file(publication.request(bits), job, folder.model_path(bits), key, facts)
        lines += [f"Warning: {warning}" for warning in report.all_warnings()]
        # The calibration was not cached, so pass it on directly.
        if any(kind == "calibration" for kind, _, _ in report.storage.refusals):
            publication = replace(publication, calibration=calibration)
    return list(dict.fromkeys(lines))


def _advice(publication: Publication, card: ModelCard, card_path: Path) -> list[str]:
    lines = []
    if card_path.name != CARD:
        lines.append(
            f"Warning: the existing {CARD} differs from the new model card, and was left as it is. The new card is "
            f"{card_path.name}."
        )
    if not card.base_model:
        lines.append("Without base_model, Hugging Face cannot list the set on the original model's page.")
    if not card.licence:
        lines.append(
            "The original model's file names no licence. Type it into license, and check that it allows sharing."
        )
    latent = publication.runner.latent_image
    has_picture = latent is not None and any(part.any() for part in parts_of(latent["samples"]))
    if card.sheet and (has_picture or publication.runner.positive is not None):
        lines.append(
            f"An image from positive or latent_image may show in {card.sheet}. Look at that file before you upload it."
        )
    return lines


def publish(publication: Publication) -> SaveResult:
    folder, base_model = SetFolder.named(publication.name), repository_in(publication.base_model)
    runner, sizes = publication.runner, publication.sizes
    with progress(0):
        announce("Reading the model")
        job = describe_job(publication.request(min(sizes)))
        _require_fine_source(job)
        key, missing = _key(publication, job), [bits for bits in sizes if not folder.model_path(bits).exists()]
        folder.require_own(key)
        if missing:
            _require_room(folder, job, missing)
        notes = _make_files(publication, job, folder, missing, key) if missing else []
        files = {label_of(bits): ModelFile.read(folder.model_path(bits)) for bits in sizes}
        sheet = folder.sheet_path(sizes)
        if publication.vae is not None and not sheet.exists():
            write_sheet(sheet, job, files, publication.vae)

    source = job.source.patcher
    card = ModelCard(
        title=publication.name,
        files=list(files.values()),
        base_model=base_model,
        given_licence=publication.licence,
        is_patched=bool(source.patches or origin_of(source).merged),
        sampling_bytes=runner.working()[0],
        sheet=sheet.name if sheet.exists() else "",
    )
    card_path = folder.write_card(str(card))
    lines = [f"The set is in {folder}. Nothing was uploaded."]
    for file in card.files:
        size = format_size(file.path.stat().st_size)
        lines.append(f"{file.path.name}: {size}, output error {error_of(file)}. {loader_of(file)}.")
    if reused := [label_of(bits) for bits in sizes if bits not in missing]:
        lines.append(f"Reused from an earlier run: {', '.join(reused)}.")
    announce("Done")
    paths = [card_path, *([sheet] if card.sheet else []), *(file.path for file in card.files)]
    return SaveResult(paths, [*lines, *_advice(publication, card, card_path), *notes])
