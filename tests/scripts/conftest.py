import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

# As when dev.py runs. Last, so that it shadows nothing of the host's.
sys.path.append(str(Path(__file__).resolve().parents[2] / "scripts"))

from devtools.demo_scene import demo_model_path, run_tool
from devtools.environment import Environment


@pytest.fixture(scope="session")
def real_host():
    return Path(importlib.util.find_spec("comfyui_version").origin).parent


@pytest.fixture(scope="session")
def random_flux(real_host, tmp_path_factory):
    """The demo's model, untrained."""
    folder = tmp_path_factory.mktemp("flux")
    file = folder / "random flux.safetensors"
    run_tool(Environment(Path(sys.executable), real_host, folder), "train", file, "--steps", "0")
    return file


@pytest.fixture
def environment(real_host, random_flux, tmp_path):
    """This interpreter and host, with a state folder in which the demo's model seems to be trained already."""
    home = tmp_path / "state folder"
    demo_model_path(home).parent.mkdir(parents=True)
    shutil.copyfile(random_flux, demo_model_path(home))
    return Environment(Path(sys.executable), real_host, home)
