"""Anomaly detection on real tables, with planted faults, beside scikit-learn's estimators."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
from sklearn.covariance import EmpiricalCovariance, LedoitWolf, MinCovDet
from sklearn.metrics import roc_auc_score

from benchmarks.survey.common import Finding, post, tables
from gaussnode.errors import Refusal

MOST_ROWS, MOST_COLUMNS = 2000, 20
BASELINES = {"empirical": EmpiricalCovariance(), "Ledoit-Wolf": LedoitWolf(), "MinCovDet": MinCovDet(random_state=0)}


def with_faults(rows: np.ndarray, sizes: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each row with one of its values moved by that column's size, and which column it was."""
    columns = np.where(np.isnan(rows), -1, random.random(rows.shape)).argmax(axis=1)
    faulty = rows.copy()
    faulty[np.arange(len(rows)), columns] += sizes[columns] * random.choice([-1, 1], len(rows))
    return faulty, columns


def with_swaps(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each row with half its values taken from another row, so that only their combination is wrong."""
    return np.where(random.permuted(np.indices(rows.shape)[1] % 2, axis=1), random.permutation(rows), rows)


def trial(rows: np.ndarray, random: np.random.Generator) -> dict[str, float]:
    """Half the rows are for training, and a tenth of those get a 10-sd fault."""
    sds, means, (clean, new) = np.nanstd(rows, axis=0), np.nanmean(rows, axis=0), np.array_split(rows, 2)
    train = clean.copy()
    train[::10] = with_faults(clean[::10], 10 * sds, random)[0]
    faults = {"shift": with_faults(new, 3 * sds, random)[0], "swap": with_swaps(new, random)}

    def aucs(name: str, score: Callable[[np.ndarray], np.ndarray]) -> dict[str, float]:
        labels = np.repeat([0, 1], len(new))
        return {f"{kind} {name}": roc_auc_score(labels, score(np.r_[new, each])) for kind, each in faults.items()}

    def standardised(each: np.ndarray) -> np.ndarray:
        return np.nan_to_num((each - means) / sds)

    figures = {"rows": len(rows), "columns": len(sds), "refused": 0}
    for name, estimator in BASELINES.items():
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):
            distance = estimator.fit(standardised(train)).mahalanobis
            figures |= aucs(name, lambda each, distance=distance: distance(standardised(each)))
    try:
        fit, clean_fit = (post("anomaly/fit", x=each) for each in (train, clean))
    except Refusal:
        return figures | {"refused": 1}
    gross, columns = with_faults(new, 10 * sds, random)
    caught = post("anomaly/score", model=fit["model"], x=gross, false_alarm_rate=0.01)
    flagged = post("anomaly/score", model=clean_fit["model"], x=new, false_alarm_rate=0.01)["outlier"]
    figures |= aucs("ours", lambda each: post("anomaly/score", model=fit["model"], x=each)["score"])
    figures |= {"false_alarms": flagged.mean(), "left_out": clean_fit["outlier"].mean()}
    return figures | {"caught": caught["outlier"].mean(), "named": (caught["worst"] == columns).mean()}


def trials(seed: int) -> Iterator[dict[str, float | str]]:
    random = np.random.default_rng(seed)
    for name, frame in tables(seed, 200):
        frame = frame.sample(min(len(frame), MOST_ROWS), random_state=random)
        rows = frame.loc[:, (frame.nunique() > 1) & (frame.count() > len(frame) / 2)].iloc[:, :MOST_COLUMNS]
        if rows.shape[1] >= 2:
            yield {"table": name} | trial(rows.dropna(how="all").to_numpy(), random)


def findings(trials: pd.DataFrame) -> list[Finding]:
    means, medians, refused = trials.mean(numeric_only=True), trials.median(numeric_only=True), trials.refused.sum()
    found = [Finding("Tables refused", f"{refused}", target="0", holds=refused == 0)]
    for kind, what in (("shift", "a value moved by 3 sds"), ("swap", "values from two rows")):
        ours, theirs = means[f"{kind} ours"], {name: means[f"{kind} {name}"] for name in BASELINES}
        baselines = ", ".join(f"{name} {auc:.3f}" for name, auc in theirs.items())
        found += [Finding(f"Mean AUC, {what}", f"{ours:.3f}", baselines, "Above each", ours > max(theirs.values()))]
    for name, what, target, holds in (
        ("false_alarms", "False alarms at a nominal 1%", "0.5 to 2%", 0.005 <= medians.false_alarms <= 0.02),
        ("caught", "10-sd faults caught at 1%", "95%", medians.caught >= 0.95),
        ("named", "Their column named", "95%", medians.named >= 0.95),
    ):
        found += [Finding(f"{what}: median (mean)", f"{medians[name]:.1%} ({means[name]:.1%})", "", target, holds)]
    groups = (trials.left_out > 0.03).sum()
    return [*found, Finding("Tables where a separate group of over 3% of the real rows is left out", f"{groups}")]
