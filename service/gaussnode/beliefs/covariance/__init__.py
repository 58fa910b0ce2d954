"""The ways in which a covariance is held, and the checks on one."""
