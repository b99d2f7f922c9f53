"""Estimates the RAM, VRAM, disk space and time of an Auto Quantize run, and scales it down or refuses it early."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import psutil
import torch

from quant_core.backends.ladder import W4a8
from quant_core.calibration.gradients import output_bytes
from quant_core.calibration.recorder import MEMORY, WAITING_SHARE
from quant_core.calibration.widths import block_widths, least_bytes, most_bytes
from quant_core.errors import QuantError, format_size
from quant_core.kernels import measurements
from quant_core.pipeline.run_details import CalibrationScope, Estimate
from quant_core.planning.model import Model
from quant_core.planning.speed import STREAMED_BYTES_A_SECOND, AvailableMemory, token_layers
from quant_core.solvers.hessians import Hessian
from quant_core.solvers.row_feedback import STAGES
from quant_core.support.devices import CPU

from ...runtime.model_facts import compute_dtype
from ...runtime.origin import origin_of
from ..probing import PROBE_TOKENS
from ..quantize import WORKING_BYTES_PER_WEIGHT
from .runners import ModelRunner, Workload

_DRIVER_BYTES = 512 << 20
"""The VRAM that the GPU's driver and libraries take. ComfyUI sees it only as less free memory."""
_RAM_SHARE = 0.75
"""The share of all RAM for a model that runs there. The rest is for the system and the workflow's other models."""
SYSTEM_RAM = 4 << 30
"""The RAM that the system, a browser and ComfyUI itself take."""
_PROBE_CALLS = 32
"""The cost of all sensitivity probes together, counted in calls of the model."""


def _activation_bytes(model: Model, patcher: Any, tokens: int) -> int:
    """Return a lower bound on the memory of one call of the model: three copies of its widest activation."""
    widest = max((max(layer.shape) for layer in token_layers(model)), default=0)
    return 3 * tokens * widest * compute_dtype(patcher).itemsize


def _total(device: torch.device) -> int:
    return int(comfy.model_management.get_total_memory(device))


def room_on_card(card: int, ram: int, sampling_bytes: int, encoder_bytes: int) -> AvailableMemory:
    """Return the memory that is left for weights on a machine with `card` bytes of VRAM and `ram` bytes of RAM."""
    host, usable_ram = comfy.model_management, max(0, ram - SYSTEM_RAM)
    kept_free = max(host.minimum_inference_memory(), sampling_bytes + host.extra_reserved_memory())
    # An encoder that would take over half of the RAM is better read from the disk, once for each prompt.
    return AvailableMemory(
        True, card, max(0, int(card - kept_free - _DRIVER_BYTES)), usable_ram - min(encoder_bytes, usable_ram // 2)
    )


def room_for(model: Model, runner: ModelRunner) -> AvailableMemory:
    """Return the memory that is left for this model's weights on its own device."""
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
    """Time the device, and return seconds: for one multiply-add, and GPTQ's for one column and for one weight."""
    for side in (128, 256, 512, 1024, 2048, 4096):  # Grow the matrix until its multiplication is long enough to time.
        square = torch.ones(side, side, dtype=dtype, device=device)
        if (matmul_seconds := measurements.seconds([functools.partial(torch.mm, square, square)], device, 2)[0]) > 2e-3:
            break
    values = torch.randn(max(256, side), 256, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    inputs, weight = Hessian((values.t() @ values)[None], len(values)), values.to(device)
    solve = [functools.partial(W4a8().pack_calibrated, rows, torch.float32, inputs) for rows in (weight[:32], weight)]
    few_rows, all_rows = measurements.seconds(list(solve), device, 2)
    return matmul_seconds / side**3, few_rows / 256, max(0.0, all_rows - few_rows) / weight[32:].numel()


@dataclass(frozen=True)
class WorkEstimate:
    """The cost of calibrating and quantizing for one size, scaled down to the memory that is free now."""

    model: Model
    runner: ModelRunner
    """The runner that was given, or a copy of it with a smaller latent."""
    memory: AvailableMemory
    scope: CalibrationScope
    copy_size: int
    """If the source is too large to run, the most bytes for a quantized copy that runs in its place. Otherwise 0."""
    free_ram: int
    calibrating: Estimate
    quantizing: Estimate

    def checked(self, calibrates: bool, disk_has_room: bool) -> Estimate:
        """Return the estimate for the whole run. Raise if the machine lacks the memory or the disk space for it."""
        parts = [self.quantizing, self.calibrating] if calibrates else [self.quantizing]
        if calibrates and not _step_fits(self.model, self.runner, self.memory):
            raise QuantError(
                f"One step of the calibration needs at least {format_size(self.calibrating.card)}, and this machine "
                f"has {format_size(self.memory.total)} of {'VRAM' if self.memory.is_card else 'RAM'}. Give a smaller "
                "latent_image."
            )
        if not disk_has_room and self.quantizing.ram + self.quantizing.disk > self.free_ram:
            raise QuantError(
                f"The quantized model takes {format_size(self.quantizing.disk)}, which fits neither on the disk nor "
                "in RAM. Free some disk space, or set quant_core_cache in extra_model_paths.yaml to a folder on "
                "another disk."
            )
        if (ram := max(part.ram for part in parts)) > self.free_ram:
            raise QuantError(
                f"Auto Quantize needs at least {format_size(ram)} of RAM, and {format_size(self.free_ram)} are free. "
                "Close other programs, or load the model with Load Prequantized, which reads it from the disk as "
                "needed."
            )
        card = min(self.memory.total, max(part.card for part in parts)) if self.memory.is_card else 0
        return Estimate(ram, card, sum(part.disk for part in parts), sum(part.seconds for part in parts))


def _step_fits(model: Model, runner: ModelRunner, memory: AvailableMemory) -> bool:
    usable = memory.total * (0.8 if memory.is_card else 1)
    return _activation_bytes(model, runner.patcher, runner.workload().tokens) <= usable


def work_for(
    model: Model,
    given_runner: ModelRunner,
    memory: AvailableMemory,
    size: int,
    free_bytes: int,
    speeds: tuple[float, float, float],
) -> WorkEstimate:
    """`size` is the result's, `free_bytes` is the free RAM, and `speeds` are from `measured_speeds`."""
    runner = given_runner
    shapes = [layer.shape for layer in model.layers if not layer.is_table and all(layer.shape)]
    widths, weight_counts = [width for _, width in shapes], [math.prod(shape) for shape in shapes]
    per_multiply_add, per_column, per_weight = speeds
    quantizing_memory = max(weight_counts, default=0) * WORKING_BYTES_PER_WEIGHT
    quantizing_ram = 4 * max(weight_counts, default=0) if memory.is_card else quantizing_memory

    # Shrink the latent until one step fits in memory.
    while given_runner.can_run and not _step_fits(model, runner, memory) and (smaller := runner.smaller()):
        runner = smaller
    workload = runner.workload() if given_runner.can_run else Workload(1, 0, 0)
    activations = _activation_bytes(model, runner.patcher, workload.tokens)

    # The statistics get the RAM that the backward passes leave.
    other_ram = min(workload.tokens, PROBE_TOKENS) * sum(map(min, shapes)) // 2 + (0 if memory.is_card else activations)
    heights = [] if model.is_encoder else [rows for rows, _ in shapes]
    wanted_statistics = min(MEMORY, most_bytes(widths) + output_bytes(heights))
    affordable = int((free_bytes - other_ram) * 0.8 / (1 + WAITING_SHARE))
    statistics_bytes = max(least_bytes(widths), min(wanted_statistics, affordable))
    ram = int(statistics_bytes * (1 + WAITING_SHARE)) + other_ram
    wanted_ram = int(wanted_statistics * (1 + WAITING_SHARE) / 0.8) + other_ram + 1

    # Halve the number of runs until they fit in the time that the effort allows.
    streaming_seconds = max(0, model.size - memory.weights) / STREAMED_BYTES_A_SECOND if memory.is_card else 0
    multiply_adds = sum(math.prod(layer.shape) for layer in token_layers(model)) * workload.tokens
    call_seconds = 1.3 * max(streaming_seconds, multiply_adds * per_multiply_add)
    runs = workload.runs
    while runs > 1 and runs * workload.calls * call_seconds > workload.seconds:
        runs = -(-runs // 2)

    # A source that would be read from the disk at every step is replaced by a smaller copy.
    resident = max(1, free_bytes - max(ram, quantizing_ram) + (memory.weights if memory.is_card else 0))
    bits_per_byte = 8 / max(1, sum(weight_counts))
    copy_bits = min(8.0, max(4.5, resident * bits_per_byte))
    is_worth_a_copy = model.size > resident and copy_bits < 0.8 * model.size * bits_per_byte
    if not (is_worth_a_copy and origin_of(runner.patcher).is_mapped):
        resident, copy_bits = 0, 0.0

    # Add up the time of sampling and of GPTQ.
    block_sizes = block_widths(widths, statistics_bytes)
    modulation = model.family.modulation if model.family else None
    swept = [layer.shape[1] for layer in model.layers if modulation and modulation.includes(layer.name)]
    if given_runner.can_run:
        solved = [(width, block_sizes[width]) for width in widths]
    else:
        solved = [(width, width) for width in swept]
    column_seconds = per_column * (STAGES if given_runner.can_run and heights else 1)
    gptq_seconds = sum(side * (column_seconds + 3 * width * side * per_multiply_add) for width, side in solved)
    sampling_seconds = call_seconds * (workload.calls * (runs + 2) + _PROBE_CALLS)
    scope = CalibrationScope(
        workload.effort,
        runs,
        workload.runs,
        statistics_bytes,
        wanted_statistics,
        wanted_ram,
        runner is not given_runner,
        copy_bits,
    )
    calibrating = Estimate(ram, activations, statistics_bytes + int(copy_bits / bits_per_byte), sampling_seconds)
    quantizing = Estimate(quantizing_ram, quantizing_memory, size, sum(weight_counts) * per_weight + gptq_seconds)
    return WorkEstimate(model, runner, memory, scope, resident, free_bytes, calibrating, quantizing)
