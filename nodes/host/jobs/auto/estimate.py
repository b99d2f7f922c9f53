"""What the work will take of RAM, card, disk and time. It is scaled down or refused here, before any of it is done."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import psutil
import torch

from quant_core.backends.ladder import W4a8
from quant_core.calibration.recorder import MEMORY, WAITING_SHARE
from quant_core.calibration.widths import block_widths, least_bytes, most_bytes
from quant_core.errors import QuantError, format_size
from quant_core.kernels import measurements
from quant_core.pipeline.run_details import CalibrationScope, Estimate
from quant_core.planning.model import Model
from quant_core.planning.speed import STREAMED_BYTES_A_SECOND, AvailableMemory, token_layers
from quant_core.solvers.gptq import Hessian
from quant_core.support.devices import CPU

from ...runtime.model_facts import compute_dtype
from ...runtime.origin import origin_of
from ..probing import PROBE_TOKENS
from ..quantize import WORKING_BYTES_PER_WEIGHT
from .runners import ModelRunner, Workload

_DRIVER = 512 << 20
"""What a card's driver and its libraries take, which ComfyUI sees only as less free memory."""
_RAM_SHARE = 0.75
"""Of all RAM, for a model that runs there. The rest is for the system and the workflow's other models."""
SYSTEM_RAM = 4 << 30
"""What the system, a browser and ComfyUI itself take."""
_PROBE_CALLS = 32
"""All probes together, in calls of the model."""


def _activation_bytes(model: Model, patcher: Any, tokens: int) -> int:
    """The least that a call needs: three copies of its widest activation."""
    widest = max((max(layer.shape) for layer in token_layers(model)), default=0)
    return 3 * tokens * widest * compute_dtype(patcher).itemsize


def _total(device: torch.device) -> int:
    return int(comfy.model_management.get_total_memory(device))


def room_on_card(card: int, ram: int, sampling_bytes: int, encoder_bytes: int) -> AvailableMemory:
    host, usable_ram = comfy.model_management, max(0, ram - SYSTEM_RAM)
    kept_free = max(host.minimum_inference_memory(), sampling_bytes + host.extra_reserved_memory())
    # An encoder that would take over half of the RAM is better read from the disk, once for each prompt.
    return AvailableMemory(
        True, card, max(0, int(card - kept_free - _DRIVER)), usable_ram - min(encoder_bytes, usable_ram // 2)
    )


def room_for(model: Model, runner: ModelRunner) -> AvailableMemory:
    device, (sampling_bytes, tokens) = runner.patcher.load_device, runner.working()
    if device.type not in ("cpu", "mps"):
        return room_on_card(_total(device), _total(CPU), sampling_bytes, runner.encoder_bytes())
    weights = int(_total(device) * _RAM_SHARE) - _activation_bytes(model, runner.patcher, tokens)
    return AvailableMemory(False, _total(device), max(0, weights))


def free_ram() -> int:
    """ComfyUI fills RAM with pinned copies of weights, and gives them up on request. So those count as free."""
    loaded = {id(each.model.model): each.model for each in comfy.model_management.current_loaded_models if each.model}
    return psutil.virtual_memory().available + sum(patcher.loaded_ram_size() for patcher in loaded.values())


def claim_ram(size: int) -> None:
    if (lacking := size - psutil.virtual_memory().available) > 0:
        comfy.model_management.free_pins(lacking, evict_active=True)


@functools.cache
def measured_speeds(device: torch.device, dtype: torch.dtype) -> tuple[float, float, float]:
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
class WorkEstimate:
    """The work for a result of some size, scaled down to what the machine has now."""

    model: Model
    runner: ModelRunner
    """The one that was given, or the same with a smaller latent."""
    room: AvailableMemory
    scope: CalibrationScope
    copy_size: int
    """If the source is too large to run, the most bytes for a quantized copy that runs in its place. Otherwise 0."""
    free_ram: int
    calibrating: Estimate
    quantizing: Estimate

    def checked(self, calibrates: bool, disk_has_room: bool) -> Estimate:
        """The estimate for all of it. Raises if it cannot be done."""
        parts = [self.quantizing, self.calibrating] if calibrates else [self.quantizing]
        if calibrates and not _step_fits(self.model, self.runner, self.room):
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


def _step_fits(model: Model, runner: ModelRunner, room: AvailableMemory) -> bool:
    return _activation_bytes(model, runner.patcher, runner.workload().tokens) <= room.total * (
        0.8 if room.is_card else 1
    )


def work_for(
    model: Model, asked: ModelRunner, room: AvailableMemory, size: int, free: int, speeds: tuple[float, float, float]
) -> WorkEstimate:
    """`size` is the result's, `free` is the free RAM, and `speeds` are as `measured_speeds` gives them."""
    runner = asked
    shapes = [layer.shape for layer in model.layers if not layer.is_table and all(layer.shape)]
    widths, counts = [width for _, width in shapes], [math.prod(shape) for shape in shapes]
    per_product, per_column, per_weight = speeds
    packing = max(counts, default=0) * WORKING_BYTES_PER_WEIGHT
    packing_ram = 4 * max(counts, default=0) if room.is_card else packing

    # A step that does not fit gets a smaller latent.
    while asked.can_run and not _step_fits(model, runner, room) and (smaller := runner.smaller()):
        runner = smaller
    load = runner.workload() if asked.can_run else Workload(1, 0, 0)
    activations = _activation_bytes(model, runner.patcher, load.tokens)

    # The statistics get the RAM that the backward passes leave.
    beside = min(load.tokens, PROBE_TOKENS) * sum(map(min, shapes)) // 2 + (0 if room.is_card else activations)
    wanted = min(MEMORY, most_bytes(widths))
    memory = max(least_bytes(widths), min(wanted, int((free - beside) * 0.8 / (1 + WAITING_SHARE))))
    ram, wanted_ram = int(memory * (1 + WAITING_SHARE)) + beside, int(wanted * (1 + WAITING_SHARE) / 0.8) + beside + 1

    # Runs that would pass the effort's time are left out.
    streaming = max(0, model.size - room.weights) / STREAMED_BYTES_A_SECOND if room.is_card else 0
    call = 1.3 * max(streaming, sum(math.prod(x.shape) for x in token_layers(model)) * load.tokens * per_product)
    runs = load.runs
    while runs > 1 and runs * load.calls * call > load.seconds:
        runs = -(-runs // 2)

    # A source that would be read from the disk at every step is replaced by a smaller copy.
    resident = max(1, free - max(ram, packing_ram) + (room.weights if room.is_card else 0))
    bits_per_byte = 8 / max(1, sum(counts))
    copy_bits = min(8.0, max(4.5, resident * bits_per_byte))
    is_worth_a_copy = model.size > resident and copy_bits < 0.8 * model.size * bits_per_byte
    if not (is_worth_a_copy and origin_of(runner.patcher).is_mapped):
        resident, copy_bits = 0, 0.0

    sides = block_widths(widths, memory)
    modulation = model.family.modulation if model.family else None
    swept = [layer.shape[1] for layer in model.layers if modulation and modulation.includes(layer.name)]
    solved = [(width, sides[width]) for width in widths] if asked.can_run else [(width, width) for width in swept]
    solving = sum(side * (per_column + 3 * width * side * per_product) for width, side in solved)
    sampling = call * (load.calls * (runs + 2) + _PROBE_CALLS)
    scope = CalibrationScope(load.effort, runs, load.runs, memory, wanted, wanted_ram, runner is not asked, copy_bits)
    calibrating = Estimate(ram, activations, memory + int(copy_bits / bits_per_byte), sampling)
    quantizing = Estimate(packing_ram, packing, size, sum(counts) * per_weight + solving)
    return WorkEstimate(model, runner, room, scope, resident, free, calibrating, quantizing)
