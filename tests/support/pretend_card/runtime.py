"""torch.cuda for the pretend card."""

import collections
import contextlib
import ctypes
import dataclasses
import importlib
import os
from types import SimpleNamespace
from unittest import mock

import comfy_kitchen as ck
import torch
from torch.nn import functional

from .tensors import LEDGER, MASK_ALIGNMENT, OnCard, aten

MEMORY = 12 << 30
PINNED = set()


class Stream:
    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


def _cuda_functions(capability):
    card = SimpleNamespace(name="Pretend card", total_memory=MEMORY, multi_processor_count=28)
    card.major, card.minor = capability
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: PINNED.add(address) or 0,
        cudaHostUnregister=lambda address: PINNED.discard(address) or 0,
    )
    answers = dict.fromkeys(
        ("_lazy_init", "synchronize", "empty_cache", "ipc_collect", "set_device", "manual_seed_all")
    )
    answers |= dict.fromkeys(("stream", "device", "device_of"), contextlib.nullcontext())
    answers |= {"is_available": True, "device_count": 1, "current_device": 0, "current_stream": Stream()}
    answers |= {"get_device_capability": capability, "get_device_properties": card, "get_device_name": card.name}
    answers |= {"is_bf16_supported": capability >= (8, 0), "is_current_stream_capturing": False, "cudart": runtime}
    answers |= {"memory_stats": collections.defaultdict(int), "get_allocator_backend": "native"}
    functions = {name: lambda *args, answer=answer, **kwargs: answer for name, answer in answers.items()}
    return functions | {"Stream": Stream, "mem_get_info": lambda device=None: (MEMORY - LEDGER.used, MEMORY)}


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, *, real, **others):
    """Outside inference mode, the real one asks the driver which kernel to take."""
    if not query.is_cuda or torch.is_inference_mode_enabled():
        return real(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **others)
    if not torch.is_grad_enabled():
        with torch.inference_mode():
            output = real(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **others)
        return output.clone()
    if attn_mask is not None and (padding := -attn_mask.shape[-1] % MASK_ALIGNMENT):
        attn_mask = functional.pad(attn_mask, (0, padding))[..., :-padding]  # As torch does for its efficient kernel.
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    return flash(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def scaled_product(a, b, scale_a, scale_b, bias, output_dtype, **recipes):
    """torch's `scaled_mm`, whose block scales a CPU lacks, from comfy-kitchen's own decoders."""

    def decoded(codes, scales):
        if isinstance(scales, list):
            codes = codes.view(torch.uint8)
            return ck.dequantize_nvfp4(codes, scales[1], scales[0].view(-1, codes.shape[1] // 8), torch.float32)
        return codes.float() * scales if scales.numel() == 1 else ck.dequantize_mxfp8(codes, scales, torch.float32)

    bias = None if bias is None else bias.float()
    return functional.linear(decoded(a, scale_a), decoded(b.t(), scale_b), bias).to(output_dtype)


def install_card(capability):
    for module in ("torch._dynamo", "torch.utils._triton", "torchvision", "bitsandbytes", "transformers"):
        importlib.import_module(module)  # Before they could find the card, and ask its driver.
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    if "libcuda.so.1" in os.environ.get("LD_PRELOAD", ""):
        ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "pretended_devices").value = 8
    vars(torch.cuda).update(_cuda_functions(capability))
    torch.backends.cudnn.version = lambda: 92400
    torch.Tensor.is_pinned = lambda tensor, *args: tensor.is_cpu and tensor.data_ptr() in PINNED
    real = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = lambda *args, **kwargs: _attention(*args, real=real, **kwargs)
    functional.scaled_mm = scaled_product
    OnCard().__enter__()


def imitate_compiled_kitchen():
    """Register comfy-kitchen's reference code as its CUDA backend, so that the calls meant for that one are made.

    Each function keeps the lowest compute capability that the real CUDA backend declares for it.
    """
    eager = importlib.import_module("comfy_kitchen.backends.eager")
    cuda = importlib.import_module("comfy_kitchen.backends.cuda")
    with mock.patch.object(cuda, "_CUBLASLT_AVAILABLE", True):
        declared = cuda._build_constraints()
    constraints = {
        name: dataclasses.replace(
            ck.registry.get_constraints("eager", name), min_compute_capability=declared[name].min_compute_capability
        )
        for name in ck.registry.list_backends()["eager"]["capabilities"]
        if name in declared
    }
    ck.registry.register("cuda", eager, constraints)
    ck.registry.enable("cuda")
