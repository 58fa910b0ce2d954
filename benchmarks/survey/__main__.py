"""Prints the table of fits on real data in docs/benchmarks.md."""

import argparse
from importlib import import_module
from itertools import islice

import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

MODELS = ("anomaly", "mixture", "regression", "volatility", "series")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="Picks the data sets.")
    parser.add_argument("--count", type=int, default=100, help="Data sets for each model.")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--each", action="store_true", help="Also print the figures of each data set.")
    options = parser.parse_args()
    lines = ["| Model | Measure | gaussnode | Baseline | Target |", "|---|---|---|---|---|"]
    for name in options.models:
        model = import_module(f"benchmarks.survey.{name}")
        with threadpool_limits(1):
            picked = islice(model.trials(options.seed), options.count)
            trials = pd.DataFrame(tqdm(picked, name, options.count, leave=False, disable=None))
        if options.each:
            print(trials.to_string(float_format="{:.3g}".format), end="\n\n")
        for each in model.findings(trials):
            target = each.target + ("" if each.holds else " (missed)")
            lines.append(f"| {name.title()} | {each.measure} | {each.ours} | {each.baseline} | {target} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
