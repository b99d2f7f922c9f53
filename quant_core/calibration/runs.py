"""Calibrate an `nn.Module`: on batches, or while the caller's own code runs it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ..errors import QuantError
from ..pipeline.survey import saved_tensors, survey_linears
from ..tensor import true_bytes
from .record import Calibration, blank_record, spread
from .recorder import MEMORY, PROBES, Recorder
from .steps import step_weight


def _prepare(
    model: nn.Module, add_to: Calibration | None, memory: int, probes: int
) -> tuple[Recorder, dict[str, nn.Linear]]:
    layers, records = {}, {}
    for layer in survey_linears(model):
        module = layers[layer.name] = cast(nn.Linear, model.get_submodule(layer.name))
        if module.weight is None or module.weight.is_meta:
            raise QuantError(f"{layer.name} has no weight yet. Load the model's weights before calibrating it.")
        records[layer.name] = blank_record(layer, module.weight, true_bytes(module.weight))
    size = sum(map(true_bytes, saved_tensors(model)))
    size += sum(records[name].size - true_bytes(layer.weight) for name, layer in layers.items())
    return Recorder(Calibration(records, size), add_to, memory, probes=probes > 0), layers


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    add_to: Calibration | None = None,
    memory: int = MEMORY,
    probes: int = PROBES,
    seed: int = 0,
    noise_levels: Sequence[float] | None = None,
) -> Calibration:
    """Run the model on each batch: a tensor, a tuple of arguments, or a dict of them by keyword.

    `memory` bounds the bytes of the statistics. `probes` is the number of batches that also get a backward pass.
    For a diffusion model, `noise_levels` gives each batch's ratio of noise to signal, so that early steps count more.
    """
    recorder, layers = _prepare(model, add_to, memory, probes)
    batches = list(batches)
    weights = [1.0] * len(batches) if noise_levels is None else [step_weight(float(level)) for level in noise_levels]
    if len(weights) != len(batches):
        raise QuantError(f"There are {len(batches)} batches and {len(weights)} noise_levels. Give one for each batch.")
    with recorder.recording(layers), torch.no_grad():
        for index, batch in enumerate(batches):
            recorder.weight = weights[index]
            kwargs = dict(batch) if isinstance(batch, Mapping) else {}
            args = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else (batch,)
            if index == 0 and recorder.is_cramped:
                with recorder.rehearsal():
                    copies = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
                    model(*copies[0], **copies[1])
            if index in spread(len(batches), probes):
                recorder.probe(model, args, kwargs, seed)
            model(*args, **kwargs)
    return recorder.result(len(batches))


class Recording:
    """What `calibrating` yields."""

    def __init__(self, recorder: Recorder, probes: int, seed: int) -> None:
        self._recorder, self._seed = recorder, seed
        self._probed = {index**2 for index in range(1, probes + 1)}  # The number of calls is not known in advance.
        self._calls, self._is_probing = 0, False

    def _before_call(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_probing:
            return
        self._calls += 1
        if self._calls in self._probed:
            self._is_probing = True
            try:
                self._recorder.probe(model, args, kwargs, self._seed)
            finally:
                self._is_probing = False

    def result(self) -> Calibration:
        """Call it after the `with` block."""
        return self._recorder.result(max(1, self._calls))


@contextlib.contextmanager
def calibrating(
    model: nn.Module, add_to: Calibration | None = None, memory: int = MEMORY, probes: int = 0, seed: int = 0
) -> Iterator[Recording]:
    """Record whatever runs the model inside the block. `probes` of its calls are made twice, for Fit to Memory."""
    recorder, layers = _prepare(model, add_to, memory, probes)
    recording = Recording(recorder, probes, seed)
    with (
        recorder.recording(layers),
        model.register_forward_pre_hook(recording._before_call, with_kwargs=True, prepend=True),
    ):
        yield recording
