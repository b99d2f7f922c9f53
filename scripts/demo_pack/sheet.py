"""Compares the demo's pictures and lays them side by side: `python -m demo_pack.sheet FILE`.

Standard input is a JSON list of columns, each with `title`, `notes`, `pictures` and `reloaded` (lists of paths). The
first is the reference. Standard output is a JSON list with `psnr` and `reload_equal` for each.
"""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

NARROWEST_COLUMN = 384
GAP = 14
LINE_HEIGHT = 23
DIFFERENCE_GAIN = 16


def read_pictures(paths: Sequence[str]) -> np.ndarray:
    return np.stack([np.array(Image.open(path).convert("RGB")) for path in paths])


def psnr(reference: np.ndarray, pictures: np.ndarray) -> float:
    """Peak signal-to-noise ratio in dB over all 8-bit values; infinite when they are equal."""
    error = np.mean((reference.astype(np.float64) - pictures) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def as_grid(pictures: np.ndarray) -> Image.Image:
    """Arrange the pictures in a grid. Small ones are enlarged without smoothing, which would hide their errors."""
    count, height, width, _ = pictures.shape
    across = math.ceil(math.sqrt(count))
    grid = Image.new("RGB", (across * width, math.ceil(count / across) * height), "white")
    for index, picture in enumerate(pictures):
        grid.paste(Image.fromarray(picture), (index % across * width, index // across * height))
    zoom = math.ceil(NARROWEST_COLUMN / grid.width)
    return grid.resize((grid.width * zoom, grid.height * zoom), Image.Resampling.NEAREST)


def difference(reference: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    return (np.abs(reference.astype(np.int32) - pictures) * DIFFERENCE_GAIN).clip(max=255).astype(np.uint8)


def panel(title: str, notes: Sequence[str], pictures: np.ndarray) -> Image.Image:
    """Lines of text above a grid of pictures, with a margin to the right and below."""
    grid = as_grid(pictures)
    top = LINE_HEIGHT * (1 + len(notes)) + GAP
    image = Image.new("RGB", (grid.width + GAP, top + grid.height + GAP), "white")
    draw = ImageDraw.Draw(image)
    for row, line in enumerate([title, *notes]):
        colour, size = ("#444444", 17) if row else ("black", 20)
        draw.text((0, (row + 1) * LINE_HEIGHT), line, colour, ImageFont.load_default(size), "ls")
    image.paste(grid, (0, top))
    return image


def column(
    title: str, notes: Sequence[str], pictures: np.ndarray, reference: np.ndarray, name: str
) -> list[Image.Image]:
    """Return two panels: the pictures, and their difference from the reference, which is called `name`."""
    below = panel(f"difference from {name}, x {DIFFERENCE_GAIN}", [], difference(reference, pictures))
    return [panel(title, notes, pictures), below]


def lay_out(columns: Sequence[Sequence[Image.Image]]) -> Image.Image:
    width = columns[0][0].width
    height = max(sum(image.height for image in panels) for panels in columns)
    sheet = Image.new("RGB", (GAP + len(columns) * width, GAP + height), "white")
    for index, panels in enumerate(columns):
        top = GAP
        for image in panels:
            sheet.paste(image, (GAP + index * width, top))
            top += image.height
    return sheet


def main() -> None:
    requested = json.load(sys.stdin)
    reference = read_pictures(requested[0]["pictures"])
    columns, scores = [], []
    for index, entry in enumerate(requested):
        pictures = read_pictures(entry["pictures"])
        score = psnr(reference, pictures) if index else None
        equal = np.array_equal(pictures, read_pictures(entry["reloaded"])) if entry["reloaded"] else None
        verdict = "reference" if score is None else f"PSNR {score:.1f} dB"
        panels = column(entry["title"], [*entry["notes"], verdict], pictures, reference, requested[0]["title"])
        columns.append(panels if index else panels[:1])
        scores.append({"psnr": score, "reload_equal": equal})
    lay_out(columns).save(Path(sys.argv[1]), optimize=True)
    json.dump(scores, sys.stdout)


if __name__ == "__main__":
    main()
