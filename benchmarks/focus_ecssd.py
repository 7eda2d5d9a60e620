"""Train `focus-demo` on ECSSD's first pairs by name, and compare it with two baselines on the rest.

All three use the same cached DINOv2 features. The baselines are the PCA mask and a linear probe.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, binary_cross_entropy_with_logits

from attncache.cli.printing import print_table
from attncache.data.sampler import BatchRequest
from attncache.methods.focus.loader import FocusLoader
from attncache.methods.focus.masks import BinaryMask, GreyMask, find_pairs, read_ground_truth
from attncache.methods.focus.metrics import aggregate_metrics, compute_image_metrics
from attncache.methods.focus.model.network import compute_valid_mask
from attncache.methods.focus.model.pca import PCA_THRESHOLD, compute_principal_component
from attncache.methods.focus.predict import FocusPredictor, resize_to_image
from attncache.methods.focus.records import ForegroundScores
from attncache.methods.focus.train import extract_features, train_focus
from attncache.train.batch import Batch

PENALTIES = (1e-3, 1e-2, 1e-1, 1.0)
COLUMNS = ("s_measure", "e_mean", "f_max", "f_weighted", "mae", "ber")


class Case(NamedTuple):
    batch: Batch
    """A batch of one image."""
    ground_truth: BinaryMask

    def get_features(self) -> tuple[Tensor, Tensor]:
        """Return the (1, h, w, D) features, and the mask of those that are not padding."""
        shape = (round(self.batch["dino"].shape[1] ** 0.5),) * 2
        return self.batch["dino"].float().unflatten(1, shape), compute_valid_mask(
            self.batch["extent"], shape
        )

    def upsample_cells(self, cells: Tensor) -> Tensor:
        input_shape, extent = self.batch["image"].shape[1:3], self.batch["extent"][0].numpy()
        return resize_to_image(cells[None], input_shape, extent, self.ground_truth.shape[::-1])[
            0, 0
        ]


Method = Callable[[Case], GreyMask]


def predict_pca_mask(case: Case) -> GreyMask:
    component = case.upsample_cells(compute_principal_component(*case.get_features()))
    return 255 * (component > PCA_THRESHOLD).byte().numpy()


def fit_linear_probe(cases: Sequence[Case], penalty: float) -> Method:
    """Fit a logistic regression from a patch's features to its foreground fraction."""
    inputs, fractions = [], []
    for case in cases:
        features, valid = case.get_features()
        foreground, background = adaptive_avg_pool2d(
            case.batch["masks"].float(), valid.shape[1:]
        ).unbind(1)
        inputs.append(features[valid])
        fractions.append((foreground / (foreground + background))[valid])
    x, y = torch.cat(inputs), torch.cat(fractions)
    weight, bias = torch.zeros(x.shape[1], requires_grad=True), torch.zeros(1, requires_grad=True)
    solver = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        solver.zero_grad()
        value = binary_cross_entropy_with_logits(x @ weight + bias, y)
        (value := value + penalty * weight.square().sum()).backward()
        return value

    @torch.no_grad()
    def predict(case: Case) -> GreyMask:
        logits = case.upsample_cells(case.get_features()[0] @ weight + bias)
        return (255 * logits.sigmoid()).round().byte().numpy()

    solver.step(compute_loss)
    return predict


def select_penalty(cases: Sequence[Case]) -> float:
    """Select by the S-measure on the last fifth of `cases`, after fitting on the others."""
    split = len(cases) * 4 // 5

    def score_held_out(penalty: float) -> float:
        probe = fit_linear_probe(cases[:split], penalty)
        return aggregate_metrics(
            [compute_image_metrics(probe(case), case.ground_truth) for case in cases[split:]]
        ).s_measure

    return max(PENALTIES, key=score_held_out)


def load_cases(data: Path, count: int, predictor: FocusPredictor, cache: Path) -> dict[str, Case]:
    pairs, _ = find_pairs(data / "images", data / "ground_truth_mask", "image", paired_only=False)
    by_name = {pair.file.name: pair for pair in pairs[:count]}
    loader = FocusLoader(by_name, predictor.recipe, torch.device("cpu"))
    loader.attach_cache(extract_features(loader, data / "images", cache, predictor.device))
    return {
        name: Case(loader.load_batch(BatchRequest([name], 0)), read_ground_truth(pair.mask))
        for name, pair in by_name.items()
    }


def compare_methods(
    data: Path, out: Path, train: int, test: int, recipe: str, overrides: Sequence[str]
) -> dict[str, Any]:
    start = time.process_time()
    summary = train_focus(
        data / "images",
        data / "ground_truth_mask",
        out / "run",
        recipe=recipe,
        overrides=overrides,
        cache=out / "cache",
        limit=train,
    )
    cpu_seconds = time.process_time() - start
    predictor = FocusPredictor(out / "run", precision="fp32")
    by_name = load_cases(data, train + test, predictor, out / "cache")
    training, scored = list(by_name.values())[:train], dict(list(by_name.items())[train:])

    def predict_focus(case: Case) -> GreyMask:
        sample = {name: value[0].numpy() for name, value in case.batch.items()}
        return predictor.predict_mask(sample, case.ground_truth.shape[::-1])

    penalty = select_penalty(training)
    methods = {
        "pca": predict_pca_mask,
        "probe": fit_linear_probe(training, penalty),
        "focus": predict_focus,
    }
    rows: dict[str, ForegroundScores] = {}
    s_measures: dict[str, list[float]] = {}
    for method, predict in methods.items():
        maps = {name: predict(case) for name, case in scored.items()}
        (out / method).mkdir(exist_ok=True)
        for name, grey in maps.items():
            Image.fromarray(grey).save((out / method / name).with_suffix(".png"))
        binary = {name: (grey > 127) * np.uint8(255) for name, grey in maps.items()}
        for row, greys in ((method, maps), (f"{method}, binary", binary))[: 1 + (method != "pca")]:
            measures = [
                compute_image_metrics(greys[name], case.ground_truth)
                for name, case in scored.items()
            ]
            rows[row], s_measures[row] = (
                aggregate_metrics(measures),
                [m["s_measure"] for m in measures],
            )

    resamples = np.random.default_rng(0).integers(len(scored), size=(10_000, len(scored)))
    differences = {
        row: np.subtract(s_measures["focus"], s_measures[row]) for row in rows if row != "focus"
    }
    return {
        "cpu_seconds": cpu_seconds,
        "steps": summary.steps,
        "threads": torch.get_num_threads(),
        "random_weights": summary.random_weights,
        "probe_penalty": penalty,
        "rows": {row: asdict(scores) for row, scores in rows.items()},
        "lead_ci95": {
            row: np.percentile(difference[resamples].mean(1), [2.5, 97.5]).tolist()
            for row, difference in differences.items()
        },
    }


def main(
    data: Annotated[Path, typer.Argument(help="Contains images/ and ground_truth_mask/.")],
    out: Path,
    train: int = 150,
    test: int = 50,
    recipe: str = "focus-demo",
    overrides: Annotated[list[str] | None, typer.Option("--set")] = None,
) -> None:
    result = compare_methods(data, out, train, test, recipe, overrides or ())
    print(
        "{steps} steps; extraction and training took {cpu_seconds:.0f} s of CPU time on {threads} "
        "thread(s); the probe's penalty is {probe_penalty}".format(**result)
    )
    table = [["", *COLUMNS, "FOCUS's lead in S, 95%"]]
    for row, scores in result["rows"].items():
        difference = " to ".join(f"{end:+.3f}" for end in result["lead_ci95"].get(row, ()))
        table.append([row, *(f"{scores[name]:.3f}" for name in COLUMNS), difference])
    print_table(table)
    (out / "scores.json").write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    typer.run(main)
