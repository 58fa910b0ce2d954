"""The NumPy and CuPy engines, and the choice between them."""
