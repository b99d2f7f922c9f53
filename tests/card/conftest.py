"""The nodes on a card. The card is set up for a whole process, so `tests/scripts/test_card.py` starts these.

QUANT_CORE_CARD is `real` or a capability to pretend, such as `8.6`, and then any of the words `dynamic` (DynamicVRAM)
and `compiled` (comfy-kitchen's reference code poses as its CUDA backend).
"""

import importlib
import os
import shutil
from unittest import mock

import pytest

CARD, *WORDS = os.environ.get("QUANT_CORE_CARD", "none").split()
collect_ignore_glob = ["*"] if CARD == "none" else []


def set_up():
    if CARD != "real":
        pretend = importlib.import_module("pretend_card")
        pretend.install_card(tuple(map(int, CARD.split("."))))
    elif "dynamic" in WORDS:
        importlib.import_module("comfy_aimdo.control").init()
    importlib.import_module("comfy.model_management")
    if "dynamic" in WORDS:
        if CARD == "real":
            assert importlib.import_module("comfy_aimdo.control").init_devices([(0, 0)])
        else:
            pretend.install_aimdo()
        patchers = importlib.import_module("comfy.model_patcher")
        patchers.CoreModelPatcher = patchers.ModelPatcherDynamic
        importlib.import_module("comfy.memory_management").aimdo_enabled = True
    importlib.import_module("host").load_pack()
    if "compiled" in WORDS:
        pretend.imitate_compiled_kitchen()


if CARD != "none":
    set_up()


@pytest.fixture(autouse=True)
def folder(tmp_path):
    import host

    from quant_core.kernels import choice

    host.use_folder(tmp_path)
    yield tmp_path
    host.management.reset_cast_buffers()
    host.management.unload_all_models()
    shutil.rmtree(host.folder_paths.get_temp_directory(), ignore_errors=True)
    assert not choice.SET_ASIDE


@pytest.fixture
def with_weights():
    """Under DynamicVRAM a new Linear has no weight, not even a shape to fill."""
    return mock.patch("comfy.memory_management.aimdo_enabled", False)


@pytest.fixture
def flux(folder, with_weights):
    import families
    import host

    with with_weights:
        name = families.write(families.flux(), folder / "diffusion_models" / "flux.safetensors")
    return host.load_stock(name)
