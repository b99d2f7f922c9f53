"""The demo's workflows, in the format of ComfyUI's HTTP API."""

from dataclasses import dataclass
from typing import Any

from .server import Workflow

SEED = 100
"""The seed for sampling. Auto Quantize calibrates with lower seeds, so it never sees this noise."""
# Every workflow here has a node with the id "model", whose first output is the MODEL under test.
MODEL = ["model", 0]
_SOURCE = ["source", 0]


@dataclass(frozen=True)
class Scene:
    """What to sample. Files are named as the server's loaders list them."""

    model: str
    is_demo_model: bool
    clips: tuple[str, ...]
    clip_type: str | None
    vae: str | None
    prompt: str
    size: int
    steps: int
    cfg: float


def _node(class_type: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": class_type, "inputs": inputs}


def load_float(name: str) -> Workflow:
    return {"model": _node("UNETLoader", unet_name=name, weight_dtype="default")}


def quantize(name: str, method: str) -> Workflow:
    settings: dict[str, Any] = {"target_modules": "", "exclude_modules": "", "protect_sensitive": True}
    quantizer = _node("QuantCoreQuantizeModel", model=_SOURCE, **settings, compute_device="auto", method=method)
    return {"source": load_float(name)["model"], "model": quantizer}


def auto_quantize(scene: Scene, size: int) -> Workflow:
    """Build the Auto Quantize workflow.

    It calibrates on its own prompts if there is a text encoder, else the scene's.
    """
    nodes, inputs = _sampler_inputs(scene, _SOURCE, "calibration ", SEED)
    links = {name: inputs[name] for name in ("positive", "latent_image", "steps", "cfg")}
    if scene.clips:
        nodes, links = {"clip": nodes["clip"]}, {"clip": ["clip", 0]}
    quantizer = _node("QuantCoreAutoQuantize", model=_SOURCE, size_gb=round(size / 2**30 - 5e-7, 6), **links)
    return {**nodes, "source": load_float(scene.model)["model"], "model": quantizer}


def load_prequantized(name: str) -> Workflow:
    return {"model": _node("QuantCoreLoadPrequantized", model_name=name)}


def save(prefix: str) -> Workflow:
    return {"save": _node("QuantCoreSaveQuantized", model=MODEL, filename_prefix=prefix)}


def _sampler_inputs(scene: Scene, model: list[Any], prefix: str, seed: int) -> tuple[Workflow, dict[str, Any]]:
    """The nodes that feed a sampler, with ids that begin with `prefix`, and the sampler's inputs."""
    positive, negative, latent = (f"{prefix}{name}" for name in ("positive", "negative", "latent"))
    count = [positive, 1] if scene.is_demo_model else 1
    nodes = {
        **_prompt(scene, model, positive),
        negative: _node("ConditioningZeroOut", conditioning=[positive, 0]),
        latent: _node("EmptyLatentImage", width=scene.size, height=scene.size, batch_size=count),
    }
    links = {"model": model, "positive": [positive, 0], "negative": [negative, 0], "latent_image": [latent, 0]}
    settings = {"seed": seed, "steps": scene.steps, "cfg": scene.cfg, "sampler_name": "euler", "scheduler": "simple"}
    return nodes, {**links, **settings, "denoise": 1.0}


def sample(scene: Scene, prefix: str, run: int | None = None) -> Workflow:
    """Sample and save pictures. With `run`, a number not used before, the node "stop" reports KSampler's time."""
    (nodes, inputs), sampled = _sampler_inputs(scene, MODEL, "", SEED), ["sampler", 0]
    if run is not None:
        links = {name: inputs[name] for name in ("model", "positive", "negative", "latent_image")}
        nodes["start"] = _node("QuantCoreDemoStartClock", **links, run=run)
        nodes["stop"] = _node("QuantCoreDemoStopClock", model=MODEL, samples=sampled)
        inputs["latent_image"], sampled = ["start", 0], ["stop", 0]
    return {
        **nodes,
        "sampler": _node("KSampler", **inputs),
        **_decode(scene, sampled),
        "pictures": _node("SaveImage", images=["decode", 0], filename_prefix=prefix),
    }


def _prompt(scene: Scene, model: list[Any], node_id: str) -> Workflow:
    if not scene.clips:
        return {node_id: _node("QuantCoreDemoPrompt", model=model, subjects=scene.prompt)}
    if len(scene.clips) == 1:
        loader = _node("CLIPLoader", clip_name=scene.clips[0], type=scene.clip_type)
    else:
        loader = _node("DualCLIPLoader", clip_name1=scene.clips[0], clip_name2=scene.clips[1], type=scene.clip_type)
    return {"clip": loader, node_id: _node("CLIPTextEncode", clip=["clip", 0], text=scene.prompt)}


def _decode(scene: Scene, samples: list[Any]) -> Workflow:
    if scene.vae is None:
        decoder = "demo" if scene.is_demo_model else "preview"
        return {"decode": _node("QuantCoreDemoDecode", model=MODEL, samples=samples, decoder=decoder)}
    return {
        "vae": _node("VAELoader", vae_name=scene.vae),
        "decode": _node("VAEDecode", samples=samples, vae=["vae", 0]),
    }
