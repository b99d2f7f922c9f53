"""The ways to install, each into a disposable environment. They fetch packages, so they need an index."""

import os
import re
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from comfy_config.config_parser import extract_node_configuration
from devtools import REPOSITORY, workflows
from devtools.environment import Environment, _interpreter
from devtools.links_and_locks import link_file, link_folder
from devtools.server import running_server
from safetensors.torch import load_file

import quant_core

MANAGER = "comfyui-manager==4.3"
BEYOND_THE_HOST = ("bitsandbytes", "gguf")


def run(*command, cwd, **variables):
    # Without PYTHONPATH, so that only what was installed can be imported.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("published") / "quant-core"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "demo_output", "data")
    shutil.copytree(REPOSITORY, folder, ignore=ignored)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-verify", "-m", "All"]):
        run("git", *arguments, cwd=folder)
    return folder


def environment_without(packages, folder):
    """A new environment that sees this one's other packages. pip never removes what lies outside its environment."""
    venv.create(folder / "venv", symlinks=os.name != "nt")
    (folder / "shared").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if re.split("[-.]", path.name)[0] not in packages:
            (link_folder if path.is_dir() else link_file)(folder / "shared" / path.name, path)
    (next((folder / "venv").rglob("site-packages")) / "shared.pth").write_text(str(folder / "shared"), "utf-8")
    return _interpreter(folder / "venv")


def test_manager_and_the_registry_install_the_same_and_pin_nothing():
    settings = extract_node_configuration(str(REPOSITORY))
    requirements = (REPOSITORY / "requirements.txt").read_text("utf-8").split()
    assert settings.project.dependencies == requirements
    assert not any(line.startswith("torchao") for line in requirements)  # On torch 2.8 it breaks transformers.
    assert all(re.fullmatch(r"[\w-]+>=[\d.]+", line) for line in requirements)
    assert re.fullmatch(r"\d+\.\d+\.\d+", settings.project.version) and settings.tool_comfy.display_name


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.quick("wheel")
def test_the_command_line_quantizes_outside_the_checkout(repository, random_flux, tmp_path, source):
    python = environment_without(["quant_core"], tmp_path)
    wanted = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", repository, cwd=tmp_path)
        (wanted,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(wanted) as wheel:
            held = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert held == {path.relative_to(repository).as_posix() for path in repository.glob("quant_core/**/*.py")}
    run(python, "-m", "pip", "install", wanted, cwd=tmp_path)
    program = shutil.which("quant-core", path=python.parent)
    run(program, "quantize", random_flux, "out.safetensors", "--method", "comfy_kitchen_int8_w8a8", cwd=tmp_path)

    assert (tmp_path / "out.safetensors").stat().st_size < random_flux.stat().st_size / 2
    key = "double_blocks.0.img_mlp.0.weight"
    before, after = load_file(random_flux)[key], dict(quant_core.iter_dequantized(tmp_path / "out.safetensors"))[key]
    assert 0 < (after - before).norm() / before.norm() < 0.02


@pytest.mark.slow
def test_manager_installs_the_pack_into_a_clean_host_and_leaves_torch(repository, real_host, random_flux, tmp_path):
    python, host = environment_without((*BEYOND_THE_HOST, "torchao"), tmp_path), tmp_path / "ComfyUI"
    users_own = {"custom_nodes", "models", "input", "output", "user", ".git"}
    shutil.copytree(real_host, host, ignore=lambda folder, _: users_own if Path(folder) == real_host else ())
    for name in ("custom_nodes", "user/__manager", "models/diffusion_models"):
        (host / name).mkdir(parents=True)
    # uv would not see the shared packages, and would fetch a second torch.
    (host / "user" / "__manager" / "config.ini").write_text("[default]\nnetwork_mode = offline\nuse_uv = False\n")
    run(python, "-m", "pip", "install", "--no-compile", MANAGER, cwd=tmp_path)

    address = repository.as_uri().replace("file://", "file://localhost")
    manager = shutil.which("cm-cli", path=python.parent)
    said = run(manager, "install", address, "--mode", "cache", cwd=tmp_path, COMFYUI_PATH=str(host))

    # It also ends with status 0 when it fails.
    assert (host / "custom_nodes" / "quant-core" / "__init__.py").exists(), said
    installed = {path.name.partition("-")[0] for path in (tmp_path / "venv").glob("**/site-packages/*.dist-info")}
    assert installed >= set(BEYOND_THE_HOST), said
    assert not installed & {"torch", "torchvision", "torchaudio", "numpy", "comfy_kitchen", "torchao"}

    shutil.copyfile(random_flux, host / "models" / "diffusion_models" / "flux.safetensors")
    scene = workflows.Scene("flux.safetensors", True, (), None, None, "house", 128, 2, 1.0)
    helpers = {"quant-core-demo": REPOSITORY / "scripts" / "demo_pack"}
    with running_server(Environment(python, host, tmp_path), host, tmp_path / "log", cpu=True, packs=helpers) as server:
        for method in ("comfy_kitchen_int8_w8a8", "bitsandbytes_nf4"):
            outputs = server.run(workflows.quantize(scene.model, method) | workflows.sample(scene, method))
            assert method in outputs["model"]["text"][0]
            assert server.path_of(outputs["pictures"]["images"][0]).exists()
    assert f"pytorch version: {torch.__version__}" in (tmp_path / "log").read_text("utf-8")
