"""The probability that a Gaussian lies in a box."""
