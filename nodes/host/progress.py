"""Connects long jobs to ComfyUI's progress bar and Cancel button."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import comfy.model_management
import comfy.utils
import torch
from comfy_execution.utils import get_executing_context
from server import PromptServer

from quant_core.errors import logger
from quant_core.support.cancel import cancellable, check_cancel
from quant_core.support.devices import advising_on_memory

Progress = Callable[[str, float], None]
"""A callback that takes a description of the current step, and the share of the work that is done."""


@contextmanager
def progress(total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. Cancel also acts inside a step."""
    bar = comfy.utils.ProgressBar(max(1, total))

    def advance() -> None:
        bar.update(1)
        check_cancel()

    with (
        cancellable(comfy.model_management.throw_exception_if_processing_interrupted),
        torch.no_grad(),
        advising_on_memory(),
    ):
        check_cancel()
        yield advance
        if total:  # Some steps may not have been needed.
            bar.update_absolute(total)


def announce(text: str, log: bool = True) -> None:
    """Show the text on the running node, and in the log."""
    if log:
        logger.info("Quant Core: %s", text)
    if (server := getattr(PromptServer, "instance", None)) and (context := get_executing_context()):
        server.send_progress_text(text, context.node_id)
