"""Draw quality against size."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

INK, GRID = "#222222", "#e2e2e2"
COLOURS = ("#2563b0", "#d98a2b", "#7fb0e6", "#e8c08c")
LEFT, TOP, WIDTH, HEIGHT = 70, 60, 860, 540
_LABEL_HEIGHT = 17
Place = tuple[float, float]
"""Bits for each weight, and dB."""


def draw_quality(curves: Mapping[str, Sequence[Place]], marks: Mapping[str, Place], title: str, path: Path) -> None:
    """Each mark is labelled on its left."""
    places = [*marks.values(), *(place for curve in curves.values() for place in curve)]
    first, last = min(bits for bits, _ in places) - 0.9, max(bits for bits, _ in places) + 0.15
    low = 5 * math.floor((min(y for _, y in places) - 3) / 5)  # Room for the labels, which are pushed down.
    high = 5 * math.ceil(max(y for _, y in places) / 5)
    image = Image.new("RGB", (2 * (LEFT + WIDTH + 30), 2 * (TOP + HEIGHT + 66)), "white")  # Halved, to smooth it.
    draw, font, small = ImageDraw.Draw(image), ImageFont.load_default(34), ImageFont.load_default(28)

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
        colour, y = COLOURS[index % len(COLOURS)], 2 * (TOP + 24 + 26 * index)
        draw.line([at(*place) for place in curve], colour, 5)
        for place in curve:
            draw.circle(at(*place), 8, colour)
        draw.line((2 * LEFT + 30, y, 2 * LEFT + 90, y), colour, 8)
        draw.text((2 * LEFT + 106, y), label, INK, font, "lm")
    free = -math.inf
    for label, place in sorted(marks.items(), key=lambda mark: -mark[1][1]):
        x, y = at(*place)
        free = max(y, free + 2 * _LABEL_HEIGHT)
        draw.circle((x, y), 7, INK)
        draw.line((x, y, x - 44, free), INK, 1)
        draw.text((x - 52, free), label, INK, small, "rm")
    image.reduce(2).save(path, optimize=True)
