"""Results, named by their path in the answer, such as "gaussian/mean"."""

from collections.abc import Collection

from gaussnode.batching.blocks import Results
from gaussnode.batching.status import require
from gaussnode.beliefs.forms import Form, InputForm, to_form
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.arrays import with_batch
from gaussnode.engines.protocol import Device
from gaussnode.errors import Place
from gaussnode.operations.jobs.inputs import GivenFitted

FIELDS: dict[InputForm, tuple[str, str]] = {
    "covariance": ("mean", "covariance"),
    "precision": ("mean", "precision"),
    "natural": ("phi1", "phi2"),
    "second_moment": ("mean", "second_moment"),
    "covariance_cholesky": ("mean", "covariance_cholesky"),
    "precision_cholesky": ("mean", "precision_cholesky"),
    "variance": ("mean", "variance"),
    "covariance_factor": ("mean", "covariance_factor"),
}
# Where a result that its form cannot hold is reported.
FORM = Place("/form")
FACTORS = Place("/factors")


def written(device: Device, gaussian: Gaussian, form: Form, name: str = "gaussian") -> Results:
    vector, spread, status = to_form(device, gaussian, form)
    require(device, status, FORM)
    return {f"{name}/{FIELDS[form][0]}": vector, f"{name}/{FIELDS[form][1]}": spread}


def with_fitted(device: Device, results: Results, fitted: GivenFitted | None) -> Results:
    """Hand `fitted` on to the Gaussian in these results."""
    count = next(iter(results.values())).shape[0]
    fields = fitted.named().items() if fitted else ()
    return results | {f"gaussian/fitted/{name}": with_batch(device, each, count) for name, each in fields}


def selected(results: Results, outputs: Collection[str]) -> Results:
    """The results that lie under these top-level names."""
    return {path: value for path, value in results.items() if path.partition("/")[0] in outputs}
