import gc
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests" / "support")]
if "COMFYUI_ROOT" in os.environ:
    # First, so that `nodes` is ComfyUI's module and not the pack's folder.
    sys.path.insert(0, os.environ["COMFYUI_ROOT"])
if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers that each take every core only wait for one another. The variable is for the processes that tests start.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


MOST_WORKERS = 4


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Run the whole suite in several processes, unless `-n` says otherwise. Named files run in this process."""
    is_whole_suite = config.args_source is config.ArgsSource.TESTPATHS and "PYTEST_XDIST_WORKER" not in os.environ
    if is_whole_suite and config.getoption("numprocesses", 0) is None and not config.option.usepdb:
        config.option.numprocesses, config.option.dist = min(MOST_WORKERS, os.cpu_count() or 1), "worksteal"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == ROOT / "tests" / "scripts":  # Most start a browser, a server, pip or a pretend card.
            item.add_marker(pytest.mark.ci)
        quick = item.get_closest_marker("quick")
        if quick and not re.search(quick.args[0], item.callspec.id):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # Otherwise every garbage collection in the tests and the pack would scan all that torch and ComfyUI have imported.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def fresh_state():
    from quant_core.kernels import choice, measurements

    torch.manual_seed(0)
    choice.SET_ASIDE.clear()
    choice.PASSED.clear()
    choice.GIVEN_UP.clear()
    choice.warn_once.cache_clear()
    measurements.keep_in(None)


@pytest.fixture
def registry():
    """Forget the methods and backends that a test registers."""
    from quant_core import QUANT_BACKENDS, QUANT_METHODS

    with mock.patch.dict(QUANT_METHODS), mock.patch.dict(QUANT_BACKENDS):
        yield
