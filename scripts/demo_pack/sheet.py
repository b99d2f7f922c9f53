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


def read_pictures(paths: Sequence[str]) -> np.ndarray:
    return np.stack([np.array(Image.open(path).convert("RGB")) for path in paths])


def psnr(reference: np.ndarray, pictures: np.ndarray) -> float:
    """Peak signal-to-noise ratio in dB over all 8-bit values; infinite when they are equal."""
    error = np.mean((reference.astype(np.float64) - pictures) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def as_grid(pictures: np.ndarray) -> Image.Image:
    """Small pictures are enlarged without smoothing, which would hide the damage."""
    count, height, width, _ = pictures.shape
    across = math.ceil(math.sqrt(count))
    grid = Image.new("RGB", (across * width, math.ceil(count / across) * height), "white")
    for index, picture in enumerate(pictures):
        grid.paste(Image.fromarray(picture), (index % across * width, index // across * height))
    zoom = math.ceil(NARROWEST_COLUMN / grid.width)
    return grid.resize((grid.width * zoom, grid.height * zoom), Image.Resampling.NEAREST)


def lay_out(columns: Sequence[tuple[Sequence[str], Image.Image]]) -> Image.Image:
    """Each column is a title and further lines of text, above a picture."""
    width, height = columns[0][1].size
    top = 2 * GAP + LINE_HEIGHT * max(len(lines) for lines, _ in columns)
    sheet = Image.new("RGB", (GAP + len(columns) * (width + GAP), top + height + GAP), "white")
    draw = ImageDraw.Draw(sheet)
    for column, (lines, picture) in enumerate(columns):
        left = GAP + column * (width + GAP)
        for row, line in enumerate(lines):
            colour, size = ("#444444", 17) if row else ("black", 22)
            draw.text((left, GAP + (row + 1) * LINE_HEIGHT), line, colour, ImageFont.load_default(size), "ls")
        sheet.paste(picture, (left, top))
    return sheet


def main() -> None:
    requested = json.load(sys.stdin)
    reference = read_pictures(requested[0]["pictures"])
    columns, scores = [], []
    for index, column in enumerate(requested):
        pictures = read_pictures(column["pictures"])
        score = psnr(reference, pictures) if index else None
        equal = np.array_equal(pictures, read_pictures(column["reloaded"])) if column["reloaded"] else None
        verdict = "reference" if score is None else f"PSNR {score:.1f} dB"
        columns.append(([column["title"], *column["notes"], verdict], as_grid(pictures)))
        scores.append({"psnr": score, "reload_equal": equal})
    lay_out(columns).save(Path(sys.argv[1]), optimize=True)
    json.dump(scores, sys.stdout)


if __name__ == "__main__":
    main()
