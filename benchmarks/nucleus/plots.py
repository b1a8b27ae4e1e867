"""Draw the results of experiments.py into docs/images.

python benchmarks/nucleus/plots.py
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

HERE = Path(__file__).parents[1]
STYLES = ("o-", "s--", "^-.", "D:", "v-")
LENGTH = "Passage length N (tokens)"


def result(name):
    return json.loads((HERE / "out" / f"nucleus-{name}.json").read_text())


def fits():
    return result("variability")["calibration"]["fits"]


def by_length(axes, ylabel):
    lengths = [fit["length"] for fit in fits()]
    axes.set(xscale="log", yscale="log", xlabel=LENGTH, ylabel=ylabel)
    axes.set_xticks(lengths, map(str, lengths))
    axes.set_xticks([], minor=True)
    return lengths


def variability(figure):
    axes = figure.subplots()
    for style, (kind, row) in zip(STYLES, result("variability")["kinds"].items(), strict=True):
        axes.plot(row["deviation_percentiles"], range(100, -1, -1), style, markevery=10, label=kind)
    threshold = next(fit["variability"] for fit in fits() if fit["length"] == 250)
    for at, name in ((threshold, "fitted criterion"), (1450, "1,450")):
        axes.axvline(at, color="0.4", linewidth=1)
        axes.text(at, 2, f" {name}", rotation=90, ha="right", va="bottom", color="0.3")
    axes.set(xlabel="Deviation of nucleus sizes (tokens)", xlim=(0, 1600))
    axes.set(ylabel="250-token passages above it (%)")
    axes.legend(loc=(0.55, 0.6))


def neighbours(figure):
    axes = figure.subplots()
    lengths = by_length(axes, "Distance (tokens)")
    nearest = np.array([np.percentile(d, [0, 50, 100]) for d in result("neighbours").values()])
    nearest = np.maximum(nearest, 10)
    axes.fill_between(lengths, nearest[:, 0], nearest[:, 2], alpha=0.15, label="nearest: range")
    axes.plot(lengths, nearest[:, 1], STYLES[0], color="C0", label="nearest: median")
    axes.plot(lengths, [fit["bound"] for fit in fits()], STYLES[1], color="C1", label="U(N)")
    whole = [fit["whole_fit_bound"] for fit in fits()]
    axes.plot(lengths, whole, STYLES[2], color="C2", label="U(N) from a fit to all pairs")
    axes.legend()


def bounds(figure):
    panels = figure.subplots(1, 2, sharey=True)
    for axes, group, title in zip(panels, ("kinds", "sizes"), ("By kind", "By size"), strict=True):
        for style, (name, curve) in zip(STYLES, result("bounds")[group].items(), strict=False):
            label = f"{int(name):,} tokens" if group == "sizes" else name
            axes.plot(list(map(int, curve)), list(curve.values()), style, label=label)
        by_length(axes, "U(N) (tokens)" if group == "kinds" else "")
        axes.set_title(title)
        axes.legend()


def recall(figure):
    for axes, method in zip(figure.subplots(1, 2, sharey=True), ("distance", "shape"), strict=True):
        for style, length in zip(STYLES, (100, 250, 1000), strict=False):
            rows = [row for row in result("recall") if row["length"] == length and method in row]
            shares = [100 * row[method] for row in rows]
            axes.plot([row["noise"] for row in rows], shares, style, label=f"{length:,} tokens")
        axes.set(xscale="log", xlabel="Deviation of simulated error (tokens)", title=f"By {method}")
        axes.set_xticks([5, 25, 100, 400, 1600], ["5", "25", "100", "400", "1,600"])
    figure.axes[0].set_ylabel("Variable passages found (%)")
    figure.axes[0].legend()


if __name__ == "__main__":
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    plt.rcParams.update({"legend.frameon": False, "lines.markersize": 4, "font.size": 9})
    for draw in (variability, neighbours, bounds, recall):
        figure = plt.figure(figsize=(7.5, 3.4), layout="constrained")
        draw(figure)
        figure.savefig(
            HERE.parent / "docs" / "images" / f"fingerprint-{draw.__name__}.png", dpi=120
        )
