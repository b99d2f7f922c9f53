"""Small models of real architectures, built from ComfyUI's own classes."""

import json
from dataclasses import dataclass, field

import host

# isort: split
import comfy.model_detection
import comfy.model_patcher
import comfy.nested_tensor
import comfy.sd
import comfy.utils
import torch
from safetensors.torch import save_file


@dataclass
class Family:
    preset: str
    shapes: dict
    """Just the tensors from which ComfyUI detects the configuration."""
    latent: tuple = (1, 16, 8, 8)
    context: int = 256
    pooled: int = 768
    metadata: dict = field(default_factory=dict)
    config: dict | None = None
    targets: str = ""
    """Models that ComfyUI detects only at full width are quantized in part, to save time."""
    audio: tuple | None = None
    """The shape of a second latent."""


def flux_shapes(width=256, depth=1, patch=64):
    blocks = {f"double_blocks.{i}.img_attn.norm.key_norm.weight": (128,) for i in range(depth)}
    blocks |= {f"single_blocks.{i}.linear1.weight": (1, 1) for i in range(depth)}
    return blocks | {"img_in.weight": (width, patch), "txt_in.weight": (width, 256)}


def flux(width=256, depth=1):
    vectors = {"vector_in.in_layer.weight": (width, 768), "guidance_in.in_layer.weight": (width, 256)}
    return Family("Flux.1", flux_shapes(width, depth) | vectors)


SDXL = {
    "use_checkpoint": False,
    "image_size": 32,
    "out_channels": 4,
    "use_spatial_transformer": True,
    "legacy": False,
    "num_classes": "sequential",
    "adm_in_channels": 2816,
    "in_channels": 4,
    "model_channels": 320,
    "num_res_blocks": [2, 2, 2],
    "transformer_depth": [0, 0, 1, 1, 2, 2],
    "transformer_depth_output": [0, 0, 0, 1, 1, 1, 2, 2, 2],
    "transformer_depth_middle": -2,
    "channel_mult": [1, 2, 4],
    "use_linear_in_transformer": True,
    "context_dim": 2048,
    "use_temporal_attention": False,
    "use_temporal_resblock": False,
}
LTX_CONFIG = {"transformer": {"num_attention_heads": 8, "attention_head_dim": 32, "caption_channels": 256}}

FAMILIES = {
    "flux": flux(),
    "flux2": Family(
        "Flux.2", flux_shapes(patch=128) | {"double_stream_modulation_img.lin.weight": (1, 1)}, latent=(1, 128, 4, 4)
    ),
    "wan": Family(
        "Wan 2.x",
        {
            "head.modulation": (1, 2, 256),
            "head.head.weight": (64, 256),
            "blocks.0.ffn.0.weight": (512, 256),
            "patch_embedding.weight": (256, 16, 1, 2, 2),
        },
        latent=(1, 16, 2, 8, 8),
        context=4096,
    ),
    "sd3": Family(
        "SD3.5",
        {
            "joint_blocks.0.context_block.attn.qkv.weight": (768, 256),
            "joint_blocks.0.context_block.attn.ln_q.weight": (64,),
            "x_embedder.proj.weight": (256, 16, 2, 2),
            "final_layer.linear.weight": (64, 256),
            "y_embedder.mlp.0.weight": (256, 768),
            "context_embedder.weight": (256, 256),
            "pos_embed": (1, 256, 256),
        },
    ),
    "ltx": Family(
        "LTX",
        {
            "adaln_single.emb.timestep_embedder.linear_1.bias": (256,),
            "transformer_blocks.0.attn2.to_k.weight": (256, 256),
        },
        latent=(1, 128, 2, 4, 4),
        metadata={"config": json.dumps(LTX_CONFIG)},
    ),
    "qwen_image": Family(
        "Qwen-Image",
        {"txt_norm.weight": (3584,), "img_in.weight": (3072, 64), "transformer_blocks.0.attn.to_q.weight": (1, 1)},
        latent=(1, 16, 1, 8, 8),
        context=3584,
        targets="attn, img_in",
    ),
    "z_image": Family(
        "Z-Image and Lumina 2",
        {
            "cap_embedder.1.weight": (3840, 256),
            "noise_refiner.0.attention.k_norm.weight": (128,),
            "layers.0.ffn_norm1.weight": (3840,),
            "cap_pad_token": (1, 3840),
        },
        latent=(1, 16, 4, 4),
        targets="layers.0.attention, cap_embedder",
    ),
    "krea2": Family(
        "Krea 2",
        {
            "txtfusion.projector.weight": (1, 12),
            "txtfusion.layerwise_blocks.0.prenorm.scale": (320,),
            "first.weight": (256, 64),
            "blocks.0.attn.wq.weight": (256, 256),
            "blocks.0.attn.wk.weight": (256, 256),
        },
        latent=(1, 16, 1, 8, 8),
        context=12 * 320,
    ),
    "minimax_h3": Family(
        "MiniMax H3",
        {
            "video_patch_proj.weight": (256, 96),
            "audio_patch_proj.weight": (256, 32),
            "final_layer.video_out.weight": (96, 256),
            "final_layer.audio_out.weight": (32, 256),
            "blocks.0.attn.q_norm.weight": (128,),
            "blocks.0.attn.qkv_proj.weight": (768, 256),
            "blocks.0.mlp.fc1.weight": (1024, 256),
            "token_refiner.blocks.0.x": (1,),
            "condition_proj.weight": (256, 512),
            "time_embedder.proj_in.weight": (256, 256),
            "time_embedder.proj_out.weight": (256, 256),
            "rope.inv_freq": (16,),
        },
        latent=(1, 24, 2, 4, 4),
        context=512,
        audio=(1, 32, 2, 8),
    ),
    "sdxl": Family(
        "SDXL", {}, latent=(1, 4, 8, 8), context=2048, pooled=1280, config=SDXL, targets="input_blocks.4, time_embed"
    ),
}


def model_on_meta(family):
    if family.config:
        config = comfy.model_detection.model_config_from_unet_config(dict(family.config))
    else:
        skeleton = {key: torch.empty(shape, device="meta") for key, shape in family.shapes.items()}
        config = comfy.model_detection.model_config_from_unet(skeleton, "", metadata=family.metadata)
    config.set_inference_dtype(torch.bfloat16, None)
    return config.get_model({}, device="meta")


def narrow_qwen_image(**config):
    """ComfyUI detects Qwen-Image only at its full width, so this one is built from a configuration."""
    config = {
        "image_model": "qwen_image",
        "num_layers": 1,
        "num_attention_heads": 2,
        "joint_attention_dim": 256,
    } | config
    model = model_on_meta(Family("Qwen-Image", {}, config=config))
    model.diffusion_model.load_state_dict(random_weights(model.diffusion_model, torch.float32), assign=True)
    model.diffusion_model.dtype, cpu = torch.float32, torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu)


def random_weights(module, dtype=torch.bfloat16):
    """Sized so that activations stay near 1. Large tensors repeat a pool of numbers, which is far faster."""
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(1_000_003, generator=generator)
    tensors = {}
    for key, like in module.state_dict().items():
        start = int(torch.randint(len(pool), (), generator=generator))
        values = pool.roll(start) if like.numel() > len(pool) - start else pool[start : start + like.numel()]
        if like.ndim > 1:
            values = values / like[0].numel() ** 0.5
        else:
            values = values * 0.05 + (0 if key.endswith("bias") else 1)
        values = values.to(dtype).repeat(-(-like.numel() // max(1, len(values))))
        tensors[key] = values[: like.numel()].reshape(like.shape).clone()
    return tensors


def write(family, path, dtype=torch.bfloat16, **metadata):
    save_file(
        random_weights(model_on_meta(family).diffusion_model, dtype), path, {**family.metadata, **metadata} or None
    )
    return path.name


def sample(model, family):
    """One step, on the inputs that the family takes. Two latents come back as one vector."""
    extra = {"attention_mask": torch.ones(1, 8, dtype=torch.long)} if family.preset == "LTX" else {}
    positive, latent = host.conditioning(family.context, family.pooled, **extra), torch.zeros(family.latent)
    if family.audio:
        latent = comfy.nested_tensor.NestedTensor((latent, torch.zeros(family.audio)))
    result = host.sample(model, latent=latent, positive=positive, steps=1)
    return torch.cat([part.flatten() for part in result.unbind()]) if family.audio else result


def to_diffusers(tensors):
    """By ComfyUI's own table, read backwards."""
    table = comfy.utils.flux_to_diffusers({"depth": 1, "depth_single_blocks": 1, "hidden_size": 256})
    converted = {}
    for name, target in table.items():
        key, offset, *change = (target, None) if isinstance(target, str) else target
        if key in tensors and not name.startswith(
            (
                "transformer_blocks.0.ff.linear",
                "transformer_blocks.0.ff_context.linear",
                "single_transformer_blocks.0.attn.to_qkv",
                "single_transformer_blocks.0.attn.to_out",
            )
        ):
            value = tensors[key].narrow(*offset) if offset else tensors[key]
            converted[name] = (change[0](value) if change else value).clone()
    return converted


def small_vae():
    config = {"double_z": True, "z_channels": 16, "resolution": 64, "in_channels": 3, "out_ch": 3, "ch": 32}
    config |= {"ch_mult": [1, 1, 1, 1], "num_res_blocks": 1, "attn_resolutions": [], "dropout": 0.0}
    vae = comfy.sd.VAE({}, config={"params": {"embed_dim": 16, "ddconfig": config}})
    vae.first_stage_model.load_state_dict(random_weights(vae.first_stage_model, torch.float32))
    return vae
