"""The frozen text tower in a CLIP or SigLIP student's original weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attncache.core.activation import QUICK_GELU, get_default_activation
from attncache.core.errors import AttncacheError
from attncache.core.io import weight_files
from attncache.core.settings import RANDOM_WEIGHTS, StudentConfig
from attncache.models import weights
from attncache.models.checkpoint_conversion import convert_to_text_tower
from attncache.models.student import get_dense_width
from attncache.runtime.device import autocast
from attncache.runtime.kernels import freeze_for_inference, use_tiled_attention
from attncache.runtime.progress import Progress

TOKENIZER_FILE = "tokenizer.json"
_HEAD_WIDTH = 64
"""As in every published CLIP and EVA-CLIP text tower."""
_TOKENS_PER_BATCH = 2048
_SIGLIP_CONFIG = {
    "no_causal_mask": True,
    "proj_bias": True,
    "pool_type": "last",
    "norm_kwargs": {"eps": 1e-6},
    "tokenizer_kwargs": {"clean": "canonicalize"},
}


@dataclass(frozen=True)
class TextTower:
    """The weights and configuration of a text encoder."""

    source: str
    setting: str
    """The recipe section that contains `source`."""
    config: dict[str, Any]
    """open_clip's `text_cfg`."""
    quick_gelu: bool
    state: weights.StateDict
    """`text.*`, as in open_clip's custom text tower, and `logit_scale`."""

    @property
    def causal(self) -> bool:
        """True for CLIP. SigLIP is bidirectional, and ships a tokenizer file."""
        return "text.text_projection" in self.state

    @property
    def width(self) -> int:
        """The embedding dimension."""
        name = "text.text_projection" if self.causal else "text.text_projection.bias"
        return self.state[name].shape[-1]

    def tokenize_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Return (P, context_length) token ids. Longer `prompts` are truncated."""
        from open_clip.tokenizer import get_clean_fn, tokenize
        from tokenizers import Tokenizer

        length = self.config["context_length"]
        if self.causal:
            return tokenize(list(prompts), length)
        with weight_files.wrap_weight_errors(self.source, self.setting):
            path = weight_files.resolve_sibling_file(self.source, TOKENIZER_FILE)
            tokenizer = Tokenizer.from_file(str(path))
        padding = tokenizer.padding or {"pad_id": 0}
        tokenizer.enable_padding(length=length, pad_id=padding["pad_id"])
        tokenizer.enable_truncation(length)
        texts = list(map(get_clean_fn("canonicalize"), prompts))
        return torch.tensor([encoding.ids for encoding in tokenizer.encode_batch(texts)])

    @torch.no_grad()
    def encode_tokens(
        self, tokens: Tensor, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Encode (P, L) `tokens` to unnormalised fp32 (P, C) embeddings, computing in `dtype`.

        Causal attention ignores trailing padding, so prompts are batched by length without it,
        which is about six times less work than CLIP's 77 tokens.
        """
        model = self._build_model()
        freeze_for_inference(model, device, dtype)
        lengths = torch.full([len(tokens)], tokens.shape[1])
        if self.causal:
            lengths = tokens.argmax(-1) + 1  # the end-of-text token has the highest id
        embeddings = torch.empty(len(tokens), self.width, device=device)
        with Progress("Embedding", len(tokens), "prompts") as progress:
            for length in lengths.unique().tolist():
                for rows in (lengths == length).nonzero()[:, 0].split(_TOKENS_PER_BATCH // length):
                    with autocast(device, dtype), use_tiled_attention(device):
                        embedded = self._run_model(model, tokens[rows, :length].to(device))
                    embeddings[rows] = embedded.float()
                    progress.advance(len(rows))
        return embeddings

    def _run_model(self, model: Any, tokens: Tensor) -> Tensor:
        if not self.causal:
            return model(tokens)
        length = tokens.shape[1]
        x = model.token_embedding(tokens) + model.positional_embedding[:length]
        x = model.transformer(x, attn_mask=model.attn_mask[:length, :length])
        return model.ln_final(x[:, -1]) @ model.text_projection

    def _build_model(self) -> nn.Module:
        from open_clip.transformer import LayerNorm, QuickGELU, TextTransformer

        options = {k: v for k, v in self.config.items() if not k.endswith("_kwargs")}
        gelu = partial(nn.GELU, **self.config.get("act_kwargs", {}))
        options["act_layer"] = QuickGELU if self.quick_gelu else gelu
        options["norm_layer"] = partial(LayerNorm, **self.config.get("norm_kwargs", {}))
        with torch.device("meta"):
            model = TextTransformer(**options, output_dim=self.width)
        if self.causal:
            model.attn_mask = model.build_causal_mask()
        with weight_files.wrap_weight_errors(self.source, self.setting):
            model.load_state_dict(weights.strip_prefix(self.state, "text."), assign=True)
        return model.eval()


class NoTextTowerError(AttncacheError):
    """The weights contain only an image model."""


def read_text_tower(student: StudentConfig, setting: str = "student") -> TextTower:
    """Read the text tower in `student.weights`, or build a small one if they are random."""
    source, is_siglip = student.weights, "siglip" in student.model
    with weight_files.wrap_weight_errors(source, setting):
        is_random = source == RANDOM_WEIGHTS
        tensors = _build_random_tower(student) if is_random else weights.read_weights(source)
        declared = read_text_config(student)
    try:
        state = weights.extract_model_state(tensors, convert_to_text_tower)
        vocab_size, width = state["text.token_embedding.weight"].shape
        length = len(state["text.positional_embedding"])
    except (ValueError, KeyError):
        state = {}
    if not state or not (student.projection or is_siglip):
        raise NoTextTowerError(
            f"The student's original weights ({source}) have no CLIP text tower. For a CLIP, pass "
            "a file with both towers as --original. To run without text, pass --examples."
        )

    if declared.get("width") != width:  # it describes another file in the directory
        declared = {}
    config: dict[str, Any] = {
        "context_length": length,
        "vocab_size": vocab_size,
        "width": width,
        "heads": declared.get("heads", max(1, width // _HEAD_WIDTH)),
        "layers": sum(name.endswith(".ln_1.weight") for name in state),
    }
    if (mlp_width := len(state["text.transformer.resblocks.0.mlp.c_fc.bias"])) != 4 * width:
        config["mlp_ratio"] = (mlp_width + 0.5) / width  # open_clip rounds the product down
    if "text.text_projection" not in state:
        config |= _SIGLIP_CONFIG
        config["act_kwargs"] = declared.get("act_kwargs", {"approximate": "tanh"})
    quick_gelu = get_default_activation(student.model, student.options) == QUICK_GELU
    state = {name: value.float() for name, value in state.items()}
    return TextTower(source, setting, config, declared.get("quick_gelu", quick_gelu), state)


def read_text_config(student: StudentConfig) -> dict[str, Any]:
    """Read the settings that shapes do not determine from the file next to `student.weights`."""
    source = student.weights
    if source.startswith(weight_files.HUB_PREFIX) and "siglip" not in student.model:
        return {}  # all published CLIPs use `_HEAD_WIDTH`, so no hub request is needed
    read_config = partial(weight_files.read_sibling_config, source)
    if model := read_config(weight_files.OPEN_CLIP_CONFIG).get("model_cfg"):
        text = model["text_cfg"]
        declared = {"width": text.get("width", 512), "heads": text.get("heads", 8)}
        declared["act_kwargs"] = text.get("act_kwargs") or {}
        if model.get("vision_cfg", {}).get("timm_model_name"):  # the activations may differ
            declared["quick_gelu"] = model.get("quick_gelu", False)
        return declared
    if text := read_config("config.json").get("text_config"):
        return {"width": text.get("hidden_size", 512), "heads": text.get("num_attention_heads", 8)}
    return {}


def encode_prompts(student: StudentConfig, prompts: Sequence[str], device: torch.device) -> Tensor:
    """Encode `prompts` to unnormalised (P, C) embeddings with the text tower of `student`."""
    tower = read_text_tower(student)
    return tower.encode_tokens(tower.tokenize_prompts(prompts), device)


def _build_random_tower(student: StudentConfig) -> weights.StateDict:
    from open_clip.transformer import TextTransformer

    output_dim = get_dense_width(student)
    tower = TextTransformer(width=_HEAD_WIDTH, heads=1, layers=1, output_dim=output_dim)
    weights.init_random_weights(tower)
    return tower.state_dict() | {"logit_scale": torch.tensor(math.log(100))}
