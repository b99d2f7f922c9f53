"""Draws the comparison sheet: a row for each prompt, and a column for the original model and for each file."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import comfy.model_management
from PIL import Image, ImageDraw, ImageFont

from quant_core.checkpoints.parts import part_file

from ...files.model_loading import load_model_at
from ...progress import announce
from ..auto.copies import with_runnable
from ..auto.job import Job
from ..auto.runners import DiffusionRunner
from ..compare import middle_picture, pictures_of
from ..sampling import Sampling
from .set_folder import ModelFile

_PROMPTS = 3
_LONGEST_SIDE = 768
_NARROWEST_COLUMN = 192
_HEADING, _GAP = 40, 4


def _column(patcher: Any, samplings: Sequence[Sampling], vae: Any) -> list[Image.Image]:
    latents = [sampling.run(patcher) for sampling in samplings]
    return [middle_picture(pictures_of(patcher, latent, vae)).convert("RGB") for latent in latents]


def _column_of_file(job: Job, path: Path, samplings: Sequence[Sampling], vae: Any) -> list[Image.Image]:
    """The pictures come from the very file that people will download, on the source's noise schedule."""
    patcher = load_model_at(path)[0]
    patcher.add_object_patch("model_sampling", job.source.patcher.get_model_object("model_sampling"))
    try:
        return _column(patcher, samplings, vae)
    finally:
        comfy.model_management.unload_model_and_clones(patcher, all_devices=True)


def _laid_out(columns: Mapping[str, Sequence[Image.Image]]) -> Image.Image:
    first = next(iter(columns.values()))
    for picture in (picture for column in columns.values() for picture in column):
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.LANCZOS)
    width, height = max(first[0].width, _NARROWEST_COLUMN) + _GAP, first[0].height + _GAP
    sheet = Image.new("RGB", (width * len(columns) - _GAP, _HEADING + height * len(first) - _GAP), "white")
    for index, (heading, column) in enumerate(columns.items()):
        ImageDraw.Draw(sheet).text((index * width + 8, 8), heading, "black", ImageFont.load_default(22))
        for row, picture in enumerate(column):
            sheet.paste(picture, (index * width, _HEADING + row * height))
    return sheet


def write_sheet(path: Path, job: Job, files: Mapping[str, ModelFile], vae: Any) -> None:
    """Write the sheet. `files` maps column headings to files. The JPEG has no metadata, so it holds no workflow."""
    announce("Sampling the original model's pictures")
    assert isinstance(job.work_estimate.runner, DiffusionRunner)
    samplings = job.work_estimate.runner.held_out(_PROMPTS)
    if any(file.record.against_copy for file in files.values()):
        columns = {"original's copy": with_runnable(job, lambda copy: _column(copy, samplings, vae))}
    else:
        columns = {"original": _column(job.source.patcher, samplings, vae)}
    for heading, file in files.items():
        announce(f"Sampling the pictures of {heading}")
        columns[heading] = _column_of_file(job, file.path, samplings, vae)
    content = io.BytesIO()
    _laid_out(columns).save(content, "JPEG", quality=95, subsampling=0)
    with part_file(path, content.tell()) as part:
        part.file.write(content.getvalue())
