"""gaussnode beside its peers: the same inputs and cores, with the answers compared."""
