"""Gets the demo's files into the server's folder, and settles what to sample."""

import argparse
import hashlib
import os
import subprocess
from pathlib import Path

from . import REPOSITORY, DevError, say
from .demo_options import SUBJECTS
from .environment import Environment
from .links_and_locks import exclusive, link_file, remove
from .workflows import Scene

SCRIPTS = REPOSITORY / "scripts"
# The subfolder of each of the server's folders that the demo fills, and empties when it starts again.
SUBFOLDER = "quant_core_demo"
# Empty Latent Image divides by 8, and the demo model's latent is 16 x 16.
DEMO_MODEL_SIZE = 128
DEFAULT_PROMPT = "a red lighthouse on a rocky coast at sunset, photograph"


def run_tool(environment: Environment, tool: str, *arguments: str | Path, given: str | None = None) -> str:
    """Run a module of `demo_pack`. If it is `given` input, return its output rather than show it."""
    result = subprocess.run(
        [environment.python, "-m", f"demo_pack.{tool}", *arguments],
        cwd=SCRIPTS,
        env={**environment.variables(), "PYTHONPATH": str(environment.host)},
        input=given,
        stdout=None if given is None else subprocess.PIPE,
        encoding="utf-8",
        check=False,
    )
    if result.returncode:
        raise DevError(f"demo_pack.{tool} stopped with status {result.returncode} (see above).")
    return result.stdout or ""


def demo_model_path(home: Path) -> Path:
    """Named after the code that makes it, so that a change to the pictures or the training trains it again."""
    sources = (SCRIPTS / "demo_pack" / name for name in ("train.py", "drawings.py", "codec.py"))
    digest = hashlib.sha256("".join(source.read_text(encoding="utf-8") for source in sources).encode())
    return home / "models" / f"demo-flux-{digest.hexdigest()[:8]}.safetensors"


def trained_model(environment: Environment) -> Path:
    file = demo_model_path(environment.home)
    with exclusive(file.with_name("training.lock")):
        if not file.exists():
            say("Training the demo's small Flux. This takes a few minutes, once.")
            run_tool(environment, "train", file)
    return file


def set_scene(environment: Environment, options: argparse.Namespace, base: Path) -> Scene:
    for folder in (
        "models/diffusion_models",
        "models/text_encoders",
        "models/vae",
        "output/diffusion_models",
        "output",
    ):
        remove(base / folder / SUBFOLDER)

    def offer(file: Path, kind: str) -> str:
        folder = base / "models" / kind / SUBFOLDER
        folder.mkdir(parents=True, exist_ok=True)
        # Two text encoders from Diffusers folders are both called model.safetensors.
        name = f"2_{file.name}" if (folder / file.name).exists() else file.name
        link_file(folder / name, file.resolve())
        return f"{SUBFOLDER}{os.sep}{name}"

    if options.model is None:
        prompt, size = options.prompt or ", ".join(SUBJECTS), DEMO_MODEL_SIZE
    elif options.clip:
        prompt, size = options.prompt or DEFAULT_PROMPT, options.size or 1024
    else:
        say("No --clip: fixed random numbers replace the prompt, so the picture has no subject.")
        prompt, size = SUBJECTS[0], options.size or 256
    if options.model and options.vae is None:
        say("No --vae: the pictures, and so the PSNR, are of ComfyUI's rough preview of the latent.")
    return Scene(
        model=offer(options.model or trained_model(environment), "diffusion_models"),
        is_demo_model=options.model is None,
        clips=tuple(offer(clip, "text_encoders") for clip in options.clip),
        clip_type=options.clip_type or ("flux" if options.clip else None),
        vae=offer(options.vae, "vae") if options.vae else None,
        prompt=prompt,
        size=size,
        steps=options.steps or (20 if options.clip else 4),
        cfg=1.0 if options.cfg is None else options.cfg,
    )
