"""Checkpoints as other programs write them. Each producer gives the file's content and the weights it stands for."""

import copy
import json

import gguf
import numpy as np
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch import nn


def module_of(weights):
    """Linear layers under the given keys."""
    root = nn.Module()
    for key, weight in weights.items():
        *parents, name = key.removesuffix(".weight").split(".")
        parent = root
        for part in parents:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(name, nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=weight.dtype))
        getattr(parent, name).weight.data = weight.clone()
    return root.requires_grad_(False)


def calibrated(weights, scheme):
    """A compressed-tensors model with scales from minima and maxima beside its float weights, and its config."""
    model, config = module_of(weights), QuantizationConfig(config_groups={"group_0": {"targets": ["Linear"], **scheme}})
    apply_quantization_config(model, config)
    for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
        arguments, (rows, columns) = layer.quantization_scheme.weights, layer.weight.shape
        sides = {"tensor": (rows, columns), "channel": (1, columns), "block": arguments.block_structure}
        height, width = sides.get(arguments.strategy, (1, arguments.group_size))
        padded = nn.functional.pad(layer.weight, (0, -columns % width, 0, -rows % height))
        blocks, divisor = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)), None
        if hasattr(layer, "weight_global_scale"):
            divisor = layer.weight_global_scale.data = generate_gparam(layer.weight.min(), layer.weight.max())
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, divisor)
        layer.weight_scale.data = scale.reshape(layer.weight_scale.shape).to(layer.weight_scale.dtype)
        layer.weight_zero_point.data = zero.reshape(layer.weight_zero_point.shape).to(layer.weight_zero_point.dtype)
    return model, ModelCompressor.from_pretrained_model(model)


def decompressed(model, compressor):
    model = copy.deepcopy(model)
    compressor.decompress_model(model)
    return {key: value.float() for key, value in model.state_dict().items() if key.endswith(".weight")}


def write_compressed_tensors(folder, weights, others, scheme, compress=True):
    model, compressor = calibrated(weights, scheme)
    frozen = {key: value.clone() for key, value in model.state_dict().items()}
    compressor.compress_model(model)
    folder.mkdir(exist_ok=True)
    tensors = {key: value.contiguous() for key, value in model.state_dict().items()} if compress else frozen
    save_file(tensors | others, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    compressor.update_config(str(folder))
    return decompressed(model, compressor)


def read_with_compressed_tensors(tensors, config, shapes):
    """The weights, as that library decodes a checkpoint for Linear layers of these shapes."""
    model = module_of({key: torch.zeros(shape) for key, shape in shapes.items()})
    config = QuantizationConfig.model_validate(config)
    apply_quantization_config(model, config)
    compressor = ModelCompressor(quantization_config=config)
    compressor.compress_model(model)
    own = {
        key: value
        for key, value in tensors.items()
        if key.rpartition(".")[0] + ".weight" in shapes and not key.endswith("bias")
    }
    model.load_state_dict(own, assign=True)
    return decompressed(model, compressor)


def random_blocks(kind, shape, generator):
    """Any bytes are valid blocks, if their scales are finite. The gguf package cannot quantize to most types."""
    kind = gguf.GGMLQuantizationType[kind]
    size = gguf.GGML_QUANT_SIZES[kind][1]
    data = generator.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), dtype=np.uint8)
    blocks = data.reshape(-1, size)
    while True:
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks, kind)
            bad = ~np.isfinite(values).all(axis=1)
        if not bad.any():
            return data, torch.from_numpy(values.reshape(shape))
        blocks[bad] = generator.integers(0, 256, (bad.sum(), size), dtype=np.uint8)


def write_gguf(path, tensors, kinds, architecture="flux", prepare=lambda writer: None):
    """`kinds` gives the type of each quantized tensor. Returns every tensor as the gguf package decodes it."""
    writer, decoded = gguf.GGUFWriter(path, architecture), {}
    prepare(writer)
    for key, tensor in tensors.items():
        values, kind = tensor.float().numpy(), gguf.GGMLQuantizationType[kinds.get(key, "F32")]
        if values.ndim > 1 and values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", values.shape)
            values = values.reshape(-1, 256)
        data = gguf.quantize(values, kind)
        writer.add_tensor(key, data, raw_dtype=kind)
        decoded[key] = torch.from_numpy(gguf.dequantize(data, kind).reshape(tensor.shape).copy())
    finish_gguf(writer)
    return decoded


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def bitsandbytes(weights, kind="nf4"):
    import bitsandbytes.functional as bnb

    tensors, decoded = {}, {}
    for key, weight in weights.items():
        codes, state = bnb.quantize_4bit(weight.float(), compress_statistics=True, quant_type=kind)
        tensors |= {key: codes} | {f"{key}.{name}": part.clone() for name, part in state.as_dict(packed=True).items()}
        decoded[key] = bnb.dequantize_4bit(codes, state)
    return tensors, {}, decoded


def torchao(weights, others):
    import torchao.quantization as ao
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    packed = {key: ao.Int8Tensor.from_hp(weight.float(), ao.PerGroup(64)) for key, weight in weights.items()}
    return *flatten_tensor_state_dict(packed | others), {key: value.dequantize() for key, value in packed.items()}


def executorch(weights):
    from torchao.quantization.utils import group_quantize_tensor_symmetric

    tensors, decoded = {}, {}
    for key, weight in weights.items():
        values, scales, _ = group_quantize_tensor_symmetric(weight.float(), 4, 32)
        tensors |= {key: values.t().contiguous().t(), key.removesuffix("weight") + "scales": scales}
        decoded[key] = values * scales.repeat_interleave(32, 1)
    return tensors, {}, decoded


def kitchen(weights, layout, marker, **options):
    from comfy_kitchen.tensor import QuantizedTensor

    tensors, decoded = {}, {}
    for key, weight in weights.items():
        packed = QuantizedTensor.from_float(weight.float(), layout, **options)
        tensors |= packed.state_dict(key)
        tensors[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(
            list(json.dumps(marker).encode()), dtype=torch.uint8
        )
        decoded[key] = packed.dequantize()
    return tensors, {}, decoded


def fouroversix(weights):
    """That library needs a CUDA build. Its `static_6` is plain NVFP4, so comfy-kitchen can supply the values."""
    import comfy_kitchen as ck

    tensors, decoded = {}, {}
    for key, weight in weights.items():
        largest = weight.float().abs().max()
        codes, scales = ck.quantize_nvfp4(weight.float(), largest / 2688, hi_first=False)
        parts = {"values": codes, "scale_factors": scales.flatten(), "amax": largest}
        parts["metadata"] = torch.tensor([*weight.shape, *weight.shape, 1, 1])
        tensors |= {f"{key.removesuffix('weight')}quantized_weight_{name}": part for name, part in parts.items()}
        decoded[key] = ck.dequantize_nvfp4(codes, largest / 2688, scales, torch.float32, hi_first=False)
    return tensors, {}, decoded


def write_shards(folder, tensors, encoding="utf-8"):
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {key: f"part-{number % 3}.safetensors" for number, key in enumerate(tensors)}
    for name in set(weight_map.values()):
        save_file({key: tensors[key].contiguous() for key in tensors if weight_map[key] == name}, folder / name)
    index = folder / "diffusion_pytorch_model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}), encoding=encoding)
    return index
