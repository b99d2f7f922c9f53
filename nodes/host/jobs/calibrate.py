"""Calibrates a MODEL or a CLIP by recording its layers' inputs while ComfyUI runs it."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import comfy.cli_args
import comfy.model_management
from torch import Tensor

from quant_core.calibration import Calibration, Recorder, load_calibration
from quant_core.calibration.file import write_calibration
from quant_core.calibration.record import spread
from quant_core.calibration.recorder import PROBES
from quant_core.calibration.steps import step_weight
from quant_core.calibration.sweep import with_sweep
from quant_core.calibration.widths import least_bytes
from quant_core.errors import QuantError
from quant_core.pipeline.run_details import Storage
from quant_core.store.entry import Entry
from quant_core.store.folder import Store
from quant_core.support.cancel import cancellable
from quant_core.support.vocabulary import with_inputs

from ..describe import listed_layers
from ..files.store import ResultStores
from ..progress import Progress, announce, progress
from ..runtime.fusion import every_layer_called
from ..runtime.model_facts import component_of, compute_dtype, family_of, root_of
from ..runtime.patcher import CALLBACK_KEY
from ..runtime.timesteps import embedder_of
from ..text_encoders import encoders_of
from .keys import joined, key_of
from .probing import Prober, probe
from .public_layers import TokenCounts
from .sampling import Sampling, noise_level, step_of
from .survey import PatcherSurvey, require_unchanged, survey

RUN_TIME_PATCHES = (
    "object_patches",
    "model_options",
    "weight_wrapper_patches",
    "wrappers",
    "injections",
    "hook_patches",
    "forced_hooks",
    "additional_models",
)
"""The attributes in which a patcher holds the patches that act while the model runs."""
_FEWEST_PUBLIC_PROMPTS = 32
_PROMPTS_PROBED = 16
"""A text encoder gets more sensitivity probes than a diffusion model, because a prompt has few tokens."""


@functools.cache
def shipped(name: str) -> list[str]:
    """Return the built-in prompts of this list."""
    return (Path(__file__).parents[2] / "prompts" / f"{name}.txt").read_text("utf-8").splitlines()


@contextmanager
def _without_allocation_compiler() -> Iterator[None]:
    """Newer ComfyUIs record each block's allocations, and fail if a tensor outlives its block, as a recorder's do."""
    options = comfy.cli_args.args
    before, options.disable_comfy_compiler = getattr(options, "disable_comfy_compiler", False), True
    try:
        yield
    finally:
        options.disable_comfy_compiler = before


@contextmanager
def _with_layers(recorder: Recorder, patcher: Any) -> Iterator[None]:
    with (
        _without_allocation_compiler(),
        every_layer_called(),
        recorder.recording(listed_layers(root_of(patcher.model)[0], component_of(patcher))),
    ):
        yield


def record_sampling(
    model: Any,
    runs: Sequence[Sampling],
    recorder: Recorder,
    measure: bool,
    show: Progress = lambda detail, share: None,
    is_public: bool = False,
) -> Calibration:
    """Sample the runs and record a calibration.

    With `measure`, the layers' sensitivities are probed too, at steps that are spread over the schedule. `is_public`
    says that no prompt or image in the runs is the user's.
    """
    root, count = root_of(model.model)[0], max(PROBES, min(len(runs), 2 * PROBES))
    prober = Prober(recorder, root, measure, family_of(model).without_caches)
    probed: set[tuple[int, int]] = set()
    counts = TokenCounts()

    def before_call(index: int, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        options = kwargs.get("transformer_options", {})
        step, steps = step_of(options) if "sigmas" in options else (0, 1)
        wanted = {(k * len(runs) // count, (2 * k + 1) * steps // (2 * count)) for k in range(count)}
        show(f"run {index + 1} of {len(runs)}, step {step + 1} of {steps}", (index + step / steps) / len(runs))
        if "sigmas" in options:
            recorder.weight = step_weight(noise_level(model, options["sigmas"]))
        counts.note_call(args, kwargs)
        prober.prepare(args, kwargs)
        if (index, step) in wanted - probed:
            probed.add((index, step))
            prober.probe(args, kwargs, runs[index].seed)

    with cancellable(comfy.model_management.throw_exception_if_processing_interrupted), _with_layers(recorder, model):
        for index, sampling in enumerate(runs):
            with root.register_forward_pre_hook(functools.partial(before_call, index), with_kwargs=True):
                sampling.run(model)
        public = recorder.most_tokens if is_public else counts.picture_layers(recorder.most_tokens)
        return recorder.result(sum(len(sampling.positive) for sampling in runs), public)


def _without_left_padding(encoder: Any, rows: Any) -> Any:
    pad = getattr(encoder, "special_tokens", {}).get("pad")
    if len(rows) != 1 or not isinstance(rows[0], list):
        return rows
    return [list(itertools.dropwhile(lambda token: isinstance(token, int) and token == pad, rows[0])) or rows[0]]


def record_encoding(
    clip: Any, prompts: Sequence[str], recorder: Recorder, measure: bool, show: Progress = lambda detail, share: None
) -> Calibration:
    # Set for each prompt below, and read by the hook.
    probing = False

    def before_encoder(encoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if probing:
            probe(recorder, encoder, (_without_left_padding(encoder, args[0]), *args[1:]), kwargs, 0)

    def before_transformer(is_zeroed: bool, transformer: Any, args: Any) -> None:
        """Mask out the padding tokens whose outputs are later zeroed or cut off, since their errors do not count."""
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
            show(f"prompt {index + 1} of {len(prompts)}", index / len(prompts))
            probing = measure and index in spread(len(prompts), _PROMPTS_PROBED)
            clip.encode_from_tokens_scheduled(clip.tokenize(prompt), show_pbar=False)
            advance()
        is_public = set(prompts) <= set(shipped("calibration"))
        return recorder.result(len(prompts), recorder.most_tokens if is_public else ())


def mapped_calibration(entry: Entry) -> Calibration:
    calibration = load_calibration(entry.path)
    weakref.finalize(calibration, id, entry)  # The entry is in use for as long as the calibration lives.
    return calibration


def keep_calibration(
    calibration: Calibration, results: ResultStores, key: str | None, name: str, started: float, notes: dict[str, Any]
) -> Calibration:
    """Cache the calibration and return it memory-mapped from there. If no store has room, return it as it is."""

    def write(path: Path) -> dict[str, Any]:
        write_calibration(calibration, path)
        return notes

    entry = results.put("calibration", key, f"{name} calibration", calibration.nbytes, write, started)
    return mapped_calibration(entry) if entry else calibration


def calibration_key(calibration: Calibration | None) -> Any:
    """Return the parts of a calibration that a result depends on, for use in a cache key."""
    if calibration is None:
        return None
    return [calibration.digest(), [(record.sensitivity, record.probes) for record in calibration.layers.values()]]


def _running_state(surveyed: PatcherSurvey) -> list[Any]:
    """Return everything besides the weights that decides what a patcher computes."""
    patcher, modules = surveyed.patcher, list(surveyed.tree.model.modules())
    return [
        [patcher.patches, getattr(surveyed.tree.model, "model_sampling", None), compute_dtype(patcher)],
        [getattr(patcher, name) for name in RUN_TIME_PATCHES],
        [f for by_key in patcher.callbacks.values() for key, fs in by_key.items() if key != CALLBACK_KEY for f in fs],
        [hook for m in modules for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())],
        [module.forward for module in modules if "forward" in vars(module)],
    ]


@dataclass(frozen=True)
class CalibrationRequest:
    """The inputs that both Calibrate nodes have. A cached result is reused only for exactly the same inputs."""

    earlier: Calibration | None
    memory: int
    cache: Store | None
    measure: bool = True
    """Whether to measure each layer's sensitivity, which is needed only to choose formats for a size."""

    @with_inputs("statistics_gb")
    def _run(
        self, patcher: Any, settings: Any, steps: int, record: Callable[[Recorder], Calibration]
    ) -> tuple[Calibration, Storage]:
        surveyed, results = survey(patcher), ResultStores(self.cache)
        with progress(0):
            weights, name, blank = surveyed.weights_key(), surveyed.name, surveyed.blank_calibration()
            own = [calibration_key(self.earlier), self.memory, self.measure]
            key = joined(weights, key_of(_running_state(surveyed), settings, own))
        del surveyed  # The survey's module tree would keep alive the weights that ComfyUI moves while the model runs.
        with cancellable(comfy.model_management.throw_exception_if_processing_interrupted), results.locked(key):
            if entry := results.find("calibration", key):
                return mapped_calibration(entry), results.storage
            announce("Calibrating")
            started = time.time()
            calibration = record(Recorder(blank, self.earlier, self.memory, steps, self.measure))
            if (embedder := embedder_of(patcher, patcher.patches)) and embedder.sees_only_time:
                calibration = with_sweep(calibration, embedder)
            require_unchanged(patcher, weights)
            return keep_calibration(calibration, results, key, name, started, {}), results.storage

    def for_model(self, model: Any, sampling: Sampling) -> tuple[Calibration, Storage]:
        record = functools.partial(record_sampling, model, [sampling], measure=self.measure)
        return self._run(model, vars(sampling), sampling.step_count, record)

    def for_text_encoder(self, clip: Any, prompts: Sequence[str]) -> tuple[Calibration, Storage]:
        if not prompts:
            raise QuantError("There are no prompts to calibrate with. Type some of your own, one per line.")
        settings = [list(map(clip.tokenize, prompts)), clip.layer_idx, clip.use_clip_schedule]
        record = functools.partial(record_encoding, clip, prompts, measure=self.measure)
        calibration, storage = self._run(clip.patcher, settings, 0, record)
        return with_public_twin(calibration, clip), storage


def with_public_twin(calibration: Calibration, clip: Any) -> Calibration:
    """Attach a function that repeats an encoder's calibration on the built-in prompts, for saving it privately.

    All of an encoder's statistics come from the prompts, so removing the private ones would leave little. The function
    holds only a weak reference to the encoder.
    """
    records = [record for record in calibration.layers.values() if record.rows is not None]
    if all(record.is_public for record in records if record.inputs):
        return calibration
    memory = max(calibration.nbytes, least_bytes([record.layer.shape[1] for record in records]))
    request, clip_ref = (
        CalibrationRequest(None, memory, None, any(record.probes for record in records)),
        weakref.ref(clip),
    )

    def twin() -> Calibration | None:
        all_prompts, encoder = shipped("calibration"), clip_ref()
        picked = sorted(spread(len(all_prompts), max(_FEWEST_PUBLIC_PROMPTS, calibration.runs)))
        return (
            None if encoder is None else request.for_text_encoder(encoder, [all_prompts[index] for index in picked])[0]
        )

    result = replace(calibration, public_twin=twin)
    result.known.update(calibration.known)
    return result
