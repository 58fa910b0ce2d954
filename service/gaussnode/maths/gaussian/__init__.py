"""The multivariate normal: forms, densities and algebra."""
