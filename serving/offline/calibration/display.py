"""An evaluation's tables and ROC plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table
from sklearn.metrics import roc_curve

from serving.offline.calibration.evaluate import Trial
from serving.offline.calibration.metrics import RATE

LOWEST_RATE = 0.002  # of the plot's logarithmic axis


def _title(signal: str, split: str | None, spans: bool) -> str:
    how = f"held out by {split}" if split else "by the profile"
    return f"{signal}, {how}, {'with' if spans else 'without'} spans"


def print_result(result: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_title(result["signal"], result["split"], result["spans"]), style="bold")
    parts = [("all", result["all"]), *result["sources"].items()]
    table = _table("source", "rows", "method", "AUROC", "95%", "recall at 1%")
    for source, part in parts:
        first_cells = source, str(part["rows"])
        for method, found in part["methods"].items():
            if found["auroc"] is not None:
                interval = "{:.3f}-{:.3f}".format(*found["auroc_interval"])
                recall = _share(found["recall_at_1_percent"])
                table.add_row(*first_cells, method, f"{found['auroc']:.3f}", interval, recall)
                first_cells = "", ""
    for i, (method, mean) in enumerate(result["mean_auroc"].items()):
        if mean is not None:
            table.add_row("" if i else "(mean)", "", method, f"{mean:.3f}")
    if table.rows:
        console.print(table)
    if result["threshold"] is not None:
        console.print(f"Flagged at false_positive_rate: {RATE} (above {result['threshold']:.4f})")
        table = _table("source", "rows", "of label 0", "of label 1")
        for source, part in parts:
            shares = part["harmless_flagged"], part["positives_flagged"]
            table.add_row(source, str(part["rows"]), *map(_share, shares))
        console.print(table)
    elif not table.rows:
        console.print("The rows have one label, and the profile has no threshold for 1%.\n")


def plot(trials: Sequence[Trial], path: Path) -> None:
    """A row of two ROC plots for each pair of trials: with spans and without."""
    figure = Figure(figsize=(10, 2 * len(trials)), layout="constrained")
    for trial, axes in zip(trials, figure.subplots(len(trials) // 2, 2).flat, strict=True):
        for method, scores in trial.scores.items():
            false, true, _ = roc_curve(trial.labels, scores)
            axes.plot(false, true, label=method, linewidth=2.5 if method == trial.signal else 1.2)
        axes.axvline(RATE, color="grey", linestyle=":")
        axes.set(xscale="log", xlim=(LOWEST_RATE, 1), ylim=(0, 1.01))
        axes.set(xlabel="false-positive rate", ylabel="recall")
        axes.xaxis.set_major_formatter("{x:.0%}")
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.set_title(_title(trial.signal, trial.split, trial.spans), fontsize="medium")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=80)


def _table(*headers: str) -> Table:
    """With little padding, so that it fits in 80 columns."""
    return Table(*headers, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
