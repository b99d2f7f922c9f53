"""Draw quality against size."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

INK, GRID = "#222222", "#e2e2e2"
COLOURS = ("#2563b0", "#8a8a8a", "#d98a2b", "#b03a3a", "#8a4fb5", "#2f9e63")
LEFT, TOP, WIDTH, HEIGHT = 70, 60, 760, 420
Place = tuple[float, float]
"""Bits for each weight, and dB."""
Curves = dict[str, Sequence[Place]]


def draw_quality(title: str, curves: Curves, path: Path) -> None:
    places = [place for curve in curves.values() for place in curve]
    first, last = min(bits for bits, _ in places) - 0.15, max(bits for bits, _ in places) + 0.15
    low, high = 5 * math.floor(min(y for _, y in places) / 5), 5 * math.ceil(max(y for _, y in places) / 5)
    image = Image.new("RGB", (2 * (LEFT + WIDTH + 30), 2 * (TOP + HEIGHT + 66)), "white")  # Halved, to smooth it.
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(32)

    def at(bits: float, decibels: float) -> Place:
        across, down = (bits - first) / (last - first), (high - decibels) / (high - low)
        return 2 * (LEFT + across * WIDTH), 2 * (TOP + down * HEIGHT)

    draw.text((40, 32), title, INK, font)
    for halves in range(math.ceil(2 * first), math.floor(2 * last) + 1):
        x, y = at(halves / 2, low)
        draw.line((x, y, x, 2 * TOP), GRID, 2)
        draw.text((x, y + 16), f"{halves / 2:g}", INK, font, "mt")
    for decibels in range(low, high + 1, 5):
        x, y = at(first, decibels)
        draw.line((x, y, x + 2 * WIDTH, y), GRID, 2)
        draw.text((x - 16, y), f"{decibels} dB", INK, font, "rm")
    draw.text((2 * LEFT + WIDTH, 2 * (TOP + HEIGHT + 38)), "bits for each weight, scales included", INK, font, "mt")

    for index, (label, curve) in enumerate(curves.items()):
        colour, (x, y) = COLOURS[index % len(COLOURS)], at(last, low)
        draw.line([at(*place) for place in curve], colour, 5)
        for place in curve:
            draw.circle(at(*place), 9, colour)
        y -= 46 * (len(curves) - index)
        draw.circle((x - 540, y), 9, colour)
        draw.text((x - 516, y), label, INK, font, "lm")
    image.reduce(2).quantize(64).save(path, optimize=True)
