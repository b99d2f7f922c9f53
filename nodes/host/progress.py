"""ComfyUI's progress bar and Cancel button."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import comfy.model_management
import comfy.utils
import torch

from quant_core.support.cancel import cancellable, check_cancel
from quant_core.support.devices import advising_on_memory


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
