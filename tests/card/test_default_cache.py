"""ComfyUI's own executor with its default cache, which drops every result that the running prompt does not use."""

from types import SimpleNamespace
from unittest import mock

import execution
import host


class Prompt:
    INPUT_TYPES = classmethod(lambda cls: {"required": {}})
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    def run(self):
        return (host.conditioning(),)


class Sink:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"samples": ("LATENT",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    def run(self, samples):
        return ()


def graph(seed, quantized):
    def node(kind, **inputs):
        return {"class_type": kind, "inputs": inputs}

    sampling = {"positive": ["prompt", 0], "negative": ["prompt", 0], "latent_image": ["latent", 0], "steps": 1}
    sampling |= {"cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    nodes = {
        "float": node("UNETLoader", unet_name="flux.safetensors", weight_dtype="default"),
        "prompt": node("Prompt"),
        "latent": node("EmptyLatentImage", width=64, height=64, batch_size=1),
        "sampler": node("KSampler", model=["packed" if quantized else "float", 0], seed=seed, **sampling),
        "sink": node("Sink", samples=["sampler", 0]),
    }
    if quantized:
        nodes["calibrate"] = node("QuantCoreCalibrate", model=["float", 0], seed=0, **sampling)
        nodes["packed"] = node(
            "QuantCoreQuantizeModel", model=["float", 0], method="comfy_kitchen_fp8_w8a8", calibration=["calibrate", 0]
        )
    return nodes


def test_a_run_without_the_nodes_does_not_make_them_work_again(flux, monkeypatch):
    monkeypatch.setitem(host.stock.NODE_CLASS_MAPPINGS, "Prompt", Prompt)
    monkeypatch.setitem(host.stock.NODE_CLASS_MAPPINGS, "Sink", Sink)
    spies = []
    for module, name in (
        ("quantize_model", "quantize"),
        ("host.jobs.packing", "run"),
        ("host.jobs.calibrate", "record_sampling"),
    ):
        spies.append(mock.Mock(wraps=getattr(host.pack_module(module), name)))
        monkeypatch.setattr(host.pack_module(module), name, spies[-1])
    server = SimpleNamespace(client_id=None, last_node_id=None, send_sync=lambda *args, **kwargs: None)
    settings = {"lru": 0, "ram": 0.1, "ram_inactive": 1e6}
    executor = execution.PromptExecutor(server, cache_type=execution.CacheType.RAM_PRESSURE, cache_args=settings)
    for seed, quantized in enumerate((True, False, True)):
        executor.execute(graph(seed, quantized), str(seed), {}, ["sink"])
        assert executor.success
    assert [spy.call_count for spy in spies] == [2, 1, 1]
