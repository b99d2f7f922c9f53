"""Write an encoder as llama.cpp's converter does: a text file and an mmproj. The names come from the gguf package."""

import json
import re

import encoders
import gguf
import producers
import sentencepiece
import torch

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_SUFFIXES = (".weight", ".bias", ".input_max", ".input_min", ".output_max", ".output_min")
_VISION = ("visual.", "vision_model.", "multi_modal_projector.")
KEY_HEADS, VALUE_HEADS, KEY_WIDTH = 2, 4, 16


def rounded(tensors):
    """The weights that survive Q8_0 unchanged, so that a file and its float twin hold the same."""
    kind = gguf.GGMLQuantizationType.Q8_0
    return {
        key: torch.from_numpy(gguf.dequantize(gguf.quantize(value.float().numpy(), kind), kind))
        if _is_quantized(key, value)
        else value.float()
        for key, value in tensors.items()
    }


def _is_quantized(key, value):
    return value.ndim == 2 and value.shape[1] % 32 == 0 and not re.search("patch|pos", key)


def _write(path, tensors, architecture, prepare):
    kinds = {key: "Q8_0" for key, value in tensors.items() if _is_quantized(key, value)}
    producers.write_gguf(
        path, {key: value.contiguous() for key, value in tensors.items()}, kinds, architecture, prepare
    )
    return path.name


def tiled(values, dim=0):
    """Value head `h` goes from beside its key head's others to place `h % share * KEY_HEADS + h // share`."""
    heads, share = values.chunk(VALUE_HEADS, dim), VALUE_HEADS // KEY_HEADS
    return torch.cat([heads[key * share + place] for place in range(share) for key in range(KEY_HEADS)], dim)


def _qwen35(key, value):
    if key.endswith("norm.weight"):
        return key, value + ("linear_attn" not in key)
    if "in_proj_qkv" in key or "conv1d" in key:
        keys, values = value.squeeze().tensor_split([2 * KEY_HEADS * KEY_WIDTH])
        return key, torch.cat((keys, tiled(values)))
    if "linear_attn" in key:
        value = tiled(value, int("out_proj" in key))
    return key.replace("dt_bias", "dt_proj.bias"), -value.exp() if key.endswith("A_log") else value


def _describe(architecture, writer):
    if architecture == "qwen35":
        writer.add_ssm_group_count(KEY_HEADS)
        writer.add_ssm_time_step_rank(VALUE_HEADS)
        writer.add_ssm_state_size(KEY_WIDTH)
    elif architecture == "gemma3":
        pieces = sentencepiece.SentencePieceProcessor(
            model_proto=encoders.spiece_model()["spiece_model"].numpy().tobytes()
        )
        ids = range(pieces.vocab_size())
        writer.add_token_list([pieces.id_to_piece(i) for i in ids])
        writer.add_token_scores([pieces.get_score(i) for i in ids])
        writer.add_token_types([2 if pieces.is_unknown(i) else 3 if pieces.is_control(i) else 1 for i in ids])
    elif architecture == "gemma4":
        tokenizer = json.loads(encoders.byte_pair_tokenizer().to_str())
        tokens, special = list(tokenizer["model"]["vocab"]), [added["content"] for added in tokenizer["added_tokens"]]
        writer.add_token_list(tokens)
        writer.add_token_types([3 if token in special else 1 for token in tokens])
        writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])


def write_text(path, tensors, architecture):
    table, named = gguf.get_tensor_name_map(ARCHITECTURES[architecture], 64), {}
    for key, value in tensors.items():
        if key.startswith("model."):
            if architecture == "qwen35":
                key, value = _qwen35(key, value)
            elif architecture == "gemma3" and key.endswith("norm.weight"):
                value = value + 1
            key = key.replace("model.lm_head", "lm_head").replace("layer_scalar", "layer_scalar.weight")
            named[table.get_name(key, _SUFFIXES)] = value
    return _write(path, named, architecture, lambda writer: _describe(architecture, writer))


def _qwen_vision(key, value, kind):
    if key == "visual.patch_embed.proj.weight":
        return {"v.patch_embd.weight": value[:, :, 0], "v.patch_embd.weight.1": value[:, :, 1]}
    if kind == "qwen2.5vl_merger" and ".qkv." in key:
        return {key.replace("qkv", letter): part for letter, part in zip("qkv", value.chunk(3), strict=True)}
    if stacked := re.fullmatch(r"visual\.deepstack_merger_list\.(\d)\.(?:linear_)?(.*)", key):
        return {f"v.deepstack.{8 * int(stacked[1]) + 8}.{stacked[2]}": value}
    for old, new in (("norm", "ln_q"), ("linear_fc1", "mlp.0"), ("linear_fc2", "mlp.2")):
        key = key.replace(f"merger.{old}", f"merger.{new}")
    return {key: value}


def _gemma3_vision(key, value, kind):
    key = key.replace("vision_model.", "vision_tower.vision_model.").replace("_weight", ".weight")
    return {key: value + ("soft_emb_norm" in key)}


def _by_colour(value):
    side = round((value.shape[-1] // 3) ** 0.5)
    return value.unflatten(-1, (side, side, 3)).movedim(-1, -3)


def _gemma4_vision(key, value, kind):
    if "patch_embedder.input_proj" in key:
        value = _by_colour(value)
    elif key.endswith(("patch_dense.weight", "patch_ln1.weight", "patch_ln1.bias")):
        value = _by_colour(value).flatten(-3)
    elif key.endswith("pos_embedding"):
        return {"v.position_embd.weight": value.transpose(0, 1)}
    for old, new in {
        "vision_model.patch_dense": "v.patch_embd",
        "vision_model.patch_ln": "v.patch_norm.",
        "vision_model.pos_norm": "v.patch_norm.3",
        "vision_model.patch_embedder": "model.vision_tower.patch_embedder",
        "position_embedding_table": "position_embedding_table.weight",
        "vision_model.encoder": "vision_model.model",
        "multi_modal_projector": "model.embed_vision",
        ".linear.weight": ".weight",
    }.items():
        key = key.replace(old, new)
    return {key: torch.atleast_1d(value)}


def write_mmproj(path, tensors, kind, swapped=False):
    """`swapped` gives the names of the two feed-forward layers as early converters did."""
    convert = _qwen_vision if "qwen" in kind else _gemma3_vision if kind == "gemma3" else _gemma4_vision
    table, named = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8), {}
    for key, value in tensors.items():
        for name, part in convert(key, value, kind).items() if key.startswith(_VISION) else ():
            name = name if name.startswith("v.") else table.get_name(name, _SUFFIXES)
            named[
                re.sub("ffn_(up|down)", lambda m: "ffn_up" if m[1] == "down" else "ffn_down", name) if swapped else name
            ] = part
    field = "clip.vision.projector_type" if "gemma4" in kind else "clip.projector_type"
    return _write(path, named, "clip", lambda writer: writer.add_string(field, kind))
