"""Gaussian inference over HTTP."""
