"""The demo's command-line options, which are checked before anything is installed, trained or started."""

import argparse
from pathlib import Path

from . import REPOSITORY, DevError

# The file extensions that ComfyUI's loaders list.
MODEL_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pt", ".pt2", ".pth", ".bin", ".pkl")
# What demo_pack/drawings.py draws. That module needs torch, so it cannot be imported here.
SUBJECTS = ("house", "boat", "flower", "fish")


def add_demo_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--serve", action="store_true", help="afterwards, leave the interface up until Ctrl+C")
    add("--output", type=Path, default=REPOSITORY / "demo_output", metavar="FOLDER", help="default: demo_output")
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    add("--prompt", help="text for --clip; for the demo's model, its subjects, such as 'house, fish'")
    add("--steps", type=int, help="sampling steps (default: 20 with --clip, otherwise 4)")
    add = parser.add_argument_group("your own model").add_argument
    add("--model", type=Path, metavar="FILE", help="a diffusion model that Load Diffusion Model opens")
    add("--clip", type=Path, metavar="FILE", action="append", default=[], help="its text encoder; twice for a pair")
    add("--clip-type", metavar="TYPE", help="the type in Load CLIP or DualCLIPLoader (default for a pair: flux)")
    add("--vae", type=Path, metavar="FILE", help="its VAE; without one, pictures are rough previews of the latent")
    add("--size", type=int, metavar="PIXELS", help="width and height (default: 1024 with --clip, otherwise 256)")
    add("--cfg", type=float, help="KSampler's cfg (default: 1)")


def check_demo_options(options: argparse.Namespace) -> None:
    if options.model is None:
        for name in ("clip", "clip_type", "vae", "size", "cfg"):
            if getattr(options, name) not in (None, []):
                raise DevError(f"--{name.replace('_', '-')} is for your own model. Give --model as well.")
        for name in (options.prompt or "").split(","):
            if name.strip().lower() not in ("", *SUBJECTS):
                raise DevError(f"The demo model cannot draw {name.strip()!r}. Its subjects are {', '.join(SUBJECTS)}.")
    elif not options.clip and (options.prompt is not None or options.clip_type is not None):
        raise DevError("With --model, --prompt and --clip-type need a text encoder. Give --clip as well.")
    if len(options.clip) > 2:
        raise DevError("The demo takes one or two --clip files.")
    if len(options.clip) == 1 and options.clip_type is None:
        raise DevError("A single --clip needs --clip-type: the type that you would choose in Load CLIP, such as wan.")
    if options.steps is not None and options.steps < 1:
        raise DevError("--steps must be 1 or more.")
    if options.size is not None and (options.size < 16 or options.size % 16):
        raise DevError("--size must be a multiple of 16, such as 512.")
    for file in filter(None, (options.model, *options.clip, options.vae)):
        if not file.is_file():
            raise DevError(f"There is no file {file}.")
        if file.suffix.lower() not in MODEL_SUFFIXES:
            raise DevError(f"ComfyUI's loaders do not open {file.name}. Give a .safetensors file.")
    if options.output.exists() and not options.output.is_dir():
        raise DevError(f"--output must be a folder, and {options.output} is a file.")
