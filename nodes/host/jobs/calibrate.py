"""Calibrate a MODEL or a CLIP while ComfyUI runs it, wherever ComfyUI keeps its weights."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.ldm.modules.attention
import comfy.model_management
import comfy.ops
from torch import Tensor

from quant_core.calibration import Calibration, Recorder, load_calibration, save_calibration
from quant_core.calibration.record import blank_record, spread
from quant_core.calibration.recorder import PROBES
from quant_core.checkpoints.cache import Cache
from quant_core.errors import QuantError
from quant_core.support.cancel import cancellable

from ..describe import listed_layers
from ..files.store import Job, Kept
from ..progress import progress
from ..runtime.fusion import every_layer_called
from ..runtime.model import component_of, root_of
from ..text_encoders import encoders_of
from .budget import tensor_sizes
from .identity import Sources, running_state
from .sampling import Sampling, step_of
from .survey import Survey, survey

_PROMPTS_PROBED = 16
"""More than for pictures, as a prompt has few tokens."""


def _blank(patcher: Any, found: Survey) -> Calibration:
    """The model as Quantize Model would see it."""
    sizes = tensor_sizes(patcher, found.tree)
    records, size = {}, sum(sizes.values())
    for layer in found.layers:
        own, weight = sizes.get(found.keys[layer.name], 0), found.modules[layer.name].weight
        records[layer.name] = blank_record(layer, weight, own)
        size += records[layer.name].size - own
    return Calibration(records, size, found.preset.name)


@contextmanager
def _streamed_weight(layer: Any, like: Tensor) -> Iterator[Tensor]:
    if not hasattr(layer, "weight_function"):
        yield layer.weight
        return
    weight, bias, stream = comfy.ops.cast_bias_weight(layer, like, offloadable=True)
    try:
        yield weight
    finally:
        comfy.ops.uncast_bias_weight(layer, weight, bias, stream)


def _probe(recorder: Recorder, model: Any, args: Any, kwargs: Any, seed: int) -> None:
    # The flag turns ComfyUI's fused operations, which have no gradient, into plain ones.
    before, comfy.model_management.in_training = comfy.model_management.in_training, True
    try:
        recorder.probe(model, args, kwargs, seed, _streamed_weight)
    finally:
        comfy.model_management.in_training = before


def _torch_attention(chosen: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Of ComfyUI's attention functions, the one that is sure to have a gradient."""
    return comfy.ldm.modules.attention.attention_pytorch(*args, **kwargs)


@contextmanager
def _with_layers(recorder: Recorder, patcher: Any) -> Iterator[None]:
    with every_layer_called(), recorder.recording(listed_layers(root_of(patcher.model)[0], component_of(patcher))):
        yield


def _sample(model: Any, sampling: Sampling, recorder: Recorder) -> Calibration:
    root = root_of(model.model)[0]
    probed: set[int] = set()

    def before_call(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        options = kwargs.get("transformer_options", {})
        step, steps = step_of(options) if "sigmas" in options else (0, 1)
        if step in spread(steps, PROBES) - probed:
            probed.add(step)
            options = {**options, "optimized_attention_override": _torch_attention, "prefetch_dynamic_vbars": False}
            _probe(recorder, root, args, {**kwargs, "transformer_options": options}, sampling.seed)

    with (
        cancellable(comfy.model_management.throw_exception_if_processing_interrupted),
        _with_layers(recorder, model),
        root.register_forward_pre_hook(before_call, with_kwargs=True),
    ):
        sampling.run(model)
    return recorder.result(len(sampling.positive))


def _encode(clip: Any, prompts: Sequence[str], recorder: Recorder) -> Calibration:
    probing = False

    def before_encoder(encoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if probing:
            _probe(recorder, encoder, args, kwargs, 0)

    def before_transformer(transformer: Any, args: Any) -> None:
        recorder.mask = args[1] if len(args) > 1 and isinstance(args[1], Tensor) else None

    def after_transformer(*_: Any) -> None:
        recorder.mask = None

    with ExitStack() as stack:
        advance = stack.enter_context(progress(len(prompts)))
        stack.enter_context(_with_layers(recorder, clip.patcher))
        for encoder in encoders_of(clip.patcher.model).values():
            stack.enter_context(encoder.register_forward_pre_hook(before_encoder, with_kwargs=True))
            if encoder.zero_out_masked:  # Its padding is thrown away, so errors there cost nothing.
                stack.enter_context(encoder.transformer.register_forward_pre_hook(before_transformer))
                stack.enter_context(encoder.transformer.register_forward_hook(after_transformer))
        for index, prompt in enumerate(prompts):
            probing = index in spread(len(prompts), _PROMPTS_PROBED)
            clip.encode_from_tokens_scheduled(clip.tokenize(prompt), show_pbar=False)
            advance()
    return recorder.result(len(prompts))


@dataclass(frozen=True)
class Request:
    earlier: Calibration | None
    memory: int
    cache: Cache | None

    def _run(self, patcher: Any, settings: Any, record: Callable[[Recorder], Calibration]) -> Kept[Calibration]:
        sources, found = Sources(patcher), survey(patcher)
        recorder = functools.cache(lambda: Recorder(_blank(patcher, found), self.earlier, self.memory))

        @functools.cache  # If the file cannot be written after all, the result is there already.
        def result() -> Calibration:
            calibration = record(recorder())
            sources.check()
            return calibration

        def write(path: Path) -> None:
            save_calibration(result(), path)

        earlier = self.earlier and [
            self.earlier.digest(),
            [(r.sensitivity, r.probes) for r in self.earlier.layers.values()],
        ]
        with progress(0):
            identity = sources.identify(running_state(patcher, found.tree.model), settings, earlier, self.memory)
        job = Job(
            "calibration", identity, lambda: recorder().nbytes, write, lambda path, _: load_calibration(path), result
        )
        with cancellable(comfy.model_management.throw_exception_if_processing_interrupted):
            return job.run(self.cache)

    def for_model(self, model: Any, sampling: Sampling) -> Kept[Calibration]:
        return self._run(model, vars(sampling), functools.partial(_sample, model, sampling))

    def for_text_encoder(self, clip: Any, prompts: Sequence[str]) -> Kept[Calibration]:
        if not prompts:
            raise QuantError("There are no prompts to calibrate with. Type some of your own, one a line.")
        settings = [list(map(clip.tokenize, prompts)), clip.layer_idx, clip.use_clip_schedule]
        return self._run(clip.patcher, settings, functools.partial(_encode, clip, prompts))
