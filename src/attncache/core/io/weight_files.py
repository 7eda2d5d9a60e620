"""Find the files that a `weights` setting names, on disk or on the Hugging Face hub."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from attncache.core.errors import AttncacheError, summarize_error
from attncache.core.io.local_paths import LOCAL_PREFIX
from attncache.core.settings import RANDOM_WEIGHTS

HUB_PREFIX, TIMM_PREFIX = "hf:", "timm:"
OPEN_CLIP_CONFIG = "open_clip_config.json"
REVISIONS = {
    "facebook/sam-vit-base": "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
    "facebook/sam-vit-large": "6851e0441005b0fb96f2cc4dfac472f3d1b14af1",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "timm/ViT-B-16-SigLIP2": "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
    "timm/hrnet_w18.ms_aug_in1k": "7e2c5583769f54514fd87e3ba9de408e33eaba0f",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vit_base_patch14_reg4_dinov2.lvd142m": "3b06466a5548c52b8b98822e1390987695fcbf82",
    "timm/vit_base_patch16_clip_224.openai": "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    "timm/vit_large_patch14_reg4_dinov2.lvd142m": "f3c408e77602bb412aa65fb03dfa0d5f95cb3832",
}
"""The pinned commit of each default model, used when a source has no revision."""
MIN_FILE_AGE_SECONDS = 2.0
"""A newer file could change again within the resolution of its timestamps."""

_FILE_NAMES = (
    "model.safetensors",
    "open_clip_model.safetensors",
    "pytorch_model.bin",
    "open_clip_pytorch_model.bin",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)


class WeightsError(AttncacheError):
    """Weights that cannot be loaded. A caller may reuse `reason` with a more specific `hint`."""

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(reason, hint)
        self.reason, self.hint = reason, hint

    def __str__(self) -> str:
        return f"{self.reason} {self.hint}"


@contextmanager
def wrap_weight_errors(source: str, setting: str) -> Iterator[None]:
    """Convert any failure to find or read `source` to a `WeightsError` that names `setting`."""
    try:
        if source.startswith(LOCAL_PREFIX):
            raise FileNotFoundError("it was a local file, and its path on this machine is unknown")
        yield
    except Exception as error:  # each hub client and file format has its own error types
        raise WeightsError(
            f"Cannot load {setting}.weights = {source}: {summarize_error(error)}.",
            f"Use --set {setting}.weights=PATH for a local copy, or hf:OWNER/NAME for a hub model.",
        ) from error


def redact_source(source: str) -> str:
    """Reduce a local `source` to its base name. Hub and timm names are unchanged."""
    if source.startswith((HUB_PREFIX, TIMM_PREFIX)):
        return source
    if source.startswith(LOCAL_PREFIX):
        return source.removeprefix(LOCAL_PREFIX).rpartition("@")[0]
    return Path(source).name


def resolve_weight_files(source: str) -> list[Path]:
    """Return the file of `source`, a path or an `hf:` name, or all shards that its index lists.

    The list is empty for random weights, and for `timm:` names, which timm resolves.
    """
    if source == RANDOM_WEIGHTS or source.startswith(TIMM_PREFIX):
        return []
    main_file = _resolve_main_file(source)
    if not main_file.name.endswith(".index.json"):
        return [main_file]
    shards = set(json.loads(main_file.read_bytes())["weight_map"].values())
    return [resolve_sibling_file(source, Path(name).name) for name in sorted(shards)]


def resolve_sibling_file(source: str, name: str) -> Path:
    """Return the file `name` in the local or hub directory of the weights `source`."""
    if source.startswith(HUB_PREFIX):
        return _resolve_hub_file(source, str(Path(_parse_hub_source(source)[1]).parent / name))
    directory = Path(source) if Path(source).is_dir() else Path(source).parent
    is_local = source != RANDOM_WEIGHTS and not source.startswith((TIMM_PREFIX, LOCAL_PREFIX))
    if not is_local or not (directory / name).is_file():
        raise FileNotFoundError(f"its directory has no {name}")
    return directory / name


def read_sibling_config(source: str, name: str) -> dict[str, Any]:
    """Read the JSON file `name` in the directory of `source`; empty if it does not exist."""
    try:
        return dict(json.loads(resolve_sibling_file(source, name).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise ValueError(f"{name} in its directory is corrupt; repair or remove it") from None


def get_file_signature(files: Sequence[Path]) -> list[tuple[int, ...]] | None:
    """Return metadata that changes whenever `files` do; None if there are none or any is new."""
    stats = [path.stat() for path in files]
    if not stats or any(time.time() - stat.st_ctime < MIN_FILE_AGE_SECONDS for stat in stats):
        return None
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def fetch_from_hub(source: str, fetch: Callable[..., Any]) -> Path:
    """Call the hub download function `fetch`, online only if `source` is not cached.

    Raises:
        FileNotFoundError: The hub denied access, or does not have the file.
        ConnectionError: The request failed for any other reason.
    """
    repository, _, requested = _parse_hub_source(source)
    revision = requested or REVISIONS.get(repository)
    # A copy of the main branch counts too: existing caches and runs were made from it.
    for candidate in dict.fromkeys([revision, requested]):
        with suppress(FileNotFoundError):
            return Path(fetch(repository, revision=candidate, local_files_only=True))
    try:
        return Path(fetch(repository, revision=revision, local_files_only=False))
    except (hub.errors.HfHubHTTPError, hub.errors.LocalEntryNotFoundError) as error:
        # The client reports most HTTP errors as a connection failure, caused by the real error.
        cause = error if hasattr(error, "response") else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        error_type = FileNotFoundError if status in (401, 403, 404, 410, 451) else ConnectionError
        raise error_type("the hub request failed: " + " ".join(str(cause).split())) from error


def _resolve_main_file(source: str) -> Path:
    is_hub = source.startswith(HUB_PREFIX)
    if is_hub and (name := _parse_hub_source(source)[1]):
        return _resolve_hub_file(source, name)
    if not is_hub and not Path(source).is_dir():
        if not Path(source).is_file():
            raise FileNotFoundError("there is no such file or directory")
        return Path(source)
    errors = []
    for name in _FILE_NAMES:
        try:
            return resolve_sibling_file(source, name)
        except FileNotFoundError as error:
            errors.append(error)
    raise errors[0] if is_hub else FileNotFoundError(f"it has no {_FILE_NAMES[0]}")


def _resolve_hub_file(source: str, name: str) -> Path:
    repository, _, requested = _parse_hub_source(source)
    revision = requested or REVISIONS.get(repository)
    # Any other result marks a cached 404. Offline, only that shows that an optional file is absent.
    if not isinstance(hub.try_to_load_from_cache(repository, name, revision=revision), str | None):
        raise FileNotFoundError(f"the hub has no {name} in {repository}")
    return fetch_from_hub(source, lambda repo, **kwargs: hub.hf_hub_download(repo, name, **kwargs))


def _parse_hub_source(source: str) -> tuple[str, str, str | None]:
    """Split `hf:OWNER/NAME[/FILE][@REVISION]` into repository, file name and revision."""
    location, _, revision = source.removeprefix(HUB_PREFIX).partition("@")
    parts = location.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:]), revision or None
