"""Every operation of the service."""

from gaussnode.operations import algebra, densities, fitting, mixture, regression, scalar_node, vector_node, volatility

OPERATIONS = {
    operation.path: operation
    for module in (densities, algebra, fitting, vector_node, scalar_node, mixture, regression, volatility)
    for operation in module.OPERATIONS
}
