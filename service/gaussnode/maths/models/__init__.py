"""Whole models, built from the nodes around one convergence loop."""
