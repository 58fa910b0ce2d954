"""Regression beside least squares: one column of a table on one or many of the others, scored on held-out rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.survey.common import Finding, post, tables
from gaussnode.errors import Refusal

FEWEST_ROWS, MOST_ROWS, MOST_COLUMNS = 45, 6000, 20


def problems(seed: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Complete rows in a random order. Half of the problems have one predictor."""
    random = np.random.default_rng(seed)
    for name, frame in tables(seed, FEWEST_ROWS, 60_000):
        frame = frame.loc[:, (frame.nunique() > 1) & (frame.isna().mean() < 0.3)]
        columns = random.permutation(frame.shape[1])[: random.choice([2, MOST_COLUMNS + 1])]
        rows = random.permutation(frame.iloc[:, columns].dropna().to_numpy())[:MOST_ROWS]
        if len(columns) > 1 and len(rows) >= max(FEWEST_ROWS, 3 * len(columns)) and np.ptp(rows[:, 0]) > 0:
            yield name, rows[:, 1:], rows[:, 0]


def least_squares(x: np.ndarray, y: np.ndarray, new: np.ndarray):
    """The textbook Student t prediction."""
    design, new = (
        np.column_stack([np.ones(len(each)), (each - x.mean(0)) / (x.std(0) + (np.ptp(x, axis=0) == 0))])
        for each in (x, new)
    )
    inverse, dof = np.linalg.pinv(design, 1e-10), len(y) - np.linalg.matrix_rank(design)
    variance = np.sum((y - design @ (inverse @ y)) ** 2) / dof + 1e-18 * y.var() + 1e-100
    return stats.t(
        dof, new @ (inverse @ y), np.sqrt(variance * (1 + np.sum((new @ inverse @ inverse.T) * new, axis=1)))
    )


def trial(x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Each third of the rows is predicted from the other two."""
    parts, folds = [], np.arange(len(y)) % 3
    for held in (folds == fold for fold in range(3)):
        try:
            fit = post("regression/fit", x=x[~held], y=y[~held])
            ours = post("regression/predict", model=fit["model"], x=x[held], y=y[held])
        except Refusal:
            return {"refused": 1}
        plain = least_squares(x[~held], y[~held], x[held])
        theirs = dict(zip(("plain_lower", "plain_upper"), plain.interval(0.95), strict=True))
        theirs |= {"plain_mean": plain.mean(), "plain_log_density": plain.logpdf(y[held])}
        parts.append(pd.DataFrame(ours | theirs | {"y": y[held], "converged": fit["converged"]}))
    rows = pd.concat(parts)
    figures = {"refused": 0, "rows": len(y), "columns": x.shape[1], "converged": rows.converged.all()}
    for who in ("", "plain_"):
        lower, upper, mean = (rows[who + name] for name in ("lower", "upper", "mean"))
        figures[who + "band"] = (upper - lower).max() / np.ptp(y)
        figures[who + "coverage"] = rows.y.between(lower, upper).mean()
        # Errors below a ten-thousandth of y's sd are as good as rounding, in a table where y is a sum of other columns.
        figures[who + "rmse"] = np.sqrt(np.mean((rows.y - mean) ** 2) / y.var() + 1e-8)
    is_skewed = y.min() >= 0 and stats.skew(y) > 1
    figures["mean_error"] = abs(rows["mean"].mean() / y.mean() - 1) if is_skewed else np.nan
    figures["plain_mean_error"] = abs(rows.plain_mean.mean() / y.mean() - 1) if is_skewed else np.nan
    return figures | {"lead": (rows.log_density - rows.plain_log_density).mean()}


def trials(seed: int) -> Iterator[dict]:
    return ({"name": name} | trial(x, y) for name, x, y in problems(seed))


def findings(trials: pd.DataFrame) -> Iterator[Finding]:
    def counted(measure: str, ours: pd.Series, plain: pd.Series | None, in_100: int) -> Finding:
        baseline, most = "" if plain is None else f"{plain.sum()} (least squares)", -(-in_100 * len(trials) // 100)
        return Finding(measure, f"{ours.sum()} of {len(ours)}", baseline, f"at most {most}", ours.sum() <= most)

    yield counted("Tables refused", trials.refused > 0, None, 0)
    yield counted("With a band over ten times the range of y", trials.band > 10, trials.plain_band > 10, 1)
    yield counted("With an RMSE over 1.25 times that of least squares", trials.rmse > 1.25 * trials.plain_rmse, None, 3)
    yield counted("With under 87% of rows in the 95% band", trials.coverage < 0.87, trials.plain_coverage < 0.87, 2)
    ours, plain = (trials[who + "mean_error"].quantile(0.9) for who in ("", "plain_"))
    measure = "Error of the average `mean` where y is skewed, 90th percentile"
    yield Finding(measure, f"{ours:.1%}", f"{plain:.1%} (least squares)", "at most 10%", not ours > 0.1)
    lead = trials.lead.median()
    yield Finding("Median lead over least squares, nats a row", f"{lead:.2f}", "", "at least 0.1", lead >= 0.1)
