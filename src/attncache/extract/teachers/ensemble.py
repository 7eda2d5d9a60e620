"""A second vision-language model, whose patch predictions are mixed into the student's features.

Two models' features lie in different spaces and cannot be averaged, but their word scores can.
Each patch feature is therefore shifted, by least squares, to give a vocabulary the average scores.
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid
from attncache.core.io.hashing import hash_json
from attncache.core.settings import StudentConfig
from attncache.models.prompts import compute_vocabulary_queries, hash_text_tower
from attncache.models.student import VitStudent
from attncache.models.text import NoTextTowerError
from attncache.runtime.device import autocast

RIDGE_PENALTY = 0.03
"""As a fraction of the mean variance of the student's text embeddings."""


class EnsembleConfig(StudentConfig):
    """A CLIP or SigLIP model, with the same settings as a student."""

    grid: int = Field(ge=2, le=128)
    """The model's token count along the image's long side."""
    share: float = Field(gt=0, le=1)
    """The model's weight in the average."""
    words: int = Field(ge=2, le=3000)
    """The size of the vocabulary."""


class Ensemble(nn.Module):
    """The second model, with the projections of its features into the student's space."""

    student_projection: Tensor
    second_projection: Tensor

    def __init__(
        self,
        config: EnsembleConfig,
        student: StudentConfig,
        setting: str,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.config, self.words = config, list_common_nouns(config.words)
        second_config = StudentConfig(**config.model_dump(include=set(StudentConfig.model_fields)))
        self.model = VitStudent(second_config, setting=setting)
        self.model.cache_position_embeddings(antialias=False)
        towers = {"student": student, setting: second_config}
        try:
            hashes = [hash_text_tower(model, name) for name, model in towers.items()]
        except NoTextTowerError:
            raise AttncacheError(
                f"{setting} needs a text tower in both student.weights and {setting}.weights. "
                f"Pass files with both towers, or --set {setting}=false."
            ) from None
        queries, second_queries = (
            compute_vocabulary_queries(model, self.words, name, device, dtype)
            for name, model in towers.items()
        )
        self.register_buffer("student_projection", fit_projection(queries, queries))
        self.register_buffer("second_projection", fit_projection(second_queries, queries))
        self.details = {
            "weights_sha256": self.model.weights_sha256,
            "text_towers_sha256": hashes,
            "vocabulary": hash_json(self.words),
        }
        """The values besides the recipe that determine the output."""

    def forward(self, features: Tensor, images: Tensor, grid: Grid) -> Tensor:
        """Mix into the student's (B, N, C) unit `features` of the uint8 (B, H, W, 3) `images`."""
        second = self.compute_dense_features(images, grid)
        with autocast(features.device):
            change = second @ self.second_projection - features @ self.student_projection
        return normalize(features + self.config.share * change, dim=-1)

    def compute_dense_features(self, images: Tensor, grid: Grid) -> Tensor:
        """Compute the second model's unit features on its native grid, and resize to `grid`."""
        native = Grid(*(max(1, round(length * self.config.grid / max(grid))) for length in grid))
        size = native.get_pixel_size(self.model.patch)[::-1]
        pixels = interpolate(self.model.normalise(images), size, mode="bicubic", antialias=True)
        maps = normalize(self.model(pixels).dense.float(), dim=-1).mT.unflatten(2, native)
        return normalize(interpolate(maps, tuple(grid), mode="bilinear").flatten(2).mT, dim=-1)


def fit_projection(source: Tensor, target: Tensor) -> Tensor:
    """Fit the matrix M for which x·M scores the words of `target` as x scores those of `source`.

    A softmax is invariant to the words' mean, so both sets of embeddings are centred.

    Args:
        source: (words, C'), one text tower's embeddings.
        target: (words, C), another's.
    """
    source, target = (x.double() - x.double().mean(0) for x in (source, target))
    covariance = target.T @ target
    ridge = RIDGE_PENALTY * covariance.diagonal().mean() * torch.eye(len(covariance))
    return torch.linalg.solve(covariance + ridge, target.T @ source).T.float()


def list_common_nouns(count: int) -> list[str]:
    """List the `count` most frequent one-word ImageNet-21k class names.

    CLIP's tokenizer assigns its ids in order of frequency.
    """
    from open_clip.tokenizer import SimpleTokenizer
    from timm.data import ImageNetInfo

    ranks = SimpleTokenizer().encoder
    synonyms = ImageNetInfo("imagenet-22k").label_descriptions()
    names = {name for line in synonyms for name in line.split(", ")[:2] if len(name) > 2}
    words = [name for name in names if f"{name}</w>" in ranks]
    return sorted(words, key=lambda word: ranks[f"{word}</w>"])[:count]
