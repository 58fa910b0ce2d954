"""`gaussnode fit`: from a file to a model."""

import argparse
import json
from typing import Any

import numpy as np
from tqdm import tqdm

from gaussnode.cli import inputs
from gaussnode.cli.arguments import DEFAULT_COMPONENTS, route_options
from gaussnode.cli.calls import call
from gaussnode.cli.messages import Failure, listed, note
from gaussnode.errors import quoted
from gaussnode.files.columns import text_of
from gaussnode.files.sheet import Sheet
from gaussnode.wire.documents import Array, Document

# Returns are nearly unrelated to the one before, and a random walk of 50 steps has a correlation of about 0.9.
PRICE_CORRELATION, FEWEST_PRICES = 0.8, 20


def run(options: argparse.Namespace) -> None:
    kind = options.kind
    fields: Document = {"components": DEFAULT_COMPONENTS} if kind == "mixture" else {}
    fields |= route_options(options, kind) | {"outputs": ["model", "outlier", "converged"]}
    sheet = inputs.sheet_from(options)
    y_name = _y_name(sheet, options)
    if y_name:
        fields["y"] = _series(sheet, y_name, options.returns) if kind == "volatility" else inputs.numbers(sheet, y_name)
    if kind != "volatility":
        fields["x"] = inputs.as_table(_columns(sheet, options, y_name))
    result = _fit_with_bar(options.url, kind, fields)
    note(_summary(result, list(fields.get("x", ())), y_name))
    if not result["converged"]:
        note("The fit ran out of sweeps or time before it converged.")
    # In ASCII, which every shell writes to a file unchanged.
    print(json.dumps(_plain(result["model"]) | ({"y_name": y_name} if y_name else {})))


def _y_name(sheet: Sheet, options: argparse.Namespace) -> str | None:
    if options.kind == "volatility":
        return inputs.series_name(sheet, options)
    if options.kind == "regression" and not options.y:
        raise Failure(f"Name the column to predict with --y. The file has {listed(list(sheet.columns))}.")
    return inputs.found(sheet, [options.y])[0] if options.y else None


def _columns(sheet: Sheet, options: argparse.Namespace, y_name: str | None) -> inputs.Columns:
    is_regression, labels = options.kind == "regression", inputs.found(sheet, options.categories or [])
    if options.columns:
        read = inputs.values if is_regression else inputs.numbers
        names = inputs.found(sheet, options.columns)
        columns = {name: read(sheet, name) for name in names if name != y_name and name not in labels}
    else:
        columns = inputs.usable(sheet, options.kind, [y_name, *labels], categories=is_regression)
    columns |= {name: text_of(sheet, name) for name in labels if name != y_name}
    if not columns:
        raise Failure(f"The model has no column to use, of {listed(list(sheet.columns))}. Name some with --columns.")
    return columns


def _series(sheet: Sheet, name: str, returns: bool | None) -> Array:
    y = inputs.numbers(sheet, name)
    if returns:
        return inputs.log_returns(sheet, name, y)
    known = y[~np.isnan(y)]
    # Ranks, of the values that moved: neither a fill value nor a stuck run then decides it.
    ranks = known[np.diff(known, prepend=np.nan) != 0].argsort(kind="stable").argsort()
    if len(ranks) >= FEWEST_PRICES and np.corrcoef(ranks[1:], ranks[:-1])[0, 1] > PRICE_CORRELATION:
        if (known > 0).all():
            raise inputs.prices_refused(name)
        note(f"{quoted(name)} wanders, and this model has a constant mean. Fit its differences instead.")
    return y


def _fit_with_bar(url: str | None, kind: str, fields: Document) -> Document:
    # With `disable=None` there is a bar only on a terminal.
    with tqdm(desc="Fitting", unit=" sweeps", disable=None, leave=False) as bar:

        def show(iteration: int, cost: float) -> None:
            bar.set_postfix_str(f"cost {cost:.9g}", refresh=False)
            bar.update(iteration - bar.n)

        return call(url, f"{kind}/fit", fields, show)


def _summary(result: Document, names: list[str], y_name: str | None) -> str:
    model, outlier = result["model"], result["outlier"]
    what = " from ".join(listed(part) for part in ([y_name] if y_name else [], names) if part)
    summary = f"Fitted {what}, on {len(outlier):,} rows. Outliers set aside: {np.count_nonzero(outlier):,}."
    if model["kind"] == "mixture":
        summary += f" Clusters: {len(model['weights'])}. For each row's, use `apply --outputs component`."
    return summary


def _plain(value: Any) -> Any:
    """A result as the lists and nulls of JSON."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if value != value else value
