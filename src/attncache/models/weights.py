"""Read weights without running code, and load them strictly."""

import argparse
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor, nn

from attncache.core.errors import AttncacheError
from attncache.core.io.hashing import generate_random_uint64
from attncache.core.io.user_cache import get_cached_hash
from attncache.core.io.weight_files import (
    HUB_PREFIX,
    TIMM_PREFIX,
    fetch_from_hub,
    get_file_signature,
    resolve_weight_files,
    wrap_weight_errors,
)
from attncache.core.settings import RANDOM_WEIGHTS

StateDict = dict[str, Tensor]

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module", "encoder")
_WRAPPER_MODULES = re.compile(
    r"(?<![^.])(module|_orig_mod|_(forward|fsdp_wrapped|checkpoint_wrapped)_module)\."
)
"""The key segments that DDP, `torch.compile`, Lightning, FSDP and checkpointing insert."""


def build_uninitialised_model(factory: Callable[[], nn.Module], setting: str) -> Any:
    """Build `factory()` frozen, on the CPU, uninitialised. `setting` names its recipe section."""
    try:
        with torch.device("meta"):
            model = factory()
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        message = f"Cannot build [{setting}]: {error}. Check {setting}.model and {setting}.options."
        raise AttncacheError(message) from None
    model.to_empty(device="cpu")
    for module in model.modules():
        if init_buffers := getattr(module, "init_non_persistent_buffers", None):
            init_buffers()
    return model.eval().requires_grad_(False)


def load_weights(
    model: nn.Module, source: str, setting: str, convert: Callable[[StateDict], StateDict]
) -> str:
    """Fill every tensor of `model` from `source`, and return the hash of the values.

    Args:
        source: A file, a directory, `hf:OWNER/NAME[/FILE][@REVISION]`, `timm:NAME` or `random`.
        setting: The recipe section that contains `source`, for error messages.
        convert: Maps a checkpoint's keys to those of `model`.
    """
    expected, signature = model.state_dict(), None

    def convert_and_check(state: StateDict) -> StateDict:
        state = convert(state)
        check_state_dict(state, expected)
        return state

    if source == RANDOM_WEIGHTS:
        init_random_weights(model)
    else:
        with wrap_weight_errors(source, setting):
            files = resolve_weight_files(source)
            signature = get_file_signature(files)
            state = _read_files(files) if files else read_weights(source)
            model.load_state_dict(extract_model_state(state, convert_and_check))
    shapes = {name: tensor.shape for name, tensor in expected.items()}
    return get_cached_hash(lambda: hash_tensors(model.state_dict()), signature, shapes)


def extract_model_state(state: StateDict, convert: Callable[[StateDict], StateDict]) -> StateDict:
    """Apply `convert` to all of `state`, or else to the tensors under the one prefix that matches.

    Training scripts save a model under any key, along with optimisers, losses and other models.
    `convert` must raise `ValueError` or `KeyError` for tensors that do not match the model.
    """
    try:
        return convert(dict(state))
    except KeyError as error:
        mismatch = ValueError(f"its tensors do not match the model: {error} is missing")
    except ValueError as error:
        mismatch = error
    counts = Counter(name[: dot.end()] for name in state for dot in re.finditer(r"\.", name))
    matches: dict[str, StateDict] = {}
    for prefix in sorted(prefix for prefix, count in counts.items() if count > 8):
        if not prefix.startswith(tuple(matches)):
            with suppress(ValueError, KeyError):
                matches[prefix] = convert(strip_prefix(state, prefix))
    prefixes = [key for key in matches if not re.search(r"(\b|_)ema(\b|_)", key)] or [*matches]
    if len(prefixes) > 1:
        names = ", ".join(prefix[:-1] for prefix in prefixes)
        raise ValueError(f"it contains several matching models ({names}); save only one of them")
    if not prefixes:
        raise mismatch
    return matches[prefixes[0]]


def check_state_dict(state: StateDict, expected: StateDict) -> None:
    """Raise `ValueError` unless `state` has exactly the keys and shapes of `expected`."""
    check_incompatible_keys(
        missing=[name for name in expected if name not in state],
        unexpected=[name for name in state if name not in expected],
        reshaped=[
            f"{name} is {tuple(state[name].shape)}, not {tuple(tensor.shape)}"
            for name, tensor in expected.items()
            if name in state and state[name].shape != tensor.shape
        ],
    )


def check_incompatible_keys(**problems: Sequence[str]) -> None:
    """Raise `ValueError` if `problems` lists any missing, unexpected or reshaped tensor."""
    counts = [f"{len(keys)} {kind} (first: {keys[0]})" for kind, keys in problems.items() if keys]
    if counts:
        raise ValueError("its tensors do not match the model: " + "; ".join(counts))


def resolve_hub_directory(source: str, files: Sequence[str]) -> Path:
    """Return the directory `source`, or download `files` if `source` is an `hf:` repository."""
    if not source.startswith(HUB_PREFIX):
        if not Path(source).is_dir():
            raise FileNotFoundError("no such directory")
        return Path(source)

    def download_snapshot(repository: str, **options: Any) -> str:
        directory = snapshot_download(repository, allow_patterns=list(files), **options)
        if missing := [name for name in files if not (Path(directory) / name).exists()]:
            raise FileNotFoundError(f"the repository has no {missing[0]}")
        return directory

    return fetch_from_hub(source, download_snapshot)


def init_random_weights(model: nn.Module) -> None:
    """Fill `model` with machine-independent seeded values that preserve activation variance."""
    for name, tensor in model.named_parameters():
        bits = np.random.PCG64(generate_random_uint64(1, name)).random_raw(-(-tensor.numel() // 4))
        noise = torch.from_numpy(bits.view(np.int16)[: tensor.numel()]).view(tensor.shape)
        if name.endswith("bias"):
            mean, bound = 0.0, 0.02
        elif tensor.ndim == 1:
            mean, bound = 1.0, 0.1
        else:
            fan_in = tensor[0].numel() if name.endswith("weight") else tensor.shape[-1]
            mean, bound = 0.0, (3 / fan_in) ** 0.5
        tensor.detach().copy_(noise).mul_(bound / 2**15).add_(mean)


def hash_tensors(state: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the keys, shapes and fp32 values of `state`, for any file format."""
    sha256 = hashlib.sha256()
    for name in sorted(state):
        sha256.update(f"{name}{tuple(state[name].shape)}".encode())
        sha256.update(state[name].detach().float().contiguous().numpy().data)
    return sha256.hexdigest()


def rename_keys(state: StateDict, rules: Sequence[tuple[str, str]]) -> StateDict:
    """Apply each (pattern, replacement) of `rules` to every key of `state`, in order."""
    renamed = {}
    for name, tensor in state.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def strip_prefix(state: StateDict, *prefixes: str) -> StateDict:
    """Select the keys under the first of `prefixes` in `state` and strip it; all keys if none."""
    for prefix in prefixes:
        if part := {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}:
            return part
    return state


def read_weights(source: str) -> StateDict:
    """Read the tensors of `source`, without the key prefixes of training wrappers."""
    if source.startswith(TIMM_PREFIX):
        return timm.create_model(source.removeprefix(TIMM_PREFIX), pretrained=True).state_dict()
    return _read_files(resolve_weight_files(source))


def _read_files(files: Sequence[Path]) -> StateDict:
    state = {_WRAPPER_MODULES.sub("", k): v for path in files for k, v in _read_file(path).items()}
    if any("dino_head." in name or "dino_loss." in name for name in state):
        return strip_prefix(state, "teacher.")  # the network that DINO publishes
    return state


def _read_file(path: Path) -> StateDict:
    with path.open("rb") as file:
        header = file.read(9)
    if header[8:] == b"{":  # safetensors starts with an 8-byte length, then JSON
        return load_file(path)
    with torch.serialization.safe_globals([argparse.Namespace]):  # common in training scripts
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=header.startswith(b"PK"))
        except Exception:  # torch's message advises disabling weights_only
            raise ValueError(_describe_load_failure(path)) from None
    while isinstance(content, Mapping) and (
        key := next((key for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)), None)
    ):
        content = content[key]
    return _flatten_tensors(content)


def _flatten_tensors(content: object, prefix: str = "") -> StateDict:
    """Collect the tensors of the nested mappings in `content`, under dotted keys."""
    state: StateDict = {}
    for key, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(value, Tensor):
            state[f"{prefix}{key}"] = value
        else:
            state |= _flatten_tensors(value, f"{prefix}{key}.")
    return state


def _describe_load_failure(path: Path) -> str:
    objects = []
    with suppress(Exception):  # lists the pickle's globals without executing it
        objects = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    cause = f"contains {', '.join(objects[:3])}" if objects else "is corrupt, or contains objects"
    return (
        f"it {cause} besides tensors, which are never unpickled. Save only the tensors, with "
        "torch.save(model.state_dict(), PATH) in the program that wrote it"
    )
