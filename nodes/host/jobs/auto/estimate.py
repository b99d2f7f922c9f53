"""What the work will take of RAM, card, disk and time. It is scaled down or refused here, before any of it is done."""

import functools
import math
import re
from dataclasses import dataclass

import comfy.model_management
import psutil
import torch

from quant_core.backends.ladder import W4a8
from quant_core.calibration.recorder import MEMORY, WAITING_SHARE
from quant_core.calibration.widths import block_widths, least_bytes, most_bytes
from quant_core.errors import QuantError, format_size
from quant_core.families import GENERIC
from quant_core.kernels import measurements
from quant_core.pipeline.history import Estimate, Scope
from quant_core.planning import Layer
from quant_core.planning.model import Model
from quant_core.solvers.error_feedback import Hessian

from ...runtime.model import compute_dtype
from ...runtime.origin import origin_of
from ..probing import PROBE_TOKENS
from ..quantize import WORKING_BYTES_PER_WEIGHT
from .source import Source
from .subjects import Subject, Workload

_DRIVER = 512 << 20
"""What a card's driver and its libraries take, which ComfyUI sees only as less free memory."""
_RAM_SHARE = 0.75
"""Of all RAM, for a model that runs there. The rest is for the system and the workflow's other models."""
_STREAMED_BYTES_A_SECOND = 6e9
_PROBE_CALLS = 32
"""All probes together, in calls of the model."""


def _token_layers(model: Model) -> list[Layer]:
    """The Linear layers that see every token. The others are often the widest, but cost next to nothing to run."""
    pattern = (model.family or GENERIC).one_token_layers
    return [layer for layer in model.layers if not layer.is_table and not re.search(pattern, layer.name)]


def _activation_bytes(source: Source, tokens: int) -> int:
    """The least that a call needs: three copies of its widest activation."""
    widest = max((max(layer.shape) for layer in _token_layers(source.model)), default=0)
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


@dataclass(frozen=True)
class Work:
    """The work for a result of some size, scaled down to what the machine has now."""

    source: Source
    subject: Subject
    """The one that was given, or the same with a smaller latent."""
    room: Room
    scope: Scope
    copy_size: int
    """If the source is too large to run, the most bytes for a quantized copy that runs in its place. Otherwise 0."""
    free_ram: int
    calibrating: Estimate
    quantizing: Estimate

    def checked(self, calibrates: bool, disk_has_room: bool) -> Estimate:
        """The estimate for all of it. Raises if it cannot be done."""
        parts = [self.quantizing, self.calibrating] if calibrates else [self.quantizing]
        if calibrates and not _step_fits(self.source, self.subject, self.room):
            raise QuantError(
                f"One step of the calibration needs at least {format_size(self.calibrating.card)}, and there are "
                f"{format_size(self.room.total)} {'on the card' if self.room.is_card else 'of RAM'}. "
                "Give a smaller latent_image."
            )
        if not disk_has_room and self.quantizing.ram + self.quantizing.disk > self.free_ram:
            raise QuantError(
                f"The result takes {format_size(self.quantizing.disk)}. Neither the disk nor RAM has room for it. "
                "Free some disk space, or name another folder as quant_core_cache in extra_model_paths.yaml."
            )
        if (ram := max(part.ram for part in parts)) > self.free_ram:
            raise QuantError(
                f"The work needs at least {format_size(ram)} of RAM, and {format_size(self.free_ram)} are free. Close "
                "other programs, or load the model with Load Prequantized, which leaves it in its file."
            )
        card = min(self.room.total, max(part.card for part in parts)) if self.room.is_card else 0
        return Estimate(ram, card, sum(part.disk for part in parts), sum(part.seconds for part in parts))


def _step_fits(source: Source, subject: Subject, room: Room) -> bool:
    return _activation_bytes(source, subject.workload().tokens) <= room.total * (0.8 if room.is_card else 1)


def work_for(source: Source, asked: Subject, room: Room, size: int) -> Work:
    """`size` is the result's."""
    model, free, subject = source.model, psutil.virtual_memory().available, asked
    shapes = [layer.shape for layer in model.layers if not layer.is_table and all(layer.shape)]
    widths, counts = [width for _, width in shapes], [math.prod(shape) for shape in shapes]
    per_product, per_column, per_weight = _speeds(source.patcher.load_device, compute_dtype(source.patcher))
    packing = max(counts, default=0) * WORKING_BYTES_PER_WEIGHT
    packing_ram = 4 * max(counts, default=0) if room.is_card else packing

    # A step that does not fit gets a smaller latent.
    while asked.can_run and not _step_fits(source, subject, room) and (smaller := subject.smaller()):
        subject = smaller
    load = subject.workload() if asked.can_run else Workload(1, 0, 0)
    activations = _activation_bytes(source, load.tokens)

    # The statistics get the RAM that the backward passes leave.
    beside = min(load.tokens, PROBE_TOKENS) * sum(map(min, shapes)) // 2 + (0 if room.is_card else activations)
    wanted = min(MEMORY, most_bytes(widths))
    memory = max(least_bytes(widths), min(wanted, int((free - beside) * 0.8 / (1 + WAITING_SHARE))))
    ram, wanted_ram = int(memory * (1 + WAITING_SHARE)) + beside, int(wanted * (1 + WAITING_SHARE) / 0.8) + beside + 1

    # Runs that would pass the effort's time are left out.
    streaming = max(0, model.size - room.weights) / _STREAMED_BYTES_A_SECOND if room.is_card else 0
    call = 1.3 * max(streaming, sum(math.prod(x.shape) for x in _token_layers(model)) * load.tokens * per_product)
    runs = load.runs
    while runs > 1 and runs * load.calls * call > load.seconds:
        runs = -(-runs // 2)

    # A source that would be read from the disk at every step is replaced by a smaller copy.
    resident = max(1, free - max(ram, packing_ram) + (room.weights if room.is_card else 0))
    bits_per_byte = 8 / max(1, sum(counts))
    copy_bits = min(8.0, max(4.5, resident * bits_per_byte))
    is_worth_a_copy = model.size > resident and copy_bits < 0.8 * model.size * bits_per_byte
    if not (is_worth_a_copy and origin_of(source.patcher).is_mapped):
        resident, copy_bits = 0, 0.0

    sides = block_widths(widths, memory)
    solving = sum(sides[width] * (per_column + 3 * width * sides[width] * per_product) for width in widths)
    sampling = call * (load.calls * (runs + 2) + _PROBE_CALLS)
    scope = Scope(load.effort, runs, load.runs, memory, wanted, wanted_ram, subject is not asked, copy_bits)
    calibrating = Estimate(ram, activations, memory + int(copy_bits / bits_per_byte), sampling)
    quantizing = Estimate(packing_ram, packing, size, sum(counts) * per_weight + (solving if asked.can_run else 0))
    return Work(source, subject, room, scope, resident, free, calibrating, quantizing)
