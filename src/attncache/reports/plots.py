"""A report's plots: the differences between experiments, and the loss curves."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle

import numpy as np
from matplotlib import color_sequences, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from attncache.reports.compare import METRIC_TITLES, ReportRow
from attncache.reports.experiments import ExperimentConfig
from attncache.reports.tables import list_baselines
from attncache.runs.run_directory import FinishedRun

DIFFERENCES_LEGEND = (
    "Thick bars are paired 95% intervals over images, and thin whiskers those over seeds. "
    "A hollow point is within noise."
)
CURVES_PER_ROW, POINTS_PER_CURVE = 4, 40
_COLOUR = "#1f5fa8"
_LINE_COLOURS = [*map(to_hex, color_sequences["tab10"] + color_sequences["tab20"][1::2])]


@dataclass(frozen=True)
class LossPlot:
    """The loss plot as a data URL. The page renders the legend, using the browser's fonts."""

    url: str
    colours: dict[str, str]


def plot_differences(rows: Sequence[ReportRow], random_weights: bool) -> Figure | None:
    """Plot one panel per baseline, with the gain of each of `rows` over it."""
    rows = [row for row in rows if row.against]
    if not (baselines := list_baselines(rows)):
        return None
    figure = Figure((2.2 + 2.4 * len(baselines), 1.1 + 0.3 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(baselines), sharey=True, squeeze=False)[0]
    for axes, baseline in zip(panels, baselines, strict=True):
        axes.axvline(0, color="0.4", linewidth=0.8)
        for y, row in enumerate(rows):
            if (difference := row.against.get(baseline)) is None:
                continue
            gain, face = difference.gain, "white" if difference.within_noise else _COLOUR
            axes.hlines(y, difference.low, difference.high, _COLOUR, linewidth=5, alpha=0.35)
            if difference.seed_ci95 is not None:
                axes.errorbar(gain, y, xerr=difference.seed_ci95, c=_COLOUR, lw=0.8, capsize=2.5)
            axes.plot(gain, y, "o", color=_COLOUR, markerfacecolor=face, markersize=5, zorder=3)
        axes.set_title(f"Against {baseline}", fontsize="medium")
        axes.set_xlabel(f"{METRIC_TITLES[rows[0].metric]}, points")
        axes.locator_params(axis="x", nbins=4)
        axes.grid(axis="y", color="0.92")
        axes.set_axisbelow(True)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    labels = [str(ExperimentConfig(row.arm, row.settings)) for row in rows]
    panels[0].set_yticks(range(len(rows)), labels, parse_math=False)
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.set_figwidth(0.08 * max(map(len, labels)) + 2.4 * len(baselines) + 0.3)
    if random_weights:
        figure.suptitle("Made with random weights", fontsize="medium")
    return figure


def plot_loss_curves(experiments: Mapping[str, Sequence[FinishedRun]]) -> LossPlot | None:
    """Plot each loss against the step, averaged over repeats and neighbouring steps."""
    logs = {
        name: [line for run in runs for line in run.read_metrics()]
        for name, runs in experiments.items()
    }
    terms = [term for run in chain(*experiments.values()) for term in run.read_term_names()]
    logged = {name for lines in logs.values() for line in lines for name in line}
    names = [name for name in dict.fromkeys(["loss", *terms, "held_out_loss"]) if name in logged]
    if not names:
        return None
    colours = dict(zip(experiments, cycle(_LINE_COLOURS)))
    rows = math.ceil(len(names) / CURVES_PER_ROW)
    columns = math.ceil(len(names) / rows)
    figure = Figure((3.1 * columns, 2.6 * rows), layout="constrained")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, index)
        for experiment, lines in logs.items():
            points = np.array(sorted((line["step"], line[name]) for line in lines if name in line))
            if len(points):
                bins = np.array_split(points, min(POINTS_PER_CURVE, len(np.unique(points[:, 0]))))
                steps, values = np.array([part.mean(0) for part in bins]).T
                axes.plot(steps, values, ".-", markersize=2, color=colours[experiment])
        axes.set_title(name.replace("_", " "), parse_math=False)
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    return LossPlot(to_data_url(figure), colours)


def to_data_url(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=192)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def to_pdf_bytes(figure: Figure) -> bytes:
    """Use TrueType fonts, which conferences require, and omit the date for reproducibility."""
    file = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()
