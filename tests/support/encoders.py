"""Small text encoders of each architecture. ComfyUI fixes their sizes, so its configurations are narrowed."""

import functools
import io
from collections.abc import Callable
from dataclasses import dataclass, field

import families
import host

# isort: split
import comfy.clip_model
import comfy.ops
import comfy.sd
import comfy.sd1_clip
import sentencepiece
import tokenizers
import torch
from comfy.text_encoders import gemma4, gpt_oss, jina_clip_2, llama, qwen3vl, qwen35, qwen_vl, sa3, t5
from safetensors.torch import save_file

VOCABULARY, WIDTH = 512, 128
TEXT = ["A red fox sleeps in the snow under a birch,", "while the lighthouse turns in the distance."]
_SMALL = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 4}
_SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1}
_VISION = {"hidden_size": 64, "intermediate_size": 96, "depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def _as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


@functools.cache
def spiece_model():
    model = io.BytesIO()
    options = {"vocab_size": 32, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXT), model_writer=model, **options)
    return {"spiece_model": _as_tensor(model.getvalue())}


@functools.cache
def byte_pair_tokenizer():
    """Of Gemma 4's kind."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    special = ["<pad>", "<eos>", "<bos>", "<|turn>"]
    tokenizer.train_from_iterator(TEXT, tokenizers.trainers.BpeTrainer(vocab_size=60, special_tokens=special))
    return tokenizer


def tokenizer_json():
    return {"tokenizer_json": _as_tensor(byte_pair_tokenizer().to_str().encode())}


def _set_after(patch, cls, **values):
    """Each new configuration of the class gets these values."""
    original = cls.__init__

    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)
        vars(self).update(values)

    patch.setattr(cls, "__init__", init)


def _built(cls, config=None):
    return cls(config or {}, torch.bfloat16, "meta", comfy.ops.manual_cast)


def _from_json(cls, **config):
    def build(patch):
        original = cls.__init__
        patch.setattr(cls, "__init__", lambda self, given, *rest: original(self, given | config, *rest))
        return _built(cls)

    return build


def _clip(layers):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": layers}
    fixed = {"hidden_act": "gelu", "max_position_embeddings": 77, "eos_token_id": 49407}
    return _from_json(comfy.clip_model.CLIPTextModel, **sizes, **fixed)


def _t5(layers, inner, width=WIDTH, gated=True, heads=2):
    sizes = {"num_layers": layers, "d_model": width, "d_ff": inner, "d_kv": 64, "num_heads": heads}
    kind = {"dense_act_fn": "relu", "is_gated_act": gated, "model_type": "t5", "vocab_size": VOCABULARY}
    return _from_json(t5.T5, **sizes, **kind)


def _configured(cls, config, **values):
    def build(patch):
        _set_after(patch, config, **_SMALL | values)
        return _built(cls)

    return build


def _qwen25_vl(patch):
    tower = qwen_vl.Qwen2VLVisionTransformer.__init__
    sizes = {"hidden_size": 64, "num_heads": 2, "num_layers": 2, "intermediate_size": 96}
    patch.setattr(qwen_vl.Qwen2VLVisionTransformer, "__init__", lambda self, **given: tower(self, **given | sizes))
    return _configured(llama.Qwen25_7BVLI, llama.Qwen25_7BVLI_Config, num_attention_heads=4, num_key_value_heads=4)(
        patch
    )


def _qwen3_vl(name, config, **values):
    def build(patch):
        patch.setitem(qwen3vl.QWEN3VL_VISION, name, _VISION | {"num_heads": 2})
        return _configured(type("Small", (qwen3vl.Qwen3VL,), {"model_type": name}), config, **values)(patch)

    return build


def _qwen35(patch):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
    vision = {"hidden_size": 64, "intermediate_size": 96, "depth": 2, "num_heads": 2}
    sizes = _SMALL | heads | {"linear_value_head_dim": 32, "num_hidden_layers": 4, "vision": vision}
    patch.setitem(qwen35.QWEN35_MODELS, "qwen35_2b", sizes)
    return _built(qwen35.Qwen35)


def _gemma3(cls, config, **values):
    vision = llama.GEMMA3_VISION_CONFIG | _SIGLIP | {"image_size": 224}
    return _configured(cls, config, vision_config=vision, head_dim=32, **values)


_GEMMA_4 = {"head_dim": 32, "global_head_dim": 32, "hidden_size": 64, "intermediate_size": 64, "suppress_tokens": []}
_gemma4 = _configured(
    gemma4.Gemma4_E2B,
    gemma4.Gemma4_E2B_Config,
    **_GEMMA_4,
    num_hidden_layers=35,
    hidden_size_per_layer_input=32,
    vision_config=gemma4.GEMMA4_VISION_CONFIG | _SIGLIP | {"head_dim": 16, "position_embedding_size": 128},
    audio_config=gemma4.GEMMA4_AUDIO_CONFIG | _SIGLIP | {"num_hidden_layers": 1, "output_proj_dims": 32},
)
_gemma4_unified = _configured(
    gemma4.Gemma4_12B,
    gemma4.Gemma4_12B_Config,
    **_GEMMA_4,
    num_hidden_layers=48,
    vision_config=gemma4.GEMMA4_UNIFIED_VISION_CONFIG | {"mm_embed_dim": 64, "output_proj_dims": 64},
)


def _gpt_oss(patch):
    sizes = _SMALL | {
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    }
    _set_after(patch, gpt_oss.GptOss20BConfig, **sizes)
    return gpt_oss.GptOssModel(gpt_oss.GptOss20BConfig(), "meta", torch.bfloat16, _with_plain_banks())


def _with_plain_banks():
    """ComfyUI's banks have no weight until they are loaded."""

    def bank(num_experts, in_features, out_features, bias, device, dtype):
        shapes = {"weight": (num_experts, out_features, in_features), "bias": (num_experts, out_features)}
        return torch.nn.ParameterDict({name: torch.empty(shape, device=device) for name, shape in shapes.items()})

    return type("Operations", (comfy.ops.manual_cast,), {"MoEExperts": staticmethod(bank)})


def published(key):
    """The names under which Qwen3-VL and Qwen3.5 are published."""
    if key.startswith("model.lm_head."):
        return key.removeprefix("model.")
    return f"model.{key}" if key.startswith("visual.") else key.replace("model.", "model.language_model.", 1)


@dataclass
class Encoder:
    kind: str
    """ComfyUI's name for it."""
    build: Callable
    type: str = "stable_diffusion"
    tokenizer: Callable = dict
    rename: Callable = field(default=str)

    def tensors(self, patch):
        """Seeded weights under the model's own names. `patch` is pytest's monkeypatch."""
        tensors = families.random_weights(self.build(patch))
        for key, value in tensors.items():
            if key.endswith(("_max", "_min")):  # Gemma 4 clips to these.
                value.fill_(3 if key.endswith("_max") else -3)
            elif key.endswith("SelfAttention.q.weight"):  # T5 does not scale its attention.
                value /= 8
        return tensors

    def write(self, tensors, path):
        save_file({self.rename(key): value for key, value in tensors.items()} | self.tokenizer(), path)
        return path.name


_QWEN3_06B = _configured(llama.Qwen3_06B, llama.Qwen3_06BConfig, hidden_size=1024)
_QWEN25_3B = _configured(llama.Qwen25_3B, llama.Qwen25_3BConfig, num_attention_heads=2, num_key_value_heads=2)
_T5_GEMMA = _configured(sa3.T5GemmaModel, sa3.T5GemmaEncoderConfig)
_QWEN3_VL_32B = _qwen3_vl("qwen3vl_32b", llama.Qwen3VL_32BConfig, num_hidden_layers=50)
_QWEN3_VL_4B = _qwen3_vl("qwen3vl_4b", llama.Qwen3VL_4BConfig, hidden_size=2560, num_hidden_layers=36)
_GEMMA3_12B = _gemma3(llama.Gemma3_12B, llama.Gemma3_12B_Config, num_hidden_layers=48)
_GEMMA3_4B = _gemma3(llama.Gemma3_4B_Vision, llama.Gemma3_4B_Vision_Config)
ENCODERS = {
    "clip_l": Encoder("CLIP_L", _clip(3)),
    "clip_h": Encoder("CLIP_H", _clip(23)),
    "clip_g": Encoder("CLIP_G", _clip(31)),
    "t5_base": Encoder("T5_BASE", _t5(2, 128, gated=False), "stable_audio"),
    "t5_xl": Encoder("T5_XL", _t5(24, 5120, width=16)),
    "t5_xxl": Encoder("T5_XXL", _t5(24, 10240, width=16), "mochi"),
    "t5_xxl_old": Encoder("T5_XXL_OLD", _t5(24, 128, gated=False), "cosmos"),
    "t5_gemma": Encoder("T5_GEMMA", _T5_GEMMA, tokenizer=spiece_model),
    "jina": Encoder(
        "JINA_CLIP_2", _configured(jina_clip_2.XLMRobertaModel, jina_clip_2.XLMRobertaConfig), tokenizer=spiece_model
    ),
    "llama3": Encoder("LLAMA3_8", _configured(llama.Llama2, llama.Llama2Config), "hidream"),
    "qwen25": Encoder("QWEN25_3B", _QWEN25_3B, "omnigen2"),
    "qwen25_vl": Encoder("QWEN25_7B", _qwen25_vl, "qwen_image"),
    "qwen3": Encoder("QWEN3_06B", _QWEN3_06B),
    "qwen3_vl": Encoder(
        "QWEN3VL_8B", _qwen3_vl("qwen3vl_8b", llama.Qwen3VL_8BConfig, num_hidden_layers=3), "boogu", rename=published
    ),
    "qwen3_vl_4b": Encoder("QWEN3VL_4B", _QWEN3_VL_4B, "krea2", rename=published),
    "qwen3_vl_32b": Encoder("QWEN3VL_32B", _QWEN3_VL_32B, "minimax"),
    "qwen35": Encoder("QWEN35_2B", _qwen35, rename=published),
    "gemma2": Encoder("GEMMA_2_2B", _configured(llama.Gemma2_2B, llama.Gemma2_2B_Config), "lumina2", spiece_model),
    "gemma3": Encoder("GEMMA_3_4B_VISION", _GEMMA3_4B, "lumina2", spiece_model),
    "gemma3_12b": Encoder("GEMMA_3_12B", _GEMMA3_12B, tokenizer=spiece_model),
    "gemma4": Encoder("GEMMA_4_E2B", _gemma4, tokenizer=tokenizer_json),
    "gemma4_unified": Encoder("GEMMA_4_12B", _gemma4_unified, tokenizer=tokenizer_json),
    "gpt_oss": Encoder("GPT_OSS_20B", _gpt_oss, "lens", tokenizer_json),
}


def load_stock(names, kind):
    paths = [host.folder_paths.get_full_path("text_encoders", name) or name for name in names]
    with torch.inference_mode():
        return comfy.sd.load_clip(paths, clip_type=comfy.sd.CLIPType[kind.upper()])


def load_with_report(names, kind):
    inputs = dict(zip(["clip_name", "clip_name2"], names, strict=False))
    return host.run("LoadPrequantizedTextEncoder", type=kind, **inputs).result


def load(names, kind):
    return load_with_report(names, kind)[0]


def quantize(clip, method="comfy_kitchen_int8_w8a8", **inputs):
    return host.run("QuantizeTextEncoder", clip=clip, method={"method": method}, **inputs).result


def save(clip):
    return [file["filename"] for file in host.run("SaveQuantizedTextEncoder", clip=clip).ui["files"]]


def inner(clip):
    return next(module for module in clip.cond_stage_model.modules() if "transformer" in module._modules)


def picture(seed):
    data = torch.rand(1, 96, 96, 3, generator=torch.Generator().manual_seed(seed)) ** (1 + 3 * seed)
    return {"type": "image", "data": data}


@torch.inference_mode()
def run(clip, *pictures):
    """The last hidden states for a few token numbers. The tokenizers' own would lie outside the small tables."""
    clip.load_model()
    encoder, tokens = inner(clip), [5, 17, *pictures, 300, 41, 9]
    if isinstance(encoder.transformer, comfy.clip_model.CLIPTextModel):
        tokens += range(77 - len(tokens))
    if not isinstance(encoder, comfy.sd1_clip.SDClipModel):
        return encoder.transformer(torch.tensor([tokens]))["last_hidden_state"].float()
    embeds, mask, counts, described = comfy.sd1_clip.SDClipModel.process_tokens(encoder, [tokens], torch.device("cpu"))
    inputs = {"embeds": embeds, "num_tokens": counts, "dtype": torch.float32, "embeds_info": described}
    return encoder.transformer(None, mask, **inputs)[0].float()
