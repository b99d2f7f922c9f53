"""Take the manual's pictures of the interface."""

import argparse
import io
import os
import sys
import tempfile
from pathlib import Path

from devtools import REPOSITORY, say
from devtools.demo_scene import DEMO_MODEL_SIZE, trained_model
from devtools.environment import Environment, state_folder
from devtools.links_and_locks import link_file
from devtools.server import running_server
from interface import small_models
from interface.browser import Interface, opened_interface
from interface.graphs import ENCODER, MODEL, SAMPLER, SCENE, load_encoder, load_model, node, ours, prompt
from PIL import Image

FOLDER = REPOSITORY / "docs" / "images"
DEMO_MODEL = "demo_flux.safetensors"


def _write(picture: bytes, name: str) -> None:
    with Image.open(io.BytesIO(picture)) as image:
        image.convert("RGB").save(FOLDER / name, optimize=True)
    say(f"Wrote {FOLDER / name}")


def wiring_picture(interface: Interface) -> bytes:
    """Auto Quantize between the loaders and the sampler, before a run. It is small enough for the README's width."""
    sampler = node("KSampler", (260, 0), model=["quantize", 0], **SCENE, **SAMPLER, control_after_generate="fixed")
    columns = [
        {"model": load_model(), "clip": load_encoder()},
        {"quantize": ours("AutoQuantize", (320, 0), model=["model", 0], clip=["clip", 0])} | prompt(),
        {"sampler": sampler},
    ]
    numbers = interface.call("build", columns)
    interface.call("collapse", [numbers[name] for name in prompt()])
    return interface.picture(list(numbers.values()))


def demo_picture(interface: Interface) -> bytes:
    """The demo's model, quantized and sampled."""
    sampler = SAMPLER | {"steps": 4, "sampler_name": "euler", "control_after_generate": "fixed"}
    fitted = {"size_gb": 0.004, "positive": ["positive", 0], "latent_image": ["latent", 0]}
    columns = [
        {"model": node("UNETLoader", unet_name=DEMO_MODEL)},
        {
            "positive": node("QuantCoreDemoPrompt", (280, 0), model=["model", 0]),
            "latent": node("EmptyLatentImage", (280, 0), width=DEMO_MODEL_SIZE, height=DEMO_MODEL_SIZE, batch_size=4),
        },
        {"quantize": ours("AutoQuantize", model=["model", 0], **fitted)},
        {
            "sampler": node(
                "KSampler", (280, 0), model=["quantize", 0], **SCENE | {"negative": ["positive", 0]}, **sampler
            )
        },
        {
            "decode": node("QuantCoreDemoDecode", (420, 0), model=["quantize", 0], samples=["sampler", 0]),
            "larger": node("ImageScaleBy", (420, 0), image=["decode", 0], scale_by=4),
            "picture": node("PreviewImage", (420, 470), images=["larger", 0]),
        },
    ]
    interface.call("build", columns)
    interface.run()
    return interface.picture()


def panel_picture(interface: Interface) -> bytes:
    """A model with as many blocks as Flux.1, under two methods."""
    interface.set_renderer(vue=True)
    interface.set_theme("light")
    rules = ours("MixedQuantRules", target_modules="*_mlp", method="comfy_kitchen_int4_w4a8")
    columns = [
        {"model": node("UNETLoader", unet_name=small_models.MODEL), "rules": rules},
        {"quantize": ours("QuantizeModel", model=["model", 0], rules=["rules", 0])},
        {"text": node("PreviewAny", source=["quantize", 1])},
    ]
    number = interface.call("build", columns)["quantize"]
    interface.run()
    interface.panel(number).get_by_role("button", name="Error").click()
    return interface.picture([number])


def main() -> None:
    argparse.ArgumentParser(prog="dev.py screenshots", description=__doc__).parse_args()
    environment = Environment(Path(sys.executable), Path(os.environ["COMFYUI_ROOT"]), state_folder())
    small_models.use_host(environment.host)
    with tempfile.TemporaryDirectory() as temporary:
        base = Path(temporary)
        models = base / "models" / "diffusion_models"
        small_models.write_flux(models / small_models.MODEL, 19, 38)
        # The first picture runs nothing, but ComfyUI draws a red frame around a loader whose file is missing.
        for path in (models / MODEL, base / "models" / "text_encoders" / ENCODER):
            path.parent.mkdir(exist_ok=True)
            path.touch()
        link_file(models / DEMO_MODEL, trained_model(environment))
        with (
            running_server(environment, base, base / "server.log", cpu=True) as server,
            opened_interface(server, {"width": 2300, "height": 1400}) as interface,
        ):
            _write(wiring_picture(interface), "workflow.png")
            _write(demo_picture(interface), "interface.png")
            _write(panel_picture(interface), "panel.png")


if __name__ == "__main__":
    main()
