"""Controls for priming: free viewing, pruning, and uninformative cues."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image

from attncache.core.io.hashing import generate_permutation, generate_random_uint64
from attncache.data.labelled.labels import Labels
from attncache.eval.addon_scoring import Variant
from attncache.eval.result import CONTROLS
from attncache.methods.priming.noise import add_gaussian_noise
from attncache.methods.priming.predictor import PrimedPredictor, decode_pruned

PRIMING_VARIANT = "priming"
CONSTANT_CUE = CONTROLS[PRIMING_VARIANT]


class ControlEvaluator:
    """Segments each image under its true cue and under each control."""

    def __init__(
        self,
        primed: PrimedPredictor,
        present: Mapping[str, list[int]],
        noise: Sequence[float],
        prune: str,
    ) -> None:
        """`present` maps each image name to its ground-truth class indices."""
        self.primed, self.present, self.noise, self.prune = primed, present, noise, prune
        cues = torch.cat([primed.build_cues(cued) for cued in present.values()])
        self.mean_cue = cues.sum(0) / max(len(cues), 1)
        names = list(present)
        order = [names[index] for index in generate_permutation(len(names), "shuffled cues")]
        self.shuffled_names = dict(zip(order, order[1:] + order[:1], strict=True))

    def predict_variants(self, name: str, image: Image.Image) -> dict[Variant, Labels]:
        """Return the label map of each variant. The first is free viewing without noise."""
        primed, predictor = self.primed, self.primed.predictor
        cued, prune = self.present[name], self.prune
        maps: dict[Variant, Labels] = {}
        for sigma in self.noise:
            rng = np.random.default_rng(generate_random_uint64(2, "noise", name))
            noisy = add_gaussian_noise(image, sigma, rng)
            free = predictor.encode_image(noisy)
            constant = primed.encode_image(noisy, self.mean_cue)
            result, pruned_result = primed.segment_image(noisy, cued, (None, prune))
            results = {
                "free viewing": predictor.decode_features(free),
                "pruning": decode_pruned(predictor, free, cued, prune),
                PRIMING_VARIANT: result,
                f"{PRIMING_VARIANT} and pruning": pruned_result,
                CONSTANT_CUE: predictor.decode_features(constant),
                f"{CONSTANT_CUE} and pruning": decode_pruned(predictor, constant, cued, prune),
            }
            if (other := self.shuffled_names[name]) != name:
                (results["shuffled cue"],) = primed.segment_image(noisy, self.present[other])
            maps |= {Variant(title, sigma): output.labels for title, output in results.items()}
        return maps
