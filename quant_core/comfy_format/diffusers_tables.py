"""Tables that map Diffusers' module names to ComfyUI's, for each model family.

An entry renames every key that begins with it, and a key that no entry covers keeps its name. `#` stands for the number
of a block. Several names on the left are layers whose rows ComfyUI concatenates, in that order.
"""

from collections.abc import Collection

Table = dict[str | tuple[str, ...], str]


class Swapped(str):
    """The name of a tensor whose two halves, such as a shift and a scale, ComfyUI stores in the other order."""


class Flattened(str):
    """The name of a table that ComfyUI stores as one flat vector."""


def _inside(diffusers_name: str, comfy_name: str, table: Table) -> Table:
    """Build a module's entries from those of its parts. A part without an entry keeps its name inside the module."""
    entries: Table = {diffusers_name: comfy_name}
    for names, target in table.items():
        parts = (names,) if isinstance(names, str) else names
        entries[tuple(f"{diffusers_name}.{part}" for part in parts)] = type(target)(f"{comfy_name}.{target}")
    return entries


def _embedder(diffusers_name: str, comfy_name: str, first: str = "in_layer", second: str = "out_layer") -> Table:
    return {
        f"{diffusers_name}.linear_1": f"{comfy_name}.{first}",
        f"{diffusers_name}.linear_2": f"{comfy_name}.{second}",
    }


def _qkv(attention: str) -> tuple[str, ...]:
    return (f"{attention}.to_q", f"{attention}.to_k", f"{attention}.to_v")


_TEXT_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
_FINAL_LAYER: Table = {"norm_out.linear": Swapped("final_layer.adaLN_modulation.1"), "proj_out": "final_layer.linear"}

_DOUBLE_BLOCK: Table = {
    _qkv("attn"): "img_attn.qkv",
    _TEXT_QKV: "txt_attn.qkv",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "attn.norm_q": "img_attn.norm.query_norm",
    "attn.norm_k": "img_attn.norm.key_norm",
    "attn.norm_added_q": "txt_attn.norm.query_norm",
    "attn.norm_added_k": "txt_attn.norm.key_norm",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    **dict.fromkeys(("ff.net.0.proj", "ff.linear_in"), "img_mlp.0"),
    **dict.fromkeys(("ff.net.2", "ff.linear_out"), "img_mlp.2"),
    **dict.fromkeys(("ff_context.net.0.proj", "ff_context.linear_in"), "txt_mlp.0"),
    **dict.fromkeys(("ff_context.net.2", "ff_context.linear_out"), "txt_mlp.2"),
}
_SINGLE_BLOCK: Table = {
    (*_qkv("attn"), "proj_mlp"): "linear1",
    "attn.to_qkv_mlp_proj": "linear1",
    **dict.fromkeys(("proj_out", "attn.to_out"), "linear2"),
    "attn.norm_q": "norm.query_norm",
    "attn.norm_k": "norm.key_norm",
    "norm.linear": "modulation.lin",
}
FLUX: Table = {
    **_inside("transformer_blocks.#", "double_blocks.#", _DOUBLE_BLOCK),
    **_inside("single_transformer_blocks.#", "single_blocks.#", _SINGLE_BLOCK),
    **_FINAL_LAYER,
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    **_embedder("time_text_embed.timestep_embedder", "time_in"),
    **_embedder("time_text_embed.guidance_embedder", "guidance_in"),
    **_embedder("time_text_embed.text_embedder", "vector_in"),
    **_embedder("time_guidance_embed.timestep_embedder", "time_in"),
    **_embedder("time_guidance_embed.guidance_embedder", "guidance_in"),
    **_embedder("time_embed.timestep_embedder", "time_in"),
    **_embedder("distilled_guidance_layer.layers.#", "distilled_guidance_layer.layers.#"),
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
}
"""This table also serves Flux.2, Chroma and LongCat-Image, which have the same blocks."""

_TOKEN_REFINER: Table = {
    _qkv("attn"): "self_attn.qkv",
    "attn.to_out.0": "self_attn.proj",
    "ff.net.0.proj": "mlp.0",
    "ff.net.2": "mlp.2",
    "norm_out.linear": "adaLN_modulation.1",
}
HUNYUAN: Table = {
    **FLUX,
    **_inside(
        "context_embedder.token_refiner.refiner_blocks.#", "txt_in.individual_token_refiner.blocks.#", _TOKEN_REFINER
    ),
    "context_embedder.proj_in": "txt_in.input_embedder",
    **_embedder("context_embedder.time_text_embed.timestep_embedder", "txt_in.t_embedder"),
    **_embedder("context_embedder.time_text_embed.text_embedder", "txt_in.c_embedder"),
    **_embedder("time_embed.timestep_embedder_r", "time_r_in"),
    **_embedder("time_guidance_embed.timestep_embedder_r", "time_r_in"),
    **_inside(
        "context_embedder_2", "byt5_in", {"norm": "layernorm", "linear_1": "fc1", "linear_2": "fc2", "linear_3": "fc3"}
    ),
    **_inside("image_embedder", "vision_in.proj", {"norm_in": "0", "linear_1": "1", "linear_2": "3", "norm_out": "4"}),
    "cond_type_embed": "cond_type_embedding",
}

_WAN_ATTENTION: Table = {
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "o",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
}
_WAN_BLOCK: Table = {
    **_inside("attn1", "self_attn", _WAN_ATTENTION),
    **_inside("attn2", "cross_attn", _WAN_ATTENTION),
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
    "scale_shift_table": "modulation",
    "proj_in": "before_proj",
    "proj_out": "after_proj",
}
_WAN_IMAGE: Table = {
    "norm1": "proj.0",
    "ff.net.0.proj": "proj.1",
    "ff.net.2": "proj.3",
    "norm2": "proj.4",
    "pos_embed": "emb_pos",
}
_FACE_BLOCK: Table = {
    "to_q": "linear1_q",
    ("to_k", "to_v"): "linear1_kv",
    "to_out": "linear2",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}
_MOTION_BLOCK = {
    "conv1": "conv1.0",
    "conv1.act_fn": "conv1.1",
    "conv2": "conv2.1",
    "conv2.act_fn": "conv2.2",
    "conv_skip": "skip.1",
}
_MOTION_ENCODER: Table = {
    "conv_in": "enc.net_app.convs.0.0",
    "conv_in.act_fn": "enc.net_app.convs.0.1",
    **{f"res_blocks.{n}.{a}": f"enc.net_app.convs.{n + 1}.{b}" for n in range(7) for a, b in _MOTION_BLOCK.items()},
    "conv_out": "enc.net_app.convs.8",
    "motion_network": "enc.fc",
    "motion_synthesis_weight": "dec.direction.weight",
}
WAN: Table = {
    **_inside("blocks.#", "blocks.#", _WAN_BLOCK),
    **_inside("vace_blocks.#", "vace_blocks.#", _WAN_BLOCK),
    **_embedder("condition_embedder.time_embedder", "time_embedding", "0", "2"),
    **_embedder("condition_embedder.text_embedder", "text_embedding", "0", "2"),
    "condition_embedder.time_proj": "time_projection.1",
    **_inside("condition_embedder.image_embedder", "img_emb", _WAN_IMAGE),
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
    **_inside("face_adapter.#", "face_adapter.fuser_blocks.#", _FACE_BLOCK),
    **_inside("motion_encoder", "motion_encoder", _MOTION_ENCODER),
    **{f"face_encoder.{name}": f"face_encoder.{name}.conv" for name in ("conv1_local", "conv2", "conv3")},
}

_LTX_BLOCK: Table = {
    **{
        f"{attention}.norm_{letter}": f"{attention}.{letter}_norm"
        for attention in ("attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn")
        for letter in "qk"
    },
    "video_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_video",
    "audio_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_audio",
}
_CONNECTOR = _inside("transformer_blocks.#", "transformer_1d_blocks.#", _LTX_BLOCK)
LTX: Table = {
    **_inside("transformer_blocks.#", "transformer_blocks.#", _LTX_BLOCK),
    "proj_in": "patchify_proj",
    "audio_proj_in": "audio_patchify_proj",
    "time_embed": "adaln_single",
    "audio_time_embed": "audio_adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    "audio_prompt_adaln": "audio_prompt_adaln_single",
    "av_cross_attn_video_scale_shift": "av_ca_video_scale_shift_adaln_single",
    "av_cross_attn_audio_scale_shift": "av_ca_audio_scale_shift_adaln_single",
    "av_cross_attn_video_a2v_gate": "av_ca_a2v_gate_adaln_single",
    "av_cross_attn_audio_v2a_gate": "av_ca_v2a_gate_adaln_single",
    **_inside("connectors.video_connector", "video_embeddings_connector", _CONNECTOR),
    **_inside("connectors.audio_connector", "audio_embeddings_connector", _CONNECTOR),
}


def _lumina_blocks(block: Table) -> Table:
    stacks = (_inside(f"{name}.#", f"{name}.#", block) for name in ("layers", "noise_refiner", "context_refiner"))
    return {names: target for stack in stacks for names, target in stack.items()}


def _lumina_attention(name: str) -> Table:
    parts: Table = {"to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}
    return _inside(name, "attention", {("to_q", "to_k", "to_v"): "qkv", **parts})


Z_IMAGE: Table = {
    **_lumina_blocks(_lumina_attention("attention")),
    "all_x_embedder.2-1": "x_embedder",
    "all_final_layer.2-1": "final_layer",
}
LUMINA_2: Table = {
    **_lumina_blocks(
        {
            **_lumina_attention("attn"),
            **{f"feed_forward.linear_{n}": f"feed_forward.w{n}" for n in (1, 2, 3)},
            **dict.fromkeys(("norm1", "norm1.norm"), "attention_norm1"),
            "norm1.linear": "adaLN_modulation.1",
            "norm2": "attention_norm2",
        }
    ),
    **_embedder("time_caption_embed.timestep_embedder", "t_embedder.mlp", "0", "2"),
    "time_caption_embed.caption_embedder": "cap_embedder",
    **_embedder("norm_out", "final_layer", "adaLN_modulation.1", "linear"),
}
IDEOGRAM_4 = _inside("layers.#.attention", "layers.#.attention", {("to_q", "to_k", "to_v"): "qkv", "to_out.0": "o"})

_KREA_BLOCK: Table = {
    **{f"attn.to_{letter}": f"attn.w{letter}" for letter in "qkv"},
    "attn.to_out.0": "attn.wo",
    "attn.to_gate": "attn.gate",
    "attn.norm_q.weight": "attn.qknorm.qnorm.scale",
    "attn.norm_k.weight": "attn.qknorm.knorm.scale",
    "norm1.weight": "prenorm.scale",
    "norm2.weight": "postnorm.scale",
    "ff": "mlp",
    "scale_shift_table": Flattened("mod.lin"),
}
KREA_2: Table = {
    **_inside("transformer_blocks.#", "blocks.#", _KREA_BLOCK),
    **_inside("text_fusion.layerwise_blocks.#", "txtfusion.layerwise_blocks.#", _KREA_BLOCK),
    **_inside("text_fusion.refiner_blocks.#", "txtfusion.refiner_blocks.#", _KREA_BLOCK),
    "text_fusion": "txtfusion",
    "img_in": "first",
    **_embedder("time_embed", "tmlp", "0", "2"),
    "time_mod_proj": "tproj.1",
    "txt_in.norm.weight": "txtmlp.0.scale",
    **_embedder("txt_in", "txtmlp", "1", "3"),
    **_inside("final_layer", "last", {"norm.weight": "norm.scale", "scale_shift_table": "modulation.lin"}),
}

_MINIMAX_BLOCK: Table = {
    _qkv("attn"): "attn.qkv_proj",
    "attn.to_out.0": "attn.out_proj",
    "attn.norm_q": "attn.q_norm",
    "attn.norm_k": "attn.k_norm",
    "ff.net.0.proj": Swapped("mlp.fc1"),
    "ff.net.2": "mlp.fc2",
}
MINIMAX_H3: Table = {
    **_inside("transformer_blocks.#", "blocks.#", _MINIMAX_BLOCK),
    **_inside("token_refiner.refiner_blocks.#", "token_refiner.blocks.#", _MINIMAX_BLOCK),
    "proj_in": "video_patch_proj",
    "audio_proj_in": "audio_patch_proj",
    "context_embedder": "condition_proj",
    **_embedder("time_embedder", "time_embedder", "proj_in", "proj_out"),
    **_inside("norm_out", "final_layer", {"linear": "adaln_proj.linear"}),
    "proj_out": "final_layer.video_out",
    "audio_proj_out": "final_layer.audio_out",
}

_COSMOS_ATTENTION: Table = {
    **{f"to_{letter}": f"{letter}_proj" for letter in "qkv"},
    "to_out.0": "output_proj",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}
_COSMOS_BLOCK: Table = {
    **_inside("attn1", "self_attn", _COSMOS_ATTENTION),
    **_inside("attn2", "cross_attn", _COSMOS_ATTENTION),
    **_embedder("norm1", "adaln_modulation_self_attn", "1", "2"),
    **_embedder("norm2", "adaln_modulation_cross_attn", "1", "2"),
    **_embedder("norm3", "adaln_modulation_mlp", "1", "2"),
    "ff.net.0.proj": "mlp.layer1",
    "ff.net.2": "mlp.layer2",
}
COSMOS: Table = {
    **_inside("transformer_blocks.#", "blocks.#", _COSMOS_BLOCK),
    "patch_embed.proj": "x_embedder.proj.1",
    "time_embed.t_embedder": "t_embedder.1",
    "time_embed.norm": "t_embedding_norm",
    **_embedder("norm_out", "final_layer.adaln_modulation", "1", "2"),
    "proj_out": "final_layer.linear",
    "text_conditioner": "llm_adapter",
}
"""This table serves Cosmos Predict2, and Anima, which adds a text conditioner to it."""

_SD3_BLOCK: Table = {
    **{_qkv(name): f"x_block.{name}.qkv" for name in ("attn", "attn2")},
    **{f"{name}.to_out.0": f"x_block.{name}.proj" for name in ("attn", "attn2")},
    **{f"{name}.norm_{letter}": f"x_block.{name}.ln_{letter}" for name in ("attn", "attn2") for letter in "qk"},
    "norm1.linear": "x_block.adaLN_modulation.1",
    "ff.net.0.proj": "x_block.mlp.fc1",
    "ff.net.2": "x_block.mlp.fc2",
    _TEXT_QKV: "context_block.attn.qkv",
    "attn.to_add_out": "context_block.attn.proj",
    **{f"attn.norm_added_{letter}": f"context_block.attn.ln_{letter}" for letter in "qk"},
    "norm1_context.linear": "context_block.adaLN_modulation.1",
    "ff_context.net.0.proj": "context_block.mlp.fc1",
    "ff_context.net.2": "context_block.mlp.fc2",
}
SD3: Table = {
    **_inside("transformer_blocks.#", "joint_blocks.#", _SD3_BLOCK),
    **_FINAL_LAYER,
    "pos_embed.proj": "x_embedder.proj",
    "pos_embed.pos_embed": "pos_embed",
    **_embedder("time_text_embed.timestep_embedder", "t_embedder.mlp", "0", "2"),
    **_embedder("time_text_embed.text_embedder", "y_embedder.mlp", "0", "2"),
}

_PIXART_BLOCK: Table = {
    _qkv("attn1"): "attn.qkv",
    "attn1.to_out.0": "attn.proj",
    "attn2.to_q": "cross_attn.q_linear",
    ("attn2.to_k", "attn2.to_v"): "cross_attn.kv_linear",
    "attn2.to_out.0": "cross_attn.proj",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
}
PIXART: Table = {
    **_inside("transformer_blocks.#", "blocks.#", _PIXART_BLOCK),
    "pos_embed.proj": "x_embedder.proj",
    **_embedder("adaln_single.emb.timestep_embedder", "t_embedder.mlp", "0", "2"),
    **_embedder("adaln_single.emb.resolution_embedder", "csize_embedder.mlp", "0", "2"),
    **_embedder("adaln_single.emb.aspect_ratio_embedder", "ar_embedder.mlp", "0", "2"),
    "adaln_single.linear": "t_block.1",
    **_inside("caption_projection", "y_embedder", {"linear_1": "y_proj.fc1", "linear_2": "y_proj.fc2"}),
    "proj_out": "final_layer.linear",
    "scale_shift_table": "final_layer.scale_shift_table",
}

_AURA_MLP: Table = {"linear_1": "c_fc1", "linear_2": "c_fc2", "out_projection": "c_proj"}
_AURA_DOUBLE: Table = {
    **{f"attn.to_{letter}": f"attn.w2{letter}" for letter in "qkv"},
    **{f"attn.add_{letter}_proj": f"attn.w1{letter}" for letter in "qkv"},
    "attn.to_out.0": "attn.w2o",
    "attn.to_add_out": "attn.w1o",
    **_inside("ff", "mlpX", _AURA_MLP),
    **_inside("ff_context", "mlpC", _AURA_MLP),
    "norm1.linear": "modX.1",
    "norm1_context.linear": "modC.1",
}
_AURA_SINGLE: Table = {
    **{f"attn.to_{letter}": f"attn.w1{letter}" for letter in "qkv"},
    "attn.to_out.0": "attn.w1o",
    **_inside("ff", "mlp", _AURA_MLP),
    "norm1.linear": "modCX.1",
}
AURA_FLOW: Table = {
    **_inside("joint_transformer_blocks.#", "double_layers.#", _AURA_DOUBLE),
    **_inside("single_transformer_blocks.#", "single_layers.#", _AURA_SINGLE),
    "pos_embed.proj": "init_x_linear",
    "pos_embed.pos_embed": "positional_encoding",
    **_embedder("time_step_proj", "t_embedder.mlp", "0", "2"),
    "context_embedder": "cond_seq_linear",
    "norm_out.linear": Swapped("modF.1"),
    "proj_out": "final_linear",
}

_RESNET: Table = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
UNET: Table = {
    "conv_in": "input_blocks.0.0",
    **_embedder("time_embedding", "time_embed", "0", "2"),
    **_embedder("add_embedding", "label_emb.0", "0", "2"),
    **_embedder("class_embedding", "label_emb.0", "0", "2"),
    **_inside("mid_block.resnets.0", "middle_block.0", _RESNET),
    "mid_block.attentions.0": "middle_block.1",
    **_inside("mid_block.resnets.1", "middle_block.2", _RESNET),
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}


def _count(keys: Collection[str], modules: str) -> int:
    """Count the members of the module list that is named `modules`."""
    return len({key.removeprefix(f"{modules}.").partition(".")[0] for key in keys if key.startswith(f"{modules}.")})


def sd3_last_block(keys: Collection[str]) -> Table:
    """Give the entry for SD3's last block, where the text stream ends in a norm like that of the final layer."""
    last = _count(keys, "transformer_blocks") - 1
    target = Swapped(f"joint_blocks.{last}.context_block.adaLN_modulation.1")
    return {f"transformer_blocks.{last}.norm1_context.linear": target}


def unet_levels(keys: Collection[str]) -> Table:
    """Diffusers numbers a U-Net's blocks within each level, and ComfyUI numbers them through all levels."""
    table: Table = {}
    for diffusers_name, comfy_name, number in (("down_blocks", "input_blocks", 1), ("up_blocks", "output_blocks", 0)):
        for level in (f"{diffusers_name}.{index}" for index in range(_count(keys, diffusers_name))):
            for index in range(_count(keys, f"{level}.resnets")):
                table |= _inside(f"{level}.resnets.{index}", f"{comfy_name}.{number}.0", _RESNET)
                table[f"{level}.attentions.{index}"] = f"{comfy_name}.{number}.1"
                number += 1
            if diffusers_name == "down_blocks":  # A downsampler is a block of its own.
                table[f"{level}.downsamplers.0.conv"] = f"{comfy_name}.{number}.0.op"
                number += 1
            else:  # An upsampler is the last part of its level's last block.
                place = 2 if _count(keys, f"{level}.attentions") else 1
                table[f"{level}.upsamplers.0"] = f"{comfy_name}.{number - 1}.{place}"
    return table
