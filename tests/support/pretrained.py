"""Small models of transformers and diffusers, saved as folders for `from_pretrained`."""

import diffusers
import peft
import torch
import transformers

from quant_core.tensor import is_packed, unwrap

TOKENS = torch.tensor([[5, 9, 1, 30, 2, 7]])


def llama(layers=2, width=256, **settings):
    sizes = {"vocab_size": 512, "hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **sizes, **settings)
    return transformers.LlamaForCausalLM(config).eval()


def t5():
    config = transformers.T5Config(vocab_size=64, d_model=256, d_ff=256, d_kv=64, num_heads=4, num_layers=1)
    return transformers.T5EncoderModel(config).eval()


def clip():
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = transformers.CLIPTextConfig(vocab_size=64, bos_token_id=0, eos_token_id=2, **sizes)
    return transformers.CLIPTextModel(config).eval()


def flux(layers=1, heads=2, pooled=256):
    return diffusers.FluxTransformer2DModel(
        num_layers=layers,
        num_single_layers=layers,
        num_attention_heads=heads,
        joint_attention_dim=256,
        pooled_projection_dim=pooled,
    ).eval()


def flux_pipeline():
    """Its tokenizers know no words, so `picture` calls the text encoders itself."""
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), latent_channels=16, shift_factor=0.0)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(
        scheduler, vae, clip(), transformers.CLIPTokenizer(), t5(), transformers.T5Tokenizer(), flux()
    )


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


@torch.no_grad()
def output(model, device="cpu"):
    """Of any of the models above, on the CPU."""
    if not isinstance(model, diffusers.ModelMixin):
        return model(TOKENS.to(device))[0].cpu()
    generator = torch.Generator().manual_seed(0)
    image, text, pooled = (
        torch.randn(shape, generator=generator).to(device, model.dtype) for shape in ((1, 4, 64), (1, 3, 256), (1, 256))
    )
    places = {"img_ids": torch.zeros(4, 3).to(device), "txt_ids": torch.zeros(3, 3).to(device)}
    return model(image, text, pooled, torch.tensor([0.5]).to(device), **places).sample.cpu()


@torch.no_grad()
def picture(pipeline, device="cpu"):
    """Runs both text encoders, the transformer and the VAE."""
    pipeline.set_progress_bar_config(disable=True)
    pooled = pipeline.text_encoder(TOKENS.to(device)).pooler_output
    text = pipeline.text_encoder_2(TOKENS.to(device)).last_hidden_state
    settings = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "pt"}
    generator = torch.Generator().manual_seed(0)
    return pipeline(prompt_embeds=text, pooled_prompt_embeds=pooled, generator=generator, **settings).images.cpu()


def lora_config(*targets, **settings):
    """Its matrices are random, so that it has an effect: a few percent of each weight's norm."""
    return peft.LoraConfig(r=4, lora_alpha=0.1, target_modules=list(targets), init_lora_weights=False, **settings)


def packed(model):
    return {key: unwrap(value) for key, value in model.state_dict().items() if is_packed(value)}


def same_bytes(first, second):
    """Whether two models have the same tensors: codes, scales and floats."""

    def tensors(model):
        state = model.state_dict().items()
        split = (value.state_dict(key) if is_packed(value) else {key: value} for key, value in state)
        return {key: value for parts in split for key, value in parts.items()}

    ours, theirs = tensors(first), tensors(second)
    return ours.keys() == theirs.keys() and all(
        ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], theirs[key]) for key in ours
    )


def device_map(module, places, rest="cpu", prefix=""):
    """A whole device_map: the modules named in `places` go there, and all others to `rest`."""
    found = {}
    for child_name, child in module.named_children():
        name = prefix + child_name
        if any(place.startswith(f"{name}.") for place in places):
            found |= device_map(child, places, rest, f"{name}.")
        else:
            found[name] = places.get(name, rest)
    return found
