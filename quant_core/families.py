"""The model families, one row each: how to recognise one, which layers stay in float, and how to calibrate it.

The layers that stay in float are those that published quantization recipes agree on. They were not measured.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Resolution:
    width: int
    height: int
    frames: int = 1

    def at_half_the_area(self) -> "Resolution":
        return replace(self, width=self.width * 45 // 64 // 32 * 32, height=self.height * 45 // 64 // 32 * 32)


@dataclass(frozen=True)
class TypicalUsage:
    """The resolution and the number of steps to calibrate with, and the resolution that people then sample at."""

    calibrating: Resolution
    steps: int
    sampling: Resolution


PICTURES = TypicalUsage(Resolution(768, 768), 8, Resolution(1024, 1024))
SMALL_PICTURES = TypicalUsage(Resolution(512, 512), 8, Resolution(768, 768))
VIDEO = TypicalUsage(Resolution(640, 384, 17), 6, Resolution(832, 480, 81))
_GENERIC_RULE = r"(.*[._])?(\w*embed\w*|time|timestep|guidance|head|final|router|adapters?)([._].*)?|gates?"


@dataclass(frozen=True)
class Mlp:
    """The names of the two Linear layers of an MLP with SiLU between them."""

    first: str
    second: str


@dataclass(frozen=True)
class Modulation:
    """Describes a family's modulation (adaLN) layers.

    Their input is SiLU of a sum of embeddings, one of the timestep.
    """

    network: str
    """The name of the ComfyUI class that this description is true of."""
    layers: str
    """A regular expression for the names of the modulation layers."""
    time: Mlp
    """The time embedder. Its input is the cosines and then the sines of `scale` times a timestep from 0 to 1."""
    scale: float = 1000.0
    guidance: Mlp | None = None
    """The guidance embedder, with the same kind of input. A model may lack this part, and those below."""
    pooled: Mlp | None = None
    """The MLP that embeds CLIP-L's pooled output."""
    table: str = ""
    """The name of an Embedding, one of whose rows is added to the sum."""

    def includes(self, name: str) -> bool:
        return re.fullmatch(rf"(.*\.)?({self.layers})", name) is not None

    @property
    def embedder_keys(self) -> list[str]:
        names = [name for mlp in (self.time, self.guidance, self.pooled) if mlp for name in (mlp.first, mlp.second)]
        return [f"{name}.{part}" for name in (*names, self.table) if name for part in ("weight", "bias")]


@dataclass(frozen=True)
class Family:
    """One family of models. Most text fields are regular expressions, which match whole parts of a dotted name."""

    name: str
    configs: str = ""
    """ComfyUI's configuration classes for it. A subclass that no row names belongs to its parent's family."""
    mark: str = ""
    """The start of a key that identifies its files. No later row's files have such a key."""
    keep: str = ""
    """The family's preset: the layers that stay in float. Without one, the generic rule applies."""
    widths_read: tuple[str, ...] = ()
    """The layers whose stored width ComfyUI reads to configure the model. Of several matches it reads the first."""
    harmed_by: tuple[str, ...] = ()
    """Methods that are reported to ruin its pictures."""
    encoders: tuple[str, ...] = ()
    """The text encoders of an all-in-one file that Load Checkpoint reads when they are quantized."""
    gguf_trimmed: Mapping[int, str] = field(default_factory=dict, hash=False)
    """The tensors whose leading axis of size 1 GGUF drops, by the number of axes that are left."""
    gguf_convolutions: str = ""
    """Linear weights that stable-diffusion.cpp stores as convolutions of 1 x 1."""
    usage: TypicalUsage | None = PICTURES
    """None if the family makes neither images nor video."""
    cfg: float = 1.0
    """The cfg to calibrate with."""
    expert_boundary: float = 0.0
    """If it also comes as two models for high and low noise, the sigma at which the second takes over."""
    layers_without_picture: str = r"(?i)mod|adaln|time|emb|norm|guidance|lm_head|txt_|add_[qkv]_proj|to_add_out"
    """Matches the names of the layers that see only the timestep, a pooled vector or the prompt's few tokens."""
    modulation: Modulation | None = None
    """Given only where the modulation layers are a large part of the model, and so are worth a sweep."""
    latents: Callable[[int, int, int], Sequence[tuple[int, ...]]] | None = None
    """For video with sound: the shapes of both latents, from the frames and the latent's height and width."""
    without_caches: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The `transformer_options` under which one call of the model leaves nothing behind for the next."""

    def protects(self, name: str, shape: tuple[int, int]) -> str | None:
        """Why the layer stays in float, or None if it may be quantized."""
        smallest_side = 128 if self.keep else 256
        if re.fullmatch(rf"(.*\.)?({self.keep or _GENERIC_RULE})(\..*)?", name):
            return f"sensitive ({self.name if self.keep else GENERIC.name} preset)"
        if not any(part.removeprefix("block").isdigit() for part in name.split(".")[:-1]):
            return "sensitive (outside the numbered blocks)"
        if min(shape) < smallest_side:
            return f"small (a side is below {smallest_side})"
        return None


def _h3_latents(frames: int, height: int, width: int) -> list[tuple[int, ...]]:
    """After its first 2 latent frames, MiniMax H3 encodes each 17 frames as 5."""
    clips = -(-frames // 17)
    return [(1, 24, 5 * clips + 2, height, width), (1, 32, 2, round((17 * clips + 5) * 40 / 24))]


def _ltx_latents(frames: int, height: int, width: int) -> list[tuple[int, ...]]:
    return [(1, 128, (frames - 1) // 8 + 1, height, width), (1, 8, frames, 16)]


GENERIC = Family("generic")
TEXT_ENCODER = Family(
    "text encoder",
    mark=r"encoder\.block\.0\.layer\.|text_model\.encoder\."
    r"|(model\.)?(language_model\.(model\.)?|encoder\.)?embed_tokens\."
    r"|model\.encoder\.layers\.0\.mixer\.|embeddings\.token_embedding\.",
    keep="lm_head|text_projection|router|visual|vision_model|multi_modal_projector",
)
_FLUX_KEEP = "img_in|txt_in|time_in|vector_in|guidance_in|final_layer"
_FLUX_WIDTHS = ("img_in", "txt_in", r"vector_in\.in_layer")
_UNET_WIDTHS = (r"label_emb\.0\.0", r".*\.transformer_blocks\.0\.attn2\.to_k")
_W4A4 = ("comfy_kitchen_int4_w4a4",)
_T5 = ("text_encoders.t5xxl",)
_HUNYUAN = Family(
    "HunyuanVideo",
    configs="HunyuanVideo",
    mark=r"txt_in\.individual_token_refiner\.",
    keep=_FLUX_KEEP,
    widths_read=(r"txt_in\.input_embedder",),
    harmed_by=_W4A4,
    encoders=("text_encoders.llama", "text_encoders.qwen25_7b"),
    usage=VIDEO,
)
_LUMINA = Family(
    "Z-Image and Lumina 2",
    configs="Lumina2",
    mark=r"cap_embedder\.1\.",
    keep="x_embedder|t_embedder|cap_embedder|final_layer",
    widths_read=(r"cap_embedder\.1",),
    encoders=("text_encoders.gemma2_2b", "text_encoders.qwen3_4b"),
)
_LTX = Family(
    "LTX",
    configs="LTXV",
    mark=r"patchify_proj\.",
    keep=".*(adaln_single|patchify_proj|proj_out|caption_projection|_embeddings_connector)",
    widths_read=(r"transformer_blocks\.0\.attn2\.to_k",),
    encoders=_T5,
    usage=VIDEO,
    cfg=3.0,
)

FAMILIES = (
    Family(
        "Flux.2",
        configs="Flux2",
        mark=r"double_stream_modulation_img\.lin\.",
        keep="img_in|txt_in|time_in|guidance_in|final_layer|"
        "double_stream_modulation_img|double_stream_modulation_txt|single_stream_modulation",
        widths_read=_FLUX_WIDTHS,
        encoders=("text_encoders.qwen3_4b", "text_encoders.qwen3_8b", "text_encoders.mistral3_24b"),
    ),
    Family(
        "Chroma",
        configs="Chroma",
        mark=r"distilled_guidance_layer\.",
        keep="distilled_guidance_layer|img_in|txt_in|final_layer",
        widths_read=("txt_in",),
        encoders=("cond_stage_model.t5xxl",),
        cfg=3.0,
    ),
    _HUNYUAN,
    replace(_HUNYUAN, configs="HunyuanImage.*", mark="", usage=PICTURES),
    # Hunyuan3D has Flux's blocks, with `latent_in` and `cond_in` in front.
    Family(
        "Flux.1",
        configs="Flux",
        mark=r"double_blocks\.0\.img_attn\.",
        keep=_FLUX_KEEP,
        widths_read=(*_FLUX_WIDTHS, "latent_in", "cond_in"),
        encoders=_T5,
        modulation=Modulation(
            "Flux",
            r"(img_mod|txt_mod|modulation)\.lin|final_layer\.adaLN_modulation\.1",
            time=Mlp("time_in.in_layer", "time_in.out_layer"),
            guidance=Mlp("guidance_in.in_layer", "guidance_in.out_layer"),
            pooled=Mlp("vector_in.in_layer", "vector_in.out_layer"),
        ),
    ),
    Family(
        "Qwen Image 2.1",
        configs="QwenImage21",
        mark=r"txt_in\.text_norm\.",
        keep="img_in|txt_in|time_text_embed|modulation|norm_out|proj_out",
        widths_read=("img_in",),
        without_caches={"qwen_image21_cache": {"device": "off"}},
    ),
    Family(
        "Qwen-Image",
        configs="QwenImage",
        mark=r"transformer_blocks\.0\.img_mod\.",
        keep="img_in|txt_in|time_text_embed|norm_out|proj_out",
        widths_read=("img_in",),
        harmed_by=_W4A4,
        encoders=("text_encoders.qwen25_7b",),
        cfg=3.0,
        modulation=Modulation(
            "QwenImageTransformer2DModel",
            r"(img_mod|txt_mod)\.1|norm_out\.linear",
            time=Mlp("time_text_embed.timestep_embedder.linear_1", "time_text_embed.timestep_embedder.linear_2"),
            table="time_text_embed.addition_t_embedding",
        ),
    ),
    Family(
        "Wan 2.x",
        configs="WAN21_T2V",
        mark=r"head\.modulation",
        keep="patch_embedding|text_embedding|time_embedding|time_projection|head|img_emb",
        harmed_by=_W4A4,
        encoders=("text_encoders.umt5xxl",),
        gguf_trimmed={2: r"(.*\.)?modulation|img_emb\.emb_pos"},
        expert_boundary=0.875,
        usage=VIDEO,
        cfg=3.0,
    ),
    replace(
        _LUMINA,
        configs="ZImagePixelSpace",
        mark=r"dec_net\.",
        widths_read=(*_LUMINA.widths_read, "x_embedder", r"dec_net\.input_embedder\.embedder\.0"),
    ),
    _LUMINA,
    Family(
        "SD3.5",
        configs="SD3",
        mark=r"joint_blocks\.0\.",
        keep="x_embedder|t_embedder|y_embedder|context_embedder|final_layer",
        widths_read=(r"y_embedder\.mlp\.0", "context_embedder"),
        encoders=_T5,
        gguf_trimmed={2: "pos_embed"},
        cfg=3.0,
    ),
    _LTX,
    replace(_LTX, configs="LTXAV", mark="", latents=_ltx_latents),
    Family(
        "SDXL",
        configs="SDXL|SDXLRefiner",
        mark=r"label_emb\.0\.0\.",
        keep="time_embed|label_emb",
        widths_read=_UNET_WIDTHS,
        gguf_convolutions=r".*\.proj_(in|out)\.weight",
        cfg=3.0,
    ),
    Family(
        "SD1 and SD2",
        configs="SD15|SD20",
        mark=r"output_blocks\.0\.0\.",
        widths_read=_UNET_WIDTHS,
        usage=SMALL_PICTURES,
        cfg=3.0,
    ),
    Family(
        "HiDream",
        configs="HiDream",
        mark=r"caption_projection\.0\.linear\.",
        keep=r"p_embedder|t_embedder|x_embedder|caption_projection|final_layer|ff_i\.gate",
    ),
    Family(
        "Krea 2",
        configs="Krea2",
        mark=r"txtfusion\.projector\.",
        keep="first|last|tmlp|tproj|txtmlp|txtfusion",
        widths_read=("first", r"txtfusion\.projector"),
        encoders=("text_encoders.qwen3vl_4b",),
        gguf_trimmed={1: r"txtfusion\.projector\.weight"},
    ),
    Family(
        "MiniMax H3",
        configs="MiniMaxH3",
        mark=r"video_patch_proj\.",
        keep="video_patch_proj|audio_patch_proj|condition_proj|time_embedder|token_refiner|final_layer",
        widths_read=("condition_proj", r"time_embedder\.proj_in"),
        encoders=("text_encoders.qwen3vl_32b",),
        usage=VIDEO,
        latents=_h3_latents,
        modulation=Modulation(
            "MiniMaxH3Model",
            r"adaln_proj\.linear",
            time=Mlp("time_embedder.proj_in", "time_embedder.proj_out"),
            scale=1.0,
        ),
    ),
    Family(
        "Anima",
        configs="Anima",
        mark=r"llm_adapter\.blocks\.",
        keep="x_embedder|t_embedder|final_layer|llm_adapter",
        widths_read=(r"x_embedder\.proj\.1",),
        encoders=("cond_stage_model.qwen3_06b",),
        cfg=3.0,
    ),
    Family("other guided picture models", configs="PixArt.*|AuraFlow|CosmosT2I.*", cfg=3.0),
    Family("other guided video models", configs="Cosmos[TI]2V.*|GenmoMochi", usage=VIDEO, cfg=3.0),
    Family("other picture models", configs="Kandinsky5Image"),
    Family("other video models", configs=".*(Video|SeedVR|SVD).*|Kandinsky5", usage=VIDEO),
    Family("audio and 3D models", configs=".*(Audio|ACEStep|Hunyuan3D|TripoSplat).*", usage=None),
)


def family_for(config_classes: Sequence[str]) -> Family:
    """The family of a configuration class, which is given as its name followed by those of its ancestors.

    A row with a preset wins over the catch-all rows, so that a new subclass keeps its parent's preset.
    """
    matching = [family for name in config_classes for family in FAMILIES if re.fullmatch(family.configs, name)]
    return max(matching, key=lambda family: bool(family.keep), default=GENERIC)


def family_named(name: str) -> Family | None:
    return next((family for family in (*FAMILIES, GENERIC, TEXT_ENCODER) if family.name == name), None)
