"""Each model with its default settings, beside plain baselines, on real data picked by a seed.

A model's module has `trials(seed)`, which yields a dict of figures for each data set that suits it, and
`findings(trials)`, which sums up a data frame of those.
"""
