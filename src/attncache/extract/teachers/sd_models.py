"""Load Stable Diffusion's parts from a diffusers directory, or build them with random weights."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, PNDMScheduler, UNet2DConditionModel
from torch import Tensor
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from attncache.core.errors import AttncacheError
from attncache.core.io.weight_files import wrap_weight_errors
from attncache.core.settings import RANDOM_WEIGHTS
from attncache.models import weights

HUB_FILES = (
    *("unet/config.json", "unet/diffusion_pytorch_model.safetensors"),
    *("vae/config.json", "vae/diffusion_pytorch_model.safetensors"),
    *("text_encoder/config.json", "text_encoder/model.safetensors"),
    *("tokenizer/vocab.json", "tokenizer/merges.txt"),
    *("tokenizer/tokenizer_config.json", "tokenizer/special_tokens_map.json"),
    "scheduler/scheduler_config.json",
)

SD21_BASE: dict[str, dict[str, Any]] = {
    "unet": {
        "block_out_channels": (320, 640, 1280, 1280),
        "attention_head_dim": (5, 10, 20, 20),
        "cross_attention_dim": 1024,
        "use_linear_projection": True,
        "sample_size": 64,
    },
    "vae": {
        "block_out_channels": (128, 256, 512, 512),
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "layers_per_block": 2,
    },
    "text_encoder": {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 23,
        "num_attention_heads": 16,
        "hidden_act": "gelu",
    },
    "scheduler": {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012},
}
"""The architecture for random weights. A checkpoint has config files instead."""
_FP32_FILE = re.compile(r"model\.(safetensors|bin)(\.index\.json)?$")
_EMPTY_PROMPT = [49406, 49407] + [0] * 75
_Parts = tuple[Any, Any, Any, Any, Tensor]
"""The UNet, autoencoder, text encoder, scheduler and the empty prompt's token ids."""


@dataclass(frozen=True)
class DiffusionComponents:
    """The parts of Stable Diffusion that extraction runs, and their hash."""

    unet: Any
    vae: Any
    empty_prompt: Tensor
    """(1, 77, C): the text encoder's output, computed once so that the encoder can be dropped."""
    alphas_cumprod: Tensor
    sha256: str


def load_diffusion(
    source: str, options: dict[str, dict[str, Any]], setting: str
) -> DiffusionComponents:
    if source == RANDOM_WEIGHTS:
        unet, vae, text, scheduler, tokens = _build_random(options, setting)
    else:
        with wrap_weight_errors(source, setting):
            unet, vae, text, scheduler, tokens = _load_pretrained(_resolve_directory(source))
    del vae.decoder, vae.post_quant_conv
    for model in (unet, vae, text):
        model.eval().requires_grad_(False)

    # Besides weights: the JSON config values that no tensor's shape determines.
    schedule = scheduler.config
    state = {
        "prompt": tokens,
        "schedule": torch.tensor([schedule.beta_start, schedule.beta_end, len(scheduler.betas)]),
        f"schedule.{schedule.beta_schedule}": torch.empty(0),
        "heads": torch.tensor([m.heads for m in unet.modules() if hasattr(m, "heads")]),
        "latent_scale": torch.tensor([vae.config.scaling_factor]),
    }
    for part, model in (("unet", unet), ("vae", vae), ("text", text)):
        for name, tensor in model.named_parameters():
            state[f"{part}.{name.removeprefix('text_model.')}"] = tensor
    prompt = text(tokens).last_hidden_state
    return DiffusionComponents(
        unet, vae, prompt, scheduler.alphas_cumprod, weights.hash_tensors(state)
    )


def _resolve_directory(source: str) -> Path:
    try:
        return weights.resolve_hub_directory(source, HUB_FILES)
    except FileNotFoundError:
        fp16_files = [name.replace(".safetensors", ".fp16.safetensors") for name in HUB_FILES]
        return weights.resolve_hub_directory(source, fp16_files)


def _load_pretrained(directory: Path) -> _Parts:
    def load_part(cls: Any, part: str, **options: Any) -> Any:
        if not (directory / part).is_dir():
            raise FileNotFoundError(f"it is not a diffusers directory: it has no {part}/")
        return cls.from_pretrained(str(directory / part), local_files_only=True, **options)

    def load_model(cls: Any, part: str, **options: Any) -> Any:
        files = [path.name for path in (directory / part).glob("*model*")]
        if any(".fp16" in name for name in files) and not any(map(_FP32_FILE.search, files)):
            options["variant"] = "fp16"  # still computed in the teacher's precision
        model, report = load_part(cls, part, output_loading_info=True, **options)
        weights.check_incompatible_keys(
            missing=[f"{part}.{name}" for name in sorted(report["missing_keys"])],
            unexpected=[f"{part}.{name}" for name in sorted(report["unexpected_keys"])],
        )
        return model

    tokenizer = load_part(CLIPTokenizer, "tokenizer")
    text = load_model(CLIPTextModel, "text_encoder", dtype=torch.float32)
    length = text.config.max_position_embeddings
    tokens = tokenizer("", padding="max_length", max_length=length, return_tensors="pt").input_ids
    unet = load_model(UNet2DConditionModel, "unet", low_cpu_mem_usage=False)
    vae = load_model(AutoencoderKL, "vae", low_cpu_mem_usage=False)
    return unet, vae, text, load_part(PNDMScheduler, "scheduler"), tokens


def _build_random(options: dict[str, dict[str, Any]], setting: str) -> _Parts:
    if unknown := options.keys() - SD21_BASE.keys():
        raise AttncacheError(f"{setting}.options takes {', '.join(SD21_BASE)}, not {min(unknown)}.")
    parts = {name: values | options.get(name, {}) for name, values in SD21_BASE.items()}
    build = partial(weights.build_uninitialised_model, setting=setting)
    unet = build(lambda: UNet2DConditionModel(**parts["unet"]))
    vae = build(lambda: AutoencoderKL(**parts["vae"]))
    text = build(lambda: CLIPTextModel(CLIPTextConfig(**parts["text_encoder"])))
    for model in (unet, vae, text):
        weights.init_random_weights(model)
    for positions in text.buffers():  # the only buffer is the position ids
        positions.copy_(torch.arange(positions.shape[-1]))
    return unet, vae, text, PNDMScheduler(**parts["scheduler"]), torch.tensor([_EMPTY_PROMPT])
