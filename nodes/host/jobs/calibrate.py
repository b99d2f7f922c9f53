"""Calibrate a MODEL or a CLIP while ComfyUI runs it, wherever ComfyUI keeps its weights."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
from torch import Tensor

from quant_core.calibration import Calibration, Recorder, load_calibration, save_calibration
from quant_core.calibration.record import blank_record, spread
from quant_core.calibration.recorder import PROBES
from quant_core.checkpoints.cache import Cache
from quant_core.errors import QuantError
from quant_core.support.cancel import cancellable

from ..describe import listed_layers
from ..files.store import Job, Kept
from ..progress import announce, progress
from ..runtime.fusion import every_layer_called
from ..runtime.model import component_of, root_of
from ..text_encoders import encoders_of
from .budget import tensor_sizes
from .identity import Sources, running_state
from .probing import Prober, probe
from .sampling import Sampling, step_of
from .survey import Survey, survey

_PROMPTS_PROBED = 16
"""More than for pictures, as a prompt has few tokens."""


def blank_calibration(patcher: Any, found: Survey) -> Calibration:
    """The model as Quantize Model would see it."""
    sizes = tensor_sizes(patcher, found.tree)
    records, size = {}, sum(sizes.values())
    for layer in found.layers:
        own, weight = sizes.get(found.keys[layer.name], 0), found.modules[layer.name].weight
        records[layer.name] = blank_record(layer, weight, own)
        size += records[layer.name].size - own
    return Calibration(records, size, found.preset.name)


@contextmanager
def _with_layers(recorder: Recorder, patcher: Any) -> Iterator[None]:
    with every_layer_called(), recorder.recording(listed_layers(root_of(patcher.model)[0], component_of(patcher))):
        yield


def record_sampling(
    model: Any,
    runs: Sequence[Sampling],
    recorder: Recorder,
    measure: bool,
    starting: Callable[[int], None] = lambda index: None,
) -> Calibration:
    """`starting` is told the index of each run. With `measure`, each later probe is at a later step."""
    root, count = root_of(model.model)[0], max(PROBES, min(len(runs), 2 * PROBES))
    prober = Prober(recorder, root, measure)
    probed: set[tuple[int, int]] = set()

    def before_call(index: int, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        options = kwargs.get("transformer_options", {})
        step, steps = step_of(options) if "sigmas" in options else (0, 1)
        wanted = {(k * len(runs) // count, (2 * k + 1) * steps // (2 * count)) for k in range(count)}
        prober.prepare(args, kwargs)
        if (index, step) in wanted - probed:
            probed.add((index, step))
            prober.probe(args, kwargs, runs[index].seed)

    with cancellable(comfy.model_management.throw_exception_if_processing_interrupted), _with_layers(recorder, model):
        for index, sampling in enumerate(runs):
            starting(index)
            with root.register_forward_pre_hook(functools.partial(before_call, index), with_kwargs=True):
                sampling.run(model)
        return recorder.result(sum(len(sampling.positive) for sampling in runs))


def _without_left_padding(encoder: Any, rows: Any) -> Any:
    pad = getattr(encoder, "special_tokens", {}).get("pad")
    if len(rows) != 1 or not isinstance(rows[0], list):
        return rows
    return [list(itertools.dropwhile(lambda token: isinstance(token, int) and token == pad, rows[0])) or rows[0]]


def record_encoding(clip: Any, prompts: Sequence[str], recorder: Recorder, measure: bool) -> Calibration:
    probing = False

    def before_encoder(encoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if probing:
            probe(recorder, encoder, (_without_left_padding(encoder, args[0]), *args[1:]), kwargs, 0)

    def before_transformer(is_zeroed: bool, transformer: Any, args: Any) -> None:
        """Padding that is zeroed or cut off afterwards, as it is on the left, makes errors there cost nothing."""
        mask = args[1] if len(args) > 1 and isinstance(args[1], Tensor) else None
        recorder.mask = mask if mask is not None and (is_zeroed or not mask[..., 0].any()) else None

    def after_transformer(*_: Any) -> None:
        recorder.mask = None

    with ExitStack() as stack:
        advance = stack.enter_context(progress(len(prompts)))
        stack.enter_context(_with_layers(recorder, clip.patcher))
        for encoder in encoders_of(clip.patcher.model).values():
            stack.enter_context(encoder.register_forward_pre_hook(before_encoder, with_kwargs=True))
            before = functools.partial(before_transformer, getattr(encoder, "zero_out_masked", False))
            stack.enter_context(encoder.transformer.register_forward_pre_hook(before))
            stack.enter_context(encoder.transformer.register_forward_hook(after_transformer))
        with recorder.rehearsal():
            clip.encode_from_tokens_scheduled(clip.tokenize(prompts[0]), show_pbar=False)
        for index, prompt in enumerate(prompts):
            probing = measure and index in spread(len(prompts), _PROMPTS_PROBED)
            clip.encode_from_tokens_scheduled(clip.tokenize(prompt), show_pbar=False)
            advance()
        return recorder.result(len(prompts))


def calibration_job(identity: object, size: Callable[[], int], record: Callable[[], Calibration]) -> Job[Calibration]:
    result = functools.cache(record)  # If the file cannot be written after all, the result is there already.

    def write(path: Path) -> None:
        save_calibration(result(), path)
        result.cache_clear()

    return Job("calibration", identity, size, write, lambda path, _: load_calibration(path), result)


@dataclass(frozen=True)
class Request:
    earlier: Calibration | None
    memory: int
    cache: Cache | None
    measure: bool = True
    """Whether to measure each layer's effect, which only a plan needs."""

    def _run(
        self, patcher: Any, settings: Any, steps: int, record: Callable[[Recorder], Calibration]
    ) -> Kept[Calibration]:
        sources, found = Sources(patcher), survey(patcher)
        blank = functools.cache(lambda: blank_calibration(patcher, found))

        def recorder() -> Recorder:
            return Recorder(blank(), self.earlier, self.memory, steps)

        def result() -> Calibration:
            announce("Calibrating")
            calibration = record(recorder())
            sources.check()
            return calibration

        earlier = self.earlier and [
            self.earlier.digest(),
            [(r.sensitivity, r.probes) for r in self.earlier.layers.values()],
        ]
        with progress(0):
            state = running_state(patcher, found.tree.model)
            identity = sources.identify(state, settings, earlier, self.memory, self.measure)
        with cancellable(comfy.model_management.throw_exception_if_processing_interrupted):
            return calibration_job(identity, lambda: recorder().nbytes, result).run(self.cache)

    def for_model(self, model: Any, sampling: Sampling) -> Kept[Calibration]:
        record = functools.partial(record_sampling, model, [sampling], measure=self.measure)
        return self._run(model, vars(sampling), sampling.step_count, record)

    def for_text_encoder(self, clip: Any, prompts: Sequence[str]) -> Kept[Calibration]:
        if not prompts:
            raise QuantError("There are no prompts to calibrate with. Type some of your own, one a line.")
        settings = [list(map(clip.tokenize, prompts)), clip.layer_idx, clip.use_clip_schedule]
        record = functools.partial(record_encoding, clip, prompts, measure=self.measure)
        return self._run(clip.patcher, settings, 0, record)
