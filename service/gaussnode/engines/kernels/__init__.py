"""The NumPy engine's Numba kernels. They hold linear algebra and no statistics."""
