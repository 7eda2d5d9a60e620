"""Small random checkpoints in the formats that the real models are published in."""

import json

import open_clip
import torch
from diffusers import AutoencoderKL, PNDMScheduler, UNet2DConditionModel
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import CLIPTextConfig, CLIPTextModel, PreTrainedTokenizerFast

from attncache import load_recipe
from attncache.extract.teachers.sam import SamConfig, load_encoder
from attncache.extract.teachers.sd_models import SD21_BASE
from attncache.models.vit import build_trunk
from attncache.models.weights import init_random_weights

TINY_RECIPE = load_recipe("tiny")


def save_diffusion(directory):
    """Save a diffusers directory with a scaled-down SD 2.1-base configuration."""
    options = TINY_RECIPE.teachers["sd"]["options"]
    text = {"vocab_size": 4, "bos_token_id": 2, "eos_token_id": 3, **options["text_encoder"]}
    parts = {
        "unet": UNet2DConditionModel(**SD21_BASE["unet"] | options["unet"]),
        "vae": AutoencoderKL(**SD21_BASE["vae"] | options["vae"]),
        "text_encoder": CLIPTextModel(CLIPTextConfig(**text)),
    }
    for name, model in parts.items():
        init_random_weights(model)
        model.save_pretrained(directory / name)
    scheduler = PNDMScheduler(**SD21_BASE["scheduler"], steps_offset=1, skip_prk_steps=True)
    scheduler.save_pretrained(directory / "scheduler")

    special = {"bos_token": "<|startoftext|>", "eos_token": "<|endoftext|>", "pad_token": "!"}
    (directory / "tokenizer").mkdir()
    for name, content in {
        "vocab.json": {"!": 0, "a</w>": 1, "<|startoftext|>": 2, "<|endoftext|>": 3},
        "special_tokens_map.json": special,
        "tokenizer_config.json": special | {"model_max_length": 77},
    }.items():
        (directory / "tokenizer" / name).write_text(json.dumps(content))
    (directory / "tokenizer" / "merges.txt").write_text("#version: 0.2\n")
    return directory


def save_sam(path):
    """Save the official state_dict layout, which has both encoder and decoder keys."""
    encoder, _ = load_encoder(SamConfig(**TINY_RECIPE.teachers["sam"]), "sam")
    state = {f"image_encoder.{name}": value for name, value in encoder.state_dict().items()}
    torch.save(state | {"mask_decoder.iou_token.weight": torch.ones(1, 4)}, path)
    return path


def save_vit(path, section, projection=0, scale=1.0):
    """Save timm weights for the recipe `section`. `scale` multiplies `pos_embed`."""
    config = TINY_RECIPE.student.model_copy(
        update={key: section[key] for key in ("model", "options")}
    )
    trunk = build_trunk(config, "model", projection)
    init_random_weights(trunk)
    trunk.pos_embed.mul_(scale)
    save_file(trunk.state_dict(), path)
    return path


def save_siglip(directory):
    """Save a small SigLIP 2 in open_clip format. Return the model and the recipe overrides."""
    name, options = "vit_base_patch16_siglip_224", TINY_RECIPE.student.options
    words = ["<pad>", "<eos>", "<unk>", "a", "photo", "of", "cat", "two", "dogs"]
    vision = {"timm_model_name": name, "timm_pool": "map", "timm_proj": "none"}
    text = {"context_length": 12, "vocab_size": len(words), "width": 32, "heads": 2, "layers": 2}
    text |= {"hf_tokenizer_name": "owner/siglip", "tokenizer_kwargs": {"clean": "canonicalize"}}
    text |= {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"}
    text |= {"norm_kwargs": {"eps": 1e-6}, "act_kwargs": {"approximate": "tanh"}}
    config = {"embed_dim": 32, "init_logit_bias": -10, "text_cfg": text}
    config["vision_cfg"] = vision | {"image_size": 32, "timm_model_kwargs": options}
    model = open_clip.CustomTextCLIP(**config).eval()
    for part in model.children():
        init_random_weights(part)
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    hub_config = {"model_cfg": config | {"custom_text": True}}
    (directory / "open_clip_config.json").write_text(json.dumps(hub_config))

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", None, [("<eos>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(
        directory
    )
    return model, {"student": {"model": name, "weights": directory, "projection": 0}}
