"""Priming (Rosenfeld, Biparva and Tsotsos, 2018): a cue sets a gain for each channel."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from attncache.core.config import Config, validate_config
from attncache.core.errors import AttncacheError
from attncache.models.weights import hash_tensors
from attncache.runs.serialization import SavedModel, open_saved_model
from attncache.runtime.device import autocast

PRIME_TASK = "prime"
HookPoints = Mapping[str, tuple[nn.Module, int, int]]
"""Hook points by name, in execution order: (module, channel count, channel axis)."""
CueKind = Literal["classes", "text"]
CueMode = Literal["present", "single"]


class PrimerArchitecture(Config):
    sites: dict[str, int]
    """Channel count by hook point."""
    cue: CueKind
    length: int
    """Cue length: the class count, or the text embedding width."""
    mode: CueMode
    classes: list[tuple[str, ...]]
    """Training classes in index order, each with its synonyms."""


class Primer(nn.Module):
    """Maps a cue to per-channel gains at a student's hook points."""

    saved: SavedModel
    """Set by `load_primer`."""
    weights_sha256: str
    queries: Tensor
    owners: Tensor

    def __init__(self, config: PrimerArchitecture, queries: Tensor, owners: Tensor) -> None:
        """Start with zero gains. `queries` and their classes, `owners`, are saved as buffers."""
        super().__init__()
        self.architecture = config
        self.gains = nn.ParameterDict(
            {_to_key(name): torch.zeros(n, config.length) for name, n in config.sites.items()}
        )
        self.register_buffer("queries", queries)
        self.register_buffer("owners", owners)

    @contextmanager
    def apply_gains(self, sites: HookPoints, cue: Tensor) -> Iterator[None]:
        """Apply the gains of `cue` at `sites`: (n,) for all inputs, or (B, n), one per input."""
        with ExitStack() as hooks:
            for site in self.architecture.sites:
                module, _, axis = sites[site]
                matrix = self.gains[_to_key(site)]
                with autocast(matrix.device):
                    gains = torch.atleast_2d(cue).to(matrix) @ matrix.T
                hook = partial(_scale_channels, gains, axis)
                hooks.enter_context(module.register_forward_hook(hook))
            yield


def select_hook_points(sites: HookPoints, choice: str | Sequence[str]) -> dict[str, int]:
    """Return the channel count of each site in `choice`: all, early, late, last, or names."""
    names, half = list(sites), (len(sites) + 1) // 2
    groups = {"all": names, "early": names[:half], "late": names[half:], "last": names[-1:]}
    words = choice.split(",") if isinstance(choice, str) else choice
    words = [word.strip().lower() for word in words if word.strip()]
    selected = {name for word in words for name in groups.get(word, [word])}
    if not selected or selected - sites.keys():
        raise AttncacheError(
            f"primer.sites has the unknown site {min(selected - sites.keys(), default=choice)!r}. "
            f"Expected all, early, late, last, or any of {', '.join(names)}."
        )
    return {name: sites[name][1] for name in names if name in selected}


def compute_cue_vectors(cued: Tensor, embeddings: Tensor | None) -> Tensor:
    """Return (..., K) multi-hot `cued`, or the mean of its classes' (K, C) `embeddings`."""
    if embeddings is None:
        return cued
    with autocast(cued.device):
        return cued @ embeddings / cued.sum(-1, keepdim=True).clamp(min=1)


def load_primer(run: str | Path) -> Primer:
    """Load `run`, a finished run of `prime train` or one of its checkpoints."""
    saved = open_saved_model(run, PRIME_TASK)
    config = validate_config(PrimerArchitecture, saved.settings["primer"], "primer")
    state = saved.read_tensors("model.addon.")
    empty = torch.empty(0)  # `load_into_model` reports missing tensors by name
    primer = Primer(config, state.get("queries", empty), state.get("owners", empty))
    primer.saved = saved
    primer.weights_sha256 = hash_tensors(saved.load_into_model(primer, "model.addon."))
    return primer.requires_grad_(False)


def _to_key(site: str) -> str:
    return site.replace(".", "_")


def _scale_channels(gains: Tensor, axis: int, module: nn.Module, inputs: Any, x: Tensor) -> Tensor:
    """x + α·x for (B or 1, C) `gains` α. Unlike (1 + α)·x, it retains small α in half precision."""
    shape = [len(gains)] + [1] * (x.ndim - 1)
    shape[axis] = -1
    return torch.addcmul(x, gains.to(x.dtype).view(shape), x)
