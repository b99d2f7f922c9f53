"""The two kinds of model that ComfyUI loads and this pack quantizes."""

from dataclasses import dataclass

TOKEN_TABLES = ("token_embedding", "shared", "embed_tokens", "embed_tokens_per_layer", "word_embeddings")


@dataclass(frozen=True)
class Component:
    """A kind of model, with the titles of the nodes that load and quantize it."""

    stock_loader: str
    own_loader: str
    quantize_node: str
    token_tables: tuple[str, ...] = ()
    """The names of the embeddings that may be quantized. Models read others, such as position embeddings, directly."""
    float_activations: bool = False
    """Whether ComfyUI always keeps this kind of model's activations in float."""

    def is_token_table(self, name: str) -> bool:
        return name.rpartition(".")[2] in self.token_tables


DIFFUSION_MODEL = Component("Load Diffusion Model", "Load Prequantized", "Quantize Model")
TEXT_ENCODER = Component("Load CLIP", "Load Prequantized Text Encoder", "Quantize Text Encoder", TOKEN_TABLES, True)
