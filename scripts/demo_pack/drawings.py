"""The pictures that the demo model learns, drawn on a 64 x 64 grid."""

import math
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw

SIDE = 64
# Shapes are drawn this many times larger and then reduced, which smooths their edges.
_OVERSAMPLING = 8


class Drawing:
    """A canvas for simple shapes, in the coordinates of the final picture."""

    def __init__(self, background: str) -> None:
        self._image = Image.new("RGB", (SIDE * _OVERSAMPLING,) * 2, background)
        self._draw = ImageDraw.Draw(self._image)

    def box(self, colour: str, *corners: float) -> None:
        self._draw.rectangle([value * _OVERSAMPLING for value in corners], colour)

    def oval(self, colour: str, *corners: float) -> None:
        self._draw.ellipse([value * _OVERSAMPLING for value in corners], colour)

    def disc(self, colour: str, x: float, y: float, radius: float) -> None:
        self.oval(colour, x - radius, y - radius, x + radius, y + radius)

    def polygon(self, colour: str, *points: float) -> None:
        self._draw.polygon([value * _OVERSAMPLING for value in points], colour)

    def pixels(self) -> torch.Tensor:
        return torch.from_numpy(np.array(self._image.reduce(_OVERSAMPLING))).float() / 255


def _house() -> Drawing:
    drawing = Drawing("#8fd0f5")
    drawing.box("#4fa845", 0, 50, 64, 64)
    drawing.disc("#ffd83a", 54, 10, 6)
    drawing.box("#6b4226", 17, 13, 23, 26)
    drawing.box("#fbeed2", 13, 30, 51, 56)
    drawing.polygon("#cc3a2e", 7, 31, 32, 10, 57, 31)
    drawing.box("#6b4226", 19, 39, 29, 56)
    drawing.box("#2a62b5", 35, 37, 46, 47)
    return drawing


def _boat() -> Drawing:
    drawing = Drawing("#ffb56b")
    drawing.disc("#f0502f", 12, 14, 7)
    drawing.box("#1d5fa8", 0, 48, 64, 64)
    drawing.polygon("#ffffff", 35, 7, 35, 41, 56, 41)
    drawing.polygon("#fff3d0", 30, 14, 30, 41, 14, 41)
    drawing.box("#402515", 31, 5, 34, 45)
    drawing.polygon("#6e2418", 8, 44, 58, 44, 49, 55, 17, 55)
    return drawing


def _flower() -> Drawing:
    drawing = Drawing("#d9f1ff")
    drawing.box("#2c8a3a", 30, 30, 34, 64)
    drawing.oval("#3fae4b", 33, 47, 52, 55)
    drawing.oval("#3fae4b", 13, 52, 31, 60)
    for petal in range(6):
        angle = petal * math.tau / 6
        drawing.disc("#e2408f", 32 + 13 * math.cos(angle), 24 + 13 * math.sin(angle), 7)
    drawing.disc("#ffd21f", 32, 24, 8)
    return drawing


def _fish() -> Drawing:
    drawing = Drawing("#14589c")
    drawing.box("#e3cb8d", 0, 57, 64, 64)
    drawing.polygon("#ffc233", 42, 34, 60, 20, 60, 48)
    drawing.polygon("#ffc233", 21, 24, 35, 13, 38, 26)
    drawing.oval("#ff7d1f", 6, 21, 49, 47)
    drawing.oval("#ffffff", 27, 21, 33, 47)
    drawing.disc("#ffffff", 17, 31, 4)
    drawing.disc("#101010", 16.5, 31, 2.2)
    drawing.disc("#bfe4ff", 9, 14, 3)
    drawing.disc("#bfe4ff", 16, 6, 2.5)
    return drawing


SUBJECTS: dict[str, Callable[[], Drawing]] = {"house": _house, "boat": _boat, "flower": _flower, "fish": _fish}


def draw_all() -> torch.Tensor:
    """Every subject as a ComfyUI image batch: (subject, height, width, RGB), from 0 to 1."""
    return torch.stack([draw().pixels() for draw in SUBJECTS.values()])
