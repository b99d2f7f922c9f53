"""Draw each method's speed beside its peer's."""

import math
from collections.abc import Mapping
from pathlib import Path

from layer import Speeds
from PIL import Image, ImageDraw, ImageFont

OWN, PEER, INK, GRID = "#2563b0", "#d98a2b", "#222222", "#dddddd"
LEFT, TOP, ROW, SPAN = 300, 100, 40, 660


def draw_speeds(results: Mapping[str, Speeds], tokens: int, title: str, path: Path) -> None:
    bottom = TOP + ROW * len(results)
    image = Image.new("RGB", (LEFT + SPAN + 200, bottom + 40), "white")
    draw, font, small = ImageDraw.Draw(image), ImageFont.load_default(17), ImageFont.load_default(13)
    draw.text((20, 16), title, INK, font)
    for x, colour, label in ((LEFT, OWN, "Quant Core"), (LEFT + 150, PEER, "the same format elsewhere")):
        draw.rectangle((x, 58, x + 16, 72), colour)
        draw.text((x + 24, 65), label, INK, font, "lm")
    fastest = max(max(speeds.own[tokens], speeds.peer.get(tokens, 0)) for speeds in results.values())
    step = 0.25 * math.ceil(max(1, fastest) / 2)
    ticks = math.ceil(max(1, fastest) / step)
    unit = SPAN / (ticks * step)
    for tick in range(ticks + 1):
        across = LEFT + tick * step * unit
        draw.line((across, TOP - 10, across, bottom), GRID)
        draw.text((across, bottom + 8), f"{tick * step:g} x", INK, font, "mt")
    draw.line((LEFT + unit, TOP - 10, LEFT + unit, bottom), INK)
    for row, (method, speeds) in enumerate(results.items()):
        y = TOP + row * ROW
        draw.text((LEFT - 12, y + 14), method, INK, font, "rm")
        bars = ((y, OWN, speeds.own[tokens], ""), (y + 15, PEER, speeds.peer.get(tokens), speeds.peer_name))
        for top, colour, speed, label in bars:
            if speed is not None:
                draw.rectangle((LEFT, top, LEFT + speed * unit, top + 13), colour)
                draw.text((LEFT + speed * unit + 6, top + 7), f"{speed:.2f} {label}", INK, small, "lm")
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, optimize=True)
