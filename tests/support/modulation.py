"""What the modulation layers of ComfyUI's models see and give while its sampler runs."""

import contextlib

import families
import host
import loras
import torch
from toy import error

H3 = families.FAMILIES["minimax_h3"]
QWEN = {"latent_image": {"samples": torch.zeros(1, 16, 1, 8, 8)}}
QWEN_MODULATION = ["transformer_blocks.0.img_mod.1", "transformer_blocks.0.txt_mod.1"]
QWEN_TIME = "time_text_embed.timestep_embedder.linear_2"


def smooth_qwen():
    """Its embedder ignores the fast sinusoids, so that its curve lies in a few directions."""
    model = families.narrow_qwen_image()
    model.model.diffusion_model.time_text_embed.timestep_embedder.linear_1.weight.data.view(-1, 2, 128)[..., :56] = 0
    return model


def sample_qwen(model, sigmas=None):
    sigmas = torch.tensor([0.9871, 0.7313, 0.5109, 0.2037, 0.0411, 0]) if sigmas is None else sigmas
    prompt = host.conditioning()
    with torch.inference_mode():
        return host.pack_module("host.jobs.sampling").Sampling(prompt, prompt, **QWEN, sigmas=sigmas).run(model)


def _seen(model, run, pick):
    modulation, seen = host.pack_module("host.runtime.model_facts").family_of(model).modulation, {}

    def note(name):
        return lambda _, args, output: seen.setdefault(name, []).append(pick(args[0], output).flatten(0, -2).clone())

    with contextlib.ExitStack() as hooks:
        for name, layer in model.model.diffusion_model.named_modules():
            if modulation.includes(name):
                hooks.enter_context(layer.register_forward_hook(note(name)))
        run(model)
    return {name: torch.cat(tensors) for name, tensors in seen.items()}


def inputs_seen(model, run):
    return _seen(model, run, lambda x, output: x)


def outputs_seen(model, run=sample_qwen):
    """Those of the modulation layers in the blocks, as one vector."""
    seen = _seen(model, run, lambda x, output: output)
    return torch.cat([output.flatten() for name, output in seen.items() if "blocks" in name])


def layer_error(model, reference, run=sample_qwen):
    return error(outputs_seen(model, run), outputs_seen(reference, run))


def embedder_lora(layer, size, rows=256):
    """A change of about `size` times the norm of one layer with 256 inputs."""
    generator = torch.Generator().manual_seed(0)
    up, down = torch.randn(rows, 8, generator=generator), torch.randn(8, 256, generator=generator)
    name = f"diffusion_model.{layer}"
    return loras.write({f"{name}.lora_up.weight": up * size / 8**0.5, f"{name}.lora_down.weight": down / 16})
