"""The demo's server with a user's own files, and how its failures read."""

import dataclasses
import sys
from pathlib import Path

import dev
import pytest
from devtools import DevError, workflows
from devtools.demo_scene import set_scene
from devtools.environment import Environment
from devtools.server import running_server
from PIL import Image


@pytest.fixture(scope="module")
def bare_environment(real_host, tmp_path_factory):
    return Environment(Path(sys.executable), real_host, tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def server(bare_environment):
    home = bare_environment.home
    with running_server(bare_environment, home / "base", home / "server.log", cpu=True) as running:
        yield running
    assert running.process.poll() is not None


@pytest.fixture
def scene_for(bare_environment, server):
    def make(*arguments):
        options = dev.build_parser().parse_args(["demo", *map(str, arguments)])
        return set_scene(bare_environment, options, server.base)

    return make


def float_workflow(scene, run=None):
    return workflows.load_float(scene.model) | workflows.sample(scene, "test", run)


def test_a_model_alone_is_sampled_and_previewed(server, scene_for, random_flux, capsys):
    outputs = server.run(float_workflow(scene_for("--model", random_flux), run=0))

    (picture,) = outputs["pictures"]["images"]
    with Image.open(server.path_of(picture)) as image:
        assert image.size == (32, 32)
        assert len(image.getcolors(32 * 32)) > 100
    assert outputs["stop"]["seconds"][0] > 0
    assert outputs["stop"]["model_bytes"][0] == pytest.approx(random_flux.stat().st_size, rel=0.01)
    said = capsys.readouterr().out
    assert "No --clip" in said and "No --vae" in said


def test_each_timed_run_samples_again(server, scene_for, random_flux):
    scene = scene_for("--model", random_flux, "--steps", 1)
    first, second = (server.run(float_workflow(scene, run))["stop"]["seconds"] for run in (1, 2))
    assert first != second


def test_a_failing_node_is_named(server, scene_for, tmp_path):
    broken = tmp_path / "broken.safetensors"
    broken.write_bytes(b"not a model")
    with pytest.raises(DevError, match="UNETLoader failed"):
        server.run(float_workflow(scene_for("--model", broken)))


@pytest.mark.parametrize("encoders", [1, 2])
def test_a_wrong_clip_type_is_the_only_fault_in_a_full_workflow(server, scene_for, random_flux, encoders):
    clips = ["--clip", random_flux] * encoders
    scene = scene_for("--model", random_flux, *clips, "--clip-type", "flax", "--vae", random_flux)

    with pytest.raises(DevError, match="refused") as raised:
        server.run(float_workflow(scene))

    (fault,) = str(raised.value).splitlines()[1:]
    assert "CLIPLoader" in fault and "flax" in fault
    assert len(set(scene.clips)) == encoders


def test_a_server_that_cannot_start_shows_its_log(bare_environment, tmp_path):
    without_host = dataclasses.replace(bare_environment, host=tmp_path)
    with (
        pytest.raises(DevError, match=r"(?s)status 2.*main\.py"),
        running_server(without_host, tmp_path / "base", tmp_path / "server.log", cpu=True),
    ):
        pass
