"""The subcommands and their options."""

import argparse
import csv
from importlib.metadata import version
from typing import NoReturn

from gaussnode.cli.messages import Failure, say
from gaussnode.files.notation import MARKS
from gaussnode.settings import Settings

KINDS = ("anomaly", "mixture", "regression", "volatility")
DEFAULT_COMPONENTS = 10


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message.rstrip('.')}. See `{self.prog} --help`.")
        self.exit(2)


def parser() -> argparse.ArgumentParser:
    whole = _Parser(prog="gaussnode", description="Gaussian inference, on your files or over HTTP.")
    whole.add_argument("--version", action="version", version=version("gaussnode"))
    commands = whole.add_subparsers(required=True, dest="command")
    _add_fit(commands.add_parser("fit", help="fit a model to a CSV file, and print it as JSON"))
    _add_apply(commands.add_parser("apply", help="print a CSV file's rows with a model's answers beside them"))
    _add_serve(commands.add_parser("serve", help="run the service"))
    return whole


def _add_fit(fit: argparse.ArgumentParser) -> None:
    fit.epilog = "Example: gaussnode fit regression data.csv --y price > model.json"
    fit.add_argument("kind", choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    _add_file(fit, columns="the columns to use; by default, all that the model can")
    fit.add_argument("--categories", type=_names, metavar="A,B", help="regression: columns whose numbers are labels")
    fit.add_argument("--components", type=int, metavar="K", help=f"mixture: the most clusters ({DEFAULT_COMPONENTS})")
    fit.add_argument("--seed", type=int, metavar="N", help="anomaly and mixture: one seed gives one answer (0)")


def _add_apply(apply: argparse.ArgumentParser) -> None:
    apply.epilog = "Example: gaussnode apply model.json new.csv --plot answers.png > answers.csv"
    apply.add_argument("model", metavar="MODEL", help="the JSON file that `fit` printed")
    _add_file(apply, columns="for a model with no names: its columns, in order")
    apply.add_argument("--plot", metavar="PICTURE", help="also draw the answers, in this .png, .svg or .pdf file")
    apply.add_argument("--outputs", type=_names, metavar="A,B", help="the results to write, such as component")
    apply.add_argument("--level", type=float, metavar="P", help="regression and volatility: of the interval (0.95)")
    apply.add_argument("--false-alarm-rate", type=float, metavar="P", help="anomaly: of `outlier` (0.001)")


def _add_file(command: argparse.ArgumentParser, columns: str) -> None:
    command.add_argument("file", metavar="FILE", help="a CSV file, or - for standard input")
    command.add_argument("--y", metavar="COLUMN", help="regression and volatility: the column to predict")
    command.add_argument("--columns", type=_names, metavar="A,B", help=columns)
    command.add_argument(
        "--returns", action="store_true", default=None, help="volatility: y is prices; use log returns"
    )
    command.add_argument("--decimal", choices=MARKS, help="the file's decimal mark, where 1,234 leaves it in doubt")
    command.add_argument("--url", help="compute on this service, with the key in GAUSSNODE_API_KEY if it needs one")


def _add_serve(serve: argparse.ArgumentParser) -> None:
    serve.epilog = "Each option is also a GAUSSNODE_* variable. GAUSSNODE_API_KEYS (comma-separated) turns on keys."
    serve.set_defaults(parser=serve)
    for name, field in Settings.model_fields.items():
        if name != "api_keys":  # Any user can read a command line.
            default = "" if field.default is None else f" Default: {field.default}."
            serve.add_argument("--" + name.replace("_", "-"), metavar="VALUE", help=f"{field.description}{default}")


def _names(text: str) -> list[str]:
    """A name that holds a comma goes in quotes, as in the file."""
    names = [name.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for name in row]
    if not any(names):
        raise argparse.ArgumentTypeError("name at least one")
    return list(dict.fromkeys(filter(None, names)))


_FOR_KINDS = {
    "y": ("regression", "volatility"),
    "level": ("regression", "volatility"),
    "seed": ("anomaly", "mixture"),
    "categories": ("regression",),
    "components": ("mixture",),
    "false_alarm_rate": ("anomaly",),
    "returns": ("volatility",),
}


def route_options(options: argparse.Namespace, kind: str) -> dict[str, object]:
    """Those that are fields of the route. An option that this kind of model would ignore is refused."""
    given = {name: value for name, value in vars(options).items() if value is not None}
    for name, kinds in _FOR_KINDS.items():
        if name in given and kind not in kinds:
            raise Failure(
                f"--{name.replace('_', '-')} is for {' and '.join(kinds)} models, and this is {kind}. Drop it."
            )
    return {
        name: given[name] for name in ("level", "seed", "components", "false_alarm_rate", "outputs") if name in given
    }
