"""The picture of `apply --plot`."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gaussnode.cli.inputs import Columns
from gaussnode.cli.messages import Failure, note
from gaussnode.wire.documents import Array, Document

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RESULTS = {
    "anomaly": ["score", "outlier"],
    "mixture": ["component"],
    "regression": ["mean", "lower", "upper"],
    "volatility": ["lower", "upper"],
}
FORMATS = (".png", ".svg", ".pdf")
# More than a picture has pixels across. Past this, points are drawn small, and as one image in any format.
MANY_POINTS = 4000
# A value this many times the spread of the rest away from them, such as −9999, would squeeze them into a line.
FAR_SPREADS = 10


class Data(NamedTuple):
    columns: Columns
    y_name: str | None
    y: Array | None
    is_returns: bool | None
    level: float | None


def require_possible(path: str) -> None:
    if Path(path).suffix.lower() not in FORMATS:
        raise Failure(f"--plot takes the name of a file that ends in {', '.join(FORMATS)}.")
    if not find_spec("matplotlib"):
        raise Failure("--plot needs matplotlib. Run `make install`, or `pip install matplotlib`.")


def draw(path: str, kind: str, data: Data, answers: Document) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # A name is text, even with $ in it, and even if the font lacks its letters.
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(8, 3.5), layout="constrained")
        axes = figure.subplots()
        {"anomaly": _scores, "mixture": _clusters, "regression": _line, "volatility": _series}[kind](
            axes, data, answers
        )
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper left", ncols=5, frameon=False)
        figure.savefig(path, dpi=110)


def _scores(axes: "Axes", data: Data, answers: Document) -> None:
    score, outlier = answers["score"], answers["outlier"]
    rows = np.arange(1, len(score) + 1)
    _points(axes, rows[~outlier], score[~outlier], f"normal ({(~outlier).sum():,})", "C0")
    _points(axes, rows[outlier], score[outlier], f"outlier ({outlier.sum():,})", "C3", "x")
    axes.set(xlabel="row", ylabel="score")
    if score.max() > 100:
        axes.set_yscale("symlog", linthresh=10)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:g}")


def _clusters(axes: "Axes", data: Data, answers: Document) -> None:
    """On the two columns that part them best."""
    component = answers["component"]
    whole = {name: each for name, each in data.columns.items() if isinstance(each, np.ndarray)}
    columns = {name: _near(each) for name, each in whole.items()}
    best = sorted(columns, key=lambda name: -_share_between(columns[name], component))[:2]
    shown = {name: each for name, each in columns.items() if name in best}
    if len(shown) == 1:
        shown = {"row" if "row" not in shown else "line": np.arange(1.0, len(component) + 1)} | shown
    (x_name, x), (y_name, y) = shown.items()
    _note_hidden(*((whole[name], each) for name, each in shown.items() if name in columns))
    for index in np.unique(component):
        _points(axes, x[component == index], y[component == index], f"component {index}", f"C{index % 10}")
    axes.set(xlabel=x_name, ylabel=y_name)


def _share_between(values: Array, groups: Array) -> float:
    known = ~np.isnan(values)
    if not known.any() or not values[known].std():
        return 0.0
    sums = np.bincount(groups[known], (values[known] - values[known].mean()) / values[known].std())
    return float((sums**2 / np.bincount(groups[known]).clip(1)).sum() / known.sum())


def _line(axes: "Axes", data: Data, answers: Document) -> None:
    """Against the one input, or with several, against the prediction."""
    (name, x), *others = data.columns.items()
    if others or not isinstance(x, np.ndarray):
        name, x = "predicted mean", answers["mean"]
    _band(axes, x, data, answers, is_smooth=not others)
    axes.set(xlabel=name, ylabel=data.y_name or "y")


def _series(axes: "Axes", data: Data, answers: Document) -> None:
    _band(axes, np.arange(1.0, len(answers["lower"]) + 1), data, answers, is_smooth=True)
    axes.set(xlabel="row", ylabel=f"log return of {data.y_name}" if data.is_returns else data.y_name)


def _band(axes: "Axes", along: Array, data: Data, answers: Document, is_smooth: bool) -> None:
    x, label = _near(along), f"{100 * (data.level or 0.95):g}% interval"
    order = x.argsort()[: np.count_nonzero(~np.isnan(x))]
    order = order[np.linspace(0, len(order) - 1, min(len(order), MANY_POINTS)).astype(int)]
    edges = x[order], answers["lower"][order], answers["upper"][order]
    if is_smooth and len(np.unique(x[order])) > 1:
        axes.fill_between(*edges, alpha=0.25, linewidth=0, label=label)
    else:
        axes.vlines(*edges, alpha=0.25, label=label)
    if "mean" in answers:
        axes.plot(x[order], answers["mean"][order], label="mean")
    if data.y is None:
        return _note_hidden((along, x))
    _points(axes, x, y := _near(data.y), "observed", "0.25")
    return _note_hidden((along, x), (data.y, y))


def _points(axes: "Axes", x: Array, y: Array, label: str, colour: str, marker: str = ".") -> None:
    # Many points would hide a band, so they go faintly behind it.
    style: Document = (
        {"markersize": 1.5, "alpha": 0.3, "zorder": 0, "rasterized": True}
        if len(x) > MANY_POINTS and marker == "."
        else {"markersize": 4}
    )
    axes.plot(x, y, marker, color=colour, label=label, **style)


def _near(values: Array) -> Array:
    """With NaN for the far ones."""
    low, high = np.nanpercentile(values, [5, 95], method="nearest")
    reach = FAR_SPREADS * (high - low) or np.inf
    return np.where((values < low - reach) | (values > high + reach), np.nan, values)


def _note_hidden(*pairs: tuple[Array, Array]) -> None:
    if hidden := np.any([np.isnan(shown) & ~np.isnan(whole) for whole, shown in pairs], axis=0).sum():
        note(f"Rows too far out to be in the picture: {hidden:,}.")
