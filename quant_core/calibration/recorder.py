"""Gather a calibration while a model runs."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import QuantError, first_line, format_size, some
from ..solvers.error_feedback import Hessian
from ..support.cancel import check_cancel
from .record import SAMPLE_ROWS, SAMPLE_TOKENS, Calibration
from .sensitivity import WeightAccess, measure_sensitivity, own_weight, without_outliers

MEMORY = 7 << 30
PROBES = 4
_BLOCK_LIMITS = (4096, 2048, 1024, 512, 256, 128, 64)
_PIECE = 1 << 24
logger = logging.getLogger("quant_core")


def _block(width: int, limit: int) -> int:
    """The widest that divides the width. Multiples of 64 come first, as they hold whole groups of most layouts."""
    divisors = [side for side in range(1, min(width, limit) + 1) if width % side == 0]
    return max(divisors, key=lambda side: (side == width or side % 64 == 0, side))


def _layer_bytes(width: int, side: int) -> int:
    return width * (4 * side + 2 * (SAMPLE_ROWS + SAMPLE_TOKENS))


def block_widths(widths: Sequence[int], memory: int) -> dict[int, int]:
    """The side of the covariance's diagonal blocks for each width of input, so that a calibration fits in `memory`."""
    for limit in _BLOCK_LIMITS:
        sides = {width: _block(width, limit) for width in set(widths)}
        needed = sum(_layer_bytes(width, sides[width]) for width in widths)
        if needed <= memory:
            return sides
    raise QuantError(f"The statistics of this model take at least {format_size(needed)}. Allow them that much memory.")


def _resampled(tokens: Tensor | None, seen: int, x: Tensor) -> Tensor:
    """Keep the sample even over all tokens so far: `seen` earlier ones, and `x`."""
    seen, generator = 0 if tokens is None else seen, torch.Generator("cpu").manual_seed(seen)
    drawn = torch.randint(-seen, len(x), (SAMPLE_TOKENS,), generator=generator, device="cpu")
    new = x[drawn.clamp(min=0).to(x.device)].to("cpu", torch.bfloat16)
    return new if tokens is None else torch.where(drawn[:, None] < 0, tokens, new)


class Recorder:
    """Adds to the statistics of `earlier`, if given, without changing it. `blank` describes the model."""

    mask: Tensor | None = None
    """While set, tokens where it is 0 are left out of every input that has its shape."""

    def __init__(self, blank: Calibration, earlier: Calibration | None = None, memory: int = MEMORY) -> None:
        self._blank, self._records = blank, dict(blank.layers)
        self._runs, self._warnings = 0, dict.fromkeys(blank.warnings)
        self._layers: Mapping[str, nn.Module] = {}
        self._paused = self._cannot_probe = False
        self._calls = 0
        self._probes: list[dict[str, float]] = []
        shapes = {name: record.layer.shape for name, record in blank.layers.items() if record.rows is not None}
        self._sides = block_widths([shape[1] for shape in shapes.values()], memory)
        if earlier is not None:
            self._runs = earlier.runs
            for name, old in earlier.match_shapes(shapes, lambda name: blank.layers[name].rows).items():
                inputs = old.inputs and Hessian(old.inputs.covariance.clone(), old.inputs.samples)
                measured = {field: getattr(old, field) for field in ("sensitivity", "probes", "tokens", "most_tokens")}
                self._records[name] = replace(blank.layers[name], inputs=inputs, **measured)

    @property
    def nbytes(self) -> int:
        """Of the result, at most."""
        records = [record for record in self._records.values() if record.rows is not None]
        widths = [
            (r.layer.shape[1], r.inputs.covariance.shape[1] if r.inputs else self._sides[r.layer.shape[1]])
            for r in records
        ]
        return sum(_layer_bytes(width, side) for width, side in widths)

    @contextmanager
    def recording(self, layers: Mapping[str, nn.Module]) -> Iterator[None]:
        """Watch the inputs of these layers. Every hook is removed again, whatever ends the block."""
        self._layers = {name: layers[name] for name, record in self._records.items() if record.rows is not None}
        with ExitStack() as hooks:
            for name, layer in self._layers.items():
                hook = functools.partial(self._observe, name)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _observe(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        check_cancel()
        record, x = self._records[name], args[0] if args else kwargs.get("input")
        width = record.layer.shape[1]
        if self._paused or not isinstance(x, Tensor) or x.shape[-1:] != (width,):
            return
        if self.mask is not None and self.mask.shape == x.shape[:-1]:
            x = x[self.mask.to(x.device) != 0]
        if not x.numel():
            return
        x, side = x.detach().reshape(-1, width), self._sides[width]
        inputs = record.inputs or Hessian(torch.zeros(width // side, side, side, dtype=torch.float32, device="cpu"), 0)
        total = inputs.covariance if x.is_cpu else torch.zeros_like(inputs.covariance, device=x.device)
        with torch.autocast(x.device.type, enabled=False):
            for piece in x.split(max(1, _PIECE // width)):
                blocks = piece.float().unflatten(1, (len(total), -1)).transpose(0, 1)
                total.baddbmm_(blocks.transpose(1, 2), blocks)
        if not x.is_cpu:
            inputs.covariance.add_(total.cpu())
        if not inputs.covariance.diagonal(dim1=1, dim2=2).isfinite().all():
            raise QuantError(
                f"The input of {name} holds NaN or infinite values, so there is nothing to calibrate on. Check that "
                "the float model works with these prompts and settings; if it overflows in float16, run it in bfloat16."
            )
        self._records[name] = replace(
            record,
            inputs=Hessian(inputs.covariance, inputs.samples + len(x)),
            tokens=_resampled(record.tokens, inputs.samples, x),
            most_tokens=max(record.most_tokens, len(x)),
        )
        self._calls += 1

    def probe(self, model: nn.Module, args: Any, kwargs: Any, seed: int, weight_of: WeightAccess = own_weight) -> None:
        """One more forward pass, and a backward one, to measure each layer's effect. Call it while recording."""
        if self._cannot_probe:
            return
        layers = {name: layer for name, layer in self._layers.items() if not self._records[name].layer.skip_reason}
        seed += sum(record.probes for record in self._records.values())  # Another direction each time.
        self._paused = True
        try:
            measured = measure_sensitivity(model, (args, kwargs), layers, weight_of, seed)
        except Exception as error:  # The input statistics are worth having without it.
            self._cannot_probe, measured = True, {}
            warning = f"The backward pass that Fit to Memory needs failed on this model ({first_line(error)})."
            self._warnings[warning] = None
            logger.warning("Quant Core: %s", warning)
        finally:
            self._paused = False
        for name in measured:
            self._records[name] = replace(self._records[name], probes=self._records[name].probes + 1)
        if measured:
            self._probes.append(measured)

    def result(self, runs: int) -> Calibration:
        if not self._calls:
            raise QuantError("No layer saw any input. Give at least one prompt or batch, and at least one step.")
        probes = without_outliers(self._probes)
        records = {
            name: replace(record, sensitivity=record.sensitivity + sum(probe.get(name, 0) for probe in probes))
            for name, record in self._records.items()
        }
        warnings = list(self._warnings)
        if unseen := [
            name for name in self._layers if not records[name].inputs and not records[name].layer.skip_reason
        ]:
            warnings.append(f"These layers saw no input, and will be rounded without data: {some(unseen)}.")
        return replace(self._blank, layers=records, runs=self._runs + runs, warnings=tuple(warnings))
