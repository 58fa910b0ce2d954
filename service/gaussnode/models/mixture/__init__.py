"""A mixture of Gaussians."""
