"""The command in the publisher's guide, with the shipped API workflow, against a real server."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from devtools import REPOSITORY
from devtools.environment import Environment
from devtools.server import running_server
from interface import graphs, small_models

COMFY = shutil.which(os.environ.get("QUANT_CORE_COMFY_CLI", "comfy"))
WITHOUT_NETWORK = dict.fromkeys(["DO_NOT_TRACK", "COMFY_NO_UPDATE_CHECK", "COMFY_KNOWLEDGE_DISABLE"], "1")


def with_small_models():
    prompt = json.loads((REPOSITORY / "example_workflows" / "api" / "publish.json").read_text("utf-8"))
    inputs = {node["class_type"]: node["inputs"] for node in prompt.values()}
    inputs["UNETLoader"]["unet_name"], inputs["VAELoader"]["vae_name"] = small_models.MODEL, small_models.VAE
    inputs["CLIPLoader"] |= {"clip_name": small_models.ENCODER, "type": "stable_diffusion"}
    inputs["QuantCorePublish"] |= {"name": "small", "effort": "quick", "latent_image": ["99", 0]}
    latent = graphs.node("EmptySD3LatentImage", width=64, height=64, batch_size=1)
    inputs["QuantCorePublish"]["sigmas"] = ["98", 0]
    added = {"98": graphs.node("ManualSigmas", sigmas="1, 0"), "99": latent}
    return prompt | {number: {key: node[key] for key in ("class_type", "inputs")} for number, node in added.items()}


@pytest.mark.slow
@pytest.mark.skipif(not COMFY, reason="This needs comfy-cli. Install it, or set QUANT_CORE_COMFY_CLI to its program.")
def test_the_documented_command_writes_the_set_and_fails_when_the_node_does(real_host, tmp_path):
    guide = (REPOSITORY / "docs" / "guides" / "publish-files.md").read_text("utf-8")
    (arguments,) = re.findall(r"^comfy (.*)", guide, re.MULTILINE)
    home = dict.fromkeys(["HOME", "USERPROFILE", "XDG_CONFIG_HOME"], str(tmp_path))
    small_models.use_host(real_host)
    small_models.write_small_models(tmp_path / "models", blocks=1)
    environment = Environment(Path(sys.executable), real_host, tmp_path)
    with running_server(environment, tmp_path, tmp_path / "log", cpu=True) as server:

        def run(prompt):
            (tmp_path / "publish.json").write_text(json.dumps(prompt), "utf-8")
            command = [COMFY, *arguments.replace("8188", str(urlsplit(server.url).port)).split()]
            variables = os.environ | home | WITHOUT_NETWORK | {"NO_PROXY": "*", "no_proxy": "*"}
            return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=900)

        done = run(with_small_models())
        assert done.returncode == 0, done.stdout + done.stderr
        endings = sorted(path.suffix for path in (tmp_path / "output" / "diffusion_models" / "small").iterdir())
        assert endings == [".jpg", ".md", *[".safetensors"] * 3]
        failed = run(json.loads(json.dumps(with_small_models()).replace('"quick"', '"thorough"')))
        assert failed.returncode != 0 and "settings" in failed.stdout + failed.stderr
