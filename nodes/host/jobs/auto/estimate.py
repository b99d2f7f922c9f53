"""What the work will take of RAM, card, disk and time. It is scaled down or refused here, before any of it is done."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import psutil
import torch

from quant_core.backends.ladder import W4a8
from quant_core.calibration import Calibration
from quant_core.calibration.recorder import MEMORY, WAITING_SHARE
from quant_core.calibration.widths import block_widths, least_bytes, most_bytes
from quant_core.checkpoints.cache import Cache
from quant_core.errors import QuantError, format_size
from quant_core.kernels import measurements
from quant_core.solvers.error_feedback import Hessian

from ...files.store import temp_store
from ...runtime.model import compute_dtype
from ..probing import PROBE_TOKENS
from ..quantize import WORKING_BYTES_PER_WEIGHT
from .source import Source
from .subjects import Subject

_DRIVER = 512 << 20
"""What a card's driver and its libraries take, which ComfyUI sees only as less free memory."""
_RAM_SHARE = 0.75
"""Of all RAM, for a model that runs there. The rest is for the system and the workflow's other models."""
_ONE_TOKEN = re.compile(r"mod|adaln|time|emb|norm|guidance|lm_head", re.IGNORECASE)
"""Layers that do not see a picture's tokens. They are often the widest."""
_STREAMED_BYTES_A_SECOND = 6e9
_PROBE_CALLS = 32
"""All probes together, in calls of the model."""


def _shapes(model: Calibration) -> list[tuple[int, int]]:
    return [record.layer.shape for record in model.layers.values() if record.rows is not None]


def _activation_bytes(source: Source, tokens: int) -> int:
    """The least that a call needs: three copies of its widest activation."""
    records = (record for name, record in source.model.layers.items() if not _ONE_TOKEN.search(name))
    widest = max((max(record.layer.shape) for record in records if record.rows is not None), default=0)
    return 3 * tokens * widest * compute_dtype(source.patcher).itemsize


def _total(device: torch.device) -> int:
    return int(comfy.model_management.get_total_memory(device))


@dataclass(frozen=True)
class Room:
    """It goes by the whole memory and not by what is free, so that the plan is the same at every run."""

    is_card: bool
    total: int
    weights: int
    """What is left for them while the model runs."""

    @classmethod
    def of(cls, source: Source, subject: Subject) -> "Room":
        host, device = comfy.model_management, source.patcher.load_device
        total, (expected, tokens) = _total(device), subject.working()
        if device.type in ("cpu", "mps"):
            return cls(False, total, max(0, int(total * _RAM_SHARE) - _activation_bytes(source, tokens)))
        kept_free = max(host.minimum_inference_memory(), expected + host.extra_reserved_memory())
        return cls(True, total, max(0, int(total - kept_free - _DRIVER)))


@functools.cache
def _speeds(device: torch.device, dtype: torch.dtype) -> tuple[float, float, float]:
    """The seconds of one multiplication in a product; and the solver's for each column and for each weight."""
    for side in (128, 256, 512, 1024, 2048, 4096):  # Until it is long enough to time.
        square = torch.ones(side, side, dtype=dtype, device=device)
        if (product := measurements.seconds([functools.partial(torch.mm, square, square)], device, 2)[0]) > 2e-3:
            break
    values = torch.randn(max(256, side), 256, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    inputs, weight = Hessian((values.t() @ values)[None], len(values)), values.to(device)
    solve = [functools.partial(W4a8().pack_calibrated, rows, torch.float32, inputs) for rows in (weight[:32], weight)]
    few, many = measurements.seconds(list(solve), device, 2)
    return product / side**3, few / 256, max(0.0, many - few) / weight[32:].numel()


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less"
    return f"roughly {seconds / 60:.0f} minutes" if seconds < 5400 else f"roughly {seconds / 3600:.1f} hours"


@dataclass(frozen=True)
class Estimate:
    subject: Any
    """The given one, or a smaller."""
    runs: int
    statistics: int
    """The bytes allowed for them."""
    stand_in: int
    """The most bytes for a smaller copy to calibrate on, or 0 if none is needed."""
    text: str
    warnings: Sequence[str]


def _fitting(source: Source, subject: Subject, room: Room) -> Subject:
    while (needed := _activation_bytes(source, subject.workload().tokens)) > room.total * (1 - 0.2 * room.is_card):
        if (smaller := subject.smaller()) is None:
            raise QuantError(
                f"One step of the calibration needs at least {format_size(needed)}, and there are "
                f"{format_size(room.total)} {'on the card' if room.is_card else 'of RAM'}. Give a smaller latent_image."
            )
        subject = smaller
    return subject


def estimate(
    source: Source, subject: Subject, room: Room, size: int, cache: Cache, calibrates: bool, measures: bool
) -> Estimate:
    """`size` is the result's. It `measures` the layers' effects if they are to be planned from."""
    device, free = source.patcher.load_device, psutil.virtual_memory().available
    shapes, warnings, asked = _shapes(source.model), [], subject
    widths, counts = [width for _, width in shapes], [rows * width for rows, width in shapes]
    packing = max(counts, default=0) * WORKING_BYTES_PER_WEIGHT
    ram = packing // (WORKING_BYTES_PER_WEIGHT // 4 if room.is_card else 1)
    if not (cache.has_room_for(size) or temp_store().has_room_for(size)):
        ram += size
        if ram > free:
            raise QuantError(
                f"The result takes {format_size(size)}. Neither the disk of {cache.folder} nor RAM has room for it. "
                "Free some disk space, or name another folder as quant_core_cache in extra_model_paths.yaml."
            )
    statistics = stand_in = runs = 0
    card, seconds, sides = packing, 0.0, dict.fromkeys(widths, 0)
    per_product, per_column, per_weight = _speeds(device, compute_dtype(source.patcher))
    if calibrates:
        subject = _fitting(source, subject, room)
        work = subject.workload()
        activations = _activation_bytes(source, work.tokens)
        beside = min(work.tokens, PROBE_TOKENS) * sum(map(min, shapes)) // 2 * measures
        beside += activations * (not room.is_card)
        wanted, least = min(MEMORY, most_bytes(widths)), least_bytes(widths)
        statistics = max(least, min(wanted, int((free - beside) * 0.8 / (1 + WAITING_SHARE))))
        calibrating = int(statistics * (1 + WAITING_SHARE)) + beside
        ram, card, sides = max(ram, calibrating), max(card, activations), block_widths(widths, statistics)
        if statistics < wanted:
            warnings.append(f"RAM allowed only {format_size(statistics)} of statistics, which gain a little less.")
        by_token = sum(math.prod(r.layer.shape) for n, r in source.model.layers.items() if not _ONE_TOKEN.search(n))
        streamed = max(0, source.model.size - room.weights) * room.is_card / _STREAMED_BYTES_A_SECOND
        call = max(streamed, by_token * work.tokens * per_product) * 1.3
        runs = work.runs
        while runs > 1 and runs * work.calls * call > work.seconds:
            runs = -(-runs // 2)
        if runs < work.runs:
            warnings.append(f"to save time, the calibration had {runs} of its {work.runs} runs.")
        if subject is not asked:
            warnings.append("for lack of memory, the calibration had a smaller latent than usual.")
        seconds = call * (work.calls * (runs + 2) + _PROBE_CALLS * measures)
    resident = free - ram + room.weights * room.is_card
    if subject.can_run and source.is_mapped and source.model.size > resident:
        stand_in = max(1, resident)
    if ram > free:
        raise QuantError(
            f"The work needs at least {format_size(ram)} of RAM, and {format_size(free)} are free. Close other "
            "programs, or load the model with Load Prequantized, which leaves it in its file."
        )
    seconds += sum(sides[width] * per_column for width in widths) + sum(counts) * per_weight
    seconds += sum(width * sides[width] ** 2 for width in widths) * per_product * (1 + 2 * measures)
    on_card = f", {format_size(min(card, room.total))} of the card" * room.is_card
    disk = size + statistics + min(stand_in, math.ceil(source.model.size / 2))
    text = f"{format_size(ram)} of RAM{on_card}, {format_size(disk)} of disk, and {_duration(seconds)}"
    return Estimate(subject, runs, statistics, stand_in, text, warnings)
