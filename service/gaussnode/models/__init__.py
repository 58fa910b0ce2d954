"""Models that are fitted by iteration."""
