"""Costs, messages and updates of the two variational nodes."""
