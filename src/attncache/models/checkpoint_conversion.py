"""Rename published checkpoints to timm's layout, and their text towers to open_clip's.

timm's converters silently resample position tables and patch kernels of the wrong shape, which
would accept the wrong checkpoint. These only rename, so that a shape mismatch is reported.
"""

import re

import torch

from attncache.models.weights import StateDict, rename_keys, strip_prefix

_SWIGLU = [(r"mlp\.w1\.", "mlp.fc1_g."), (r"mlp\.w2\.", "mlp.fc1_x."), (r"mlp\.w3\.", "mlp.fc2.")]
_EVA = [(r"attn\.([qv])_bias", r"attn.\1_proj.bias"), (r"inner_attn_ln|ffn_ln", "norm"), *_SWIGLU]
_TO_EVA = [
    (r"attn\.([qv])_proj\.bias", r"attn.\1_bias"),
    (r"attn\.norm\.", "attn.inner_attn_ln."),
    (r"mlp\.norm\.", "mlp.ffn_ln."),
    (r"mlp\.fc1_g\.", "mlp.w1."),
    (r"mlp\.fc1_x\.", "mlp.w2."),
    (r"mlp\.fc2\.", "mlp.w3."),
    (r"^", "visual."),
]
_OPENAI = [
    (r"^conv1", "patch_embed.proj"),
    (r"^transformer\.resblocks", "blocks"),
    (r"^ln_pre", "norm_pre"),
    (r"^ln_post", "norm"),
    (r"\.ln_", ".norm"),
    (r"in_proj_", "qkv."),
    (r"out_proj", "proj"),
    (r"c_fc", "fc1"),
    (r"c_proj", "fc2"),
]
_TRANSFORMERS = [
    (r"^vit\.", ""),
    (r"^classifier", "head"),
    (r"^embeddings\.", ""),
    (r"^position_embeddings", "pos_embed"),
    (r"^patch_embeddings\.projection", "patch_embed.proj"),
    (r"^layernorm", "norm"),
    (r"^encoder\.layer", "blocks"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
]
_TRANSFORMERS_CLIP = [  # to OpenAI's names, for either tower
    (r"^(vision|text)_model\.", ""),
    (r"^embeddings\.", ""),
    (r"^patch_embedding", "conv1"),
    (r"^position_embedding\.weight", "positional_embedding"),
    (r"^pre_layrnorm", "ln_pre"),
    (r"^post_layernorm", "ln_post"),
    (r"^final_layer_norm", "ln_final"),
    (r"^encoder\.layers", "transformer.resblocks"),
    (r"layer_norm(\d)", r"ln_\1"),
    (r"self_attn", "attn"),
    (r"fc1", "c_fc"),
    (r"fc2", "c_proj"),
]
_DINOV3 = [(r"^storage_tokens", "reg_token"), (r"ls(\d)\.gamma", r"gamma_\1"), *_SWIGLU]
_TRANSFORMERS_DINOV3 = [  # to the official names
    (r"^embeddings\.", ""),
    (r"^register_tokens", "storage_tokens"),
    (r"^patch_embeddings", "patch_embed.proj"),
    (r"^(model\.)?layer\.", "blocks."),
    (r"attention", "attn"),
    (r"o_proj", "proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
]
_UNUSED = re.compile(
    r"mask_token|pooler\.|rope\.freqs_|position_ids|rope_embed\.|bias_mask|local_cls_norm"
)
_TEXT = re.compile(r"(token_embedding|transformer|ln_final)\.|positional_embedding|text_projection")
_QKV_NAMES = ("q_proj.", "k_proj.", "v_proj.")


def convert_to_timm(state: StateDict) -> StateDict:
    """Extract the vision tower of a timm, open_clip, EVA-CLIP, OpenAI, DINO or HF `state`."""
    state = strip_prefix(state, "visual.trunk.", "visual.")
    state = {name: value for name, value in state.items() if not _UNUSED.search(name)}
    state = rename_keys(state, [(r"^blocks\.\d+\.(\d+)\.", r"blocks.\1.")])  # DINOv2's block chunks
    if "vision_model.pre_layrnorm.weight" in state or "pre_layrnorm.weight" in state:
        state = _convert_openai(_convert_hf_clip(state, "vision_model.", "visual_projection"))
    elif "class_embedding" in state:
        state = _convert_openai(state)
    elif "blocks.0.attn.inner_attn_ln.weight" in state:
        state = rename_keys(state, _EVA)
    elif "storage_tokens" in state:
        state = _convert_dinov3(state)
    elif "embeddings.patch_embeddings.weight" in state:
        state = _convert_dinov3(_convert_hf_dinov3(state))
    elif any(name.endswith("embeddings.position_embeddings") for name in state):
        state = _fuse_qkv(rename_keys(state, _TRANSFORMERS), ("query.", "key.", "value."), "qkv.")
    if "register_tokens" in state:
        state = _convert_dinov2_registers(state)
    return state


def convert_to_text_tower(state: StateDict) -> StateDict:
    """Extract the text tower (as `text.*`) and logit scale from `state`, or raise `KeyError`."""
    scale = {"logit_scale": state["logit_scale"]}
    if "logit_bias" in state:
        scale["logit_bias"] = state["logit_bias"]
    if "text_model.final_layer_norm.weight" in state:
        state = _convert_hf_clip(state, "text_model.", "text_projection")
        state["text_projection"] = state.pop("proj")
    tower = {k: v for k, v in strip_prefix(state, "text.").items() if _TEXT.match(k)}
    if "text_projection" not in tower and "text_projection.bias" not in tower:
        raise KeyError("text_projection")
    return rename_keys(tower, [("^", "text.")]) | scale


def convert_to_eva(state: StateDict) -> StateDict:
    """Rename timm's EVA02-CLIP `state` for EVA-CLIP, which rebuilds the rotary tables itself."""
    return rename_keys(state, _TO_EVA)


def _convert_openai(state: StateDict) -> StateDict:
    state = rename_keys(state, _OPENAI)
    state["cls_token"] = state.pop("class_embedding")[None, None]
    state["pos_embed"] = state.pop("positional_embedding")[None]
    if "proj" in state:
        state["head.weight"] = state.pop("proj").T
        state["head.bias"] = torch.zeros(len(state["head.weight"]))
    return state


def _convert_hf_clip(state: StateDict, tower: str, projection: str) -> StateDict:
    renamed = rename_keys(strip_prefix(state, tower), _TRANSFORMERS_CLIP)
    if f"{projection}.weight" in state:
        renamed["proj"] = state[f"{projection}.weight"].T
    return _fuse_qkv(renamed, _QKV_NAMES, "in_proj_")


def _convert_hf_dinov3(state: StateDict) -> StateDict:
    is_gated = any("gate_proj" in name for name in state)
    mlp_rules = [("gate_proj", "w1"), ("up_proj", "w2"), ("down_proj", "w3")]
    if not is_gated:
        mlp_rules = [("up_proj", "fc1"), ("down_proj", "fc2")]
    state = rename_keys(state, _TRANSFORMERS_DINOV3 + mlp_rules)
    for name in [name for name in state if name.endswith("q_proj.bias")]:
        state.setdefault(name.replace("q_proj", "k_proj"), torch.zeros_like(state[name]))
    return _fuse_qkv(state, _QKV_NAMES, "qkv.")


def _convert_dinov3(state: StateDict) -> StateDict:
    """Drop the key bias, and all-zero query and value biases, which timm's default models omit."""
    state = rename_keys(state, _DINOV3)
    biases = {name: state.pop(name) for name in list(state) if name.endswith("qkv.bias")}
    if any(bias.any() for bias in biases.values()):
        for name, bias in biases.items():
            block = name.removesuffix("qkv.bias")
            state[f"{block}q_bias"], _, state[f"{block}v_bias"] = bias.chunk(3)
    return state


def _fuse_qkv(state: StateDict, parts: tuple[str, str, str], fused: str) -> StateDict:
    """Concatenate each block's query, key and value `parts` under the name `fused`."""
    for name in [name for name in state if f".{parts[0]}" in name]:
        tensors = [state.pop(name.replace(parts[0], part)) for part in parts]
        state[name.replace(parts[0], fused)] = torch.cat(tensors)
    return state


def _convert_dinov2_registers(state: StateDict) -> StateDict:
    """Add the class token's position embedding to the token, as timm does."""
    state = rename_keys(state, [("^register_tokens", "reg_token")])
    state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
    state["pos_embed"] = state["pos_embed"][:, 1:]
    return state
