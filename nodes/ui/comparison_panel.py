"""Builds what Compare Models sends to its panel: the figures, and the pairs of pictures for the slider."""

import math
import uuid
from pathlib import Path
from typing import Any

import folder_paths
from torch import Tensor

from quant_core.comparison import Comparison
from quant_core.errors import format_size

from ..host.jobs.compare import middle_picture
from .panel import panel_ui


def tile(title: str, value: str, detail: str, meaning: str) -> dict[str, str]:
    return {"title": title, "value": value, "detail": detail, "meaning": meaning}


def _save_preview(pictures: Tensor) -> dict[str, Any]:
    """Put a picture where ComfyUI serves its previews from."""
    path = Path(folder_paths.get_temp_directory(), f"quant_core_{uuid.uuid4().hex}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = middle_picture(pictures)
    picture.save(path, compress_level=1)
    return {"filename": path.name, "subfolder": "", "type": "temp", "aspect": picture.width / picture.height}


def comparison_ui(comparison: Comparison) -> dict[str, list[str]]:
    before, after, psnr = comparison.reference, comparison.model, comparison.psnr
    share = f"{after.size / before.size:.0%} of {format_size(before.size)}"
    seconds, against = f"{after.seconds_per_step:.3g} s", f"against {before.seconds_per_step:.3g} s"
    likeness = (f"{psnr:.1f} dB", "higher is closer") if math.isfinite(psnr) else ("Infinite", "the same picture")
    tiles = [
        tile("Size", format_size(after.size), share, "The memory that the model's weights take, and the reference's."),
        tile("Time per step", seconds, against, "The model's time and the reference's, not counting loading."),
        tile("PSNR", *likeness, "How alike the two pictures are. 6 dB more is half the difference."),
    ]
    pairs = [
        {"label": f"Seed {seed}", "reference": _save_preview(reference), "model": _save_preview(model)}
        for seed, reference, model in comparison.by_seed()
    ]
    return panel_ui(str(comparison), {"tiles": tiles, "pairs": pairs, "figures": comparison.data()})
