"""Every operation, by its path: each `Route` of these modules that has a `path` is served at POST /v1/<path>."""

from gaussnode.operations import (
    algebra,
    anomaly,
    densities,
    fitting,
    mixture,
    probability,
    regression,
    scalar_node,
    series,
    vector_node,
    volatility,
)
from gaussnode.operations.graph import route as graph
from gaussnode.operations.operation import Operation
from gaussnode.operations.route import Route

_GAUSSIANS = (densities, algebra, probability, fitting)
_MODELS = (anomaly, mixture, regression, volatility, series, graph)
OPERATIONS = {
    route.path: Operation(route)
    for module in (*_GAUSSIANS, vector_node, scalar_node, *_MODELS)
    for route in vars(module).values()
    if isinstance(route, type) and issubclass(route, Route) and hasattr(route, "path")
}
