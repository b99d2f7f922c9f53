"""Run the tests against the releases of comfy-kitchen and of the interface that users of a newer ComfyUI have."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from . import DevError
from .environment import Environment

# These select the tests of comfy-kitchen's methods, kernels and files, and of one other method in its tensor class.
TOUCHING_KITCHEN = (
    "(comfy or ladder or fouroversix_nvfp4 or bitsandbytes_nf4 or test_kernels or manual) and not test_fuzz"
)
LADDER_IN_NODES = "ladder or w3a8 or w4a8 or w5a8 or w6a8"
# These select one test of each job of the nodes: quantize, patch, offload, save and load, also for text encoders.
MAIN_NODE_TESTS = (
    "test_newer_host or test_banks or test_lokrs or test_dynamic_vram or taken_over or stock_save_node or widens"
    " or (test_quantize_sample_save_and_reload and flux and not flux2) or (test_every_kind_of_patch and int8_w8a8)"
    " or (test_invariants and int8) or (test_it_opens_in_load_clip and qwen3_vl)"
)
# The tests whose oracle or kernel the pinned comfy-kitchen lacks, so that `test` skips them.
NEEDING_NEWEST = ("tests/library/test_ladder.py", "tests/library/test_kernels.py", "tests/nodes/test_loras.py")
KITCHEN_OF_USERS = "comfy-kitchen==0.2.41"
"""The release that ComfyUI 0.45 and 0.46 pin."""


@contextmanager
def overlaid(environment: Environment, *requirements: str) -> Iterator[Environment]:
    with tempfile.TemporaryDirectory() as folder:
        options = ("--quiet", "--no-deps", "--no-compile", "--target", folder)
        if environment.run("-m", "pip", "install", *options, *requirements):
            raise DevError(f"pip could not fetch {' and '.join(requirements)} (see above).")
        yield dataclasses.replace(environment, overlay=Path(folder))


def newest_kitchen(environment: Environment) -> AbstractContextManager[Environment]:
    return overlaid(environment, "comfy-kitchen")


def _test(environment: Environment, *arguments: str) -> int:
    return environment.run("-m", "pytest", *arguments)


def drift(environment: Environment, quick: bool = False) -> int:
    # These runs share the machine with other tests, and processes that each take every core slow one another down.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if quick:
        with newest_kitchen(environment) as newest:
            return _test(newest, *NEEDING_NEWEST, "-k", "not test_loras or test_lokrs")
    with (
        overlaid(environment, "comfy-kitchen", "comfyui-frontend-package") as newest,
        overlaid(environment, KITCHEN_OF_USERS) as pinned,
        ThreadPoolExecutor(2) as pool,
    ):
        runs = [
            pool.submit(_test, newest, "tests/nodes", "-k", f"{LADDER_IN_NODES} or {MAIN_NODE_TESTS}"),
            pool.submit(_test, newest, "tests/library", "-k", TOUCHING_KITCHEN),
            pool.submit(_test, newest, "-m", "slow", "tests/scripts/test_newest_interface.py"),
            pool.submit(_test, pinned, "tests/nodes", "-k", MAIN_NODE_TESTS),
        ]
    return int(any(run.result() for run in runs))
