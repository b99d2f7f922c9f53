"""The real server in each of ComfyUI's memory modes. With no flag, an NVIDIA card uses DynamicVRAM."""

import families
import pytest
import torch
from devtools import DevError, workflows
from devtools.server import running_server
from safetensors.torch import load_file, save_file
from toy import METHODS, NEED_A_GPU, ONE_OF_EACH, bits_of, error

MODES = [
    pytest.param(flags, marks=pytest.mark.gpu, id=" ".join(flags) or "default")
    for flags in ([], ["--disable-dynamic-vram"], ["--lowvram"], ["--novram"])
]
SCENE = workflows.Scene("flux.safetensors", True, (), None, None, "house", 128, 2, 1.0)


def write_lora(model, path):
    tensors = {}
    for key, weight in load_file(model).items():
        if "_blocks." in key and weight.ndim == 2:
            name = f"diffusion_model.{key.removesuffix('.weight')}"
            tensors[f"{name}.lora_up.weight"] = torch.randn(weight.shape[0], 4) * weight.float().std() / 3
            tensors[f"{name}.lora_down.weight"] = torch.randn(4, weight.shape[1])
    save_file(tensors, path)


def sample(server, nodes, lora=False):
    nodes = nodes | workflows.sample(SCENE, "unused")
    del nodes["pictures"], nodes["decode"]
    if lora:
        inputs = {"model": workflows.MODEL, "lora_name": "lora.safetensors", "strength_model": 1.0}
        nodes["lora"] = {"class_type": "LoraLoaderModelOnly", "inputs": inputs}
        nodes["sampler"]["inputs"]["model"] = ["lora", 0]
    nodes["latent_file"] = {"class_type": "SaveLatent", "inputs": {"samples": ["sampler", 0], "filename_prefix": "x"}}
    return load_file(server.path_of(server.run(nodes)["latent_file"]["latents"][0]))["latent_tensor"]


@pytest.mark.parametrize("flags", [pytest.param(["--cpu"], id="--cpu"), *MODES])
def test_methods_with_a_lora_and_a_reload(environment, tmp_path, flags):
    base = tmp_path / "base"
    for kind in ("diffusion_models", "loras"):
        (base / "models" / kind).mkdir(parents=True)
    model = base / "models" / "diffusion_models" / SCENE.model
    families.write(families.flux(), model)
    write_lora(model, base / "models" / "loras" / "lora.safetensors")
    with running_server(environment, base, tmp_path / "server.log", cpu=False, flags=flags) as server:
        plain = workflows.load_float(SCENE.model)
        before = sample(server, plain)
        wanted = sample(server, plain, lora=True) - before
        for method in ONE_OF_EACH if "--cpu" in flags else METHODS + NEED_A_GPU:
            nodes = workflows.quantize(SCENE.model, method)
            try:
                result = sample(server, nodes)
            except DevError as refusal:
                assert method in NEED_A_GPU and "nearest method" in str(refusal)
                continue
            assert error(result, before) < (0.3 if bits_of(method) <= 5 else 0.06), method
            assert error(sample(server, nodes, lora=True) - result, wanted) < (0.7 if bits_of(method) <= 5 else 0.3), (
                method
            )
            name = server.run(nodes | workflows.save(f"diffusion_models/{method}"))["save"]["files"][0]["filename"]
            assert torch.equal(sample(server, workflows.load_prequantized(name)), result), method
        assert torch.equal(sample(server, plain), before)
    assert "failed with" not in (tmp_path / "server.log").read_text(encoding="utf-8")
