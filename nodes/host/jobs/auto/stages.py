"""Shows the progress of Auto Quantize on its node: the stage, the plan, the time left and the sampler's preview."""

import contextlib
import time
from collections.abc import Iterator

import comfy.cli_args

from quant_core.errors import format_size
from quant_core.pipeline.run_details import Estimate
from quant_core.pipeline.wording import duration, estimate_text
from quant_core.planning.automatic import all_int8

from ...progress import Progress, announce
from .job import Job


def show_plan(job: Job, estimate: Estimate | None) -> str:
    """Show the plan and its estimated cost. Return the plan's text, which later stages repeat."""
    weights = sum(
        d.layer.shape[0] * d.layer.shape[1]
        for d in job.layer_choices.base.decisions
        if d.layer.name in job.layer_choices.choices
    )
    size = min(job.budget, job.layer_choices.size_of(all_int8(job.layer_choices)))
    plan = f"Plan: about {format_size(size)}"
    if weights:
        plan += f" at {8 * (size - job.layer_choices.fixed) / weights:.1f} bits per weight"
    announce(f"{plan}. It will take {estimate_text(estimate)}." if estimate else plan)
    return plan


def countdown(stage: str, plan: str, expected: float, afterwards: float) -> Progress:
    """Return a callback that shows the time left.

    The stage counts as `expected` seconds until its steps have been timed. Later stages add `afterwards` seconds.
    """
    marks: list[tuple[float, float]] = []

    def show(detail: str, share: float) -> None:
        if marks and share == marks[-1][0] and share:
            return
        marks.append((share, time.perf_counter()))
        done = [mark for mark in marks if mark[0] > 0]  # The first step also loads the model, so it does not count.
        left = expected if len(done) < 2 else (1 - share) * (done[-1][1] - done[0][1]) / (share - done[0][0])
        announce(f"{stage}: {detail}. Time left: {duration(left + afterwards)}. {plan}.", log=len(marks) == 1)

    return show


@contextlib.contextmanager
def previews() -> Iterator[None]:
    """Turn on Latent2RGB previews, which cost almost nothing, if ComfyUI's previews are off."""
    options, methods = comfy.cli_args.args, comfy.cli_args.LatentPreviewMethod
    before = options.preview_method
    options.preview_method = methods.Latent2RGB if before == methods.NoPreviews else before
    try:
        yield
    finally:
        options.preview_method = before
