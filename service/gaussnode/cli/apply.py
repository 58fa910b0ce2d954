"""`gaussnode apply`: from a model and a file to the file's rows with their answers."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from gaussnode.cli import inputs, plot
from gaussnode.cli.arguments import KINDS, route_options
from gaussnode.cli.calls import Refused, call
from gaussnode.cli.messages import Failure, listed, note
from gaussnode.cli.output import write_answers
from gaussnode.errors import quoted
from gaussnode.files.columns import text_of
from gaussnode.files.sheet import Sheet
from gaussnode.wire.documents import Array, Document
from gaussnode.wire.names import is_text, loosely, positions, wanted_names
from gaussnode.wire.tables import Text

# A model of version 1 has no `kind`, but it has one of these.
_TELLTALES = {"noise_weights": "regression", "gaussians": "mixture"}
# Values that are all this many typical moves from a volatility model's mean are not what it was fitted on.
FAR_MOVES = 20


def run(options: argparse.Namespace) -> None:
    if options.plot:
        plot.require_possible(options.plot)
    kind, model = _read_model(options.model)
    fields = route_options(options, kind)
    sheet = inputs.sheet_from(options)
    y_name = _y_name(sheet, options, kind, model)
    data: Document = {"model": model}
    if y_name:
        data["y"] = _series(sheet, y_name, model, options) if kind == "volatility" else inputs.numbers(sheet, y_name)
    columns = {} if kind == "volatility" else _columns(sheet, options, kind, model, y_name)
    if columns:
        data["x"] = inputs.as_table(columns)
    if model.get("has_z"):
        data["z"] = inputs.as_table(_noise_columns(sheet, model))
    answers = _answers(options.url, kind, data | fields)
    if options.plot:
        needed = plot.RESULTS[kind]
        drawn = (
            answers if set(needed) <= set(answers) else _answers(options.url, kind, data | fields | {"outputs": needed})
        )
        plot.draw(options.plot, kind, plot.Data(columns, y_name, data.get("y"), options.returns, options.level), drawn)
    write_answers(sys.stdout.buffer, sheet, _flat(answers, columns, data.get("y")))


def _read_model(path: str) -> tuple[str, Document]:
    advice = "Make one with `gaussnode fit`, and name it before the CSV file."
    try:
        # From bytes, `json` also reads the UTF-16 that Windows PowerShell writes for `>`.
        model = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError):
        raise Failure(f"{path} is {'not JSON' if Path(path).stat().st_size else 'empty'}. {advice}") from None
    # The whole answer of a fit's route will do.
    model = model.get("model", model) if isinstance(model, dict) else None
    if isinstance(model, dict):
        kind = model.get("kind") or next((kind for field, kind in _TELLTALES.items() if field in model), None)
        if kind in KINDS:
            return kind, model
    raise Failure(f"{path} holds no model. {advice}")


def _y_name(sheet: Sheet, options: argparse.Namespace, kind: str, model: Document) -> str | None:
    stored = model["y_name"] if isinstance(model.get("y_name"), str) else None
    if kind == "volatility":
        return inputs.series_name(sheet, options, stored)
    if options.y:
        return inputs.found(sheet, [options.y])[0]
    # With the model's other names, so that y is not taken for an x whose name differs only in case.
    names = list(sheet.columns)
    position = positions([stored, *(wanted_names({"model": model}) or [])], names)[0] if stored else None
    return None if position is None else names[position]


def _series(sheet: Sheet, name: str, model: Document, options: argparse.Namespace) -> Array:
    mean, scale, y = model.get("mean"), model.get("scale"), inputs.numbers(sheet, name)
    if not (isinstance(mean, int | float) and isinstance(scale, int | float)):
        raise Failure("The model is not that of one series. Make one with `gaussnode fit volatility`.")
    if options.returns:
        return inputs.log_returns(sheet, name, y)
    known = y[~np.isnan(y)]
    if len(known) > 1 and known.min() > max(0, mean + FAR_MOVES * scale):
        raise inputs.prices_refused(name)
    return y


def _columns(
    sheet: Sheet, options: argparse.Namespace, kind: str, model: Document, y_name: str | None
) -> inputs.Columns:
    if names := wanted_names({"model": model}):
        if options.columns:
            raise Failure(f"This model finds its columns by name: {listed(names)}. Drop --columns.")
        return _named(sheet, names, model.get("categories"))
    if options.columns:
        return {name: inputs.numbers(sheet, name) for name in inputs.found(sheet, options.columns)}
    if not (columns := inputs.usable(sheet, kind, [y_name])):
        raise Failure("The file has no column of numbers for the model. Name its columns with --columns.")
    note(f"The model has no names, so it takes these columns by position: {listed(list(columns))}.")
    return columns


def _noise_columns(sheet: Sheet, model: Document) -> inputs.Columns:
    if not is_text(model.get("z_names")):
        raise Failure("This model was fitted with a `z` that has no names. Fit it on tables, or use the Python client.")
    return _named(sheet, model["z_names"], model.get("z_categories"))


def _named(sheet: Sheet, names: list[str], categories: Any) -> inputs.Columns:
    """Under the file's names, in the model's order. A category is text even if this file has only digits in it."""
    labels = categories if isinstance(categories, dict) else {}
    pairs = zip(names, inputs.found(sheet, names), strict=True)
    return {
        own: _category(sheet, own, labels[name]) if name in labels else inputs.numbers(sheet, own)
        for name, own in pairs
    }


def _category(sheet: Sheet, name: str, levels: Any) -> Text:
    column, known = text_of(sheet, name), set(map(loosely, levels if is_text(levels) else ()))
    if unseen := [level for level in column.levels if loosely(level) not in known]:
        note(f"The fit did not see these values of {quoted(name)}, so their intervals are wider: {listed(unseen)}.")
    return column


def _answers(url: str | None, kind: str, fields: Document) -> Document:
    try:
        answers = call(url, "regression/predict" if kind == "regression" else f"{kind}/score", fields)
    except Refused as refused:
        if (refused.code, refused.field) == ("shape_mismatch", "x") and not wanted_names(fields):
            reason = f"The model has no names, and does not fit these {len(fields['x'])} columns"
            raise Failure(f"{reason}: {listed(list(fields['x']))}. Name its own, in order, with --columns.") from None
        raise
    return {name: value for name, value in answers.items() if name != "model"}


def _flat(answers: Document, columns: inputs.Columns, y: Array | None) -> dict[str, Array]:
    """One value a row for each. A row that had nothing to judge gets a gap, where a route gives 0."""
    flat: dict[str, Array] = {}
    for name, value in answers.items():
        if name == "worst":
            is_empty = np.all([np.isnan(each) for each in columns.values() if isinstance(each, np.ndarray)], axis=0)
            flat[name] = np.array([*columns, None], object)[np.where(is_empty, -1, value)]
        elif name == "log_density" and y is not None:
            flat[name] = np.where(np.isnan(y), np.nan, value)
        elif value.ndim > 1:
            parts = range(value.shape[1]) if name == "responsibilities" else columns
            flat |= {f"{name}_{part}": each for part, each in zip(parts, value.T, strict=True)}
        else:
            flat[name] = value
    return flat
