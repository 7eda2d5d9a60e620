"""Text embeddings of class names, cached on disk between commands."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from attncache.core.errors import AttncacheError
from attncache.core.io import weight_files
from attncache.core.io.hashing import hash_json
from attncache.core.io.user_cache import get_cached_hash, read_cache_entry, write_cache_entry
from attncache.core.settings import RANDOM_WEIGHTS, StudentConfig
from attncache.models.text import TextTower, read_text_config, read_text_tower
from attncache.models.weights import hash_tensors


def compute_class_queries(
    student: StudentConfig, names: Sequence[str], templates: str, device: torch.device
) -> Tensor:
    """Return (K, C) unit queries on the CPU: the mean prompt embedding of each of `names`.

    `templates` is `plain`, `imagenet` or `region`. The tower is read only on a cache miss.
    """
    signature, identity = _identify_tower(student, "student")
    prefix = f"prompts-1/{hash_json([identity, templates, device.type])}"

    queries = {}
    for name in names if signature else ():
        if cached := read_cache_entry(f"{prefix}/{hash_json(name)}"):
            queries[name] = torch.frombuffer(bytearray(cached), dtype=torch.float32)
    if uncached := [name for name in dict.fromkeys(names) if name not in queries]:
        embedded, truncated = _embed_names(read_text_tower(student), uncached, templates, device)
        queries |= dict(zip(uncached, embedded, strict=True))
        for name in uncached:
            if signature and name not in truncated:  # those need the collision check every time
                write_cache_entry(f"{prefix}/{hash_json(name)}", queries[name].numpy().tobytes())
    return torch.stack([queries[name] for name in names])


def compute_vocabulary_queries(
    model: StudentConfig,
    words: Sequence[str],
    setting: str,
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """Return (K, C) unit queries on the CPU for many `words`, cached as a single entry."""
    signature, identity = _identify_tower(model, setting)
    key = f"vocabularies-1/{hash_json([identity, words, device.type, str(dtype)])}"
    if signature and (cached := read_cache_entry(key)):
        return torch.frombuffer(bytearray(cached), dtype=torch.float32).view(len(words), -1)
    queries, _ = _embed_names(read_text_tower(model, setting), words, "plain", device, dtype)
    if signature:
        write_cache_entry(key, queries.numpy().tobytes())
    return queries


def hash_text_tower(model: StudentConfig, setting: str) -> str:
    signature, identity = _identify_tower(model, setting)
    return get_cached_hash(
        lambda: hash_tensors(read_text_tower(model, setting).state), signature, identity
    )


def _identify_tower(model: StudentConfig, setting: str) -> tuple[Any, list[Any]]:
    """Return the file signature of `model.weights`, if any, and the tower's cache key."""
    with weight_files.wrap_weight_errors(model.weights, setting):
        files = weight_files.get_file_signature(weight_files.resolve_weight_files(model.weights))
        signature = RANDOM_WEIGHTS if model.weights == RANDOM_WEIGHTS else files
        settings = model.get_frozen_settings() | {"weights": None}
        return signature, [signature, settings, read_text_config(model)]


def _embed_names(
    tower: TextTower,
    names: Sequence[str],
    templates: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, set[str]]:
    """Return the queries of `names`, and the names that fill the context length of `tower`."""
    prompts = [prompt for name in names for prompt in fill_templates(name, templates)]
    tokens = tower.tokenize_prompts(prompts)
    truncated: dict[bytes, str] = {}
    for name, rows in zip(names, tokens.unflatten(0, (len(names), -1)), strict=True):
        key = rows.numpy().tobytes()
        if rows[:, -1].all() and (other := truncated.setdefault(key, name)) != name:
            raise AttncacheError(
                f"The class names {_shorten_name(other)!r} and {_shorten_name(name)!r} are equal "
                f"when truncated to {tokens.shape[1]} tokens. Shorten them, or reorder their words."
            )
    embeddings = normalize(tower.encode_tokens(tokens, device, dtype), dim=-1)
    queries = normalize(embeddings.unflatten(0, (len(names), -1)).mean(1), dim=-1)
    return queries.cpu(), set(truncated.values())


def _shorten_name(name: str) -> str:
    return name if len(name) <= 60 else f"{name[:30]}…{name[-29:]}"


def fill_templates(name: str, templates: str) -> list[str]:
    if templates == "plain":
        return [f"a photo of a {name}."]
    if templates == "imagenet":
        from open_clip import OPENAI_IMAGENET_TEMPLATES

        return [template(name) for template in OPENAI_IMAGENET_TEMPLATES]
    return list(_iter_region_prompts(name))


def _iter_region_prompts(name: str) -> Iterable[str]:
    """Yield ViLD's 63 prompts (Gu et al., 2022) for `name`, in DeCLIP's wording."""
    a, the = f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}", f"the {name}"
    my, one = f"my {name}", f"one {name}"
    yield from (f"There is {x} in the scene." for x in (a, the))
    yield from (f"This is a photo of {x} in the scene." for x in (a, the, one))
    yield from (f"itap of {x}." for x in (a, my, the))
    yield from (f"This is a photo of {x}." for x in (a, my, the, one, f"many {name}"))
    qualities = ("good", "bad", "bright", "dark", "low resolution", "cropped", "close-up")
    for kind in (*qualities, "jpeg corrupted", "blurry", "pixelated", "black and white"):
        yield from (f"This is a {kind} photo of {x}." for x in (a, the))
    for kind in ("nice", "cool", "weird", "small", "large", "clean", "dirty", "hard to see"):
        yield from (f"This is a photo of {x} {kind} {name}." for x in ("a", "the"))
    for kind in ("plastic", "toy", "plushie", "cartoon", "embroidered"):
        yield from (f"This is {x} {kind} {name}." for x in ("an" if kind[0] == "e" else "a", "the"))
    yield from (f"This is a painting of {x} {name}." for x in ("a", "the"))
