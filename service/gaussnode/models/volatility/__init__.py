"""Stochastic volatility: yₜ = mean + exp(−uₜ/2)·noise, where the log-precision u is a stationary AR(1) chain."""
