"""Distributions, and the formulas on them. Each is written once for every engine.

Every array has a leading batch axis, of length 1 where the whole batch shares it. Axes are named B or N (batch),
K (the other side of all pairs), D (dimension) and M (readings). ⟨·⟩ is an expectation.
"""
