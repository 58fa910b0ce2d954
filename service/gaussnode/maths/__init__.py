"""Formulas, each written once for every engine.

Every array carries a leading batch axis, of length 1 where the batch shares it. Axes are named
B or N (batch), K (the other side of all pairs), D (dimension) and M (observations).
"""
