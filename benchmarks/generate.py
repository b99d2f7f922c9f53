"""Benchmark of text generation with SmolLM2-135M from one int8 file, through Load CLIP and this pack's loader."""

import contextlib
import functools
import importlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from huggingface_hub import hf_hub_download
from timing import medians, print_table

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 24
_SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "rope_theta": 100_000, "stop_tokens": 0}
_PROMPT = [6403, 1980, 253, 655]


@contextlib.contextmanager
def _as_comfyuis_llama() -> Iterator[None]:
    """Patch ComfyUI's Llama to SmolLM2's sizes, and let it generate text as only other encoders can."""
    llama = importlib.import_module("comfy.text_encoders.llama")
    config = type("Config", (llama.Llama2Config,), {"__init__": lambda self, **given: self.__dict__.update(_SIZES)})
    with mock.patch.multiple(llama, Llama2Config=config, Llama2=type("Llama", (llama.Llama2, llama.BaseGenerate), {})):
        yield


@contextlib.contextmanager
def _quantized_products(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Do what `use_quantized_matmul` does in ComfyUI 0.45, also on releases that lack it."""
    if own := getattr(importlib.import_module("comfy.ops"), "use_quantized_matmul", None):
        with own(model, device):
            yield
        return
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for switch in ("weight_only", "_full_precision_mm", "comfy_force_cast_weights"):
                if hasattr(module, switch) and hasattr(module, "in_features"):
                    stack.enter_context(mock.patch.object(module, switch, False))
        yield


def _generate(clip: Any, switched: bool) -> list[int]:
    clip.load_model()
    model, device = clip.cond_stage_model.llama.transformer, clip.patcher.load_device
    embeds = model.get_input_embeddings()(torch.tensor([_PROMPT], device=device), out_dtype=torch.float32)
    with _quantized_products(model, device) if switched else contextlib.nullcontext():
        return model.generate(embeds, False, TOKENS, stop_tokens=[])


def token_speeds(nodes: Any, device: torch.device, rounds: int) -> None:
    folders, sd = importlib.import_module("folder_paths"), importlib.import_module("comfy.sd")
    with (
        _as_comfyuis_llama(),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        torch.inference_mode(),
    ):
        folders.set_output_directory(folder)
        folders.add_model_folder_path("text_encoders", str(Path(folder, "clip")))
        clips = {"float": sd.load_clip([hf_hub_download(MODEL, "model.safetensors")])}
        method = {"method": "comfy_kitchen_int8_w8a8"}
        packed = nodes["QuantCoreQuantizeTextEncoder"].execute(clips["float"], method=method)[0]
        name = nodes["QuantCoreSaveQuantizedTextEncoder"].execute(packed).ui["files"][0]["filename"]
        clips["Load CLIP"] = sd.load_clip([str(Path(folder, "clip", name))])
        clips["ours"] = nodes["QuantCoreLoadPrequantizedTextEncoder"].execute(name, "hidream")[0]
        rows = []
        for switched, title in ((False, "Inputs in float"), (True, "With `use_quantized_matmul`")):
            jobs = {key: functools.partial(_generate, clip, switched) for key, clip in clips.items()}
            with contextlib.redirect_stderr(io.StringIO()):
                times, texts = medians(jobs, device, rounds), {key: job() for key, job in jobs.items()}
            same = sum(a == b for a, b in zip(texts["ours"], texts["float"], strict=True))
            ratios = (f"{times[other] / times['ours']:.2f}" for other in ("Load CLIP", "float"))
            rows.append([title, *ratios, f"{same} of {TOKENS}"])
    header = ["", "Speed against Load CLIP", "Against the float file", "Tokens as from the float file"]
    print_table(f"Load Prequantized Text Encoder: {TOKENS} tokens of {MODEL} in int8", header, rows)
