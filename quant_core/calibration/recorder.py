"""The `Recorder`, which gathers a calibration through hooks while a model runs."""

import functools
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..errors import QuantError, first_line, format_size, logger, some
from ..families import TEXT_ENCODER, family_named
from ..support.cancel import check_cancel
from ..support.vocabulary import input_name
from .gradients import OutputHessians, largest_block, output_bytes
from .moments import HessianAccumulator, SummingSchedule
from .perturbation import measure_by_noise
from .record import Calibration, LayerRecord
from .sensitivity import WeightAccess, measure_sensitivity, own_weight, without_outliers
from .sharing import Groups
from .widths import block_widths as block_widths
from .widths import least_bytes, most_bytes, statistics_bytes

MEMORY = 7 << 30
PROBES = 4
WAITING_SHARE = 1 / 7
"""Tokens that wait to be summed may use any memory that the statistics leave, and this share of it on top."""
_LARGE = 1 << 30
"""If the statistics are larger than this, a long input is summed at only a quarter of the steps, but at least six."""
_FEWEST_TURNS, _TURN = 6, 1 / 4


class Recorder:
    """Records the model that `blank` describes. The result includes the statistics of `earlier`, if given."""

    mask: Tensor | None = None
    """While set, tokens where it is 0 are left out of every input that has its shape."""
    weight = 1.0
    """How much the calls from now on count, compared with others. See `step_weight`."""

    def __init__(
        self,
        blank: Calibration,
        earlier: Calibration | None = None,
        memory: int = MEMORY,
        steps: int = 0,
        probes: bool = True,
    ) -> None:
        """`steps` is the number of denoising steps to come; with 0, no call is skipped.

        `probes` says whether `probe` will be called. The Hessians over the layers' outputs then take part of `memory`.
        """
        self._blank, self._records, self._memory, self._steps = blank, dict(blank.layers), memory, steps
        self._runs, self._warnings = earlier.runs if earlier else 0, dict.fromkeys(blank.warnings)
        self._layers: Mapping[str, nn.Module] = {}
        self._probes: list[dict[str, float]] = []
        self._probe_weights: list[float] = []
        self._asked, self._has_gradient, self._cannot_probe = 0, True, False
        shapes = {name: record.layer.shape for name, record in blank.layers.items() if record.rows is not None}
        self._widths = {name: shape[1] for name, shape in shapes.items()}
        self._earlier = earlier.match_shapes(shapes, lambda name: blank.layers[name].rows) if earlier else {}
        for name, old in self._earlier.items():
            measured = {field: getattr(old, field) for field in ("sensitivity", "probes", "most_tokens")}
            self._records[name] = replace(blank.layers[name], **measured)
        self._earlier_bytes = earlier.nbytes if earlier else 0
        widths, heights = list(self._widths.values()), [rows for rows, _ in shapes.values()]
        # A text encoder gains nothing from Hessians over its outputs, and with few prompts it loses.
        wants_outputs = probes and not earlier and blank.preset != TEXT_ENCODER.name
        block = largest_block(heights, memory, least_bytes(widths), most_bytes(widths)) if wants_outputs else 0
        self._outputs = OutputHessians(block, {name: old.outputs for name, old in self._earlier.items() if old.outputs})
        self._output_bytes = output_bytes(heights, block)
        self._input_memory = memory - self._output_bytes
        self._groups = Groups(self._new_moments)
        self._watcher: Groups | None = self._groups
        self._most_tokens: dict[str, int] = {}
        self._turns = 0
        # The pooled output is the same at every step, and a sweep needs its sample tokens at their true size.
        modulation = family.modulation if (family := family_named(blank.preset)) else None
        self._unweighted = (modulation.pooled.first,) if modulation and modulation.pooled else ()
        self._allot(widths)

    def _allot(self, distinct: list[int]) -> None:
        """Choose the block sizes that the memory allows. `distinct` has the width of each input, shared or not."""
        widths = list(self._widths.values())
        self._sides = block_widths(widths, self._input_memory, distinct)
        taken = statistics_bytes(widths, distinct, self._sides)
        share = max(_TURN, _FEWEST_TURNS / self._steps) if self._steps and taken > _LARGE else 1
        left = self._memory * (1 + WAITING_SHARE) - taken - self._output_bytes
        self._pace = SummingSchedule(int(left / max(1, sum(distinct))), share)

    def _new_moments(self, name: str, earlier: LayerRecord | None = None) -> HessianAccumulator:
        self._turns += 1
        inputs, tokens = (earlier.inputs, earlier.tokens) if earlier else (None, None)
        return HessianAccumulator(self._sides[self._widths[name]], self._pace, self._turns, inputs, tokens)

    @property
    def nbytes(self) -> int:
        """The most bytes that the result can take."""
        wanted = most_bytes(list(self._widths.values())) + self._output_bytes
        return max(self._earlier_bytes, min(self._memory, wanted))

    @property
    def most_tokens(self) -> Mapping[str, int]:
        """The most tokens that each layer has had in one call of these runs."""
        return self._most_tokens

    @property
    def is_cramped(self) -> bool:
        """Whether memory limits the block size, so that a rehearsal could allow larger blocks."""
        return not self._earlier and most_bytes(list(self._widths.values())) > self._input_memory

    @contextmanager
    def recording(self, layers: Mapping[str, nn.Module]) -> Iterator[None]:
        """Watch the inputs of these layers. Every hook is removed again, whatever ends the block."""
        self._layers = {name: layers[name] for name in self._widths}
        sharing: dict[int, list[str]] = {}
        for name, record in self._earlier.items():
            if record.inputs:
                sharing.setdefault(id(record.inputs.stored), []).append(name)
        for names in sharing.values():
            self._groups.add(names, self._new_moments(names[0], self._earlier[names[0]]))
        with ExitStack() as hooks:
            for name, layer in self._layers.items():
                hook = functools.partial(self._observe, name)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    @contextmanager
    def paused(self, watcher: Groups | None = None) -> Iterator[dict[str, int]]:
        """Record nothing in the block. Yields the most tokens that each layer gets in it."""
        before, self._watcher, self._most_tokens = (self._watcher, self._most_tokens), watcher, {}
        try:
            yield self._most_tokens
        finally:
            self._watcher, self._most_tokens = before

    @contextmanager
    def rehearsal(self) -> Iterator[dict[str, int]]:
        """Record only which layers share an input. The memory that sharing saves goes to larger blocks."""
        with self.paused(groups := Groups(lambda name: None)) as tokens:
            yield tokens
        followers = {name for group in groups.finished() for name in sorted(group.names)[1:]}
        self._allot([width for name, width in self._widths.items() if name not in followers])

    def _observe(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        check_cancel()
        x, width = args[0] if args else kwargs.get("input"), self._widths[name]
        if not isinstance(x, Tensor) or x.shape[-1:] != (width,):
            return
        if self._watcher and self.mask is not None and self.mask.shape == x.shape[:-1]:
            x = x[self.mask.to(x.device) != 0]
        if x.numel():
            self._most_tokens[name] = max(self._most_tokens.get(name, 0), x.numel() // width)
            if self._watcher:
                weight = 1.0 if name.endswith(self._unweighted) else self.weight
                self._watcher.observe(name, x.detach().reshape(-1, width), weight)

    def warn(self, warning: str) -> None:
        self._warnings[warning] = None
        logger.warning("Quant Core: %s", warning)

    def _measure(self, model: nn.Module, arguments: Any, seed: int, weight_of: WeightAccess) -> dict[str, float]:
        layers = {name: layer for name, layer in self._layers.items() if not self._records[name].layer.skip_reason}
        self._asked += 1
        if self._has_gradient:
            try:
                return measure_sensitivity(model, arguments, layers, weight_of, seed, self._outputs.add)
            except Exception as error:
                self._has_gradient, self._asked = False, 1
                self.warn(
                    f"The backward pass failed on this model ({first_line(error)}), so each layer's effect is measured "
                    "by adding noise instead. That is slower and a little less accurate. Nothing needs to be done."
                )
        if self._asked % 2 == 0:  # Adding noise takes dozens of passes, so every second probe is skipped.
            return {}
        rows = {name: self._records[name].rows for name in layers}
        sizes = {name: some.float().square().mean().sqrt().item() for name, some in rows.items() if some is not None}
        return measure_by_noise(model, arguments, layers, sizes, seed)

    def probe(self, model: nn.Module, args: Any, kwargs: Any, seed: int, weight_of: WeightAccess = own_weight) -> None:
        """Run extra passes that measure each layer's effect on the output. Call this while recording."""
        if self._cannot_probe:
            return
        seed += sum(record.probes for record in self._records.values())  # A new random direction each time.
        try:
            with self.paused():
                measured = self._measure(model, (args, kwargs), seed, weight_of)
        except Exception as error:  # The input statistics are worth having without it.
            self._cannot_probe, measured = True, {}
            self.warn(
                f"The layers' effect on the output could not be measured ({first_line(error)}). The calibration still "
                "improves the rounding, but cannot tell which layers need more bits. Use rules to choose those."
            )
        for name in measured:
            self._records[name] = replace(self._records[name], probes=self._records[name].probes + 1)
        if measured:
            self._probes.append(measured)
            self._probe_weights.append(self.weight)

    def result(self, runs: int, public: Container[str] = ()) -> Calibration:
        """Return the calibration. `public` names the layers that saw no token of a user's prompt in these runs."""
        if not self._most_tokens:
            raise QuantError("No layer saw any input. Give at least one prompt or batch, and at least one step.")
        probes, outputs, records = without_outliers(self._probes), self._outputs.result(), {}
        shares = [weight * len(probes) / sum(self._probe_weights) for weight in self._probe_weights]
        for name, record in self._records.items():
            sensitivity = record.sensitivity + sum(
                share * probe.get(name, 0) for share, probe in zip(shares, probes, strict=True)
            )
            most = max(record.most_tokens, self._most_tokens.get(name, 0))
            is_public = name in public and (name not in self._earlier or self._earlier[name].is_public)
            records[name] = replace(
                record, sensitivity=sensitivity, most_tokens=most, is_public=is_public, outputs=outputs.get(name)
            )
        for group in self._groups.finished():
            check_cancel()
            assert group.moments is not None
            seen: dict[str, Any] = {"inputs": group.moments.hessian(), "tokens": group.moments.tokens}
            records.update({name: replace(records[name], **seen) for name in group.names})
        warnings = list(self._warnings)
        if unseen := [
            name for name in self._layers if not records[name].inputs and not records[name].layer.skip_reason
        ]:
            warnings.append(f"These layers saw no input, so they will be quantized with more error: {some(unseen)}.")
        if self._earlier and (self._earlier_bytes > self._memory or self._would_be_wider()):
            warnings.append(
                f"{input_name('statistics_gb') or 'memory'} has no effect here: the statistics keep the blocks of the "
                f"calibration that they add to, and so its {format_size(self._earlier_bytes)}. To change that, set it "
                "on the first one."
            )
        return replace(self._blank, layers=records, runs=self._runs + runs, warnings=tuple(warnings))

    def _would_be_wider(self) -> bool:
        return any(r.inputs and r.inputs.side < self._sides[self._widths[n]] for n, r in self._earlier.items())
